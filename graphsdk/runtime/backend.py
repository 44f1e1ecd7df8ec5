"""The choice of how ranks compute and communicate: an engine, a transport and the optimisation passes."""

import dataclasses
import importlib.util
import os
import sys
from collections.abc import Sequence

from graphsdk.errors import ConfigError, suggestion
from graphsdk.runtime.engines.native import library
from graphsdk.transforms.optimize import PASS_NAMES

TRANSPORTS = ("gloo", "shm")
ENGINES = ("torch", "onnxruntime", "native")
HAS_SHM = sys.platform == "linux"  # The shm transport needs semaphores in shared memory, which macOS lacks.


def has_onnxruntime() -> bool:
    """Return whether onnxruntime is installed, without importing it."""
    return importlib.util.find_spec("onnxruntime") is not None


def fastest_backend() -> tuple[str, str]:
    """Return the fastest transport and engine that this machine has. They are the defaults for pretrained models."""
    transport = "shm" if HAS_SHM else "gloo"
    if library.is_available():
        return transport, "native"
    return transport, "onnxruntime" if has_onnxruntime() else "torch"


@dataclasses.dataclass(frozen=True)
class Backend:
    """A checked choice of transport, engine and passes to leave out."""

    transport: str
    engine: str
    disable_passes: tuple[str, ...]

    @classmethod
    def choose(cls, transport: str, engine: str, disable_passes: Sequence[str] | None) -> "Backend":
        """Check a user's choice. If `disable_passes` is None, GRAPHSDK_DISABLE_PASSES gives it."""
        for name, value, choices in (("transport", transport, TRANSPORTS), ("engine", engine, ENGINES)):
            if value not in choices:
                *others, last = map(repr, choices)
                raise ConfigError(f"there is no {name} {value!r}; use {', '.join(others)} or {last}")
        if transport == "shm" and not HAS_SHM:
            raise ConfigError("the transport 'shm' needs Linux; use 'gloo'")
        if engine == "onnxruntime" and not has_onnxruntime():
            raise ConfigError(
                "the engine 'onnxruntime' is not installed; install graphsdk's extra, as in pip install '.[fast]'"
            )
        if engine == "native":
            library.chosen_instruction_set()  # This is only for its errors.
        if disable_passes is None:
            disable_passes = os.environ.get("GRAPHSDK_DISABLE_PASSES", "")
        return cls(transport, engine, _pass_names(disable_passes))


def _pass_names(given: object) -> tuple[str, ...]:
    """Return the passes that a list names, or a string with commas or spaces. "all" stands for every pass."""
    if isinstance(given, str):
        names = given.replace(",", " ").split()
    elif isinstance(given, list | tuple | set):
        names = list(given)
    else:
        names = [str(given)]
    for name in names:
        if name not in (*PASS_NAMES, "all"):
            raise ConfigError(
                f"there is no pass {name!r}{suggestion(name, PASS_NAMES)}; use all, {', '.join(PASS_NAMES)}"
            )
    return PASS_NAMES if "all" in names else tuple(names)
