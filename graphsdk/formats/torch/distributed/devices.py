"""Mapping CUDA and NPU devices to the CPU. docs/scripts.md lists what is mapped."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode, redispatch_function

from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.patching import arguments_of, is_asked_by_script, wrapping

Function = Callable[..., Any]
_CARDS = ("cuda", "npu")
_CPU = torch.device("cpu")
# These hand values to Python without dispatching an operator.
_PYTHON_READS = {
    torch.Tensor.tolist: "tolist()",
    torch.Tensor.numpy: "numpy()",
    torch.Tensor.__array__: "numpy()",
    torch.Tensor.__repr__: "print()",
}
# torch leaves the mode while a function runs, and these run the script's own code.
_CALLING_BACK = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_TAKING_DEVICES = (torch.Tensor.to, torch.device, internals.parse_arguments_of_to)
_IS_CUDA = torch.Tensor.is_cuda.__get__  # type: ignore[attr-defined]
_SPECIAL = {*_PYTHON_READS, *_CALLING_BACK, *_TAKING_DEVICES, _IS_CUDA, torch.Tensor.__format__}


def is_card(device: Any) -> bool:
    """A bare number is a card too."""
    if isinstance(device, torch.device):
        return device.type in _CARDS
    return type(device) is int or (isinstance(device, str) and device.partition(":")[0] in _CARDS)


def mapped(device: Any) -> Any:
    return "cpu" if is_card(device) else device


class DeviceMapping(TorchFunctionMode):
    """Gives the CPU to each function that is asked for a card, and tells `on_read` of values that reach Python."""

    def __init__(self, on_read: Callable[[torch.Tensor, str], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            if "device" in kwargs:
                kwargs = {**kwargs, "device": mapped(kwargs["device"])}
            if kwargs.get("pin_memory"):
                kwargs = {**kwargs, "pin_memory": False}
        if func in _SPECIAL:
            return self._call_special(func, types, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def _call_special(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func in _CALLING_BACK:
            with self:
                return redispatch_function(func, types, args, kwargs)
        if func == _IS_CUDA:
            return is_asked_by_script()
        if func is torch.Tensor.__format__:  # A script's log should not end a check that has only shapes.
            is_number_without_value = args[0].ndim == 0 and not internals.has_data(internals.local_part(args[0]))
            return "?" if is_number_without_value else func(*args)  # type: ignore[no-untyped-call]
        if func in _PYTHON_READS:
            self._on_read(args[0], _PYTHON_READS[func])
            return func(*args, **kwargs)
        position = 1 if func is torch.Tensor.to else 0
        if func is torch.device and is_card(args[0] if args else kwargs.get("type")):
            return _CPU
        return func(*args[:position], *map(mapped, args[position : position + 1]), *args[position + 1 :], **kwargs)


def map_devices() -> None:
    """Replace the functions that take a device, and that the mode does not see."""
    for name in _CARDS:
        setattr(torch.Tensor, name, _unchanged)
        setattr(torch.nn.Module, name, _unchanged)
    torch.Tensor.pin_memory = _unchanged  # type: ignore[method-assign]
    wrapping(torch.nn.Module, "to")(_module_to)
    wrapping(DistributedDataParallel, "__init__")(_without("device_ids", "output_device"))
    wrapping(DeviceMesh, "__init__")(_mapping("device_type"))
    wrapping(torch.distributed.device_mesh, "init_device_mesh")(_mapping("device_type"))
    wrapping(torch.amp.GradScaler, "__init__")(_mapping("device"))
    wrapping(torch.autocast, "__init__")(_autocast)
    wrapping(torch, "load")(_load)
    torch.Generator = _Generator  # type: ignore[misc]


def _unchanged(self: Any, *args: Any, **kwargs: Any) -> Any:
    return self


def _module_to(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """torch cannot move a module of fake tensors, not even to where it is."""
    targets = [*args, *kwargs.values()]
    is_on_cpu = all(own.device == _CPU for own in module.parameters())
    if len(targets) == 1 and mapped(targets[0]) in ("cpu", _CPU) and is_on_cpu:
        return module
    return original(module, *map(mapped, args[:1]), *args[1:], **kwargs)


def _without(*parameters: str) -> Function:
    def call(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        bound.arguments.update(dict.fromkeys(parameters))
        return original(*bound.args, **bound.kwargs)

    return call


def _mapping(parameter: str) -> Function:
    def call(original: Function, *args: Any, **kwargs: Any) -> Any:
        bound = arguments_of(original, args, kwargs)
        bound.apply_defaults()
        bound.arguments[parameter] = mapped(bound.arguments[parameter])
        return original(*bound.args, **bound.kwargs)

    return call


def _autocast(original: Function, self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    default = torch.float16 if is_card(device_type) else None  # That of the CPU is bfloat16.
    original(self, mapped(device_type), dtype or default, *args, **kwargs)


def _load(original: Function, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(file, map_location if str(map_location) == "meta" else "cpu", *args, **kwargs)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__base__)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return cls.__base__(mapped(device))

    def __init__(self, device: Any = "cpu") -> None:
        """`__new__` has made a plain generator."""
