"""Putting a graph together from stored nodes, with every check that a user's own calls would get."""

from collections.abc import Mapping, Sequence
from typing import Any

import graphsdk.ops  # noqa: F401  (it fills the registry)
from graphsdk.builder import GraphDraft
from graphsdk.builder.attributes import to_annotation, to_name
from graphsdk.errors import RuleError, SourceLocation, require, suggestion
from graphsdk.formats.node_records import check_placement
from graphsdk.formats.schema import CONTROL_PORT
from graphsdk.ir import REGISTRY, Node, Placement, Provenance, Value
from graphsdk.ir.graph import Graph


class Assembler:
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
        """`edges` are `<node>:<index>`, "" for an absent input, and `<node>:-1` for a control edge."""
        try:
            if op_name not in REGISTRY:
                hint = suggestion(op_name, REGISTRY) or "; a newer graphsdk may know it"
                raise RuleError(f"the operator {op_name!r} is unknown{hint}")
            op = REGISTRY[op_name]
            inputs = [self._edge_value(edge) if edge else None for edge in edges if edge not in self._controls]
            if not op.has_lists:
                inputs += [None] * (len(op.ports) - len(inputs))
            for port, value in zip(op.port_of_each(len(inputs)), inputs, strict=True):
                require(value is not None or port.optional, f"its input {port.name} is not connected")
            node = Node(
                op,
                self._draft.check_unused(name),
                tuple(inputs),
                op.convert_attributes(attrs),
                controls=tuple(self._controls[edge] for edge in edges if edge in self._controls),
                annotations={key: to_annotation(value) for key, value in annotations.items()},
                source=source,
                provenance=provenance,
                placement=placement,
            )
            check_placement(node)
            self._draft.append(node)
        except RuleError as error:
            raise RuleError(f"node {name!r}: {error}") from None
        self._values.update((value.name, value) for value in node.outputs)
        self._controls[f"{name}:{CONTROL_PORT}"] = node
        return node

    def finish(self, outputs: Sequence[tuple[str, str | None]]) -> Graph:
        """`outputs` are pairs of an edge and a name."""
        return self._draft.to_graph([self._edge_value(edge) for edge, _ in outputs], [name for _, name in outputs])

    def _edge_value(self, edge: str) -> Value:
        require(edge in self._values, f"no earlier node yields the edge {edge!r}")
        return self._values[edge]
