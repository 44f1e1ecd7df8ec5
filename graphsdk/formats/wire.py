"""A graph as plain data for a channel, so that a rank needs neither pickle nor onnx to receive it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphsdk.errors import SourceLocation
from graphsdk.formats import node_records
from graphsdk.formats.assemble import Assembler
from graphsdk.formats.schema import CONTROL_PORT
from graphsdk.ir import ArrayWeight, FileWeight, StoredTensor, Weight
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.ir.weights.derived import DERIVED, Derived
from graphsdk.support.files import FileVersion


def encode(graph: Graph) -> dict[str, Any]:
    nodes = [
        (
            node.op.name,
            node.name,
            [value.name if value else "" for value in node.inputs]
            + [f"{control.name}:{CONTROL_PORT}" for control in node.controls],
            {name: _encode_attribute(value) for name, value in node.attrs.items()},
            dict(node.annotations),
            node.source,
            node_records.provenance_to_json(node.provenance),
            node_records.placement_to_json(node.placement),
        )
        for node in graph.nodes
    ]
    outputs = [(value.name, name) for value, name in zip(graph.outputs, graph.output_names, strict=True)]
    return {"name": graph.name, "groups": dict(graph.groups), "nodes": nodes, "outputs": outputs}


def decode(data: Mapping[str, Any]) -> Graph:
    assembler = Assembler(data["name"], data["groups"])
    for op, name, edges, attrs, annotations, source, provenance, placement in data["nodes"]:
        decoded = {key: _decode_attribute(value) for key, value in attrs.items()}
        assembler.add(
            op,
            name,
            edges,
            decoded,
            annotations=annotations,
            source=source and SourceLocation(*source),
            provenance=node_records.provenance_from_json(provenance),
            placement=node_records.placement_from_json(placement),
        )
    return assembler.finish(data["outputs"])


def _encode_attribute(value: Any) -> Any:
    if isinstance(value, Graph):
        return {"graph": encode(value)}
    if isinstance(value, FileWeight):  # The rank reads it for itself.
        path, *stored = dataclasses.astuple(value.stored)
        return {"file": [str(path), *stored], "dtype": value.dtype, "block": value.block}
    if isinstance(value, Derived):
        return {"derived": type(value).__name__, "source": _encode_attribute(value.source), "settings": value.settings}
    return {"array": value.read()} if isinstance(value, Weight) else value


def _decode_attribute(value: Any) -> Any:
    match value:
        case {"graph": graph}:
            return decode(graph)
        case {"file": [path, offset, stored_dtype, shape, crc32, version], "dtype": dtype, "block": block}:
            file_version = None if version is None else FileVersion(*version)
            stored = StoredTensor(Path(path), offset, DataType(stored_dtype), tuple(shape), crc32, file_version)
            return FileWeight(stored, DataType(dtype), tuple(map(tuple, block)))
        case {"derived": kind, "source": source, "settings": settings}:
            return DERIVED[kind](_decode_attribute(source), *settings)
        case {"array": array}:
            return ArrayWeight(array)
    return value
