"""Constants and assignments in standard ONNX. The exporter itself handles inputs and variables."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule
from graphsdk.ir import Node
from graphsdk.ops.state import Const


@onnx_rule(Const)
def _const(emitter: Emitter, node: Node) -> list[str]:
    """Add nothing, since the emitter adds a constant when a rule first reads it."""
    return []


@onnx_rule(ops.Assign)
def _assign(emitter: Emitter, node: Node) -> str:
    return emitter.get(node.input("value"))
