"""Listing the calls of a dump, with the order that its edges and streams fix."""

import heapq
from collections.abc import Sequence

from graphsdk.analysis.dumped_calls import DumpedCall, DumpedCommunication
from graphsdk.errors import FileError
from graphsdk.formats import schema
from graphsdk.formats.pbtxt.ge import collectives
from graphsdk.formats.pbtxt.ge.graphs import Dump, DumpGraph
from graphsdk.formats.pbtxt.ge.nodes import DumpNode
from graphsdk.formats.pbtxt.ge.owners import Ownership, runs_once

_CONDITIONAL = "in a branch or loop"
# In a loop that is spelled out with Switch and Merge, the edges from these lead back to its start.
_LOOP_ENDS = ("NextIteration", "RefNextIteration")


def communication_of(dump: Dump, *, names_graph: bool = False) -> DumpedCommunication:
    """Return the calls of a dump and its subgraphs. With `names_graph`, their labels have the graph's id."""
    unknown_operators = frozenset(node.op_type for node in dump.nodes if collectives.is_unknown(node))
    if not any(map(collectives.is_call, dump.nodes)):
        return DumpedCommunication((), unknown_operators=unknown_operators)
    lister = _CallLister(dump, names_graph)
    lister.add_graph(dump.root, after=0, is_conditional=False)
    unplaced = set()
    for subgraph in lister.ownership.unplaced:
        if lister.add_graph(subgraph, after=0, is_conditional=not lister.ownership.unplaced_run_once):
            unplaced.add(subgraph.name)
    return DumpedCommunication(
        calls=tuple(lister.calls),
        level=dump.level,
        has_streams=dump.has_streams,
        has_inferred_types=dump.has_inferred_types,
        unplaced_subgraphs=frozenset(unplaced),
        unknown_operators=unknown_operators,
    )


class _CallLister:
    """Collects calls. A set of calls is an integer, whose bit i stands for `calls[i]`."""

    def __init__(self, dump: Dump, names_graph: bool) -> None:
        self._dump = dump
        self._names_graph = names_graph
        self.ownership = Ownership(dump)
        self.calls: list[DumpedCall] = []

    def add_graph(self, graph: DumpGraph, *, after: int, is_conditional: bool, depth: int = 0) -> int:
        """Add the calls of a graph that starts after some others, and return them together with those."""
        if depth > schema.MAX_TEXT_DEPTH:
            raise FileError(f"{self._dump.file.path} nests subgraphs more than {schema.MAX_TEXT_DEPTH} levels deep")
        nodes = _order_of_launch(graph)
        streams_fix_order = nodes is not None and self._dump.has_streams
        finished_with: dict[str, int] = {}  # the calls that have finished when a node has
        finished_on_stream: dict[int, int] = {}
        everything = after
        for node in nodes or self._sorted(graph):
            # Inputs, constants and variables have a stream's number, but put no work on it.
            is_launched = bool(node.predecessors) or collectives.is_call(node)
            stream = node.stream if streams_fix_order and is_launched else None
            started = after if stream is None else finished_on_stream.get(stream, after)
            for name in node.predecessors:
                started |= finished_with.get(name, 0)

            finished = started
            if collectives.is_call(node):
                finished |= 1 << len(self.calls)
                self.calls.append(self._call(graph, node, started, is_conditional))
            for subgraph in self.ownership.subgraphs_of.get(node, ()):
                may_not_run_once = is_conditional or not runs_once(node)
                finished |= self.add_graph(subgraph, after=started, is_conditional=may_not_run_once, depth=depth + 1)

            finished_with[node.name] = finished
            if stream is not None:
                finished_on_stream[stream] = finished
            everything |= finished
        return everything

    def _call(self, graph: DumpGraph, node: DumpNode, after: int, is_conditional: bool) -> DumpedCall:
        stream = node.stream if self._dump.has_streams else None
        subgraph = None if graph is self._dump.root else graph.name
        graph_id = self._dump.file.graph_id if self._names_graph else None
        place = {"graph": graph_id, "subgraph": subgraph, "stream": stream}
        details = ", ".join(f"{kind} {value}" for kind, value in place.items() if value is not None)
        label = f"{node.name} ({details})" if details else node.name
        branch = _CONDITIONAL if is_conditional else ""
        event = collectives.event_in_dump(self._dump, graph, node, label=label, branch=branch)
        return DumpedCall(event, stream, subgraph, after)

    def _sorted(self, graph: DumpGraph) -> list[DumpNode]:
        """Return the nodes, each after its predecessors and otherwise in the order of the file."""
        awaited_counts = []
        successors: dict[DumpNode, list[int]] = {}
        for position, node in enumerate(graph.nodes):
            awaited = _awaited(graph, node)
            awaited_counts.append(len(awaited))
            for other in awaited:
                successors.setdefault(other, []).append(position)
        ready = [position for position, count in enumerate(awaited_counts) if count == 0]
        ordered = []
        while ready:
            ordered.append(graph.nodes[heapq.heappop(ready)])
            for position in successors.get(ordered[-1], ()):
                awaited_counts[position] -= 1
                if awaited_counts[position] == 0:
                    heapq.heappush(ready, position)
        if len(ordered) < len(graph.nodes):
            stuck = next(node for node, count in zip(graph.nodes, awaited_counts, strict=True) if count)
            raise FileError(
                f"in {self._dump.file.path}, edges form a cycle that leads to the node {stuck.name!r}, so the nodes "
                "have no order; use a dump of another stage"
            )
        return ordered


def _order_of_launch(graph: DumpGraph) -> Sequence[DumpNode] | None:
    """Return the nodes in the order in which streams get them: that of the file, or else that of their ids.

    An order that goes against an edge cannot be the one, and then the result is None.
    """
    if _follows_edges(graph, graph.nodes):
        return graph.nodes
    by_id = {node.integer("id") or 0: node for node in graph.nodes}
    nodes = [by_id[number] for number in sorted(by_id)]
    return nodes if len(nodes) == len(graph.nodes) and _follows_edges(graph, nodes) else None


def _follows_edges(graph: DumpGraph, nodes: Sequence[DumpNode]) -> bool:
    position = {node: number for number, node in enumerate(nodes)}
    return all(position[other] < position[node] for node in nodes for other in _awaited(graph, node))


def _awaited(graph: DumpGraph, node: DumpNode) -> list[DumpNode]:
    known = [graph.node_named[name] for name in node.predecessors if name in graph.node_named]
    return [other for other in known if other.op_type not in _LOOP_ENDS]
