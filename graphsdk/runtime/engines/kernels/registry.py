"""How kernels are registered, and what they share.

A kernel is made once for each node, whose shapes and static inputs are all known by then. It is called
with the node's other inputs (None for an absent one), returns a tensor or a tuple of them, and never
writes to an input.
"""

from collections.abc import Callable
from typing import Any

import torch

from graphsdk.errors import RuleError
from graphsdk.ir import Node, OpTable, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.runtime.engines.tensors import TORCH

Tensor = torch.Tensor
Kernel = Callable[..., Any]
KernelMaker = Callable[[Node], Kernel]

KERNELS: OpTable[KernelMaker] = OpTable("kernel")
kernel = KERNELS.register
IN_PLACE_KERNELS: OpTable[KernelMaker] = OpTable("kernel that overwrites the state that it updates")
FIRST_OUTPUT_KERNELS: OpTable[KernelMaker] = OpTable("kernel that gives None for all outputs but the first")

# torch stores these, but has next to no arithmetic for them.
SIGNED_TWIN = {dtypes.UINT16: torch.int16, dtypes.UINT32: torch.int32, dtypes.UINT64: torch.int64}


def identity(x: Tensor) -> Tensor:
    return x


def working_dtype(dtype: DataType) -> torch.dtype:
    """What to compute in, so that a half type is rounded only once."""
    return torch.float32 if dtype in dtypes.HALVES else TORCH[dtype]


def with_unsigned(function: Kernel, dtype: DataType, *, ordered: bool = False, results: int = 1) -> Kernel:
    """Make a function work on a wide unsigned dtype too, through the signed one with the same bits.

    That suits moves and wrapping arithmetic as it is. For what is `ordered`, flipping the top bit maps one
    order onto the other. The first `results` outputs are turned back.
    """
    if dtype not in SIGNED_TWIN:
        return function
    unsigned, signed = TORCH[dtype], SIGNED_TWIN[dtype]
    top = torch.iinfo(signed).min if ordered else 0

    def run(*inputs: Tensor) -> Any:
        outputs = function(*(x.view(signed) ^ top if x is not None and x.dtype is unsigned else x for x in inputs))
        if isinstance(outputs, Tensor):
            return (outputs ^ top).view(unsigned) if results else outputs
        return tuple((y ^ top).view(unsigned) if at < results else y for at, y in enumerate(outputs))

    return run


def checked_indices(indices: Tensor, size: int, name: str, *, negative: bool, remedy: str = "") -> Tensor:
    """int64 indices from 0 to size - 1."""
    indices = indices.long()
    if not indices.numel():
        return indices
    low, high = map(int, torch.aminmax(indices))
    lowest = -size if negative else 0
    if low < lowest or high >= size:
        hint = remedy if -size <= low < lowest else ""
        raise RuleError(f"{name} holds {low if low < lowest else high}, outside the range {lowest} to {size - 1}{hint}")
    return indices if low >= 0 else torch.where(indices < 0, indices + size, indices)
