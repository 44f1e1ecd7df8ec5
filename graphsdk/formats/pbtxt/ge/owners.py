"""Finding the node that runs each subgraph. A dump does not record it, so it is told from the names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from graphsdk.formats.pbtxt.ge.graphs import Dump, DumpGraph
from graphsdk.formats.pbtxt.ge.nodes import DumpNode

_RUNS_ONCE = re.compile(r"(Stateful)?PartitionedCall")
_RUNS_ANY_NUMBER_OF_TIMES = re.compile(r"(Stateless|_)?(If|Case|While|For)")


class Ownership(NamedTuple):
    """The subgraphs of each node that is known to have some, and those that are left."""

    subgraphs_of: dict[DumpNode, list[DumpGraph]]
    unplaced: list[DumpGraph]
    unplaced_run_once: bool


def runs_once(owner: DumpNode) -> bool:
    """Whether a node runs its subgraph exactly once, unlike a branch or a loop."""
    return bool(_RUNS_ONCE.fullmatch(owner.op_type))


def find_owners(dump: Dump) -> Ownership:
    graph_of = {
        node: graph
        for graph in (dump.root, *dump.subgraphs)
        for node in graph.nodes
        if runs_once(node) or _RUNS_ANY_NUMBER_OF_TIMES.fullmatch(node.op_type)
    }
    outer_graph: dict[DumpGraph, DumpGraph] = {}

    def lies_within(graph: DumpGraph, subgraph: DumpGraph) -> bool:
        while graph is not subgraph and graph in outer_graph:
            graph = outer_graph[graph]
        return graph is subgraph

    subgraphs_of: dict[DumpNode, list[DumpGraph]] = {}
    # Names go first, because each PartitionedCall that they settle leaves fewer candidates for the other subgraphs.
    for choose in (_by_name, _only_candidate):
        for subgraph in [graph for graph in dump.subgraphs if graph not in outer_graph]:
            candidates = [
                node
                for node, graph in graph_of.items()
                if not (node in subgraphs_of and runs_once(node)) and not lies_within(graph, subgraph)
            ]
            if owner := choose(subgraph, candidates):
                subgraphs_of.setdefault(owner, []).append(subgraph)
                outer_graph[subgraph] = graph_of[owner]
    unplaced = [graph for graph in dump.subgraphs if graph not in outer_graph]
    return Ownership(subgraphs_of, unplaced, unplaced_run_once=bool(graph_of) and all(map(runs_once, graph_of)))


def _by_name(subgraph: DumpGraph, candidates: Sequence[DumpNode]) -> DumpNode | None:
    """GE names a PartitionedCall after its subgraph. The branches of other nodes are often named after the node."""
    named_after_it = [node for node in candidates if node.name.startswith(f"{subgraph.name}_{node.op_type}")]
    if len(named_after_it) == 1:
        return named_after_it[0]
    prefixes = [node for node in candidates if subgraph.name.startswith((f"{node.name}_", f"{node.name}/"))]
    return max(prefixes, key=lambda node: len(node.name), default=None)


def _only_candidate(_: DumpGraph, candidates: Sequence[DumpNode]) -> DumpNode | None:
    return candidates[0] if len(candidates) == 1 else None
