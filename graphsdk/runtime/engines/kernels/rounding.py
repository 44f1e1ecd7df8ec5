"""The kernels of rounding, and of division with a remainder."""

from typing import Any

import numpy as np
import torch

from graphsdk import ops
from graphsdk.ir import Node, dtypes
from graphsdk.runtime.engines.kernels.arithmetic import check_divisor, in_numpy
from graphsdk.runtime.engines.kernels.conversions import with_halves_in_fp32, with_promotion
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, identity, kernel
from graphsdk.runtime.engines.tensors import TORCH


@kernel(ops.Round)
def round_(node: Node) -> Kernel:
    decimals = node.attrs["decimals"]
    dtype = TORCH[node.type.dtype]

    def round_floats(x: Tensor) -> Tensor:
        rounded = torch.round(x.double(), decimals=decimals)
        # A number that overflows when it is scaled has no digits to round away.
        return torch.where(rounded.isinf(), x, rounded.to(dtype))

    if dtype.is_floating_point:
        return round_floats if decimals else torch.round
    if decimals >= 0:
        return identity
    unit = 10**-decimals

    def round_integers(x: Tensor) -> Tensor:
        quotient = torch.div(x.long(), unit, rounding_mode="floor")
        remainder = x.long() % unit
        rounds_up = 2 * remainder + quotient % 2 > unit  # A tie goes to the even neighbour.
        return torch.add(quotient, rounds_up).mul_(unit).to(dtype)

    return round_integers


@kernel(ops.Floor)
def floor(node: Node) -> Kernel:
    return torch.floor if node.type.dtype in dtypes.FLOATS else identity


@kernel(ops.Ceil)
def ceil(node: Node) -> Kernel:
    return torch.ceil if node.type.dtype in dtypes.FLOATS else identity


def _with_remainder(node: Node, function: np.ufunc) -> Kernel:
    """Return the kernel of a division with a remainder.

    It runs in numpy, because torch's remainder of floats is NaN where their quotient overflows, and the lowest integer
    divided by -1 would kill the rank.
    """
    is_float = node.type.dtype in dtypes.FLOATS
    divide = in_numpy(function)

    def run(x1: Tensor, x2: Tensor) -> Any:
        if not is_float:
            check_divisor(x1, x2)
        with np.errstate(all="ignore"):
            return divide(x1, x2)

    return with_promotion(with_halves_in_fp32(run, node.type.dtype), node)


@kernel(ops.FloorDiv)
def floor_div(node: Node) -> Kernel:
    return _with_remainder(node, np.floor_divide)


@kernel(ops.FloorMod)
def floor_mod(node: Node) -> Kernel:
    return _with_remainder(node, np.remainder)


@kernel(ops.Mod)
def mod(node: Node) -> Kernel:
    return _with_remainder(node, np.fmod)
