"""How ranks compute and communicate."""

import dataclasses
import importlib.util
import os
import sys
from collections.abc import Sequence

from graphsdk.errors import ConfigError, suggestion
from graphsdk.transforms.optimize import PASS_NAMES

TRANSPORTS = ("gloo", "shm")
ENGINES = ("torch", "onnxruntime")
HAS_SHM = sys.platform == "linux"  # It needs semaphores that live in shared memory, which macOS lacks.


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def fastest_backend() -> tuple[str, str]:
    """A transport and an engine, for the commands that run models."""
    return "shm" if HAS_SHM else "gloo", "onnxruntime" if has_onnxruntime() else "torch"


@dataclasses.dataclass(frozen=True)
class Backend:
    transport: str
    engine: str
    disable_passes: tuple[str, ...]

    @classmethod
    def choose(cls, transport: str, engine: str, disable_passes: Sequence[str] | None) -> "Backend":
        for name, value, choices in (("transport", transport, TRANSPORTS), ("engine", engine, ENGINES)):
            if value not in choices:
                raise ConfigError(f"there is no {name} {value!r}; use {' or '.join(map(repr, choices))}")
        if transport == "shm" and not HAS_SHM:
            raise ConfigError("the transport 'shm' needs Linux; use 'gloo'")
        if engine == "onnxruntime" and not has_onnxruntime():
            raise ConfigError(
                "the engine 'onnxruntime' is not installed; install graphsdk's extra, as in pip install '.[fast]'"
            )
        given = os.environ.get("GRAPHSDK_DISABLE_PASSES", "") if disable_passes is None else disable_passes
        names = given.replace(",", " ").split() if isinstance(given, str) else given
        for name in names if isinstance(names, list | tuple | set) else [str(names)]:
            if name not in (*PASS_NAMES, "all"):
                raise ConfigError(
                    f"there is no pass {name!r}{suggestion(name, PASS_NAMES)}; use all, {', '.join(PASS_NAMES)}"
                )
        return cls(transport, engine, PASS_NAMES if "all" in names else tuple(names))
