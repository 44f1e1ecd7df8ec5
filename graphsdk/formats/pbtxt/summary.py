"""What `graphsdk info` tells about a file. It comes from the ONNX model, so that GE's own dumps work too."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import onnx

from graphsdk.formats import schema
from graphsdk.formats.pbtxt import model_text, reader
from graphsdk.ir import REGISTRY, Graph, dims, dtypes
from graphsdk.support.files import PathLike

_COLLECTIVE_ATTRIBUTES = ("group", "reduction", "root_rank", "dest_rank", "src_rank", "sr_tag")
_UNKNOWN_TYPE = "?"

# These are in GE's own dumps, and are no operators of graphsdk.
_GE_SUBGRAPH_HOLDER = "subgraph"
_GE_OUTPUT_NODE = "NetOutput"
_GE_COLLECTIVE_PREFIX = "Hcom"


@dataclasses.dataclass(kw_only=True)
class Summary:
    """The contents of a graph file. Each list holds the rows of a table, which start with a name and a type."""

    name: str
    origin: str  # who wrote the file, and whether it can run
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]
    op_counts: collections.Counter[str]
    weight_bytes: int
    collectives: list[tuple[str, str, str]]  # The last column has the main attributes.
    # These two are empty for a file that cannot be loaded.
    split_weights: list[tuple[str, str, str]]  # The last column has the placement.
    added_nodes: list[tuple[str, int]]  # Each row has a transform, and the number of nodes that it added.


def summarize(path: PathLike) -> Summary:
    """Read a graph file, or a dump by GE. A file that `load` finds damaged is refused here too."""
    model = model_text.read_model(path)
    graph = None
    if reader.is_from_ge(model):
        origin = "written by GE; can be viewed but not run"
    else:
        origin = f"graphsdk format {reader.format_version(model, path)}"
        if reader.has_weights(model):
            graph = reader.to_graph(model, path)
            if graph.missing_weights:
                origin += ", with missing weights; can be sharded and checked but not run"
        else:
            origin += ", without weights; can be viewed but not run"

    protos = list(_with_branches(model.graph))
    nodes = [node for proto in protos for node in proto.node if node.op_type != _GE_SUBGRAPH_HOLDER]
    types = {edge: _type_in_ge_dump(node, edge) for node in nodes for edge in node.output}
    types |= {info.name: _type_in_value_info(info) for proto in protos for info in proto.value_info}
    input_names = [node.name for node in model.graph.node if reader.is_input(node)]
    return Summary(
        name=model.graph.name,
        origin=origin,
        inputs=[(name, types.get(f"{name}:0", _UNKNOWN_TYPE)) for name in input_names],
        outputs=[(name, types.get(edge, _UNKNOWN_TYPE)) for name, edge in _outputs(model.graph)],
        op_counts=collections.Counter(map(reader.operator_name, nodes)),
        weight_bytes=sum(map(_weight_bytes, nodes)),
        collectives=[_collective_row(node, types) for node in nodes if _is_collective(node)],
        split_weights=_split_weights(graph) if graph else [],
        added_nodes=_added_nodes(graph) if graph else [],
    )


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


def _outputs(graph: onnx.GraphProto) -> list[tuple[str, str]]:
    """Return the name and the edge of each output. In GE's dumps, the outputs are the inputs of one node."""
    ge_edges = [
        edge
        for node in graph.node
        if reader.operator_name(node) == _GE_OUTPUT_NODE
        for edge in node.input
        if not edge.endswith(f":{schema.CONTROL_PORT}")
    ]
    if ge_edges:
        return [(edge, edge) for edge in ge_edges]
    return [
        (reader.properties(info.metadata_props).get(schema.OUTPUT_NAME_KEY, info.name), info.name)
        for info in graph.output
    ]


def _is_collective(node: onnx.NodeProto) -> bool:
    name = reader.operator_name(node)
    if name in REGISTRY:
        return REGISTRY[name].traits.collective is not None
    return name.startswith(_GE_COLLECTIVE_PREFIX)


def _collective_row(node: onnx.NodeProto, types: Mapping[str, str]) -> tuple[str, str, str]:
    details = [
        f"{attribute.name}={attribute.s.decode(errors='replace') or attribute.i}"
        for attribute in node.attribute
        if attribute.name in _COLLECTIVE_ATTRIBUTES
    ]
    known_types = [types[edge] for edge in (*node.input, *node.output) if edge in types]
    return node.name, known_types[0] if known_types else _UNKNOWN_TYPE, ", ".join(details)


def _find_attribute(node: onnx.NodeProto, name: str) -> onnx.AttributeProto | None:
    return next((attribute for attribute in node.attribute if attribute.name == name), None)


def _type_in_value_info(info: onnx.ValueInfoProto) -> str:
    tensor = info.type.tensor_type
    dtype = dtypes.BLOCKS_BY_NAME.get(info.doc_string, dtypes.BY_ONNX.get(tensor.elem_type, _UNKNOWN_TYPE))
    shape = list(map(_size_in, tensor.shape.dim)) if tensor.HasField("shape") else None
    return f"{dtype}{dims.show(shape)}"


def _size_in(dim: onnx.TensorShapeProto.Dimension) -> dims.Dim:
    if dim.HasField("dim_param"):
        return dim.dim_param
    return dim.dim_value if dim.HasField("dim_value") else dims.UNKNOWN


def _ge_dtype(node: onnx.NodeProto, attribute_name: str) -> dtypes.DataType | str | None:
    """Return the dtype in an attribute of a node by GE. One that graphsdk does not have comes as its name."""
    attribute = _find_attribute(node, attribute_name)
    if attribute is None:
        return None
    name = attribute.s.decode(errors="replace")
    return dtypes.DataType.__members__.get(name, name)


def _ge_shape(node: onnx.NodeProto, attribute_name: str) -> Sequence[int]:
    attribute = _find_attribute(node, attribute_name)
    return [] if attribute is None else list(attribute.ints)


def _type_in_ge_dump(node: onnx.NodeProto, edge: str) -> str:
    index = edge.rpartition(":")[2]
    dtype = _ge_dtype(node, f"output_desc_dtype:{index}")
    if dtype is None:
        return _UNKNOWN_TYPE
    return f"{dtype}{dims.show(_ge_shape(node, f'output_desc_shape:{index}'))}"


def _weight_bytes(node: onnx.NodeProto) -> int:
    dtype: dtypes.DataType | str | None
    shape: Sequence[int]
    value = _find_attribute(node, "value")
    if value and value.HasField("tp"):  # a missing weight
        dtype = dtypes.BY_ONNX.get(value.tp.tensor_type.elem_type)
        shape = [dim.dim_value for dim in value.tp.tensor_type.shape.dim]
    elif value:
        dtype = dtypes.BY_ONNX.get(value.t.data_type)
        shape = value.t.dims
    else:
        dtype = _ge_dtype(node, "value_desc_dtype")
        shape = _ge_shape(node, "value_desc_shape")
    return math.prod(shape) * dtype.itemsize if isinstance(dtype, dtypes.DataType) else 0
