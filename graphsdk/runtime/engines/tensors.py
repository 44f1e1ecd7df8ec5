"""Converting between numpy's arrays and torch's tensors, without a copy where that is possible."""

from types import SimpleNamespace

import numpy as np
import torch

from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import Array, DataType

# torch's dtype for each of graphsdk's.
TORCH: dict[DataType, torch.dtype] = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()}


def to_tensor(array: Array) -> torch.Tensor:
    """Return the array as a contiguous tensor, so that results do not depend on how a feed lies in memory."""
    # torch takes neither read-only nor unaligned memory, which `carray` rules out. Nor does it take negative strides,
    # which numpy counts as contiguous in a dimension of size 1.
    if array.ndim and min(array.strides) < 0:
        array = array.copy()
    elif not array.flags.carray:
        can_share = array.flags.c_contiguous and array.flags.aligned
        array = _marked_as_writable(array) if can_share else array.copy()
    if array.dtype.kind == "V":  # bfloat16, which numpy itself lacks
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _marked_as_writable(array: Array) -> Array:
    """Return a view of a read-only array that torch accepts. That is safe, as no run writes to a constant or a feed."""
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}  # False stands for "not read-only".
    owner = SimpleNamespace(__array_interface__=interface, kept_alive=array)
    return np.asarray(owner).view(array.dtype)


def to_array(tensor: torch.Tensor) -> Array:
    """Return an array that shares the tensor's memory."""
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtypes.BF16.numpy)
    return tensor.numpy()


def address_of(tensor: torch.Tensor) -> int:
    """Return the address of the buffer behind a tensor, which is the same for all views of that buffer."""
    return tensor.untyped_storage().data_ptr()
