"""Element-wise arithmetic in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, compute_dtype, onnx_rule
from graphsdk.formats.onnx.rules import integers
from graphsdk.ir import Node, Value, dtypes


def _common_dtype(first: Value, second: Value) -> dtypes.DataType:
    return compute_dtype(dtypes.promote(first.type.dtype, second.type.dtype))


def promoted(emitter: Emitter, first: Value, second: Value) -> tuple[str, str]:
    """Return two values in the one dtype that an operation on both computes in."""
    dtype = _common_dtype(first, second)
    return emitter.get(first, dtype), emitter.get(second, dtype)


def arithmetic_operands(emitter: Emitter, node: Node) -> tuple[str, str]:
    """Return the node's inputs x1 and x2 for an Add, Sub, Mul or Div."""
    x1, x2 = node.input("x1"), node.input("x2")
    dtype = _common_dtype(x1, x2)
    return emitter.arithmetic_operand(x1, dtype), emitter.arithmetic_operand(x2, dtype)


@onnx_rule(ops.Add)
def _add(emitter: Emitter, node: Node) -> str:
    return emitter.op("Add", *arithmetic_operands(emitter, node))


@onnx_rule(ops.Sub)
def _subtract(emitter: Emitter, node: Node) -> str:
    return emitter.op("Sub", *arithmetic_operands(emitter, node))


@onnx_rule(ops.Mul)
def _multiply(emitter: Emitter, node: Node) -> str:
    return emitter.op("Mul", *arithmetic_operands(emitter, node))


@onnx_rule(ops.Div, ops.RealDiv)
def _divide(emitter: Emitter, node: Node) -> str:
    dividend, divisor = arithmetic_operands(emitter, node)
    if emitter.dtypes[dividend] in dtypes.FLOATS:
        return emitter.op("Div", dividend, divisor)
    return integers.divide(emitter, dividend, divisor)


@onnx_rule(ops.Pow)
def _power(emitter: Emitter, node: Node) -> str:
    base, exponent = promoted(emitter, node.input("x1"), node.input("x2"))
    if emitter.dtypes[base] in dtypes.FLOATS:
        return emitter.op("Pow", base, exponent)
    return integers.power(emitter, base, node.input("x2"))


def _larger(emitter: Emitter, x1: str, x2: str) -> str:
    if emitter.dtypes[x1] is dtypes.INT64:  # The Max and Min of onnxruntime 1.28 misorder values from 2^31 on.
        return emitter.where(emitter.predicate("Greater", x1, x2), x1, x2)
    return emitter.op("Max", x1, x2)


def _smaller(emitter: Emitter, x1: str, x2: str) -> str:
    if emitter.dtypes[x1] is dtypes.INT64:
        return emitter.where(emitter.predicate("Less", x1, x2), x1, x2)
    return emitter.op("Min", x1, x2)


@onnx_rule(ops.Maximum)
def _maximum(emitter: Emitter, node: Node) -> str:
    return _larger(emitter, *promoted(emitter, node.input("x1"), node.input("x2")))


@onnx_rule(ops.Minimum)
def _minimum(emitter: Emitter, node: Node) -> str:
    return _smaller(emitter, *promoted(emitter, node.input("x1"), node.input("x2")))


@onnx_rule(ops.ClipByValue)
def _clip(emitter: Emitter, node: Node) -> str:
    """ONNX's own Clip takes only scalar bounds, and does not say what it makes of NaN."""
    x, lowest, highest = (emitter.get(value, compute_dtype(node.type.dtype)) for value in node.operands)
    return _smaller(emitter, _larger(emitter, x, lowest), highest)


@onnx_rule(ops.Neg)
def _negate(emitter: Emitter, node: Node) -> str:
    return emitter.op("Neg", emitter.upcast(node.input("x")))


@onnx_rule(ops.Abs)
def _abs(emitter: Emitter, node: Node) -> str:
    return emitter.op("Abs", emitter.upcast(node.input("x")))
