"""torch's dtypes and tensors as graphsdk's."""

import numpy as np
import torch

from graphsdk.errors import RuleError
from graphsdk.ir import ArrayWeight, MissingWeight, Weight, dtypes
from graphsdk.ir.dtypes import Array, DataType

_DATA_TYPES = {getattr(torch, name): dtype for name, dtype in dtypes.BY_NAME.items()}


def data_type_of(dtype: torch.dtype) -> DataType:
    if dtype not in _DATA_TYPES:
        raise RuleError(f"graphsdk has no dtype {str(dtype).removeprefix('torch.')}")
    return _DATA_TYPES[dtype]


def is_known_dtype(dtype: torch.dtype) -> bool:
    return dtype in _DATA_TYPES


def array_of(tensor: torch.Tensor) -> Array:
    """Return an array that shares the tensor's memory, unless that is on another device."""
    tensor = tensor.detach().cpu().resolve_neg()
    if tensor.dtype is torch.bfloat16:  # numpy itself lacks it
        return tensor.view(torch.int16).numpy().view(dtypes.BF16.numpy)
    return tensor.numpy()


def borrowed_array_of(tensor: torch.Tensor) -> Array:
    """Return an array in a CPU tensor's memory, for use right away. With `array_of`, it could never be resized."""
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return np.from_dlpack(tensor.view(torch.int16)).view(dtypes.BF16.numpy)
    return np.from_dlpack(tensor)


def tensor_of(array: Array, *, is_copied: bool = True) -> torch.Tensor:
    """Return a tensor with the array's elements."""
    array = np.array(array, order="C", copy=is_copied or None)
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def weight_of(tensor: torch.Tensor, *, is_copied: bool = False) -> Weight:
    """Return a parameter, a buffer or a constant as a weight."""
    dtype = data_type_of(tensor.dtype)
    if tensor.layout is not torch.strided:
        raise RuleError(f"it has the layout {tensor.layout}; make it dense, with to_dense()")
    if tensor.is_meta:
        return MissingWeight(dtype, tuple(tensor.shape))
    try:
        array = array_of(tensor)
    except (RuntimeError, TypeError):
        raise RuleError(f"it is a {type(tensor).__name__}, whose values cannot be read; use a plain tensor") from None
    return ArrayWeight(array.copy() if is_copied else array)
