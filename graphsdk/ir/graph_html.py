"""How a graph shows itself in a notebook. It reads no weight, and its tables are cut short for a big model."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphsdk.ir.plan import holds_weight, weight_bytes
from graphsdk.support import notebook
from graphsdk.support.text import format_bytes

if TYPE_CHECKING:
    from graphsdk.ir.graph import Graph


def graph_html(graph: "Graph") -> str:
    """Return the graph's inputs and outputs, with its weights, operators and groups in sections that open."""
    inputs = [("input", node.name, node.type) for node in graph.inputs]
    outputs = [("output", name, value.type) for name, value in zip(graph.output_names, graph.outputs, strict=True)]
    weights = [
        (node.name, "variable" if node.is_variable else "constant", node.type, node.placement or "whole")
        for node in graph.walk()
        if holds_weight(node) and (node.type.shape or node.is_variable)
    ]
    operators = collections.Counter(node.op.name for node in graph.walk()).most_common()
    groups = [(name, [list(ranks) for ranks in rank_sets]) for name, rank_sets in graph.groups.items()]
    size = format_bytes(weight_bytes(graph.walk()))
    return "".join(
        [
            notebook.heading(f"Graph {graph.name}: {len(graph.nodes)} nodes, {size} of constants and variables"),
            notebook.table(("", "name", "type"), inputs + outputs),
            _section("weights", ("name", "kind", "type", "part"), weights),
            _section("operators", ("operator", "nodes"), operators),
            _section("groups", ("name", "ranks"), groups),
        ]
    )


def ranks_html(graphs: Sequence["Graph"]) -> str:
    """Return a table with a row for each rank's graph."""
    rows = []
    for rank, graph in enumerate(graphs):
        collective_count = sum(node.traits.collective is not None for node in graph.walk())
        rows.append((rank, graph.name, len(graph.nodes), collective_count, format_bytes(weight_bytes(graph.walk()))))
    return notebook.table(("rank", "graph", "nodes", "collectives", "constants and variables"), rows)


def _section(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return notebook.collapsed(f"{title} ({len(rows)})", notebook.table(columns, rows)) if rows else ""
