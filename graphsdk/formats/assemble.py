"""Putting a graph together from stored nodes, with every check that a user's own calls would get.

Stored nodes refer to each other by edges. An edge is `<node>:<index>` for an output, `<node>:-1` for a control edge,
and "" for an absent input.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import graphsdk.ops  # noqa: F401  (It fills the registry.)
from graphsdk.builder import GraphDraft
from graphsdk.builder.attributes import to_annotation, to_name
from graphsdk.errors import RuleError, SourceLocation, require, suggestion
from graphsdk.formats.schema import CONTROL_PORT
from graphsdk.ir import REGISTRY, Node, OpDef, Placement, Provenance, Value
from graphsdk.ir.graph import Graph


def control_edge(node: Node) -> str:
    """Return the edge by which other nodes wait for this one."""
    return f"{node.name}:{CONTROL_PORT}"


def input_edges(node: Node) -> list[str]:
    """Return the edges of a node's inputs, followed by its control edges."""
    return [value.name if value else "" for value in node.inputs] + list(map(control_edge, node.controls))


class GraphAssembler:
    """Builds one graph from stored nodes, which must come in order. It raises RuleError for what is invalid."""

    def __init__(self, name: str, groups: Mapping[str, Any]) -> None:
        self._draft = GraphDraft(to_name(name))
        self._values: dict[str, Value] = {}
        self._controls: dict[str, Node] = {}
        for group, ranks in groups.items():
            try:
                self._draft.declare_group(group, ranks)
            except RuleError as error:
                raise RuleError(f"the group {group!r:.40}: {error}") from None

    def add(
        self,
        op_name: str,
        name: str,
        edges: Sequence[str],
        attrs: Mapping[str, Any],
        *,
        annotations: Mapping[str, Any],
        source: SourceLocation | None,
        provenance: Provenance,
        placement: Placement | None,
    ) -> Node:
        """Add a node, and return it."""
        try:
            op = _operator_named(op_name)
            data_edges: list[str] = []
            controls: list[Node] = []
            for edge in edges:
                if edge in self._controls:
                    controls.append(self._controls[edge])
                else:
                    data_edges.append(edge)
            inputs = self._inputs(op, data_edges)
            node = Node(
                op,
                self._draft.check_unused(name),
                inputs,
                op.convert_attributes(attrs),
                controls=tuple(controls),
                annotations={key: to_annotation(value) for key, value in annotations.items()},
                source=source,
                provenance=provenance,
                placement=placement,
            )
            self._draft.append(node)
        except RuleError as error:
            raise RuleError(f"node {name!r}: {error}") from None
        for value in node.outputs:
            self._values[value.name] = value
        self._controls[control_edge(node)] = node
        return node

    def finish(self, output_edges: Sequence[str], output_names: Sequence[str | None]) -> Graph:
        """Return the graph with these outputs."""
        return self._draft.to_graph([self._value_at(edge) for edge in output_edges], output_names)

    def _inputs(self, op: OpDef, edges: Sequence[str]) -> tuple[Value | None, ...]:
        inputs = [self._value_at(edge) if edge else None for edge in edges]
        if not op.has_lists:  # Optional ports that an operator has gained since the node was stored are absent.
            inputs += [None] * (len(op.ports) - len(inputs))
        for port, value in zip(op.port_of_each(len(inputs)), inputs, strict=True):
            require(value is not None or port.optional, f"its input {port.name} is not connected")
        return tuple(inputs)

    def _value_at(self, edge: str) -> Value:
        require(edge in self._values, f"no earlier node yields the edge {edge!r}")
        return self._values[edge]


def _operator_named(name: str) -> OpDef:
    if name not in REGISTRY:
        hint = suggestion(name, REGISTRY) or "; a newer graphsdk may know it"
        raise RuleError(f"the operator {name!r} is unknown{hint}")
    return REGISTRY[name]
