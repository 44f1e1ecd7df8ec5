"""What `shard` decided, and the tables in which a Program shows it.

A plan holds only what the graphs cannot tell. Types, sizes and placements are read from the graphs when the plan is
shown, so they stay true after a transform such as `quantize`.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphsdk.ir import dims
from graphsdk.ir.node import Node
from graphsdk.ir.placement import WHOLE, Block
from graphsdk.ir.types import TensorType
from graphsdk.support import notebook
from graphsdk.support.text import format_bytes, format_table

if TYPE_CHECKING:
    from graphsdk.ir.graph import Graph

MICROBATCH_MARK = "/microbatch"  # It follows a node's name in the names of its copies for the micro-batches.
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
    EXPERT_COUNTS = "tells each rank how many rows its experts get in {node}"
    TO_EXPERTS = "takes the rows of {node} to their experts"
    FROM_EXPERTS = "brings the rows of {node} back from their experts"
    BETWEEN_STAGES = "passes {node} {reader}"
    OVER_STAGES = "adds up the stages' terms of {node}"


class Reason(NamedTuple):
    """Why one collective is there."""

    cause: Cause
    node: str  # the name of the node whose value it joins or gathers
    reader: str = ""  # the operator that needs the value whole, or the stages that it passes between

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
        weight_sources: For each weight of a rank, the name of the weight that it was taken from. The names differ
            where a rank holds one constant in two layouts.
        reasons: For the first rank of each stage of the pipeline, why each collective is there, by its node's name.
        keywords: The keywords that chose the schemes, or None if `nproc` or `mesh` was given in their place.
        chunk_variables: For each chunk of the pipeline, the named variables that it is the first to read.
    """

    mesh: Mapping[str, int]
    variable_dims: Mapping[str, Mapping[str, int | None]]
    weight_sources: Mapping[str, str]
    reasons: Sequence[Mapping[str, Reason]]
    keywords: Mapping[str, Any] | None = None
    chunk_variables: Sequence[Sequence[str]] = ()

    def as_text(self, graphs: Sequence["Graph"]) -> str:
        """Return the plan as a Program with these graphs prints it."""
        tables = [format_table(table.title, table.rows) for table in self._tables(graphs)]
        return "\n".join(
            [f"{graphs[0].name} on {len(graphs)} ranks{self._settings_text()}", *tables, *_notes(graphs[0])]
        )

    def as_html(self, graphs: Sequence["Graph"]) -> str:
        """Return the plan as a notebook shows it."""
        parts = []
        if self.keywords:
            parts.append(notebook.paragraph(f"split{self._settings_text()}"))
        elif len(self.mesh) > 1:
            parts.append(notebook.paragraph("mesh: " + ", ".join(f"{axis}={size}" for axis, size in self.mesh.items())))
        for table in self._tables(graphs):
            content = notebook.table(table.columns, table.rows)
            if len(table.rows) > _MAX_OPEN_ROWS:
                parts.append(notebook.collapsed(f"{table.title} ({len(table.rows)})", content))
            elif table.rows:
                parts += [notebook.heading(table.title), content]
        return "".join([*parts, *map(notebook.paragraph, _notes(graphs[0]))])

    def rule_for_sizes(self) -> str:
        """Return what the schemes ask of named sizes in the feeds, or nothing."""
        keywords = self.keywords or {}
        parts = {name: keywords[name] for name in ("microbatches", "dp", "ep") if name in keywords}
        rules = []
        if parts:
            factors = " times ".join(f"{name}={count}" for name, count in parts.items())
            rules.append(f"a named batch size must divide by {factors}")
        if keywords.get("sequence_parallel") and "tp" in keywords:
            rules.append(f"with sequence_parallel, a named length must divide by tp={keywords['tp']}")
        return "; ".join(rules)

    def _settings_text(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in (self.keywords or {}).items())
        return f", with {settings}" if settings else ""

    @property
    def _stage_mesh(self) -> Mapping[str, int]:
        """The axes within one stage of the pipeline."""
        return {axis: size for axis, size in self.mesh.items() if axis != "pp" or self.keywords is None}

    def _tables(self, graphs: Sequence["Graph"]) -> list[Table]:
        tables = []
        all_weights: dict[str, Mapping[int, Node]] = {}
        stage_size = len(graphs) // len(self.reasons)
        for stage, reasons in enumerate(self.reasons):
            first = stage * stage_size
            weights = _weights_by_rank(graphs[first : first + stage_size])
            all_weights |= weights
            weight_rows = [row for name, nodes in weights.items() for row in self._weight_rows(name, nodes, first)]
            of_stage = f" of stage {stage}" if len(self.reasons) > 1 else ""
            tables += [
                Table(f"weights{of_stage}", ("name", "whole type", "placement"), weight_rows),
                Table(
                    f"collectives{of_stage}, with what rank {first} brings",
                    ("name", "type", "size", "reason"),
                    self._collective_rows(graphs[first], reasons),
                ),
            ]
        memory_rows = _memory_rows(graphs, self._one_device_bytes(graphs[::stage_size], all_weights))
        return [*tables, Table("memory", ("rank", "constants", "variables", "share"), memory_rows)]

    def _weight_rows(self, name: str, nodes: Mapping[int, Node], first_rank: int) -> list[tuple[str, TensorType, str]]:
        """Return one row for a weight, or one for each form if the ranks store it in several.

        That happens when only some ranks' parts hold whole blocks, so that `quantize` converts only those.
        """
        if not nodes[0].type.shape:
            return []
        if nodes[0].placement is None:
            held = "replicated" if self._stage_mesh else "whole"
            return [(name, nodes[0].type, held if name in self.weight_sources else _ADDED_LATER)]
        forms: dict[tuple[TensorType, tuple[int, ...]], dict[int, Node]] = {}
        for rank, node in nodes.items():
            placement = node.placement or WHOLE
            whole_type = TensorType(node.type.dtype, placement.whole_shape(node.type.sizes))
            split_dims = tuple(split.dim for split in placement.splits)
            forms.setdefault((whole_type, split_dims), {})[rank] = node
        rows = []
        for (whole_type, split_dims), holders in forms.items():
            if len(holders) == math.prod(self._stage_mesh.values()):
                text = "; ".join(self._describe_split(dim, holders) for dim in split_dims)
            else:
                text = "; ".join(f"rank {first_rank + rank} has {node.placement}" for rank, node in holders.items())
            rows.append((name, whole_type, text))
        return rows

    def _describe_split(self, dim: int, nodes: Mapping[int, Node]) -> str:
        """Describe one dimension of a weight, by finding the axes along which the ranks' segments differ."""
        mesh = self._stage_mesh
        splits = [(node.placement or WHOLE).split_of(dim) for node in nodes.values()]
        segments = np.array([split.segments_text for split in splits if split]).reshape(list(mesh.values()))
        differs = [bool((segments != segments.take([0], number)).any()) for number in range(len(mesh))]
        if not any(differs):
            return f"every rank has {segments.flat[0]} of dimension {dim}"
        shown = segments[tuple(slice(None) if own else 0 for own in differs)]
        has_several_axes = sum(size > 1 for size in self.mesh.values()) > 1
        over = " over " + " and ".join(itertools.compress(mesh, differs)) if has_several_axes else ""
        return f"split on dimension {dim}{over}: {', '.join(shown.flat)}"

    def _collective_rows(self, graph: "Graph", reasons: Mapping[str, Reason]) -> list[tuple[object, ...]]:
        """Return a row for each collective. Those that repeat it for further micro-batches share its row."""
        repeats: dict[Hashable, list[Node]] = {}
        reason_of: dict[Node, Reason | None] = {}
        for node in (node for node in graph.nodes if node.traits.collective):
            # A transform that replaces a node by several names them below it, as "HcomAllReduce_0/HcomAllReduce_0".
            names = itertools.accumulate(node.name.split("/"), lambda outer, inner: f"{outer}/{inner}")
            reason = reason_of[node] = next((reasons[name] for name in names if name in reasons), None)
            original = (node.op, reason) if node.direction and reason else node.name.partition(MICROBATCH_MARK)[0]
            repeats.setdefault((original, _payload(node)), []).append(node)
        rows: list[tuple[object, ...]] = []
        for first, *others in repeats.values():
            size = _size_text(_payload(first)) + (f", {len(others) + 1} times" if others else "")
            name = first.name.partition(MICROBATCH_MARK)[0]
            rows.append((name, _payload(first), size, reason_of[first] or _ADDED_LATER))
        return rows

    def _one_device_bytes(self, stages: Sequence["Graph"], weights: Mapping[str, Mapping[int, Node]]) -> int:
        """Return the size of the weights if each were held once, in the types that the ranks have now."""
        by_source: dict[str, int] = {}
        for name, nodes in weights.items():
            by_source[self.weight_sources.get(name, name)] = _distinct_bytes(nodes.values())
        branches = {branch for graph in stages for node in graph.nodes for branch in node.subgraphs.values()}
        return sum(by_source.values()) + sum(weight_bytes(branch.walk()) for branch in branches)


def _payload(collective: Node) -> TensorType:
    """Return the type of what a collective brings, or of what a receive gets."""
    return collective.type if collective.direction == "receive" else next(iter(collective.operands)).type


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
