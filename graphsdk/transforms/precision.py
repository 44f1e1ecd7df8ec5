"""`in_float64`, which gives the reference against which a graph's rounding errors are measured."""

import contextlib
from collections.abc import Collection
from typing import Any

from graphsdk.builder import Replay, value_of
from graphsdk.builder.constants import as_weight
from graphsdk.errors import GraphError
from graphsdk.ir import Node, PortKind, Value, Weight, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph, GraphsT, map_graphs
from graphsdk.ops.rules.tensors import as_dtype


def in_float64(graphs: GraphsT) -> GraphsT:
    """Return a Graph, a list or a Program with every float in float64.

    Nodes keep their names. A node that cannot work in float64 stays as it is, between casts.
    """
    return map_graphs(_graph_in_float64, graphs)


def _graph_in_float64(graph: Graph) -> Graph:
    replay = Replay(graph)
    for node in graph.nodes:
        with replay.at(node):
            new = _copy_in_float64(replay, node)
            for old_value, new_value in zip(node.outputs, new.outputs, strict=True):
                replay.values[old_value] = _cast(replay, new_value, _widened(new_value.type.dtype))
    return replay.finish()


def _copy_in_float64(replay: Replay, node: Node) -> Node:
    """Copy a node with as many of its inputs in float64 as its type rule accepts."""
    attrs = {name: _widened(value) for name, value in node.attrs.items()}
    if "half_to_float" in attrs:  # A softmax accepts this setting only for an fp16 input.
        attrs["half_to_float"] = False
    for unchanged_kinds in ((), (PortKind.AUXILIARY,)):
        inputs = _inputs(replay, node, unchanged_kinds)
        with contextlib.suppress(GraphError):
            return replay.copy(node, inputs=inputs, attrs=attrs)
    return replay.copy(node, inputs=_inputs(replay, node, tuple(PortKind)))


def _inputs(replay: Replay, node: Node, unchanged_kinds: Collection[PortKind]) -> list[Value | None]:
    """Return a node's new inputs, with those at ports of these kinds cast back to their old dtypes."""
    ports = node.op.port_of_each(len(node.inputs))
    return [
        _cast(replay, new, old.type.dtype) if new and old and port.kind in unchanged_kinds else new
        for port, old, new in zip(ports, node.inputs, replay.inputs(node), strict=True)
    ]


def _cast(replay: Replay, value: Value, dtype: DataType) -> Value:
    return value_of(as_dtype(replay.tensor(value), dtype))


def _widened(attribute: Any) -> Any:
    """Return a dtype, a weight or a branch in float64, and anything else as it is."""
    if isinstance(attribute, DataType) and attribute in dtypes.FLOATS:
        return dtypes.FP64
    if isinstance(attribute, Weight):
        return as_weight(attribute, _widened(attribute.dtype))
    return _graph_in_float64(attribute) if isinstance(attribute, Graph) else attribute
