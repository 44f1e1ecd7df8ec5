"""The rules of the operators that work on each element alone."""

from collections.abc import Callable, Mapping
from typing import Any

from graphsdk import ops
from graphsdk.formats.torch.writer.code import Code, call, converted, number_text
from graphsdk.formats.torch.writer.operands import Argument, working_type
from graphsdk.formats.torch.writer.rules.registry import rule
from graphsdk.ir import Node, OpDef, TensorType, dtypes
from graphsdk.ops.activations import GeluGrad
from graphsdk.ops.functions import is_natural, log_of_base

_UNARY: Mapping[OpDef, str] = {
    ops.Relu: "torch.relu({})",
    ops.Sigmoid: "torch.sigmoid({})",
    ops.Tanh: "torch.tanh({})",
    ops.Gelu: 'F.gelu({}, approximate="tanh")',
    ops.Neg: "-{}",
    ops.Abs: "torch.abs({})",
    ops.Invert: "~{}",
    ops.LogicalNot: "torch.logical_not({})",
    ops.IsNan: "torch.isnan({})",
    ops.IsInf: "torch.isinf({})",
    ops.ZerosLike: "torch.zeros_like({})",
    ops.Identity: "{}",
    ops.StopGradient: "{}",
}
# torch has each of these under the operator's name in lower case.
_SAME_NAME = [ops.Expm1, ops.Log1p, ops.Sqrt, ops.Rsqrt, ops.Reciprocal, ops.Erf, ops.Erfc, ops.Floor, ops.Ceil]
_SAME_NAME += [ops.Sin, ops.Cos, ops.Tan, ops.Asin, ops.Acos, ops.Atan]
_SAME_NAME += [ops.Sinh, ops.Cosh, ops.Asinh, ops.Acosh, ops.Atanh]
_INFIX: Mapping[OpDef, str] = {
    ops.Add: "+",
    ops.Mul: "*",
    ops.Equal: "==",
    ops.NotEqual: "!=",
    ops.Less: "<",
    ops.LessEqual: "<=",
    ops.Greater: ">",
    ops.GreaterEqual: ">=",
    ops.BitwiseAnd: "&",
    ops.BitwiseOr: "|",
    ops.BitwiseXor: "^",
    ops.LeftShift: "<<",
    ops.RightShift: ">>",
}
_BINARY: Mapping[OpDef, str] = {
    ops.LogicalAnd: "torch.logical_and",
    ops.LogicalOr: "torch.logical_or",
    ops.Atan2: "torch.atan2",
}


def _promoted(x1: Argument, x2: Argument, y: TensorType, write: Callable[[Argument, Argument], str]) -> str:
    """Write a function of two operands in their common dtype. torch has other rules for mixed ones than graphsdk."""
    if x1.dtype is x2.dtype:
        return write(x1, x2)
    common = working_type(dtypes.promote(x1.dtype, x2.dtype))
    return converted(write(x1.to(common), x2.to(common)), dtypes.BOOL if y.dtype is dtypes.BOOL else common, y.dtype)


def _with_a_number(x1: Argument, x2: Argument) -> tuple[str, str]:
    """Return both operands, at most one of them as a Python number."""
    if x1.dtype is dtypes.BOOL:
        return str(x1), str(x2)
    return (str(x1), x2.scalar_or_tensor) if x2.is_scalar else (x1.scalar_or_tensor, str(x2))


def _infix(x1: Argument, symbol: str, x2: Argument) -> str:
    return f" {symbol} ".join(_with_a_number(x1, x2))


@rule(*_UNARY, *_SAME_NAME)
def unary(x: Argument, node: Node) -> str:
    return _UNARY.get(node.op, f"torch.{node.op.name.lower()}({{}})").format(x)


@rule(*_INFIX)
def infix(x1: Argument, x2: Argument, node: Node, y: TensorType) -> str:
    return _promoted(x1, x2, y, lambda x1, x2: _infix(x1, _INFIX[node.op], x2))


@rule(*_BINARY)
def binary(x1: Argument, x2: Argument, node: Node, y: TensorType) -> str:
    return _promoted(x1, x2, y, lambda x1, x2: call(_BINARY[node.op], x1, x2))


@rule(ops.Cast)
def cast(x: Argument, y: TensorType) -> str:
    return str(x.to(y.dtype))


@rule(ops.Sub)
def sub(x1: Argument, x2: Argument, y: TensorType) -> str:
    return _promoted(x1, x2, y, lambda x1, x2: _infix(x1, "^" if y.dtype is dtypes.BOOL else "-", x2))


def _is_harmless_divisor(x: Argument) -> bool:
    """Whether it is a number by which no integer division overflows."""
    return x.is_scalar and x.constants not in (None, (-1,))


def _integer_quotient(x1: Argument, x2: Argument, rounding: str) -> str:
    if not _is_harmless_divisor(x2):
        return f'operators.divide_integers({x1}, {x2}, "{rounding}")'
    if rounding == "floor":
        return _infix(x1, "//", x2)
    return f'torch.div({x1}, {x2.scalar_or_tensor}, rounding_mode="{rounding}")'


@rule(ops.Div, ops.RealDiv)
def div(x1: Argument, x2: Argument, y: TensorType) -> str:
    if y.dtype in dtypes.FLOATS:  # torch would divide a Python number by multiplying with the reciprocal.
        return _promoted(x1, x2, y, lambda x1, x2: f"{x1} / {x2.scalar_or_tensor}")
    return _promoted(x1, x2, y, lambda x1, x2: _integer_quotient(x1, x2, "trunc"))


def _in_fp32(function: str, x1: Argument, x2: Argument) -> str:
    return converted(call(function, x1.widened, x2.widened), x1.widened.dtype, x1.dtype)


@rule(ops.FloorDiv)
def floor_div(x1: Argument, x2: Argument, y: TensorType) -> str:
    if y.dtype in dtypes.FLOATS:
        return _promoted(x1, x2, y, lambda x1, x2: _in_fp32("torch.floor_divide", x1, x2))
    return _promoted(x1, x2, y, lambda x1, x2: _integer_quotient(x1, x2, "floor"))


def _remainder(function: str, x1: Argument, x2: Argument) -> str:
    if x1.dtype in dtypes.FLOATS:
        return _in_fp32(function, x1, x2)
    if x1.dtype in dtypes.UNSIGNED or _is_harmless_divisor(x2):
        return call(function, x1, x2.scalar_or_tensor)
    return call(function, x1, f"{x2}.masked_fill({x2} == -1, 1)")  # A processor traps on the lowest integer and -1.


@rule(ops.FloorMod)
def floor_mod(x1: Argument, x2: Argument, y: TensorType) -> str:
    return _promoted(x1, x2, y, lambda x1, x2: _remainder("torch.remainder", x1, x2))


@rule(ops.Mod)
def mod(x1: Argument, x2: Argument, y: TensorType) -> str:
    return _promoted(x1, x2, y, lambda x1, x2: _remainder("torch.fmod", x1, x2))


@rule(ops.Pow)
def power(x1: Argument, x2: Argument, y: TensorType, code: Code) -> str:
    if y.dtype not in dtypes.FLOATS and min(x2.constants or [-1]) < 0:  # torch would give 0.
        code.require(f"({x2} >= 0).all()", "an integer is raised to a negative power")
    return _promoted(x1, x2, y, lambda x1, x2: f"torch.pow({x1}, {x2.scalar_or_tensor})")


def _extreme(function: str, bound: str, x1: Argument, x2: Argument) -> str:
    if x2.is_scalar and x1.dtype is not dtypes.BOOL:
        return f"{x1}.clamp({bound}={x2.scalar_or_tensor})"
    return call(function, x1, x2)


@rule(ops.Maximum)
def maximum(x1: Argument, x2: Argument, y: TensorType) -> str:
    return _promoted(x1, x2, y, lambda x1, x2: _extreme("torch.maximum", "min", x1, x2))


@rule(ops.Minimum)
def minimum(x1: Argument, x2: Argument, y: TensorType) -> str:
    return _promoted(x1, x2, y, lambda x1, x2: _extreme("torch.minimum", "max", x1, x2))


@rule(ops.ClipByValue)
def clip(x: Argument, lowest: Argument, highest: Argument, /, y: TensorType) -> str:
    x, lowest, highest = (own.to(y.dtype) for own in (x, lowest, highest))
    if lowest.is_scalar and highest.is_scalar:
        return f"{x}.clamp({lowest.scalar_or_tensor}, {highest.scalar_or_tensor})"
    return f"{x}.clamp({lowest}, {highest})"


@rule(ops.Select, ops.SelectV2)
def select(condition: Argument, x1: Argument, x2: Argument, /, y: TensorType) -> str:
    x1, x2 = x1.to(y.dtype), x2.to(y.dtype)
    return call("torch.where", condition, *_with_a_number(x1, x2))


@rule(ops.MaskedFill)
def masked_fill(x: Argument, mask: Argument, value: Argument) -> str:
    value = value.to(x.dtype)
    if value.is_scalar:
        return f"{x}.masked_fill({mask}, {value.scalar_or_tensor})"
    return f"torch.where({mask}, {value}, {x})"


@rule(ops.Sign)
def sign(x: Argument) -> str:
    if x.dtype in dtypes.FLOATS:  # torch gives 0 for NaN.
        return f"torch.where({x}.isnan(), {x}, {x}.sign())"
    return f"{x}.sign()"


@rule(ops.Round)
def round_(x: Argument, decimals: int) -> str:
    is_float = x.dtype in dtypes.FLOATS
    if decimals < 0 or (is_float and decimals > 0):
        return f"operators.round_to({x}, {decimals})"
    return f"torch.round({x})" if is_float else str(x)


def _scaled_and_shifted(x: Argument, attrs: Mapping[str, Any]) -> str:
    return f"{x.widened} * {number_text(attrs['scale'])} + {number_text(attrs['shift'])}"


@rule(ops.Exp)
def exp(x: Argument, attrs: Mapping[str, Any]) -> str:
    if is_natural(attrs):
        return f"torch.exp({x})"
    result = f"torch.exp(({_scaled_and_shifted(x, attrs)}) * {number_text(log_of_base(attrs))})"
    return converted(result, x.widened.dtype, x.dtype)


@rule(ops.Log)
def log(x: Argument, attrs: Mapping[str, Any]) -> str:
    if is_natural(attrs):
        return f"torch.log({x})"
    result = f"torch.log({_scaled_and_shifted(x, attrs)}) / {number_text(log_of_base(attrs))}"
    return converted(result, x.widened.dtype, x.dtype)


@rule(ops.LeakyRelu)
def leaky_relu(x: Argument, negative_slope: float) -> str:
    return f"F.leaky_relu({x}, {number_text(negative_slope)})"


@rule(ops.Swish)
def swish(x: Argument, scale: float) -> str:
    if scale == 1:
        return f"F.silu({x})"
    return converted(f"{x.widened} * torch.sigmoid({x.widened} * {number_text(scale)})", x.widened.dtype, x.dtype)


@rule(ops.GeluV2)
def gelu(x: Argument, approximate: str) -> str:
    return f"F.gelu({x})" if approximate == "none" else f'F.gelu({x}, approximate="tanh")'


@rule(GeluGrad)
def gelu_grad(output_grad: Argument, x: Argument, approximate: str) -> str:
    return f'torch.ops.aten.gelu_backward({output_grad}, {x}, approximate="{approximate}")'
