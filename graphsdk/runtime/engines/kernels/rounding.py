"""The kernels of rounding, and of division with a remainder."""

from typing import Any

import numpy as np
import torch

from graphsdk import ops
from graphsdk.formats.torch.standalone import operators
from graphsdk.ir import Node, dtypes
from graphsdk.runtime.engines.kernels.arithmetic import check_divisor, in_numpy
from graphsdk.runtime.engines.kernels.conversions import with_halves_in_fp32, with_promotion
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, identity, kernel

_LARGEST_QUOTIENT_FOR_TORCH = 1e30


@kernel(ops.Round)
def round_(node: Node) -> Kernel:
    decimals = node.attrs["decimals"]
    is_float = node.type.dtype in dtypes.FLOATS
    if decimals < 0 or (is_float and decimals > 0):
        return lambda x: operators.round_to(x, decimals)
    return torch.round if is_float else identity


@kernel(ops.Floor)
def floor(node: Node) -> Kernel:
    return torch.floor if node.type.dtype in dtypes.FLOATS else identity


@kernel(ops.Ceil)
def ceil(node: Node) -> Kernel:
    return torch.ceil if node.type.dtype in dtypes.FLOATS else identity


def _with_remainder(node: Node, torch_function: Kernel, numpy_function: np.ufunc) -> Kernel:
    """Return the kernel of a division with a remainder.

    torch is faster on floats, but its remainder is NaN where the quotient overflows. On integers numpy is faster, and
    takes the lowest one divided by -1, on which torch would kill the rank.
    """

    def divide_in_numpy(x1: Tensor, x2: Tensor) -> Any:
        with np.errstate(all="ignore"):
            return in_numpy(numpy_function)(x1, x2)

    def divide_floats(x1: Tensor, x2: Tensor) -> Any:
        quotients = torch.div(x1, x2).abs_()
        are_moderate = not quotients.numel() or quotients.max() < _LARGEST_QUOTIENT_FOR_TORCH
        return torch_function(x1, x2) if are_moderate else divide_in_numpy(x1, x2)

    def divide_integers(x1: Tensor, x2: Tensor) -> Any:
        check_divisor(x1, x2)
        return divide_in_numpy(x1, x2)

    dtype = node.type.dtype
    return with_promotion(
        with_halves_in_fp32(divide_floats, dtype) if dtype in dtypes.FLOATS else divide_integers, node
    )


@kernel(ops.FloorDiv)
def floor_div(node: Node) -> Kernel:
    return _with_remainder(node, torch.floor_divide, np.floor_divide)


@kernel(ops.FloorMod)
def floor_mod(node: Node) -> Kernel:
    return _with_remainder(node, torch.remainder, np.remainder)


@kernel(ops.Mod)
def mod(node: Node) -> Kernel:
    return _with_remainder(node, torch.fmod, np.fmod)
