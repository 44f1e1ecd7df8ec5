"""The dtypes that kernels compute in, and wrappers that convert a kernel's inputs and results."""

from typing import Any

import torch

from graphsdk.ir import Node, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor
from graphsdk.runtime.engines.tensors import TORCH

# torch stores these unsigned dtypes, but has almost no arithmetic for them. Each has a signed dtype of its size.
SIGNED_OF_SAME_SIZE = {dtypes.UINT16: torch.int16, dtypes.UINT32: torch.int32, dtypes.UINT64: torch.int64}


def working_dtype(dtype: DataType) -> torch.dtype:
    """Return the dtype to compute in. For a half type that is fp32, so that the result is rounded only once."""
    return torch.float32 if dtype in dtypes.HALVES else TORCH[dtype]


def without_repeats(x: Tensor) -> Tensor:
    """Undo a broadcast: return a view of x with size 1 in each dimension along which its memory is only repeated."""
    if 0 not in x.stride():
        return x
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


def with_halves_in_fp32(function: Kernel, dtype: DataType) -> Kernel:
    """Make a function of several steps compute a half type in fp32, so that its result is rounded only once."""
    if dtype not in dtypes.HALVES:
        return function
    return lambda *inputs: function(*(x.float() for x in inputs)).to(TORCH[dtype])


def with_unsigned(function: Kernel, dtype: DataType, *, compares: bool = False, returns_dtype: bool = True) -> Kernel:
    """Make a function work on uint16, uint32 and uint64 too, by viewing their bits as signed integers.

    Args:
        function: The kernel for the other dtypes. Moving elements and wrapping arithmetic give the right bits as is.
        dtype: The dtype of the node's operands.
        compares: Whether the function compares elements. The top bit is then flipped before and after it, which maps
            the order of unsigned integers onto that of signed ones.
        returns_dtype: Whether the first output has the operands' dtype, and so must be converted back.
    """
    if dtype not in SIGNED_OF_SAME_SIZE:
        return function
    unsigned = TORCH[dtype]
    signed = SIGNED_OF_SAME_SIZE[dtype]
    flipped_bits = torch.iinfo(signed).min if compares else 0

    def run(*inputs: Tensor) -> Any:
        as_signed = (x.view(signed) ^ flipped_bits if x is not None and x.dtype is unsigned else x for x in inputs)
        outputs = function(*as_signed)
        if not returns_dtype:
            return outputs
        if isinstance(outputs, Tensor):
            return (outputs ^ flipped_bits).view(unsigned)
        first, *others = outputs
        return (first ^ flipped_bits).view(unsigned), *others

    return run


def promoted_dtype(node: Node) -> DataType:
    """Return the dtype that the inputs x1 and x2 are promoted to."""
    return dtypes.promote(node.input("x1").type.dtype, node.input("x2").type.dtype)


def with_promotion(function: Kernel, node: Node, ports: tuple[str, str] = ("x1", "x2")) -> Kernel:
    """Make a function cast its last two inputs, which are those at `ports`, to one dtype first.

    torch has other rules for mixed operands than graphsdk has; there, the dtype of a scalar hardly counts.
    """
    first_dtype, second_dtype = (node.input(port).type.dtype for port in ports)
    if first_dtype is second_dtype:
        return function
    # Half types compute in fp32: an int32 that is too large for fp16 can still have a sum or a ratio that fits.
    common = working_dtype(dtypes.promote(first_dtype, second_dtype))
    result_dtype = TORCH[node.type.dtype]
    return lambda *inputs: function(*inputs[:-2], inputs[-2].to(common), inputs[-1].to(common)).to(result_dtype)
