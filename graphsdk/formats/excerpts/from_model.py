"""The outline of a file as it is written, which needs neither its weights nor operators that graphsdk knows."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import onnx
from onnx import AttributeProto

from graphsdk.analysis.communication import UNKNOWN_DTYPE
from graphsdk.formats import schema
from graphsdk.formats.excerpts.outline import NodeKind, Outline, OutlineNode, kind_of_constant
from graphsdk.formats.pbtxt import reader
from graphsdk.formats.pbtxt.ge.calls import communication_of
from graphsdk.formats.pbtxt.ge.collectives import is_call
from graphsdk.formats.pbtxt.ge.files import DumpFile
from graphsdk.formats.pbtxt.ge.graphs import Dump
from graphsdk.formats.pbtxt.ge.nodes import Descriptor, DumpEdge, DumpNode
from graphsdk.ir import REGISTRY, dims, dtypes
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS

# Files hold operators that graphsdk does not have, so these go by their names in GE and in ONNX.
_INPUTS = frozenset({"Data", "RefData"})
_CONSTANTS = frozenset({"Const", "Constant", "FileConstant"})
_VARIABLES = frozenset({"Variable", "VariableV2"})
_SUBGRAPH_HOLDER = "subgraph"


def outline_of_model(model: onnx.ModelProto) -> Outline:
    """Return the outline of a graph file or of a standard ONNX model. Branches stay inside their nodes."""
    graph = model.graph
    types = {info.name: _edge_type(info) for info in (*graph.input, *graph.output, *graph.value_info)}
    types |= {tensor.name: _tensor_type(tensor) for tensor in graph.initializer}
    for proto in graph.node:
        for attribute in proto.attribute:
            if attribute.HasField("t") and proto.output and reader.operator_name(proto) in _CONSTANTS:
                types.setdefault(proto.output[0], _tensor_type(attribute.t))

    stored = {tensor.name: _initializer(tensor) for tensor in graph.initializer}
    input_names = [info.name for info in graph.input if info.name not in stored]
    nodes = [OutlineNode(name=name, op="Input", kind=NodeKind.INPUT, outputs=[name]) for name in input_names]
    nodes += stored.values()
    nodes += (_outline_node(proto, types, prefix="") for proto in graph.node)
    output_names = {
        info.name: reader.properties(info.metadata_props).get(schema.OUTPUT_NAME_KEY, info.name)
        for info in graph.output
    }
    return Outline(graph.name, nodes, types, output_names)


def outline_of_dump(model: onnx.ModelProto, file: DumpFile) -> Outline:
    """Return the outline of a dump by GE, with its subgraphs, which hold nearly all of a graph with dynamic shapes."""
    dump = Dump(model, file)
    types: dict[str, Descriptor] = {}
    nodes: dict[tuple[str | None, str], OutlineNode] = {}
    for graph, graph_proto in zip([dump.root, *dump.subgraphs], _with_subgraphs(model.graph), strict=True):
        subgraph = None if graph is dump.root else graph.name
        prefix = "" if subgraph is None else f"{subgraph}/"
        for proto in graph_proto.node:
            for edge in proto.output:
                types[prefix + edge] = dump.edge_type(graph, DumpEdge(proto.name, edge.rpartition(":")[2]))
            if proto.op_type != _SUBGRAPH_HOLDER:
                nodes[subgraph, proto.name] = _outline_node(proto, types, prefix)

    outline = Outline(dump.root.name, list(nodes.values()), types, {})
    outline.queues = {}
    for call in communication_of(dump).calls:
        node = nodes[call.subgraph, call.event.name]
        # Until GE has assigned streams, only edges say what runs after what.
        outline.queues[node] = node if call.stream is None else (call.subgraph, call.stream)
    return outline


def _with_subgraphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for proto in graph.node:
        if proto.op_type == _SUBGRAPH_HOLDER:
            for branch in _branches(proto):
                yield from _with_subgraphs(branch)


def _branches(proto: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in proto.attribute if attribute.HasField("g")]


def _initializer(tensor: onnx.TensorProto) -> OutlineNode:
    kind = kind_of_constant(_tensor_type(tensor))
    elements = functools.partial(_tensor_elements, tensor)
    return OutlineNode(name=tensor.name, op="Initializer", kind=kind, outputs=[tensor.name], elements=elements)


def _outline_node(proto: onnx.NodeProto, types: Mapping[str, Descriptor], prefix: str) -> OutlineNode:
    """`prefix` keeps the edges of a subgraph apart from those of the others."""
    has_control_edges = proto.op_type.startswith(schema.OP_PREFIX)

    def is_control(edge: str) -> bool:
        return has_control_edges and edge.endswith(f":{schema.CONTROL_PORT}")

    inputs = [prefix + edge for edge in proto.input if edge]
    outputs = [prefix + edge for edge in proto.output if edge and not is_control(edge)]
    return OutlineNode(
        name=proto.name or next(iter(outputs), proto.op_type),  # ONNX lets a node have no name.
        op=reader.operator_name(proto),
        kind=_kind(proto, types.get(outputs[0], Descriptor()) if outputs else Descriptor()),
        inputs=[edge for edge in inputs if not is_control(edge)],
        outputs=outputs,
        controls=list(filter(is_control, inputs)),
        control_edge=f"{prefix}{proto.name}:{schema.CONTROL_PORT}" if has_control_edges else "",
        attributes=functools.partial(_attributes, proto),
        elements=functools.partial(_constant_elements, proto),
    )


def _kind(proto: onnx.NodeProto, type: Descriptor) -> NodeKind:
    op = reader.operator_name(proto)
    if op in _INPUTS:
        return NodeKind.INPUT
    if op in _VARIABLES:
        return NodeKind.WEIGHT
    if op in _CONSTANTS:
        return kind_of_constant(type)
    return NodeKind.COLLECTIVE if _communicates(proto) else NodeKind.OPERATOR


def _communicates(proto: onnx.NodeProto) -> bool:
    op = REGISTRY.get(reader.operator_name(proto)) if proto.domain == schema.DOMAIN else None
    if op is None:
        return is_call(DumpNode(proto))
    if op.traits.collective:
        return op.traits.collective.tells is None
    return any(_communicates(inner) for branch in _branches(proto) for inner in branch.node)


def _attributes(proto: onnx.NodeProto) -> dict[str, object]:
    attributes: dict[str, object] = dict(reader.properties(proto.metadata_props))
    for attribute in proto.attribute:
        value = _attribute_value(attribute)
        if value is not None:
            attributes.setdefault(attribute.name, value)
    return attributes


def _attribute_value(attribute: AttributeProto) -> object:
    """Return a number, a text or a list of either, and None for anything bigger, such as a tensor."""
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.INTS:
            return list(attribute.ints)
        case AttributeProto.FLOATS:
            return list(attribute.floats)
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
    return None


def _constant_elements(proto: onnx.NodeProto) -> Sequence[object] | None:
    if reader.operator_name(proto) not in _CONSTANTS:
        return None
    tensor = next((attribute.t for attribute in proto.attribute if attribute.HasField("t")), None)
    return DumpNode(proto).constant_integers() if tensor is None else _tensor_elements(tensor)


def _tensor_elements(tensor: onnx.TensorProto) -> Sequence[object] | None:
    if tensor.data_location != onnx.TensorProto.EXTERNAL and math.prod(tensor.dims) <= MAX_KNOWN_ELEMENTS:
        with contextlib.suppress(ValueError, TypeError, KeyError):  # A dump may have left the data out.
            return list(onnx.numpy_helper.to_array(tensor).ravel().tolist())
    return None


def _dtype_name(onnx_number: int) -> str:
    return str(dtypes.BY_ONNX.get(onnx_number, UNKNOWN_DTYPE))


def _tensor_type(tensor: onnx.TensorProto) -> Descriptor:
    return Descriptor(_dtype_name(tensor.data_type), tuple(tensor.dims))


def _edge_type(info: onnx.ValueInfoProto) -> Descriptor:
    tensor = info.type.tensor_type
    dtype = info.doc_string if info.doc_string in dtypes.BLOCKS_BY_NAME else _dtype_name(tensor.elem_type)
    sizes = (dim.dim_value if dim.HasField("dim_value") else dim.dim_param or dims.UNKNOWN for dim in tensor.shape.dim)
    return Descriptor(dtype, tuple(sizes) if tensor.HasField("shape") else None)
