"""Turning arrays into the tensors that a model's inputs take, and its outputs into arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsdk.errors import FeedError, suggestion
from graphsdk.formats.torch.standalone.manifest import InputSpec
from graphsdk.formats.torch.standalone.npz_files import Array
from graphsdk.formats.torch.standalone.weights import type_text


def bind_inputs(inputs: Sequence[InputSpec], feed: Mapping[str, Any], device: torch.device) -> list[Tensor]:
    """Return the feed as tensors on the device, in the inputs' order and dtypes."""
    names = [spec.name for spec in inputs]
    problems = [f"there is no input {name!r}{suggestion(name, names)}" for name in feed if name not in names]
    problems += [f"the input {name!r} is not fed" for name in names if name not in feed]
    if problems:
        raise FeedError(f"{'; '.join(problems)}. The model takes: {', '.join(names) or 'nothing'}")

    named_sizes: dict[str, int] = {}
    tensors = []
    for spec in inputs:
        try:
            tensor = _converted(feed[spec.name], getattr(torch, spec.dtype))
            _check_shape(spec, tensor.shape, named_sizes)
        except FeedError as error:
            wanted = type_text(spec.dtype, ["..."] if spec.shape is None else spec.shape)
            raise FeedError(f"the input {spec.name!r} is {wanted}, but {error}") from None
        tensors.append(tensor.to(device))
    return tensors


def to_numpy(tensor: Tensor) -> Array:
    """Return a tensor as an array. numpy has no bfloat16, so that becomes float32."""
    on_host = tensor.cpu()
    return (on_host.float() if on_host.dtype is torch.bfloat16 else on_host).numpy()


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        array = np.array(value, order="C")
        if array.dtype.kind == "V" and array.dtype.itemsize == 2:  # bfloat16
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError):
        raise FeedError("its feed is not an array of numbers that torch can hold") from None


def _kind(dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return "float"
    if dtype.is_complex:
        return "complex"
    return "bool" if dtype is torch.bool else "integer"


def _converted(value: Any, dtype: torch.dtype) -> Tensor:
    """Convert within a kind of dtype, or from Python's ints to floats. Only rounding may change a value."""
    tensor = _as_tensor(value)
    if tensor.dtype is dtype:
        return tensor
    is_python_int = isinstance(value, int | list | tuple) and _kind(tensor.dtype) == "integer"
    if _kind(tensor.dtype) != _kind(dtype) and not (is_python_int and dtype.is_floating_point):
        raise FeedError(f"its feed is {type_text(tensor.dtype, tensor.shape)}, another kind of dtype; convert it")
    converted = tensor.to(dtype)
    before, after = to_numpy(tensor), to_numpy(converted)
    lost = np.isfinite(before) & ~np.isfinite(after) if dtype.is_floating_point else before != after
    if lost.any():
        raise FeedError(f"the value {before[lost].flat[0]} does not fit that")
    return converted


def _check_shape(spec: InputSpec, shape: Sequence[int], named_sizes: dict[str, int]) -> None:
    if spec.shape is None:
        return
    pairs = list(zip(spec.shape, shape, strict=False))
    has_other_size = any(isinstance(wanted, int) and wanted not in (-1, size) for wanted, size in pairs)
    if len(shape) != len(spec.shape) or has_other_size:
        raise FeedError(f"its feed has the shape {list(shape)}")
    for name, size in pairs:
        if isinstance(name, str) and named_sizes.setdefault(name, size) != size:
            raise FeedError(f"its feed makes {name} {size}, where it was {named_sizes[name]} before")
