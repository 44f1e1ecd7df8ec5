"""What `graphsdk info` tells about a file, read from the ONNX model so that GE's own dumps work too."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import onnx

from graphsdk.formats import schema
from graphsdk.formats.pbtxt import model_text, reader
from graphsdk.ir import REGISTRY, Effect, dims, dtypes
from graphsdk.support.files import PathLike

_SHOWN_ATTRIBUTES = ("group", "reduction", "root_rank", "dest_rank", "src_rank", "sr_tag")


@dataclasses.dataclass
class Summary:
    name: str
    origin: str
    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]
    op_counts: collections.Counter[str]
    weight_bytes: int
    collectives: list[tuple[str, str, str]]


def summarize(path: PathLike) -> Summary:
    model = model_text.read_model(path)
    if reader.is_from_ge(model):
        origin = "written by GE; can be viewed but not run"
    else:
        origin = f"graphsdk format {reader.format_version(model, path)}"
        if reader.detail_of(model) == str(int(schema.Detail.FULL)):
            reader.to_graph(model, path)  # A file that `run` would refuse should not look sound here.
        else:
            origin += ", without weights; can be viewed but not run"
    graphs = list(_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node if node.op_type != "subgraph"]
    types = {edge: _described_by_ge(node, edge) for node in nodes for edge in node.output}
    types |= {info.name: _described(info) for graph in graphs for info in graph.value_info}
    inputs = [node for node in model.graph.node if _op(node) == "Data"]
    outputs = [
        (reader.properties(info.metadata_props).get(schema.OUTPUT_NAME_KEY, info.name), types.get(info.name, "?"))
        for info in model.graph.output
    ]
    sinks = [edge for node in model.graph.node if _op(node) == "NetOutput" for edge in node.input]
    return Summary(
        model.graph.name,
        origin,
        [(node.name, types.get(f"{node.name}:0", "?")) for node in inputs],
        [(edge, types.get(edge, "?")) for edge in sinks if not edge.endswith(f":{schema.CONTROL_PORT}")] or outputs,
        collections.Counter(map(_op, nodes)),
        sum(map(_weight_bytes, nodes)),
        [_collective(node, types) for node in nodes if _communicates(_op(node))],
    )


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _op(node: onnx.NodeProto) -> str:
    return node.op_type.removeprefix(schema.OP_PREFIX)


def _communicates(op: str) -> bool:
    return op.startswith("Hcom") or (op in REGISTRY and Effect.COMMUNICATION in REGISTRY[op].effect)


def _attribute(node: onnx.NodeProto, name: str) -> Any:
    return next((attribute for attribute in node.attribute if attribute.name == name), None)


def _described(info: onnx.ValueInfoProto) -> str:
    tensor = info.type.tensor_type
    shape = [getattr(dim, dim.WhichOneof("value") or "", dims.UNKNOWN) for dim in tensor.shape.dim]
    dtype = dtypes.BLOCKS_BY_NAME.get(info.doc_string, dtypes.BY_ONNX.get(tensor.elem_type, "?"))
    return f"{dtype}{dims.show(shape if tensor.HasField('shape') else None)}"


def _ge_descriptor(node: onnx.NodeProto, dtype_key: str, shape_key: str) -> tuple[Any, list[int]]:
    dtype, shape = _attribute(node, dtype_key), _attribute(node, shape_key)
    name = dtype.s.decode(errors="replace") if dtype else None
    return dtypes.DataType.__members__.get(name or "", name), list(shape.ints) if shape else []


def _described_by_ge(node: onnx.NodeProto, edge: str) -> str:
    port = edge.rpartition(":")[2]
    dtype, shape = _ge_descriptor(node, f"output_desc_dtype:{port}", f"output_desc_shape:{port}")
    return "?" if dtype is None else f"{dtype}{dims.show(shape)}"


def _weight_bytes(node: onnx.NodeProto) -> int:
    dtype, shape = _ge_descriptor(node, "value_desc_dtype", "value_desc_shape")
    if value := _attribute(node, "value"):
        dtype, shape = dtypes.BY_ONNX.get(value.t.data_type), list(value.t.dims)
    return math.prod(shape) * dtype.itemsize if isinstance(dtype, dtypes.DataType) else 0


def _collective(node: onnx.NodeProto, types: dict[str, str]) -> tuple[str, str, str]:
    attributes = [attribute for attribute in node.attribute if attribute.name in _SHOWN_ATTRIBUTES]
    details = ", ".join(f"{a.name}={a.s.decode(errors='replace') or a.i}" for a in attributes)
    edges = [edge for edge in (*node.input, *node.output) if edge in types]
    return node.name, types[edges[0]] if edges else "?", details
