"""A graph as plain data for a channel, so that a rank needs neither pickle nor onnx to receive it.

Both ends run the same release, so this form has no version. It is never stored.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphsdk.errors import SourceLocation
from graphsdk.formats import node_records
from graphsdk.formats.assemble import GraphAssembler, input_edges
from graphsdk.ir import ArrayWeight, FileWeight, MissingWeight, Node, StoredTensor, Weight
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.ir.weights.derived import DERIVED, Derived
from graphsdk.ir.weights.stacked import Stacked
from graphsdk.ops.rules.attention_types import causal_mask_weight
from graphsdk.support.files import FileVersion


class _EncodedNode(NamedTuple):
    """One node. It arrives as a plain list of these fields."""

    op_name: str
    name: str
    edges: list[str]
    attrs: dict[str, Any]
    annotations: dict[str, Any]
    source: tuple[str, int] | None
    provenance: dict[str, Any]
    placement: list[dict[str, Any]]


def encode(graph: Graph) -> dict[str, Any]:
    """Return the graph as dicts, lists, numbers, strings and arrays."""
    return {
        "name": graph.name,
        "groups": dict(graph.groups),
        "nodes": [_encode_node(node) for node in graph.nodes],
        "output_edges": [value.name for value in graph.outputs],
        "output_names": list(graph.output_names),
    }


def decode(data: Mapping[str, Any]) -> Graph:
    """Return the graph that `encode` was given."""
    assembler = GraphAssembler(data["name"], data["groups"])
    for node in map(_EncodedNode._make, data["nodes"]):
        assembler.add(
            node.op_name,
            node.name,
            node.edges,
            {name: _decode_attribute(value) for name, value in node.attrs.items()},
            annotations=node.annotations,
            source=SourceLocation(*node.source) if node.source else None,
            provenance=node_records.provenance_from_json(node.provenance),
            placement=node_records.placement_from_json(node.placement),
        )
    return assembler.finish(data["output_edges"], data["output_names"])


def _encode_node(node: Node) -> _EncodedNode:
    return _EncodedNode(
        op_name=node.op.name,
        name=node.name,
        edges=input_edges(node),
        attrs={name: _encode_attribute(value) for name, value in node.attrs.items()},
        annotations=dict(node.annotations),
        source=node.source,
        provenance=node_records.provenance_to_json(node.provenance),
        placement=node_records.placement_to_json(node.placement),
    )


def _encode_attribute(value: Any) -> Any:
    if isinstance(value, Graph):
        return {"graph": encode(value)}
    if isinstance(value, FileWeight):  # Only its place in the file is sent, and the rank reads it from there.
        path, *other_fields = vars(value.stored).values()
        return {"file": [str(path), *other_fields], "dtype": value.dtype, "block": value.block}
    if isinstance(value, Derived):
        return {"derived": type(value).__name__, "source": _encode_attribute(value.source), "settings": value.settings}
    if isinstance(value, Stacked):
        return {"stacked": [_encode_attribute(entry) for entry in value.entries]}
    if isinstance(value, MissingWeight):
        return {"missing": value.identity, "dtype": value.dtype, "shape": value.shape}
    if isinstance(value, ArrayWeight) and value.repeated_element is not None:
        return {"repeated": value.repeated_element, "shape": value.shape}
    if value is causal_mask_weight():
        return {"causal_mask": True}
    if isinstance(value, Weight):
        return {"array": value.read()}
    return value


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
        case {"stacked": entries}:
            return Stacked([_decode_attribute(entry) for entry in entries])
        case {"missing": identity, "dtype": dtype, "shape": shape}:
            return MissingWeight(DataType(dtype), shape, identity)
        case {"repeated": element, "shape": shape}:
            return ArrayWeight(np.broadcast_to(element, shape))
        case {"causal_mask": True}:
            return causal_mask_weight()
        case {"array": array}:
            return ArrayWeight(array)
    return value
