"""Every use of onnxruntime's private interfaces, each with a public one to fall back on.

onnxruntime does not promise to keep these. They are used because they are faster, and a release that lacks one only
costs that speed.
"""

import functools
from collections.abc import Callable
from typing import Any


def bound_run(session: Any, binding: Any) -> Callable[[], None]:
    """Return a function that runs a session on an IOBinding.

    The public method makes checks that matter only for WebGPU, and they take a tenth of a small session's time.
    """
    run = getattr(getattr(session, "_sess", None), "run_with_iobinding", None)
    native_binding = getattr(binding, "_iobinding", None)
    if run is None or native_binding is None:
        return functools.partial(session.run_with_iobinding, binding)
    run_options = None
    return functools.partial(run, native_binding, run_options)
