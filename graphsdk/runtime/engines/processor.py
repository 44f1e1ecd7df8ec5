"""Choosing the fastest way to multiply matrices on this processor."""

import functools

import torch

from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.runtime.engines import torch_internals

# Either instruction set makes products in that dtype fast.
_MATRIX_INSTRUCTIONS = {dtypes.BF16: ("avx512_bf16", "amx_bf16"), dtypes.FP16: ("avx512_fp16", "amx_fp16")}


@functools.cache
def slow_matmul_dtypes() -> frozenset[DataType]:
    """Return the half types that this processor has no matrix instructions for. torch is then 20 to 50 times slower."""
    if not torch.backends.mkldnn.is_available():
        return frozenset(dtypes.HALVES)
    capabilities = torch_internals.cpu_capabilities()
    return frozenset(dtype for dtype in dtypes.HALVES if not any(map(capabilities.get, _MATRIX_INSTRUCTIONS[dtype])))


@functools.cache
def prefers_onednn() -> bool:
    """Whether oneDNN multiplies fp32 matrices faster here than torch's default, MKL.

    On AMD processors MKL leaves AVX-512 unused, and is then half as fast as oneDNN. With only AVX2, MKL is faster.
    """
    capabilities = torch_internals.cpu_capabilities()
    is_amd = "AMD" in str(capabilities.get("cpu_name"))
    return bool(torch.backends.mkldnn.is_available() and is_amd and capabilities.get("avx512_f"))
