"""The table of the memory that each rank's constants and variables take."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from graphsdk.ir.node import Node
from graphsdk.ir.placement import WHOLE, Block
from graphsdk.ir.plan import ShardPlan, weight_bytes
from graphsdk.ir.plan_tables.table import TOTAL, Row, Table
from graphsdk.ir.plan_tables.weights import Holders
from graphsdk.support.folding import MIN_REPEATS, format_numbers
from graphsdk.support.text import format_bytes

if TYPE_CHECKING:
    from graphsdk.ir.graph import Graph


class _Held(NamedTuple):
    constant_bytes: int
    variable_bytes: int


def memory_table(plan: ShardPlan, graphs: Sequence["Graph"], weights: Mapping[str, Holders]) -> Table:
    """Return a row for each rank, or for all ranks that hold equally much. `weights` are those of all stages."""
    stage_size = len(graphs) // len(plan.reasons)
    one_device_bytes = _one_device_bytes(plan, graphs[::stage_size], weights)
    held_by_graph = {graph: _held_by(graph) for graph in set(graphs)}
    held = [held_by_graph[graph] for graph in graphs]
    ranks_with: dict[_Held, list[int]] = {}
    for rank, own in enumerate(held):
        ranks_with.setdefault(own, []).append(rank)

    rows = []
    for rank, own in enumerate(held):
        ranks = ranks_with[own]
        if len(ranks) < MIN_REPEATS:
            rows.append(_cells(f"rank {rank}", own, one_device_bytes))
        elif rank == ranks[0]:
            rows.append(_cells(f"ranks {format_numbers(ranks)}", own, one_device_bytes))
    if len(rows) < len(graphs):
        total = _Held(sum(own.constant_bytes for own in held), sum(own.variable_bytes for own in held))
        rows.append(_cells(TOTAL, total, one_device_bytes))
    return Table("memory", ("rank", "constants", "variables", "share"), rows)


def _cells(holder: str, held: _Held, one_device_bytes: int) -> Row:
    constants, variables = map(format_bytes, held)
    share = f"{sum(held) / one_device_bytes:.0%} of one device's" if one_device_bytes else ""
    return holder, f"{constants} of weights", f"{variables} of variables", share


def _held_by(graph: "Graph") -> _Held:
    return _Held(
        constant_bytes=weight_bytes(node for node in graph.walk() if node.is_constant),
        variable_bytes=weight_bytes(node for node in graph.walk() if node.is_variable),
    )


def _one_device_bytes(plan: ShardPlan, stages: Sequence["Graph"], weights: Mapping[str, Holders]) -> int:
    """Return the size of the weights if each were held once, in the types that the ranks have now."""
    by_source: dict[str, int] = {}
    for name, holders in weights.items():
        by_source[plan.weight_sources.get(name, name)] = _distinct_bytes(holders.values())
    branches = {branch for graph in stages for node in graph.nodes for branch in node.subgraphs.values()}
    return sum(by_source.values()) + sum(weight_bytes(branch.walk()) for branch in branches)


def _distinct_bytes(parts: Iterable[Node]) -> int:
    """Return the size of the ranks' parts of one weight. A block that several hold, such as a KV head, counts once."""
    by_block: dict[Block, int] = {}
    for placement, type in dict.fromkeys((node.placement or WHOLE, node.type) for node in parts):
        for block, _ in placement.blocks(type.sizes):
            element_count = math.prod(stop - start for start, stop in block)
            by_block[block] = type.nbytes * element_count // max(math.prod(type.sizes), 1)
    return sum(by_block.values())
