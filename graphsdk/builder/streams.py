"""Keeping random numbers apart when one graph becomes a part of another."""

import collections
from collections.abc import Sequence

from graphsdk.builder.draft import GraphDraft
from graphsdk.builder.replay import Replay
from graphsdk.ir import Graph, Node


def with_new_streams(graphs: Sequence[Graph], draft: GraphDraft) -> list[Graph]:
    """Return the graphs with their dropout masks on streams that `draft` has not used.

    Each graph comes from a builder of its own, which also counted its streams from 0. Graphs that are given together
    share their new streams, which suits the branches of an If, since only one of them runs.
    """
    new_streams: dict[int, int] = collections.defaultdict(draft.next_stream)

    def renumbered(graph: Graph) -> Graph:
        if not any(map(_has_automatic_stream, graph.walk())):
            return graph
        replay = Replay(graph)
        for node in graph.nodes:
            if not (node.op.subgraph_attributes or _has_automatic_stream(node)):
                replay.keep(node)
                continue
            attrs = dict(node.attrs)
            attrs.update((name, renumbered(branch)) for name, branch in node.subgraphs.items())
            if _has_automatic_stream(node):
                attrs["stream"] = new_streams[node.attrs["stream"]]
            replay.copy(node, attrs=attrs)
        return replay.finish()

    return [renumbered(graph) for graph in graphs]


def _has_automatic_stream(node: Node) -> bool:
    return node.traits.random and not node.provenance.has_chosen_stream
