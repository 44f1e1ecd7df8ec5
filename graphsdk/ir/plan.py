"""What `shard` decided, and the tables in which a Program shows it.

A plan holds only what the graphs cannot tell. Types, sizes and placements are read from the graphs when the plan is
shown, so they stay true after a transform such as `quantize`.
"""

import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from graphsdk.ir import dims
from graphsdk.ir.node import Node
from graphsdk.ir.placement import WHOLE, Block
from graphsdk.ir.types import TensorType
from graphsdk.support import notebook
from graphsdk.support.text import format_bytes, format_table

if TYPE_CHECKING:
    from graphsdk.ir.graph import Graph

_ADDED_LATER = "added by a later transform"
_MAX_OPEN_ROWS = 20  # In a notebook, a longer table starts closed.


class Cause(enum.Enum):
    """The reasons for which `shard` adds a collective, each with the words that a plan prints."""

    PARTIAL_RESULTS = "joins the parts of {node}"
    OWN_PARTS = "joins the parts of {node}, of which each rank needs only a slice"
    OUTPUT = "gathers {node}: it is an output"
    HINT = "gathers {node}: a hint asks for it"
    NEEDED_WHOLE = "gathers {node}: {reader} needs it whole"
    NO_RULE = "gathers {node}: {reader} has no rule for splitting"


class Reason(NamedTuple):
    """Why one collective is there."""

    cause: Cause
    node: str  # the name of the node whose value it joins or gathers
    reader: str = ""  # the operator that needs the value whole, if that is the cause

    def __str__(self) -> str:
        return self.cause.value.format(node=self.node, reader=self.reader)


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: Sequence[Sequence[object]]


@dataclasses.dataclass(frozen=True)
class ShardPlan:
    """The decisions of `shard`.

    Attributes:
        mesh: The size of each axis. The last axis is on neighbouring ranks.
        variable_dims: For each named variable, the dimension that each axis splits, or None if it splits none.
        weight_sources: For each weight of rank 0, the name of the weight that it was taken from. The names differ
            where a rank holds one constant in two layouts.
        reasons: Why each collective of rank 0 is there, by the name of its node.
    """

    mesh: Mapping[str, int]
    variable_dims: Mapping[str, Mapping[str, int | None]]
    weight_sources: Mapping[str, str]
    reasons: Mapping[str, Reason]

    def as_text(self, graphs: Sequence["Graph"]) -> str:
        """Return the plan as a Program with these graphs prints it."""
        tables = [format_table(table.title, table.rows) for table in self._tables(graphs)]
        return "\n".join([f"{graphs[0].name} on {len(graphs)} ranks", *tables, *_notes(graphs[0])])

    def as_html(self, graphs: Sequence["Graph"]) -> str:
        """Return the plan as a notebook shows it."""
        parts = []
        if len(self.mesh) > 1:
            parts.append(notebook.paragraph("mesh: " + ", ".join(f"{axis}={size}" for axis, size in self.mesh.items())))
        for table in self._tables(graphs):
            content = notebook.table(table.columns, table.rows)
            if len(table.rows) > _MAX_OPEN_ROWS:
                parts.append(notebook.collapsed(f"{table.title} ({len(table.rows)})", content))
            elif table.rows:
                parts += [notebook.heading(table.title), content]
        return "".join([*parts, *map(notebook.paragraph, _notes(graphs[0]))])

    def _tables(self, graphs: Sequence["Graph"]) -> list[Table]:
        weights = _weights_by_rank(graphs)
        weight_rows = [row for name, nodes in weights.items() for row in self._weight_rows(name, nodes)]
        collective_rows = [self._collective_row(node) for node in graphs[0].nodes if node.traits.collective]
        memory_rows = _memory_rows(graphs, self._one_device_bytes(graphs[0], weights))
        return [
            Table("weights", ("name", "whole type", "placement"), weight_rows),
            Table("collectives, with what rank 0 brings", ("name", "type", "size", "reason"), collective_rows),
            Table("memory", ("rank", "constants", "variables", "share"), memory_rows),
        ]

    def _weight_rows(self, name: str, nodes: Mapping[int, Node]) -> list[tuple[str, TensorType, str]]:
        """Return one row for a weight, or one for each form if the ranks store it in several.

        That happens when only some ranks' parts hold whole blocks, so that `quantize` converts only those.
        """
        if not nodes[0].type.shape:
            return []
        if nodes[0].placement is None:
            return [(name, nodes[0].type, "replicated" if name in self.weight_sources else _ADDED_LATER)]
        forms: dict[tuple[TensorType, tuple[int, ...]], dict[int, Node]] = {}
        for rank, node in nodes.items():
            placement = node.placement or WHOLE
            whole_type = TensorType(node.type.dtype, placement.whole_shape(node.type.sizes))
            split_dims = tuple(split.dim for split in placement.splits)
            forms.setdefault((whole_type, split_dims), {})[rank] = node
        rows = []
        for (whole_type, split_dims), holders in forms.items():
            if len(holders) == math.prod(self.mesh.values()):
                text = "; ".join(self._describe_split(dim, holders) for dim in split_dims)
            else:
                text = "; ".join(f"rank {rank} has {node.placement}" for rank, node in holders.items())
            rows.append((name, whole_type, text))
        return rows

    def _describe_split(self, dim: int, nodes: Mapping[int, Node]) -> str:
        """Describe one dimension of a weight, by finding the axis along which the ranks' segments differ."""
        splits = [(node.placement or WHOLE).split_of(dim) for node in nodes.values()]
        segments = [split.segments_text for split in splits if split]
        has_several_axes = sum(size > 1 for size in self.mesh.values()) > 1
        stride = len(segments)
        for axis, size in self.mesh.items():
            stride //= size
            along_axis = segments[: size * stride : stride]
            if len(set(along_axis)) > 1:
                over = f" over {axis}" if has_several_axes else ""
                return f"split on dimension {dim}{over}: {', '.join(along_axis)}"
        return f"every rank has {segments[0]} of dimension {dim}"

    def _collective_row(self, node: Node) -> tuple[str, TensorType, str, object]:
        # A transform that replaces a node by several names them below it, as "HcomAllReduce_0/HcomAllReduce_0".
        replaced_name = node.name.rpartition("/")[0]
        reason = self.reasons.get(node.name) or self.reasons.get(replaced_name) or _ADDED_LATER
        sent = node.input("x").type
        return node.name, sent, _size_text(sent), reason

    def _one_device_bytes(self, first: "Graph", weights: Mapping[str, Mapping[int, Node]]) -> int:
        """Return the size of the weights if each were held once, in the types that the ranks have now."""
        by_source: dict[str, int] = {}
        for name, nodes in weights.items():
            by_source[self.weight_sources.get(name, name)] = _distinct_bytes(nodes.values())
        branches = [branch for node in first.nodes for branch in node.subgraphs.values()]
        return sum(by_source.values()) + sum(weight_bytes(branch.walk()) for branch in branches)


def holds_weight(node: Node) -> bool:
    """Return whether the node is a variable or a constant, other than a short list of integers such as a shape."""
    return (node.is_constant or node.is_variable) and node.type.known is None


def weight_bytes(nodes: Iterable[Node]) -> int:
    """Return the size of the constants and variables among these nodes."""
    return sum(node.type.nbytes for node in nodes if holds_weight(node))


def _distinct_bytes(parts: Iterable[Node]) -> int:
    """Return the size of the ranks' parts of one weight. A block that several hold, such as a KV head, counts once."""
    by_block: dict[Block, int] = {}
    for node in parts:
        sizes = node.type.sizes
        for block, _ in (node.placement or WHOLE).blocks(sizes):
            element_count = math.prod(stop - start for start, stop in block)
            by_block[block] = node.type.nbytes * element_count // max(math.prod(sizes), 1)
    return sum(by_block.values())


def _weights_by_rank(graphs: Sequence["Graph"]) -> dict[str, dict[int, Node]]:
    """Return the node of each rank for each weight of rank 0. Only rank 0 is listed for one that is not split."""
    weights = {node.name: {0: node} for node in graphs[0].nodes if holds_weight(node)}
    for rank, graph in enumerate(graphs):
        for node in graph.nodes:
            if node.placement is not None and node.name in weights:
                weights[node.name][rank] = node
    return weights


def _memory_rows(graphs: Sequence["Graph"], one_device_bytes: int) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for rank, graph in enumerate(graphs):
        constants = weight_bytes(node for node in graph.walk() if node.is_constant)
        variables = weight_bytes(node for node in graph.walk() if node.is_variable)
        share = f"{(constants + variables) / one_device_bytes:.0%} of one device's" if one_device_bytes else ""
        rows.append(
            (f"rank {rank}", f"{format_bytes(constants)} of weights", f"{format_bytes(variables)} of variables", share)
        )
    return rows


def _notes(graph: "Graph") -> list[str]:
    return [
        f"not split: what depends on the input {node.name!r}, whose rank is unknown; give it a shape"
        for node in graph.inputs
        if node.type.shape is None
    ]


def _size_text(type: TensorType) -> str:
    """Return a size such as "1.5 KiB", or "128*batch B" if it depends on a named dimension."""
    count = dims.UNKNOWN if type.shape is None else dims.product((*type.shape, type.dtype.itemsize))
    if count == dims.UNKNOWN:
        return "? B"
    return f"{count} B" if isinstance(count, str) else format_bytes(count)
