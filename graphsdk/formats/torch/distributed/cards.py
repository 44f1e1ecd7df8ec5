"""Stand-ins for `torch.cuda`, `torch.npu` and the package torch_npu. torch's own code still finds no card."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphsdk.formats.torch.distributed.patching import is_asked_by_script
from graphsdk.formats.torch.distributed.sites import frames_from

_WITHOUT_EFFECT = (
    "set_device",
    "empty_cache",
    "init",
    "reset_peak_memory_stats",
    "reset_max_memory_allocated",
    "set_per_process_memory_fraction",
    "set_stream",
    "set_compile_mode",
    "set_option",
)
_MEMORY_FIGURES = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_MODULES_OF_TORCH_NPU = ("torch_npu", "torch_npu.npu", "torch_npu.contrib", "torch_npu.contrib.transfer_to_npu")
_PROPERTIES = types.SimpleNamespace(name="CPU", major=8, minor=0, total_memory=80 << 30, multi_processor_count=1)


class Cards:
    """The functions that a script calls to ask about its card.

    Attributes:
        has_own_seeds: Whether the script gives the card's generator another state than the CPU's. That has no effect,
            so its dropout masks say nothing of those on a card.
    """

    def __init__(self, synchronize: Callable[[], None]) -> None:
        self.has_own_seeds = False
        self._synchronize = synchronize

    def install(self) -> None:
        npu = types.ModuleType("torch.npu")
        for name, stand_in in self._stand_ins().items():
            setattr(npu, name, stand_in)
            original = getattr(torch.cuda, name, None)
            is_function = isinstance(original, types.FunctionType)
            setattr(torch.cuda, name, _for_the_script(stand_in, original) if is_function else stand_in)
        npu.__dict__.update(amp=torch.cuda.amp, is_available=is_asked_by_script)
        for name in ("range_push", "range_pop", "mark"):
            setattr(torch.cuda.nvtx, name, _do_nothing)
        sys.modules["torch.npu"] = vars(torch)["npu"] = npu
        sys.meta_path.insert(0, _TorchNpuFinder(npu))

    def _stand_ins(self) -> dict[str, Any]:
        def constant(value: Any) -> Callable[..., Any]:
            return lambda *args, **kwargs: value

        return {
            **dict.fromkeys(_WITHOUT_EFFECT, _do_nothing),
            **dict.fromkeys(_MEMORY_FIGURES, constant(0)),
            **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), constant(True)),
            **dict.fromkeys(("device", "stream"), constant(contextlib.nullcontext())),
            **dict.fromkeys(("current_stream", "default_stream"), constant(_CardStream())),
            **dict.fromkeys(("manual_seed", "manual_seed_all"), self._manual_seed),
            **{f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TENSOR_TYPES},
            "device_count": constant(int(os.environ["LOCAL_WORLD_SIZE"])),
            "current_device": constant(int(os.environ["LOCAL_RANK"])),
            "get_device_name": constant(_PROPERTIES.name),
            "get_device_capability": constant((_PROPERTIES.major, _PROPERTIES.minor)),
            "get_device_properties": constant(_PROPERTIES),
            "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
            "set_rng_state": self._set_rng_state,
            "synchronize": lambda *args, **kwargs: self._synchronize(),
            "Stream": _CardStream,
            "Event": _CardEvent,
        }

    def _manual_seed(self, seed: int) -> None:
        self.has_own_seeds |= is_asked_by_script() and seed != torch.initial_seed()

    def _set_rng_state(self, *args: Any, **kwargs: Any) -> None:
        self.has_own_seeds = True


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _for_the_script(stand_in: Callable[..., Any], original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if is_asked_by_script() else original)(*args, **kwargs)

    return call


class _CardEvent:
    """The CPU does all work at once, so there is nothing to wait for."""

    wait = synchronize = _do_nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_CardEvent") -> float:
        return (end._time - self._time) * 1000


class _CardStream(contextlib.nullcontext[None]):
    wait_stream = wait_event = synchronize = _do_nothing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: _CardEvent | None = None) -> _CardEvent:
        return event or _CardEvent()


class _TorchNpuFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets `import torch_npu` succeed. A library that only looks whether it is installed does not find it."""

    def __init__(self, npu: types.ModuleType) -> None:
        self._npu = npu

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _MODULES_OF_TORCH_NPU:
            return None
        is_only_looking = any(
            frame.f_code is importlib.util.find_spec.__code__ for frame in frames_from(sys._getframe())
        )
        return None if is_only_looking else importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        def lacking(name: str) -> None:
            raise AttributeError(f"{module.__name__}.{name} needs an NPU, and graphsdk has no stand-in for it")

        contents = vars(self._npu) if module.__name__ == "torch_npu.npu" else {"npu": self._npu}
        vars(module).update({name: own for name, own in contents.items() if name[0] != "_"}, __getattr__=lacking)
