"""Loading the compiled core, choosing its instruction set, and saying what is missing if it is not there."""

import ctypes
import functools
import os

from graphsdk.errors import ConfigError
from graphsdk.runtime.engines.native import build

INSTRUCTION_SET_VARIABLE = "GRAPHSDK_INSTRUCTION_SET"
INSTRUCTION_SETS = ("avx512", "avx2", "neon", "portable")  # the fastest first; the tests have run each of them

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64
# The result and the arguments of each function in core.h.
_SIGNATURES = {
    "gs_kernels": (_POINTER, [ctypes.c_char_p]),
    "gs_run": (_INT, [_POINTER]),
    "gs_start_threads": (_POINTER, [_INT]),
    "gs_stop_threads": (None, [_POINTER]),
    "gs_panel_bytes": (_INT, [_INT, _INT]),
    "gs_stored_row_bytes": (_INT, [_INT, _INT]),
}


@functools.cache
def load() -> ctypes.CDLL:
    """Return the core, whose calls release the GIL, or raise a ConfigError."""
    path = build.FOLDER / build.library_name()
    if not path.exists():
        raise ConfigError(f"the engine 'native' is not built, because {_why_not_built()}")
    try:
        core = ctypes.CDLL(str(path))
    except OSError as error:
        raise ConfigError(f"the engine 'native' cannot be loaded: {error}; install graphsdk again") from None
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(core, name)
        function.restype, function.argtypes = result, arguments
    return core


def _why_not_built() -> str:
    note = build.FOLDER / build.FAILURE_NOTE
    if note.exists():
        cause = note.read_text(encoding="utf-8", errors="replace")
        return f"when graphsdk was installed, {cause}\n  install gcc or clang, and then install graphsdk again"
    return f"no install has compiled its present sources; install graphsdk again, or run python {build.__file__}"


def is_available() -> bool:
    """Whether the core is built, and loads."""
    try:
        load()
    except ConfigError:
        return False
    return True


def available_instruction_sets() -> list[str]:
    """Return the instruction sets that both the build and this processor have, the fastest first."""
    return [name for name in INSTRUCTION_SETS if load().gs_kernels(name.encode())]


def chosen_instruction_set() -> str:
    """Return the instruction set that the environment names, or else the fastest, or raise a ConfigError."""
    available = available_instruction_sets()
    name = os.environ.get(INSTRUCTION_SET_VARIABLE) or available[0]
    if name not in available:
        raise ConfigError(
            f"{INSTRUCTION_SET_VARIABLE} is {name!r:.40}, but the engine 'native' has only {', '.join(available)} on "
            "this machine; name one of those, or unset it"
        )
    return name
