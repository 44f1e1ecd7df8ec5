"""The kernels of element-wise arithmetic."""

from typing import Any

import numpy as np
import torch

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.torch.standalone import operators
from graphsdk.ir import Node, dtypes
from graphsdk.runtime.engines.kernels.conversions import (
    SIGNED_OF_SAME_SIZE,
    promoted_dtype,
    with_promotion,
    with_unsigned,
    working_dtype,
)
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, identity, kernel, overwriting_kernel
from graphsdk.runtime.engines.tensors import TORCH


def binary(node: Node, function: Kernel, *, compares: bool = False) -> Kernel:
    """Make a torch function of two tensors work on mixed and on unsigned dtypes."""
    return with_promotion(with_unsigned(function, promoted_dtype(node), compares=compares), node)


def _into_x2(function: Kernel) -> Kernel:
    """Make a torch function of two tensors write its result over the second."""
    return lambda x1, x2: function(x1, x2, out=x2)


def in_numpy(function: np.ufunc) -> Kernel:
    """Return a kernel that applies a numpy function to two tensors."""
    return lambda x1, x2: torch.from_numpy(np.asarray(function(x1.numpy(), x2.numpy())))


@kernel(ops.Add)
def add(node: Node) -> Kernel:
    return binary(node, torch.add)


@overwriting_kernel(ops.Add)
def add_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.add_ if index == 0 else _into_x2(torch.add)


@kernel(ops.Sub)
def sub(node: Node) -> Kernel:
    if node.type.dtype is dtypes.BOOL:
        return torch.logical_xor
    return binary(node, torch.sub)


@overwriting_kernel(ops.Sub)
def sub_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.sub_ if index == 0 else _into_x2(torch.sub)


@kernel(ops.Mul)
def mul(node: Node) -> Kernel:
    return binary(node, torch.mul)


@overwriting_kernel(ops.Mul)
def mul_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.mul_ if index == 0 else _into_x2(torch.mul)


def check_divisor(x1: Tensor, x2: Tensor) -> None:
    """Raise RuleError if the integer division x1 / x2 would divide by zero."""
    require(x2.numpy().all() or not x1.numel(), "an integer is divided by zero")


@kernel(ops.Div, ops.RealDiv)
def div(node: Node) -> Kernel:
    dtype = promoted_dtype(node)

    def divide_integers(x1: Tensor, x2: Tensor) -> Any:
        check_divisor(x1, x2)
        if dtype in dtypes.UNSIGNED:
            return in_numpy(np.floor_divide)(x1, x2)
        return operators.divide_integers(x1, x2, "trunc")

    return with_promotion(torch.div if dtype in dtypes.FLOATS else divide_integers, node)


@overwriting_kernel(ops.Div)
def div_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.div_ if index == 0 else _into_x2(torch.div)


def _integer_power(x1: Tensor, x2: Tensor) -> Tensor:
    require(not (x2 < 0).any(), "an integer is raised to a negative power; Cast it to a float first")
    return torch.pow(x1, x2)


@kernel(ops.Pow)
def power(node: Node) -> Kernel:
    dtype = promoted_dtype(node)
    if dtype in dtypes.FLOATS:
        return with_promotion(torch.pow, node)
    if dtype in SIGNED_OF_SAME_SIZE:
        return with_promotion(in_numpy(np.power), node)
    return with_promotion(_integer_power, node)


@kernel(ops.Maximum)
def maximum(node: Node) -> Kernel:
    return binary(node, torch.maximum, compares=True)


@kernel(ops.Minimum)
def minimum(node: Node) -> Kernel:
    return binary(node, torch.minimum, compares=True)


@kernel(ops.ClipByValue)
def clip_by_value(node: Node) -> Kernel:
    dtype = TORCH[node.type.dtype]
    compute_dtype = working_dtype(node.type.dtype)

    def clip(x: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
        if x.is_floating_point() and lowest.dim() == highest.dim() == 0:  # torch is faster with numbers for bounds.
            return torch.clamp(x, float(lowest), float(highest))
        return torch.clamp(x, lowest, highest)

    run = with_unsigned(clip, node.type.dtype, compares=True)
    return lambda *inputs: run(*(x.to(compute_dtype) for x in inputs)).to(dtype)


@kernel(ops.Neg)
def neg(node: Node) -> Kernel:
    return torch.neg


@overwriting_kernel(ops.Neg)
def neg_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.neg_


@kernel(ops.Abs)
def absolute(node: Node) -> Kernel:
    return identity if node.type.dtype in dtypes.UNSIGNED else torch.abs


@kernel(ops.Sign)
def sign(node: Node) -> Kernel:
    if node.type.dtype in dtypes.FLOATS:  # torch gives 0 for NaN, which a clamp to 0 brings back.
        return lambda x: torch.sign(x).add_(x.clamp(0, 0))
    if node.type.dtype in dtypes.UNSIGNED:
        return lambda x: x.bool().to(x.dtype)
    return torch.sign
