"""Finding the node that runs each subgraph. A dump does not record it, so it is told from the names."""

import itertools
import re
from collections.abc import Iterable

from graphsdk.formats.pbtxt.ge.graphs import Dump, DumpGraph
from graphsdk.formats.pbtxt.ge.nodes import DumpNode

_RUNS_ONCE = re.compile(r"(Stateful)?PartitionedCall")
_RUNS_ANY_NUMBER_OF_TIMES = re.compile(r"(Stateless|_)?(If|Case|While|For)")


def runs_once(owner: DumpNode) -> bool:
    """Whether a node runs its subgraph exactly once, unlike a branch or a loop."""
    return bool(_RUNS_ONCE.fullmatch(owner.op_type))


class Ownership:
    """The subgraphs of each node that is known to have some, and those that are left."""

    def __init__(self, dump: Dump) -> None:
        self._graph_of = {
            node: graph
            for graph in (dump.root, *dump.subgraphs)
            for node in graph.nodes
            if runs_once(node) or _RUNS_ANY_NUMBER_OF_TIMES.fullmatch(node.op_type)
        }
        self._by_name: dict[str, list[DumpNode]] = {}
        self._by_stem: dict[str, list[DumpNode]] = {}
        for node in self._graph_of:
            self._by_name.setdefault(node.name, []).append(node)
            self._by_stem.setdefault(node.name.rpartition(f"_{node.op_type}")[0], []).append(node)
        self._outer_graph: dict[DumpGraph, DumpGraph] = {}
        self.subgraphs_of: dict[DumpNode, list[DumpGraph]] = {}

        # Names go first, because each PartitionedCall that they settle leaves fewer candidates for other subgraphs.
        unnamed = [graph for graph in dump.subgraphs if not self._place_by_name(graph)]
        self.unplaced = [graph for graph in unnamed if not self._place(graph, self._graph_of)]
        self.unplaced_run_once = bool(self._graph_of) and all(map(runs_once, self._graph_of))

    def _place_by_name(self, subgraph: DumpGraph) -> bool:
        """GE names a PartitionedCall after its subgraph. A branch or a loop's body is often named after its node."""
        prefixes = [subgraph.name[: separator.start()] for separator in re.finditer("[_/]", subgraph.name)]
        choices = [self._by_stem.get(subgraph.name, []), *(self._by_name.get(name, []) for name in reversed(prefixes))]
        return any(self._place(subgraph, nodes) for nodes in choices)

    def _place(self, subgraph: DumpGraph, nodes: Iterable[DumpNode]) -> bool:
        """Give the subgraph to one of these nodes if no other of them can own it, and return whether that is so."""
        candidates = list(itertools.islice((node for node in nodes if self._can_own(node, subgraph)), 2))
        if len(candidates) != 1:
            return False
        self.subgraphs_of.setdefault(candidates[0], []).append(subgraph)
        self._outer_graph[subgraph] = self._graph_of[candidates[0]]
        return True

    def _can_own(self, node: DumpNode, subgraph: DumpGraph) -> bool:
        if node in self.subgraphs_of and runs_once(node):
            return False
        graph = self._graph_of[node]
        while graph is not subgraph and graph in self._outer_graph:
            graph = self._outer_graph[graph]
        return graph is not subgraph  # A subgraph cannot hold the node that runs it.
