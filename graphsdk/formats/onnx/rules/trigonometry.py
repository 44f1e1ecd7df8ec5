"""Trigonometric and hyperbolic functions in standard ONNX."""

import math

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule
from graphsdk.formats.onnx.rules.arithmetic import promoted
from graphsdk.ir import Node


@onnx_rule(ops.Sin, ops.Cos, ops.Tan, ops.Asin, ops.Acos, ops.Atan, ops.Sinh, ops.Cosh, ops.Asinh, ops.Acosh, ops.Atanh)
def _same_name_in_onnx(emitter: Emitter, node: Node) -> str:
    return emitter.op(node.op.name, emitter.upcast(node.input("x")))


def _has_sign_bit(emitter: Emitter, x: str) -> str:
    """Return whether x is negative or -0, whose reciprocal is negative."""
    return emitter.predicate("Less", emitter.op("Add", x, emitter.op("Reciprocal", x)), emitter.const(0, x))


@onnx_rule(ops.Atan2)
def _atan2(emitter: Emitter, node: Node) -> str:
    """Find the angle in the first quadrant, and mirror it by the signs."""
    y, x = promoted(emitter, node.input("x1"), node.input("x2"))
    height, width = emitter.op("Abs", y), emitter.op("Abs", x)
    # Two zeros have the slope 0 and two infinities the slope 1, where a division would give NaN.
    slope_if_equal = emitter.op("Sign", height)
    slope = emitter.where(emitter.predicate("Equal", height, width), slope_if_equal, emitter.op("Div", height, width))
    angle = emitter.op("Atan", slope)
    angle = emitter.where(_has_sign_bit(emitter, x), emitter.op("Sub", emitter.const(math.pi, x), angle), angle)
    return emitter.op("Mul", angle, emitter.where(_has_sign_bit(emitter, y), emitter.const(-1, y), emitter.const(1, y)))
