"""Replacing functions of torch in a recorded rank. The process ends with the recording, so nothing is put back."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from graphsdk.formats.torch.distributed.sites import Origin, origin_of

# These libraries would go on to call the card's driver if they were told that there is one.
_LIBRARIES_THAT_STAY_ON_THE_CPU = ("transformers", "accelerate", "safetensors", "triton")


def wrapping(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that puts its function in place of another, which that gets as its first argument.

    A function of a module is also replaced in each module that has imported it by name.
    """

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, replacement)
        for module in list(sys.modules.values()) if inspect.ismodule(owner) else ():
            if type(module) is type(sys) and vars(module).get(name) is original:
                setattr(module, name, replacement)

    return replace


def arguments_of(function: Callable[..., Any], args: Any, kwargs: Any) -> inspect.BoundArguments:
    return inspect.signature(function).bind(*args, **kwargs)


def is_asked_by_script() -> bool:
    """Return whether the innermost caller outside this package is the user's code, and not torch's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return origin_of(frame.f_code.co_filename) is not Origin.PLUMBING and package not in _LIBRARIES_THAT_STAY_ON_THE_CPU
