"""If in standard ONNX."""

from collections.abc import Sequence

import onnx

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule, rank_of
from graphsdk.ir import Graph, Node, dtypes
from graphsdk.ops.control import branches


@onnx_rule(ops.If)
def _if(emitter: Emitter, node: Node) -> list[str]:
    cond = node.input("cond")
    condition = emitter.get(cond)
    if rank_of(cond) > 0:  # Any tensor but a scalar is true if it has elements.
        condition = emitter.op("Size", condition, dtype=dtypes.INT64)
    condition = emitter.cast(condition, dtypes.BOOL)
    arguments = [emitter.get(value) for value in node.input_list("input")]
    graphs = {name: _branch(emitter, name, branch, arguments) for name, branch in branches(node).items()}
    return emitter.multi_output_op("If", [condition], [type.dtype for type in node.types], **graphs)


def _branch(emitter: Emitter, name: str, branch: Graph, arguments: Sequence[str]) -> onnx.GraphProto:
    """Return a branch as an ONNX graph. That has no inputs, and reads the arguments from the graph around it."""
    outer_nodes = emitter.nodes
    emitter.nodes = []
    for input_node, argument in zip(branch.inputs, arguments, strict=False):
        emitter.bind(input_node.outputs[0], argument)
    for node in branch.nodes:
        if not node.is_input:
            emitter.translate(node)
    outputs = [
        onnx.helper.make_tensor_value_info(result, dtypes.onnx_number(emitter.dtypes[result]), shape=None)
        for result in emitter.as_outputs([emitter.get(value) for value in branch.outputs])
    ]
    graph = onnx.helper.make_graph(emitter.nodes, name, inputs=[], outputs=outputs)
    emitter.nodes = outer_nodes
    return graph
