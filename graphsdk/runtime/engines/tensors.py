"""Between numpy and torch, without copies."""

import ctypes
import functools

import numpy as np
import torch

from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import Array, DataType

TORCH: dict[DataType, torch.dtype] = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()}


def to_tensor(array: Array) -> torch.Tensor:
    """A contiguous tensor, so that results do not depend on how a feed lies in memory."""
    # torch takes neither read-only nor unaligned memory, and a reversed dimension of size 1 counts as contiguous.
    if not array.flags.carray or (array.ndim and min(array.strides) < 0):
        array = array.copy()
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtypes.BF16.numpy)
    return tensor.numpy()


def return_free_memory() -> None:
    """Loading weights leaves holes of their size in glibc's heap, which it would keep for good."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def address_of(tensor: torch.Tensor) -> int:
    """The same for all views of one buffer."""
    return tensor.untyped_storage().data_ptr()


@functools.cache
def slow_matmul_dtypes() -> frozenset[DataType]:
    """The half types that this processor has no matrix instructions for, where torch is 20 to 50 times slower."""
    has = torch.cpu.get_capabilities()
    fast = {
        dtypes.BF16: has.get("avx512_bf16") or has.get("amx_bf16"),
        dtypes.FP16: has.get("amx_fp16") or has.get("avx512_fp16"),
    }
    return frozenset(dtype for dtype in dtypes.HALVES if not (fast[dtype] and torch.backends.mkldnn.is_available()))


@functools.cache
def prefers_onednn() -> bool:
    """On AMD processors torch's MKL leaves AVX-512 unused, and is half as fast as oneDNN. With only AVX2 it leads."""
    has = torch.cpu.get_capabilities()
    return bool(torch.backends.mkldnn.is_available() and "AMD" in str(has.get("cpu_name")) and has.get("avx512_f"))
