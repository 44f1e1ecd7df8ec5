"""Operators on the bits of integers in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule
from graphsdk.formats.onnx.rules.arithmetic import promoted
from graphsdk.ir import Node, dtypes

_WIDTH = 64


@onnx_rule(ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor)
def _same_name_in_onnx(emitter: Emitter, node: Node) -> str:
    return emitter.op(node.op.name, *promoted(emitter, node.input("x1"), node.input("x2")))


@onnx_rule(ops.Invert)
def _invert(emitter: Emitter, node: Node) -> str:
    return emitter.op("BitwiseNot", emitter.upcast(node.input("x")))


def _shift_in_zeros(emitter: Emitter, x: str, node: Node, direction: str) -> str:
    """Shift int64 by the node's x2. ONNX shifts only unsigned integers, and only by less than their width."""
    count = emitter.get(node.input("x2"), dtypes.INT64)
    low_bits = emitter.op("Mod", count, emitter.const(_WIDTH, count))
    shifted = emitter.op(
        "BitShift", emitter.cast(x, dtypes.UINT64), emitter.cast(low_bits, dtypes.UINT64), direction=direction
    )
    is_in_range = emitter.predicate("Equal", count, low_bits)
    return emitter.where(is_in_range, emitter.cast(shifted, dtypes.INT64), emitter.const(0, count))


@onnx_rule(ops.LeftShift)
def _left_shift(emitter: Emitter, node: Node) -> str:
    return _shift_in_zeros(emitter, emitter.cast(emitter.upcast(node.input("x1")), dtypes.INT64), node, "LEFT")


@onnx_rule(ops.RightShift)
def _right_shift(emitter: Emitter, node: Node) -> str:
    """A negative number is inverted before and after the shift, so that ones come in."""
    x = emitter.cast(emitter.upcast(node.input("x1")), dtypes.INT64)
    is_negative = emitter.predicate("Less", x, emitter.const(0, x))

    def inverted_if_negative(bits: str) -> str:
        return emitter.where(is_negative, emitter.op("BitwiseNot", bits), bits)

    return inverted_if_negative(_shift_in_zeros(emitter, inverted_if_negative(x), node, "RIGHT"))
