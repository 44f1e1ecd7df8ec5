import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from graphsdk import dtypes
from graphsdk.dtypes import DataType
from graphsdk.errors import require
from graphsdk.ir import Node
from graphsdk.runtime.kernels.packed import unpacked
from graphsdk.runtime.kernels.registry import (
    SIGNED_TWIN,
    Kernel,
    Tensor,
    identity,
    kernel,
    with_unsigned,
    working_dtype,
)
from graphsdk.runtime.tensors import TORCH

# The tanh form of GELU is x sigmoid(x (a + b x^2)). torch's tanh is so slow that on a large tensor five passes
# with its sigmoid take half the time of its one.
_GELU_A = torch.tensor(2 * math.sqrt(2 / math.pi))
_GELU_B = 0.044715 * float(_GELU_A)
_MIN_SIGMOID_GELU = 1 << 13


def _gelu_gate(x: Tensor) -> Tensor | None:
    if x.dtype is not torch.float32 or x.numel() < _MIN_SIGMOID_GELU:
        return None
    return torch.addcmul(_GELU_A, x, x, value=_GELU_B).mul_(x).sigmoid_()


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh") if (gate := _gelu_gate(x)) is None else gate.mul_(x)


_UNARY: dict[str, Kernel] = {
    "Identity": identity,
    "StopGradient": identity,
    "ZerosLike": torch.zeros_like,
    "LogicalNot": torch.logical_not,
    "Neg": torch.neg,
    "Abs": torch.abs,
    "Relu": torch.relu,
    "Exp": torch.exp,
    "Log": torch.log,
    "Sqrt": torch.sqrt,
    "Sin": torch.sin,
    "Cos": torch.cos,
    "Tanh": torch.tanh,
    "Erf": torch.erf,
    "Sigmoid": torch.sigmoid,
    "Gelu": gelu_tanh,
}
_WRAPPING: dict[str, Kernel] = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul}
_ORDERED: dict[str, Kernel] = {
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Equal": torch.eq,
    "NotEqual": torch.ne,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "Greater": torch.gt,
    "GreaterEqual": torch.ge,
    "LogicalAnd": torch.logical_and,
    "LogicalOr": torch.logical_or,
}


@kernel(*_UNARY)
def unary(node: Node) -> Kernel:
    return identity if node.op.name in ("Abs", "Relu") and node.type.dtype in dtypes.UNSIGNED else _UNARY[node.op.name]


def _rounded_once(function: Kernel, dtype: DataType) -> Kernel:
    if dtype not in dtypes.HALVES:
        return function
    return lambda *inputs: function(*(x.float() for x in inputs)).to(TORCH[dtype])


@kernel("Rsqrt")
def rsqrt(node: Node) -> Kernel:
    return _rounded_once(torch.rsqrt, node.type.dtype)


@kernel("GeluV2")
def gelu(node: Node) -> Kernel:
    return gelu_tanh if node.attrs["approximate"] == "tanh" else F.gelu


@kernel("GeluGrad")
def gelu_grad(node: Node) -> Kernel:
    form = node.attrs["approximate"]

    def run(dy: Tensor, x: Tensor) -> Any:
        if form == "none" or (gate := _gelu_gate(x)) is None:
            return torch.ops.aten.gelu_backward.default(dy, x, approximate=form)
        slope = torch.addcmul(_GELU_A, x, x, value=3 * _GELU_B).mul_(x)
        return torch.ops.aten.sigmoid_backward.grad_input(slope, gate, grad_input=slope).add_(gate).mul_(dy)

    return run


@kernel("Swish")
def swish(node: Node) -> Kernel:
    scale = node.attrs["scale"]
    return F.silu if scale == 1 else _rounded_once(lambda x: x * torch.sigmoid(x * scale), node.type.dtype)


@kernel("Round")
def round_(node: Node) -> Kernel:
    decimals, dtype = node.attrs["decimals"], TORCH[node.type.dtype]
    if dtype.is_floating_point:
        return (lambda x: torch.round(x.double(), decimals=decimals).to(dtype)) if decimals else torch.round
    if decimals >= 0:
        return identity
    unit = 10**-decimals

    def run(x: Tensor) -> Tensor:
        down, rest = torch.div(x.long(), unit, rounding_mode="floor"), x.long() % unit
        return torch.add(down, 2 * rest + down % 2 > unit).mul_(unit).to(dtype)

    return run


@kernel("Cast")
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
    return _promoted(node, with_unsigned(_WRAPPING[node.op.name], _common(node)))


@kernel(*_ORDERED)
def ordered(node: Node) -> Kernel:
    results = node.type.dtype is not dtypes.BOOL
    return _promoted(node, with_unsigned(_ORDERED[node.op.name], _common(node), ordered=True, results=results))


def _in_numpy(function: np.ufunc) -> Kernel:
    return lambda x1, x2: torch.from_numpy(np.asarray(function(x1.numpy(), x2.numpy())))


@kernel("Div", "RealDiv")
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


@kernel("Pow")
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
    function = {**_UNARY, **_WRAPPING, "Div": torch.div}[node.op.name]
    if index == 0:
        return getattr(Tensor, f"{function.__name__}_")  # type: ignore[no-any-return]
    return lambda x1, x2: function(x1, x2, out=x2)


@kernel("Select")
def select(node: Node) -> Kernel:
    return _promoted(node, with_unsigned(torch.where, node.type.dtype))


@kernel("MaskedFill")
def masked_fill(node: Node) -> Kernel:
    return lambda x, mask, value: torch.where(mask, value.to(x.dtype), x)


@kernel("Assign")
def assign(node: Node) -> Kernel:
    return lambda ref, value: value
