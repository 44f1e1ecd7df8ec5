"""The operators that make shapes, ranges and filled tensors, in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule
from graphsdk.ir import Node, dtypes
from graphsdk.ops.creation import DivideSize, RequireSize


@onnx_rule(ops.Shape)
def _shape(emitter: Emitter, node: Node) -> str:
    return emitter.shape(emitter.get(node.input("x")))


@onnx_rule(DivideSize)
def _divide_size(emitter: Emitter, node: Node) -> str:
    size = emitter.int_vector(node.input("size"))
    return emitter.op("Squeeze", emitter.op("Div", size, emitter.ints(node.attrs["parts"])))


@onnx_rule(RequireSize)
def _require_size(emitter: Emitter, node: Node) -> str:
    """Only pass the size on, since ONNX has no assertion."""
    return emitter.op("Squeeze", emitter.int_vector(node.input("size")))


@onnx_rule(ops.Range)
def _range(emitter: Emitter, node: Node) -> str:
    start, limit, delta = (
        emitter.op("Squeeze", emitter.int_vector(node.input(port))) for port in ("start", "limit", "delta")
    )
    if node.attrs["is_closed"]:
        limit = emitter.op("Add", limit, emitter.op("Sign", delta))
    numbers = emitter.op("Range", start, limit, delta)
    # onnxruntime turns a Gather by a Range into a Slice, in which negative bounds mean something else.
    # The maximum of one tensor is a copy that it does not see through.
    return emitter.op("Max", numbers)


@onnx_rule(ops.ZerosLike)
def _zeros_like(emitter: Emitter, node: Node) -> str:
    return emitter.full(0, dtypes.INT32, emitter.shape(emitter.get(node.input("x"))))


@onnx_rule(ops.Fill)
def _fill(emitter: Emitter, node: Node) -> str:
    scalar = emitter.op("Squeeze", emitter.movable(node.input("value")))
    return emitter.op("Expand", scalar, emitter.int_vector(node.input("dims")))


@onnx_rule(ops.BroadcastTo)
def _broadcast_to(emitter: Emitter, node: Node) -> str:
    return emitter.op("Expand", emitter.movable(node.input("x")), emitter.int_vector(node.input("shape")))
