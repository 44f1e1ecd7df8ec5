import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, OpDef, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.activations import GELU_CUBIC, GELU_FLAT_BEYOND, GELU_LINEAR, GeluGrad
from graphsdk.ops.functions import is_natural, log_of_base
from graphsdk.ops.linalg import activation_of
from graphsdk.runtime.engines.kernels.packed import unpacked
from graphsdk.runtime.engines.kernels.registry import (
    SIGNED_TWIN,
    Kernel,
    Tensor,
    identity,
    kernel,
    with_unsigned,
    working_dtype,
)
from graphsdk.runtime.engines.tensors import TORCH

_GELU_LINEAR = {dtype: torch.tensor(GELU_LINEAR, dtype=dtype) for dtype in (torch.float32, torch.float64)}
_LARGEST_SLOPE = torch.finfo(torch.float32).max


def _gelu_logit(x: Tensor, cubic: float = GELU_CUBIC) -> Tensor:
    return torch.addcmul(_GELU_LINEAR[x.dtype], x, x, value=cubic).mul_(x)


def gelu_tanh(x: Tensor) -> Tensor:
    """For fp32 and double. torch's own loses the negative tail, and on a large tensor takes twice as long."""
    return _gelu_logit(x).sigmoid_().mul_(x)


def gelu_erf(x: Tensor) -> Tensor:
    y = F.gelu(x)
    if math.isfinite(y.sum()):
        return y
    return torch.where(x > GELU_FLAT_BEYOND, x, y)  # torch gives NaN for infinity, and overflows near it.


_UNARY: dict[OpDef, Kernel] = {
    ops.Identity: identity,
    ops.StopGradient: identity,
    ops.ZerosLike: torch.zeros_like,
    ops.LogicalNot: torch.logical_not,
    ops.Neg: torch.neg,
    ops.Abs: torch.abs,
    ops.Relu: torch.relu,
    ops.Sqrt: torch.sqrt,
    ops.Sin: torch.sin,
    ops.Cos: torch.cos,
    ops.Tanh: torch.tanh,
    ops.Sigmoid: torch.sigmoid,
}
_NATURAL: dict[OpDef, Kernel] = {ops.Exp: torch.exp, ops.Log: torch.log}
_WRAPPING: dict[OpDef, Kernel] = {ops.Add: torch.add, ops.Sub: torch.sub, ops.Mul: torch.mul}
_ORDERED: dict[OpDef, Kernel] = {
    ops.Maximum: torch.maximum,
    ops.Minimum: torch.minimum,
    ops.Equal: torch.eq,
    ops.NotEqual: torch.ne,
    ops.Less: torch.lt,
    ops.LessEqual: torch.le,
    ops.Greater: torch.gt,
    ops.GreaterEqual: torch.ge,
    ops.LogicalAnd: torch.logical_and,
    ops.LogicalOr: torch.logical_or,
}


@kernel(*_UNARY)
def unary(node: Node) -> Kernel:
    return identity if node.op.name in ("Abs", "Relu") and node.type.dtype in dtypes.UNSIGNED else _UNARY[node.op]


def _rounded_once(function: Kernel, dtype: DataType) -> Kernel:
    if dtype not in dtypes.HALVES:
        return function
    return lambda *inputs: function(*(x.float() for x in inputs)).to(TORCH[dtype])


@kernel(*_NATURAL)
def exp_or_log(node: Node) -> Kernel:
    if is_natural(node.attrs):
        return _NATURAL[node.op]
    scale, shift, log_base = node.attrs["scale"], node.attrs["shift"], log_of_base(node.attrs)
    if node.op.name == "Exp":
        return _rounded_once(lambda x: torch.exp((x * scale + shift) * log_base), node.type.dtype)
    return _rounded_once(lambda x: torch.log(x * scale + shift) / log_base, node.type.dtype)


@kernel(ops.Rsqrt, ops.Erf)
def inexact_in_halves(node: Node) -> Kernel:
    return _rounded_once(torch.rsqrt if node.op.name == "Rsqrt" else torch.erf, node.type.dtype)


@kernel(ops.Gelu, ops.GeluV2)
def gelu(node: Node) -> Kernel:
    return _rounded_once(gelu_tanh if activation_of(node) == "gelu_tanh" else gelu_erf, node.type.dtype)


@kernel(GeluGrad)
def gelu_grad(node: Node) -> Kernel:
    def run(dy: Tensor, x: Tensor) -> Any:
        # Without the clamps, an overflow far from 0 would meet a zero and give NaN.
        if node.attrs["approximate"] == "none":
            return torch.ops.aten.gelu_backward.default(dy, x.clamp(-GELU_FLAT_BEYOND, GELU_FLAT_BEYOND))
        gate = _gelu_logit(x).sigmoid_()
        slope = _gelu_logit(x, 3 * GELU_CUBIC).clamp_(-_LARGEST_SLOPE, _LARGEST_SLOPE)
        return torch.ops.aten.sigmoid_backward.grad_input(slope, gate, grad_input=slope).add_(gate).mul_(dy)

    return _rounded_once(run, node.type.dtype)


@kernel(ops.Swish)
def swish(node: Node) -> Kernel:
    scale = node.attrs["scale"]
    return F.silu if scale == 1 else _rounded_once(lambda x: x * torch.sigmoid(x * scale), node.type.dtype)


@kernel(ops.Round)
def round_(node: Node) -> Kernel:
    decimals, dtype = node.attrs["decimals"], TORCH[node.type.dtype]

    def to_places(x: Tensor) -> Tensor:
        rounded = torch.round(x.double(), decimals=decimals)
        return torch.where(rounded.isinf(), x, rounded.to(dtype))  # What overflows when scaled is round already.

    if dtype.is_floating_point:
        return to_places if decimals else torch.round
    if decimals >= 0:
        return identity
    unit = 10**-decimals

    def run(x: Tensor) -> Tensor:
        down, rest = torch.div(x.long(), unit, rounding_mode="floor"), x.long() % unit
        return torch.add(down, 2 * rest + down % 2 > unit).mul_(unit).to(dtype)

    return run


@kernel(ops.Cast)
def cast(node: Node) -> Kernel:
    source, dtype = node.operands[0].type.dtype, TORCH[node.type.dtype]
    return (lambda x: unpacked(x, source).to(dtype)) if source in dtypes.BLOCKS else lambda x: x.to(dtype)


def _common(node: Node) -> DataType:
    x1, x2 = node.operands[-2:]
    return dtypes.promote(x1.type.dtype, x2.type.dtype)


def _promoted(node: Node, function: Kernel) -> Kernel:
    """torch has its own rules for mixed operands, in which a scalar's dtype hardly counts; so cast first."""
    if len({value.type.dtype for value in node.operands[-2:]}) == 1:
        return function
    # An int32 that is too large for fp16 still has a right sum with, or ratio to, an fp16.
    common, result = working_dtype(_common(node)), TORCH[node.type.dtype]
    return lambda *inputs: function(*inputs[:-2], inputs[-2].to(common), inputs[-1].to(common)).to(result)


@kernel(*_WRAPPING)
def arithmetic(node: Node) -> Kernel:
    if node.op.name == "Sub" and node.type.dtype is dtypes.BOOL:
        return torch.logical_xor
    return _promoted(node, with_unsigned(_WRAPPING[node.op], _common(node)))


@kernel(*_ORDERED)
def ordered(node: Node) -> Kernel:
    results = node.type.dtype is not dtypes.BOOL
    return _promoted(node, with_unsigned(_ORDERED[node.op], _common(node), ordered=True, results=results))


def _in_numpy(function: np.ufunc) -> Kernel:
    return lambda x1, x2: torch.from_numpy(np.asarray(function(x1.numpy(), x2.numpy())))


@kernel(ops.Div, ops.RealDiv)
def divide(node: Node) -> Kernel:
    common = _common(node)

    def integers(x1: Tensor, x2: Tensor) -> Tensor:
        require(x2.numpy().all() or not x1.numel(), "an integer is divided by zero")
        if common in dtypes.UNSIGNED:
            return _in_numpy(np.floor_divide)(x1, x2)  # type: ignore[no-any-return]
        # The processor traps on the lowest integer divided by -1, which would kill the rank.
        minus_one = x2 == -1
        return torch.where(minus_one, -x1, torch.div(x1, x2.masked_fill(minus_one, 1), rounding_mode="trunc"))

    return _promoted(node, torch.div if common in dtypes.FLOATS else integers)


@kernel(ops.Pow)
def power(node: Node) -> Kernel:
    def signed(x1: Tensor, x2: Tensor) -> Tensor:
        require(not (x2 < 0).any(), "an integer is raised to a negative power; Cast it to a float first")
        return torch.pow(x1, x2)

    common = _common(node)
    return _promoted(
        node, torch.pow if common in dtypes.FLOATS else _in_numpy(np.power) if common in SIGNED_TWIN else signed
    )


def overwriting(node: Node, index: int) -> Kernel:
    """The kernel of an element-wise node that may write into one of its inputs."""
    if node.op in _NATURAL and not is_natural(node.attrs):
        return exp_or_log(node)
    function = {**_UNARY, **_NATURAL, **_WRAPPING, ops.Div: torch.div}[node.op]
    if index == 0:
        return getattr(Tensor, f"{function.__name__}_")  # type: ignore[no-any-return]
    return lambda x1, x2: function(x1, x2, out=x2)


@kernel(ops.Select, ops.SelectV2)
def select(node: Node) -> Kernel:
    return _promoted(node, with_unsigned(torch.where, node.type.dtype))


@kernel(ops.MaskedFill)
def masked_fill(node: Node) -> Kernel:
    return lambda x, mask, value: torch.where(mask, value.to(x.dtype), x)


@kernel(ops.Assign)
def assign(node: Node) -> Kernel:
    return lambda ref, value: value
