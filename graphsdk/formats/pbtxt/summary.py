"""What `graphsdk info` tells about a file. It comes from the ONNX model, so that dumps that cannot load work too."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx

from graphsdk.analysis.dumped_calls import DumpedCall
from graphsdk.formats import schema
from graphsdk.formats.pbtxt import model_text, reader
from graphsdk.formats.pbtxt.ge.calls import communication_of
from graphsdk.formats.pbtxt.ge.files import DumpFile, is_dump
from graphsdk.formats.pbtxt.ge.graphs import Dump
from graphsdk.formats.pbtxt.ge.nodes import Descriptor, DumpEdge
from graphsdk.ir import REGISTRY, Graph, dims, dtypes
from graphsdk.support.files import PathLike

_COLLECTIVE_ATTRIBUTES = ("group", "reduction", "root_rank", "dest_rank", "src_rank", "sr_tag")
_UNKNOWN_TYPE = "?"
# The types of nodes in GE's own dumps.
_GE_INPUTS = ("Data", "RefData")
_GE_OUTPUTS = ("NetOutput",)


class CollectiveRow(NamedTuple):
    name: str
    op: str
    type: str
    attributes: Mapping[str, str | int]  # the main ones
    stream: int | None = None
    subgraph: str | None = None


@dataclasses.dataclass(kw_only=True)
class Summary:
    """The contents of a graph file. Each list holds the rows of a table, which start with a name and a type."""

    name: str
    origin: str  # who wrote the file, and whether it can run
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]
    op_counts: collections.Counter[str]
    weight_bytes: int
    collectives: list[CollectiveRow]
    # These two are empty for a file that cannot be loaded.
    split_weights: list[tuple[str, str, str]]  # The last column has the placement.
    added_nodes: list[tuple[str, int]]  # Each row has a transform, and the number of nodes that it added.


def summarize(path: PathLike) -> Summary:
    """Read a graph file, or a dump by GE. A file that `load` finds damaged is refused here too."""
    if is_dump(path):
        return summarize_dump(Dump.read(DumpFile.at(path)))
    model = model_text.read_model(path)
    if reader.is_from_ge(model):  # It has come through a pipe.
        return summarize_dump(Dump(model, DumpFile.at(path)))

    graph = None
    origin = f"graphsdk format {reader.format_version(model, path)}"
    if reader.has_weights(model):
        graph = reader.to_graph(model, path)
        if graph.missing_weights:
            origin += ", with missing weights; can be sharded and checked but not run"
    else:
        origin += ", without weights; can be viewed but not run"

    protos = list(_with_branches(model.graph))
    nodes = [node for proto in protos for node in proto.node]
    types = {info.name: _type_in_value_info(info) for proto in protos for info in proto.value_info}
    input_names = [node.name for node in model.graph.node if reader.is_input(node)]
    return Summary(
        name=model.graph.name,
        origin=origin,
        inputs=[(name, types.get(f"{name}:0", _UNKNOWN_TYPE)) for name in input_names],
        outputs=[(_output_name(info), types.get(info.name, _UNKNOWN_TYPE)) for info in model.graph.output],
        op_counts=collections.Counter(map(reader.operator_name, nodes)),
        weight_bytes=sum(map(_weight_bytes, nodes)),
        collectives=[_collective_row(node, types) for node in nodes if _is_collective(node)],
        split_weights=_split_weights(graph) if graph else [],
        added_nodes=_added_nodes(graph) if graph else [],
    )


def summarize_dump(dump: Dump) -> Summary:
    root = dump.root
    inputs = [node for node in root.nodes if node.op_type in _GE_INPUTS]
    outputs = [edge for node in root.nodes if node.op_type in _GE_OUTPUTS for edge in node.inputs if edge.producer]
    return Summary(
        name=root.name,
        origin="written by GE; can be viewed but not run",
        inputs=[(node.name, str(dump.edge_type(root, DumpEdge(node.name, "0")))) for node in inputs],
        outputs=[(str(edge), str(dump.edge_type(root, edge))) for edge in outputs],
        op_counts=collections.Counter(node.op_type for node in dump.nodes),
        weight_bytes=sum(node.weight_bytes for node in dump.nodes),
        collectives=[_row_of_call(call) for call in communication_of(dump).calls],
        split_weights=[],
        added_nodes=[],
    )


def _row_of_call(call: DumpedCall) -> CollectiveRow:
    event = call.event
    attributes = {
        "dest_rank" if event.direction == "send" else "src_rank": event.peer,
        "group": event.group or None,
        "reduction": event.reduction,
        "root_rank": event.root,
        "sr_tag": event.tag,
    }
    known = {name: value for name, value in sorted(attributes.items()) if value is not None}
    types = ", ".join(map(str, map(Descriptor, event.dtypes, event.shapes)))
    return CollectiveRow(event.name, event.op, types or _UNKNOWN_TYPE, known, call.stream, call.subgraph)


def _split_weights(graph: Graph) -> list[tuple[str, str, str]]:
    return [(node.name, str(node.type), str(node.placement)) for node in graph.walk() if node.placement]


def _added_nodes(graph: Graph) -> list[tuple[str, int]]:
    counts: collections.Counter[str] = collections.Counter()
    for node in graph.walk():
        if node.provenance.gradient_of is not None:
            counts["the backward pass"] += 1
        elif node.provenance.update_of is not None:
            counts[f"the optimiser {node.provenance.update_of!r}"] += 1
    return list(counts.items())


def _with_branches(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _with_branches(attribute.g)


def _output_name(info: onnx.ValueInfoProto) -> str:
    return reader.properties(info.metadata_props).get(schema.OUTPUT_NAME_KEY, info.name)


def _is_collective(node: onnx.NodeProto) -> bool:
    op = REGISTRY.get(reader.operator_name(node))
    return op is not None and op.traits.collective is not None


def _collective_row(node: onnx.NodeProto, types: Mapping[str, str]) -> CollectiveRow:
    attributes = {
        attribute.name: attribute.s.decode(errors="replace") or attribute.i
        for attribute in node.attribute
        if attribute.name in _COLLECTIVE_ATTRIBUTES
    }
    known_types = (types[edge] for edge in (*node.input, *node.output) if edge in types)
    return CollectiveRow(node.name, reader.operator_name(node), next(known_types, _UNKNOWN_TYPE), attributes)


def _type_in_value_info(info: onnx.ValueInfoProto) -> str:
    tensor = info.type.tensor_type
    dtype = dtypes.BLOCKS_BY_NAME.get(info.doc_string, dtypes.BY_ONNX.get(tensor.elem_type, _UNKNOWN_TYPE))
    shape = list(map(_size_in, tensor.shape.dim)) if tensor.HasField("shape") else None
    return f"{dtype}{dims.show(shape)}"


def _size_in(dim: onnx.TensorShapeProto.Dimension) -> dims.Dim:
    if dim.HasField("dim_param"):
        return dim.dim_param
    return dim.dim_value if dim.HasField("dim_value") else dims.UNKNOWN


def _weight_bytes(node: onnx.NodeProto) -> int:
    value = next((attribute for attribute in node.attribute if attribute.name == "value"), None)
    if value is None:
        return 0
    if value.HasField("tp"):  # a missing weight
        dtype = dtypes.BY_ONNX.get(value.tp.tensor_type.elem_type)
        shape = [dim.dim_value for dim in value.tp.tensor_type.shape.dim]
    else:
        dtype = dtypes.BY_ONNX.get(value.t.data_type)
        shape = list(value.t.dims)
    return 0 if dtype is None else math.prod(shape) * dtype.itemsize
