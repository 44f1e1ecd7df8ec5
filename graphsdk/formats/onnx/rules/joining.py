"""Concatenating and splitting in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, constant_ints, onnx_rule
from graphsdk.ir import Node


@onnx_rule(ops.ConcatV2)
def _concat(emitter: Emitter, node: Node) -> str:
    (axis,) = constant_ints(node.input("concat_dim"))
    return emitter.op("Concat", *map(emitter.get, node.input_list("x")), axis=axis)


@onnx_rule(ops.Split)
def _split(emitter: Emitter, node: Node) -> list[str]:
    (axis,) = constant_ints(node.input("split_dim"))
    return emitter.split_evenly(emitter.movable(node.input("x")), len(node.types), axis)


@onnx_rule(ops.SplitV)
def _split_by_sizes(emitter: Emitter, node: Node) -> list[str]:
    (axis,) = constant_ints(node.input("split_dim"))
    x = emitter.movable(node.input("x"))
    size_splits = node.input("size_splits")
    sizes = emitter.int_vector(size_splits)
    if size_splits.type.ints is None or -1 in size_splits.type.ints:  # A -1 takes what the other parts leave.
        whole_size = emitter.size(x, axis)
        other_sizes = emitter.op("Add", emitter.op("ReduceSum", sizes), emitter.ints(1))
        remaining_size = emitter.op("Sub", whole_size, other_sizes)
        sizes = emitter.where(emitter.predicate("Equal", sizes, emitter.ints(-1)), remaining_size, sizes)
    return emitter.multi_output_op("Split", [x, sizes], [emitter.dtypes[x]] * len(node.types), axis=axis)
