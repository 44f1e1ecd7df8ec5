"""What `graphsdk info` tells about an ONNX model, which is what the import makes of it."""

import collections

from graphsdk.formats.onnx.importing.model import import_model
from graphsdk.formats.pbtxt.summary import Summary
from graphsdk.support.files import PathLike


def summarize_onnx(path: PathLike) -> Summary:
    graph = import_model(path)
    weights = {node.attrs["value"] for node in graph.walk() if node.is_constant or node.is_variable}
    return Summary(
        name=graph.name,
        origin="an ONNX model, as graphsdk imports it",
        inputs=[(node.name, str(node.type)) for node in graph.inputs],
        outputs=[(name, str(value.type)) for name, value in zip(graph.output_names, graph.outputs, strict=True)],
        op_counts=collections.Counter(node.op.name for node in graph.walk()),
        weight_bytes=sum(weight.nbytes for weight in weights),
        collectives=[],
        split_weights=[],
        added_nodes=[],
    )
