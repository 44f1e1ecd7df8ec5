"""The element-wise operators. They give expressions, so a chain of them makes one pass over memory."""

import math
from collections.abc import Callable

from graphsdk import ops
from graphsdk.ir import Node, OpDef, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.activations import GELU_CUBIC, GELU_LINEAR
from graphsdk.ops.functions import is_natural
from graphsdk.ops.linalg import activation_of
from graphsdk.runtime.engines.native.assembler import Assembler
from graphsdk.runtime.engines.native.expressions import COMPUTED_TYPES, FLOAT_TYPES, Expression, constant, load
from graphsdk.runtime.engines.native.rules.registry import has_only_floats, rule
from graphsdk.runtime.engines.native.views import View

_UNARY: dict[OpDef, str] = {
    ops.Neg: "negate",
    ops.Abs: "abs",
    ops.Sqrt: "sqrt",
    ops.Sigmoid: "sigmoid",
    ops.Tanh: "tanh",
    ops.Erfc: "erfc",
    ops.Sin: "sin",
    ops.Cos: "cos",
}
_ARITHMETIC: dict[OpDef, str] = {
    ops.Add: "add",
    ops.Sub: "subtract",
    ops.Mul: "multiply",
    ops.Maximum: "max",
    ops.Minimum: "min",
}
# The core's comparison, whether the operands are swapped, and whether the answer is negated.
_COMPARISONS: dict[OpDef, tuple[str, bool, bool]] = {
    ops.Equal: ("equal", False, False),
    ops.NotEqual: ("equal", False, True),
    ops.Less: ("less", False, False),
    ops.LessEqual: ("less_equal", False, False),
    ops.Greater: ("less", True, False),
    ops.GreaterEqual: ("less_equal", True, False),
}
_LOGIC: dict[OpDef, str] = {ops.LogicalAnd: "min", ops.LogicalOr: "max"}

# By the attribute `activation` of FusedMatMul.
_ACTIVATIONS: dict[str, Callable[[Expression], Expression]] = {
    "relu": lambda x: x.then("max", 0),
    "squared_relu": lambda x: x.then("max", 0) * x.then("max", 0),
    "gelu": lambda x: (x * -math.sqrt(0.5)).then("erfc") * 0.5 * x,
    "gelu_tanh": lambda x: ((x * x * GELU_CUBIC + GELU_LINEAR) * x).then("sigmoid") * x,
}


def activated(x: View, activation: str) -> Expression:
    """Return an activation of a value, which must have been stored because some read it several times."""
    return _ACTIVATIONS[activation](load(x))


def _has_computed_types(node: Node) -> bool:
    return node.type.dtype in COMPUTED_TYPES and all(value.type.dtype in COMPUTED_TYPES for value in node.operands)


def _gives_numbers(node: Node) -> bool:
    return _has_computed_types(node) and node.type.dtype is not dtypes.BOOL


def _operands(asm: Assembler, node: Node) -> list[Expression]:
    return [asm.expression(value, node.type.sizes) for value in node.operands]


def _widened(operand: Expression, dtype: DataType) -> Expression:
    """Return an operand as the stack holds values of `dtype`: as int64, or else as fp32."""
    return operand.cast(dtypes.INT64 if dtype in dtypes.INDICES else dtypes.FP32)


def _binary(operation: str, x1: Expression, x2: Expression, dtype: DataType) -> Expression:
    """Apply an operation of the core to operands that are promoted to `dtype`."""
    x1, x2 = _widened(x1, dtype), _widened(x2, dtype)
    return x1.then(f"int_{operation}" if dtype in dtypes.INDICES else operation, x2, dtype=x1.dtype)


def _can_cast(node: Node) -> bool:
    is_float_to_int = node.input("x").type.dtype in FLOAT_TYPES and node.type.dtype in dtypes.INDICES
    return _has_computed_types(node) and not is_float_to_int


@rule(ops.Cast, when=_can_cast)
def cast(asm: Assembler, node: Node) -> Expression:
    return asm.expression(node.input("x"))


@rule(*_UNARY, when=has_only_floats)
def unary(asm: Assembler, node: Node) -> Expression:
    (x,) = _operands(asm, node)
    return x.then(_UNARY[node.op])


@rule(ops.Exp, when=lambda node: has_only_floats(node) and is_natural(node.attrs))
def exp(asm: Assembler, node: Node) -> Expression:
    return asm.expression(node.input("x")).then("exp")


@rule(ops.Reciprocal, when=has_only_floats)
def reciprocal(asm: Assembler, node: Node) -> Expression:
    return constant(1).then("divide", *_operands(asm, node))


@rule(ops.Rsqrt, when=has_only_floats)
def rsqrt(asm: Assembler, node: Node) -> Expression:
    return constant(1).then("divide", asm.expression(node.input("x")).then("sqrt"))


@rule(ops.Relu, when=has_only_floats)
def relu(asm: Assembler, node: Node) -> Expression:
    return _ACTIVATIONS["relu"](*_operands(asm, node))


@rule(ops.Gelu, ops.GeluV2, when=has_only_floats)
def gelu(asm: Assembler, node: Node) -> Expression:
    return activated(asm.view(node.input("x")), activation_of(node))


@rule(ops.Swish, when=has_only_floats)
def swish(asm: Assembler, node: Node) -> Expression:
    scale: float = node.attrs["scale"]
    if scale == 1:
        return asm.expression(node.input("x")).then("swish")
    x = load(asm.view(node.input("x")))
    return (x * scale).then("sigmoid") * x


@rule(*_ARITHMETIC, when=_gives_numbers)
def arithmetic(asm: Assembler, node: Node) -> Expression:
    x1, x2 = _operands(asm, node)
    return _binary(_ARITHMETIC[node.op], x1, x2, node.type.dtype)


@rule(ops.Div, ops.RealDiv, when=lambda node: _has_computed_types(node) and node.type.dtype in FLOAT_TYPES)
def divide(asm: Assembler, node: Node) -> Expression:
    x1, x2 = _operands(asm, node)
    return _binary("divide", x1, x2, node.type.dtype)


@rule(
    ops.ClipByValue, when=lambda node: _gives_numbers(node) and len({value.type.dtype for value in node.operands}) == 1
)
def clip(asm: Assembler, node: Node) -> Expression:
    x, lowest, highest = _operands(asm, node)
    return _binary("min", _binary("max", x, lowest, node.type.dtype), highest, node.type.dtype)


@rule(*_COMPARISONS, when=_has_computed_types)
def compare(asm: Assembler, node: Node) -> Expression:
    operation, is_swapped, is_negated = _COMPARISONS[node.op]
    x1, x2 = _operands(asm, node)
    if is_swapped:
        x1, x2 = x2, x1
    holds = _binary(operation, x1, x2, dtypes.promote(x1.dtype, x2.dtype))._replace(dtype=dtypes.BOOL)
    return holds.negated_truth() if is_negated else holds


@rule(*_LOGIC, when=_has_computed_types)
def logic(asm: Assembler, node: Node) -> Expression:
    x1, x2 = (operand.cast(dtypes.BOOL) for operand in _operands(asm, node))
    return x1.then(_LOGIC[node.op], x2, dtype=dtypes.BOOL)


@rule(ops.LogicalNot, when=_has_computed_types)
def logical_not(asm: Assembler, node: Node) -> Expression:
    (x,) = _operands(asm, node)
    return x.cast(dtypes.BOOL).negated_truth()


def _select(condition: Expression, then: Expression, otherwise: Expression, dtype: DataType) -> Expression:
    then, otherwise = _widened(then, dtype), _widened(otherwise, dtype)
    return condition.then("int_select" if dtype in dtypes.INDICES else "select", then, otherwise, dtype=then.dtype)


@rule(ops.Select, ops.SelectV2, when=_has_computed_types)
def select(asm: Assembler, node: Node) -> Expression:
    condition, then, otherwise = _operands(asm, node)
    return _select(condition, then, otherwise, node.type.dtype)


def _can_fill(node: Node) -> bool:
    is_float_to_int = node.input("value").type.dtype in FLOAT_TYPES and node.type.dtype in dtypes.INDICES
    return _has_computed_types(node) and not is_float_to_int


@rule(ops.MaskedFill, when=_can_fill)
def masked_fill(asm: Assembler, node: Node) -> Expression:
    x, mask, value = _operands(asm, node)
    return _select(mask, value, x, node.type.dtype)
