"""Elementary functions in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule
from graphsdk.ir import Node
from graphsdk.ops.functions import is_natural, log_of_base


@onnx_rule(ops.Sqrt, ops.Sin, ops.Cos, ops.Erf)
def _same_name_in_onnx(emitter: Emitter, node: Node) -> str:
    return emitter.op(node.op.name, emitter.upcast(node.input("x")))


@onnx_rule(ops.Rsqrt)
def _rsqrt(emitter: Emitter, node: Node) -> str:
    return emitter.op("Reciprocal", emitter.op("Sqrt", emitter.upcast(node.input("x"))))


def _scale_and_shift(emitter: Emitter, node: Node, x: str) -> str:
    scaled = emitter.op("Mul", x, emitter.const(node.attrs["scale"], x))
    return emitter.op("Add", scaled, emitter.const(node.attrs["shift"], x))


@onnx_rule(ops.Exp)
def _exp(emitter: Emitter, node: Node) -> str:
    x = emitter.upcast(node.input("x"))
    if is_natural(node.attrs):
        return emitter.op("Exp", x)
    exponent = _scale_and_shift(emitter, node, x)
    log_base = emitter.const(log_of_base(node.attrs), x)
    return emitter.op("Exp", emitter.op("Mul", exponent, log_base))


@onnx_rule(ops.Log)
def _log(emitter: Emitter, node: Node) -> str:
    x = emitter.upcast(node.input("x"))
    if is_natural(node.attrs):
        return emitter.op("Log", x)
    argument = _scale_and_shift(emitter, node, x)
    log_base = emitter.const(log_of_base(node.attrs), x)
    return emitter.op("Div", emitter.op("Log", argument), log_base)
