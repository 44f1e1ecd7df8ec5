"""The operators that copy their input, in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule
from graphsdk.ir import Node


@onnx_rule(ops.Identity, ops.StopGradient, ops.Cast)
def _copy(emitter: Emitter, node: Node) -> str:
    """Add no node. The emitter casts the result of every rule to the output's dtype, which is all that a Cast needs."""
    return emitter.get(node.input("x"))
