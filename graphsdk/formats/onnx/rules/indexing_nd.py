"""Turning indices into several dimensions into indices into one, in standard ONNX."""

from graphsdk.formats.onnx.emitter import INT64_MAX, Emitter, Unsupported, onnx_rule, shape_of
from graphsdk.ir import Node, dims, dtypes
from graphsdk.ops.indexing_nd import RavelIndices


@onnx_rule(RavelIndices)
def _ravel_indices(emitter: Emitter, node: Node) -> str:
    """An index out of range could land on another element. It gives a position that the gather or scatter refuses."""
    depth = shape_of(node.input("indices"))[-1]
    if not dims.is_static(depth):
        raise Unsupported("the last dimension of indices must have a fixed size")
    indices = emitter.get(node.input("indices"), dtypes.INT64)
    sizes = emitter.int_vector(node.input("sizes"))
    positions = zero = emitter.const(0, dtypes.INT64)
    is_valid = emitter.const(True, dtypes.BOOL)
    for dim in range(int(depth)):
        index, size = (emitter.op("Gather", x, emitter.const(dim, dtypes.INT64), axis=-1) for x in (indices, sizes))
        if node.attrs["allow_negative"]:
            index = emitter.where(emitter.predicate("Less", index, zero), emitter.op("Add", index, size), index)
        is_valid = emitter.op("And", is_valid, emitter.predicate("GreaterOrEqual", index, zero))
        is_valid = emitter.op("And", is_valid, emitter.predicate("Less", index, size))
        positions = emitter.op("Add", emitter.op("Mul", positions, size), index)
    return emitter.where(is_valid, positions, emitter.const(INT64_MAX, dtypes.INT64))
