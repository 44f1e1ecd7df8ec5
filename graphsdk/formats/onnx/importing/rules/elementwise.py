"""Arithmetic, logic, casts and activations."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

from graphsdk import ops
from graphsdk.builder import node_of, value_of
from graphsdk.errors import require
from graphsdk.formats.onnx.importing.registry import OnnxCall, import_rule
from graphsdk.formats.onnx.importing.rules.common import as_scalar, constant
from graphsdk.formats.onnx.importing.tensors import to_dtype
from graphsdk.formats.onnx.importing.values import Folded, Imported
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, scalar_like, shape_of

_SAME_NAMES = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh BitwiseAnd BitwiseOr BitwiseXor Ceil Cos Cosh Div Equal Erf Exp Expm1 Floor
    Greater Less Log1p Mish Mul Neg Reciprocal Round Sigmoid Sign Sin Sinh Softplus Sqrt Sub Tan Tanh
"""
# graphsdk's operator for each of ONNX's that has the same inputs and no attribute.
_COUNTERPARTS = {name: name for name in _SAME_NAMES.split()} | {
    "And": "LogicalAnd",
    "BitwiseNot": "Invert",
    "GreaterOrEqual": "GreaterEqual",
    "IsNaN": "IsNan",
    "LessOrEqual": "LessEqual",
    "Not": "LogicalNot",
    "Or": "LogicalOr",
    "Where": "SelectV2",
    "Xor": "NotEqual",
}


@import_rule(*_COUNTERPARTS)
def _counterpart(*inputs: Tensor, call: OnnxCall) -> Tensor:
    operator: Callable[..., Tensor] = getattr(ops, _COUNTERPARTS[call.op_type])
    return operator(*(_as_number_if_possible(x, inputs, call) for x in inputs))


def _as_number_if_possible(x: Tensor, operands: Sequence[Tensor], call: OnnxCall) -> Tensor:
    """Exporters write some numbers as vectors of one element, which graphsdk would take for weights to train."""
    is_literal = x.shape == (1,) and x.data_type in dtypes.FLOATS and value_of(x) in call.target.literals
    if is_literal and any(other.shape and not node_of(other).is_constant for other in operands):
        return as_scalar(x)
    return x


@import_rule("Identity", keeps_folded=True)
def _identity(x: Imported, *, call: OnnxCall) -> Imported:
    """torch stores equal parameters once, and makes the others with Identity. Each vector gets its own name back.

    Otherwise two layers whose biases happen to be equal could only be split alike. Equal matrices are tied weights.
    """
    if isinstance(x, Folded):
        return Folded(x.dtype, x.array, call.outputs[0]) if x.is_weight and x.array.ndim == 1 else x
    if node_of(x).is_constant and len(x.shape or ()) == 1:
        return call.target.constant(node_of(x).attrs["value"], call.outputs[0])
    return x


@import_rule("Dropout")
def _dropout(
    x: Tensor, rate: Tensor | None = None, training_mode: Tensor | None = None, *, ratio: float = 0, seed: int = 0
) -> list[Tensor]:
    """Outside training it drops nothing, whatever the ratio and the seed are."""
    if training_mode is not None:
        require(not constant(training_mode, "training_mode").any(), "training_mode must be false")
    return [x, ops.Fill(ops.Shape(x), True)]


# `saturate` and `round_mode` act only on the 8-bit floats, which are refused.


@import_rule("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return as_dtype(x, to_dtype(to))


@import_rule("CastLike")
def _cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return as_dtype(x, like.data_type)


@import_rule("Pow")
def _pow(x: Tensor, exponent: Tensor) -> Tensor:
    if x.data_type in dtypes.INTEGERS and exponent.data_type in dtypes.FLOATS:
        return as_dtype(as_dtype(x, dtypes.FP64) ** exponent, x.data_type)
    if exponent.data_type in dtypes.INTEGERS and x.data_type in dtypes.INTEGERS:
        exponent = as_dtype(exponent, x.data_type)
    elif exponent.data_type in dtypes.INTEGERS:  # A half type cannot tell a large odd power from an even one.
        return as_dtype(at_least_fp32(x) ** exponent, x.data_type)
    return as_dtype(x**exponent, x.data_type)


@import_rule("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: Literal[0, 1]) -> Tensor:
    return ops.Mod(a, b) if fmod else ops.FloorMod(a, b)


@import_rule("BitShift")
def _bit_shift(x: Tensor, amount: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return ops.LeftShift(x, amount) if direction == "LEFT" else ops.RightShift(x, amount)


@import_rule("Max")
def _max(*inputs: Tensor) -> Tensor:
    return functools.reduce(ops.Maximum, inputs)


@import_rule("Min")
def _min(*inputs: Tensor) -> Tensor:
    return functools.reduce(ops.Minimum, inputs)


@import_rule("Sum")
def _sum(*inputs: Tensor) -> Tensor:
    return functools.reduce(ops.Add, inputs)


@import_rule("Mean")
def _mean(*inputs: Tensor) -> Tensor:
    return as_dtype(_sum(*map(at_least_fp32, inputs)) / len(inputs), inputs[0].data_type)


@import_rule("Clip")
def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is not None:
        x = ops.Maximum(x, low)
    return x if high is None else ops.Minimum(x, high)


@import_rule("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    if detect_negative and detect_positive:
        return ops.IsInf(x)
    if detect_negative or detect_positive:
        return ops.Equal(x, float("inf" if detect_positive else "-inf"))
    return ops.Fill(shape_of(x), ops.Equal(scalar_like(x, 0), 1))


@import_rule("Relu")
def _relu(x: Tensor) -> Tensor:
    return ops.Relu(x) if x.data_type in dtypes.FLOATS else ops.Maximum(x, 0)


@import_rule("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return ops.LeakyRelu(x, negative_slope=alpha)


@import_rule("PRelu")
def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    return ops.SelectV2(x < 0, x * slope, x)


@import_rule("Elu")
def _elu(x: Tensor, *, alpha: float) -> Tensor:
    return ops.Elu(x, alpha=alpha)


@import_rule("Selu")
def _selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return ops.Elu(x, alpha=alpha, scale=gamma)


@import_rule("Gelu")
def _gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return ops.GeluV2(x, approximate=approximate)


@import_rule("Swish")
def _swish(x: Tensor, *, alpha: float) -> Tensor:
    return ops.Swish(x, scale=alpha)
