"""Element-wise operators and products in standard ONNX."""

import math

from graphsdk import ops
from graphsdk.formats.onnx import integers
from graphsdk.formats.onnx.emitter import Emitter, lowers, rank_of, wide
from graphsdk.ir import Node, OpDef, Value, dtypes
from graphsdk.ops import linalg
from graphsdk.ops.activations import GELU_CUBIC, GELU_LINEAR
from graphsdk.ops.functions import is_natural, log_of_base
from graphsdk.ops.linalg import MATMULS, FusedMatMul, activation_of

_TESTS: dict[OpDef, str] = {
    ops.Equal: "Equal",
    ops.NotEqual: "Equal",
    ops.Less: "Less",
    ops.LessEqual: "LessOrEqual",
    ops.Greater: "Greater",
    ops.GreaterEqual: "GreaterOrEqual",
}


def _working_dtype(node: Node) -> dtypes.DataType:
    x1, x2 = node.operands[-2:]
    return wide(dtypes.promote(x1.type.dtype, x2.type.dtype))


def _promoted(e: Emitter, node: Node) -> list[str]:
    return [e.get(value, _working_dtype(node)) for value in node.operands[-2:]]


@lowers(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.RealDiv)
def _arithmetic(e: Emitter, node: Node) -> str:
    kind, dtype = node.op.name.removeprefix("Real"), _working_dtype(node)
    x1, x2 = (e.operand(value, dtype) for value in node.operands)
    if kind == "Div" and dtype not in dtypes.FLOATS:
        return integers.quotient(e, x1, x2)
    return e.op(kind, x1, x2)


@lowers(ops.Pow)
def _power(e: Emitter, node: Node) -> str:
    base, exponent = _promoted(e, node)
    if e.dtypes[base] in dtypes.FLOATS:
        return e.op("Pow", base, exponent)
    return integers.power(e, base, node.operands[1])


@lowers(ops.Maximum, ops.Minimum)
def _extreme(e: Emitter, node: Node) -> str:
    (x1, x2), is_maximum = _promoted(e, node), node.op.name == "Maximum"
    if e.dtypes[x1] is dtypes.INT64:  # The Max and Min of onnxruntime 1.28 misorder values from 2^31 on.
        return e.where(e.test("Greater" if is_maximum else "Less", x1, x2), x1, x2)
    return e.op("Max" if is_maximum else "Min", x1, x2)


@lowers(*_TESTS)
def _comparison(e: Emitter, node: Node) -> str:
    result = e.test(_TESTS[node.op], *_promoted(e, node))
    return e.op("Not", result) if node.op.name == "NotEqual" else result


@lowers(ops.LogicalAnd, ops.LogicalOr, ops.LogicalNot)
def _logical(e: Emitter, node: Node) -> str:
    return e.op(node.op.name.removeprefix("Logical"), *map(e.get, node.operands))


@lowers(ops.Neg, ops.Abs, ops.Sqrt, ops.Sin, ops.Cos, ops.Tanh, ops.Erf)
def _unary(e: Emitter, node: Node) -> str:
    return e.op(node.op.name, e.widened(node.operands[0]))


@lowers(ops.Exp, ops.Log)
def _exp_or_log(e: Emitter, node: Node) -> str:
    x = e.widened(node.operands[0])
    if is_natural(node.attrs):
        return e.op(node.op.name, x)
    argument = e.op("Add", e.op("Mul", x, e.const(node.attrs["scale"], x)), e.const(node.attrs["shift"], x))
    log_base = e.const(log_of_base(node.attrs), x)
    if node.op.name == "Exp":
        return e.op("Exp", e.op("Mul", argument, log_base))
    return e.op("Div", e.op("Log", argument), log_base)


@lowers(ops.Identity, ops.StopGradient, ops.Cast, ops.Assign)
def _same(e: Emitter, node: Node) -> str:
    return e.get(node.operands[-1])


@lowers(ops.Rsqrt)
def _rsqrt(e: Emitter, node: Node) -> str:
    return e.op("Reciprocal", e.op("Sqrt", e.widened(node.operands[0])))


def _one_plus_exp(e: Emitter, x: str) -> str:
    """1 / sigmoid(-x). onnxruntime's own Sigmoid is off by up to 1e-7, which is all of a small result."""
    return e.op("Add", e.op("Exp", x), e.const(1, x))


@lowers(ops.Sigmoid)
def _sigmoid(e: Emitter, node: Node) -> str:
    return e.op("Reciprocal", _one_plus_exp(e, e.op("Neg", e.widened(node.operands[0]))))


@lowers(ops.Swish)
def _swish(e: Emitter, node: Node) -> str:
    x = e.widened(node.operands[0])
    return e.op("Div", x, _one_plus_exp(e, e.op("Mul", x, e.const(-node.attrs["scale"], x))))


def activate(e: Emitter, x: str, activation: str) -> str:
    if activation == "gelu_tanh":
        factor = e.op("Sub", e.op("Mul", e.op("Mul", x, x), e.const(-GELU_CUBIC, x)), e.const(GELU_LINEAR, x))
        return e.op("Div", x, _one_plus_exp(e, e.op("Mul", x, factor)))
    if activation == "gelu":
        return e.op("Gelu", x)
    y = e.op("Relu", x) if e.dtypes[x] in dtypes.FLOATS else e.where(e.test("Less", x, e.const(0, x)), e.const(0, x), x)
    return e.op("Mul", y, y) if activation == "squared_relu" else y


@lowers(ops.Relu, ops.Gelu, ops.GeluV2)
def _activation(e: Emitter, node: Node) -> str:
    return activate(e, e.widened(node.operands[0]), activation_of(node))


@lowers(ops.Round)
def _round(e: Emitter, node: Node) -> str:
    value, decimals = node.operands[0], node.attrs["decimals"]
    if value.type.dtype in dtypes.INDICES:
        return e.get(value) if decimals >= 0 else integers.rounded(e, e.get(value), 10**-decimals)
    if not decimals:
        return e.op("Round", e.widened(value))
    there, back = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    x, unit = e.get(value, dtypes.FP64), e.const(10 ** abs(decimals), dtypes.FP64)
    scaled = e.op(there, x, unit)
    return e.where(e.test("IsInf", scaled), x, e.op(back, e.op("Round", scaled), unit))


def _may_hold_negative_zero(value: Value) -> bool:
    if value.node.is_constant and value.type.shape == ():
        scalar = float(value.node.attrs["value"].read())
        return scalar == 0 and math.copysign(1, scalar) < 0
    return value.type.dtype in dtypes.FLOATS


def _choose(e: Emitter, condition: str, choices: list[str], values: list[Value]) -> str:
    """A Where that keeps the sign of a zero, which onnxruntime does only for its second choice."""
    if_true, if_false = choices
    if not _may_hold_negative_zero(values[0]):
        return e.where(condition, if_true, if_false)
    opposite = e.op("Xor", condition, e.const(True, condition))  # onnxruntime would fold a Not into the Where.
    if not _may_hold_negative_zero(values[1]):
        return e.where(opposite, if_false, if_true)
    one = e.const(1, if_true)
    return e.op("Mul", e.where(opposite, one, if_true), e.where(condition, one, if_false))


@lowers(ops.Select, ops.SelectV2)
def _select(e: Emitter, node: Node) -> str:
    return _choose(e, e.get(node.operands[0]), _promoted(e, node), node.operands[1:])


@lowers(ops.MaskedFill)
def _masked_fill(e: Emitter, node: Node) -> str:
    x, mask, value = node.operands
    filling = e.cast(e.get(value, x.type.dtype), wide(x.type.dtype))
    return _choose(e, e.get(mask), [filling, e.widened(x)], [value, x])


@lowers(*MATMULS, FusedMatMul)
def _matmul(e: Emitter, node: Node) -> str:
    dtype, flips = wide(node.type.dtype), linalg.transposes(node)
    pairs = zip(node.operands[:2], flips, strict=True)
    y = e.op("MatMul", *(e.swap_last(e.get(x, dtype), rank_of(x)) if flip else e.get(x, dtype) for x, flip in pairs))
    return after_product(e, node, y)


def after_product(e: Emitter, node: Node, y: str) -> str:
    if bias := linalg.bias_of(node):
        y = e.op("Add", y, e.operand(bias, e.dtypes[y]))
    return activate(e, y, node.attrs["activation"]) if "activation" in node.attrs else y
