"""The stages of a pipeline. A wrong value that one stage receives is followed back into the stage that sent it."""

from collections.abc import Sequence

from graphsdk.analysis.communication import CommunicationTrace
from graphsdk.ir import Node, Value
from graphsdk.ir.graph import Graph


def ranks_of_stage(graphs: Sequence[Graph], rank: int) -> list[int]:
    """Return the ranks that do the same work as this one. Where every rank has outputs, that is all of them."""
    ranks = range(len(graphs))
    if all(graph.outputs for graph in graphs):
        return list(ranks)
    stages = [stages_before(graphs, own) for own in ranks]
    return [own for own in ranks if stages[own] == stages[rank]]


def stages_before(graphs: Sequence[Graph], rank: int) -> int:
    """Count the ranks that data pass through to reach this one. A first stage sends before it receives anything."""
    for count in range(len(graphs)):
        first = next((node for node in graphs[rank].nodes if node.direction), None)
        if first is None or first.direction == "send":
            return count
        rank = _peer(graphs, rank, first)
    return 0


def _peer(graphs: Sequence[Graph], rank: int, node: Node) -> int:
    trace = CommunicationTrace(events=(), groups=graphs[rank].groups)
    members = trace.members(node.attrs["group"], rank, len(graphs)) or ()
    return int(members[node.attrs["dest_rank" if node.direction == "send" else "src_rank"]])


def sent_value(graphs: Sequence[Graph], rank: int, receive: Node) -> tuple[int, Value]:
    """Return the rank that sends what a node receives, and the value that it sends."""
    sender = _peer(graphs, rank, receive)

    def transfers(own: int, other: int, direction: str) -> list[Node]:
        nodes = [node for node in graphs[own].nodes if node.direction == direction]
        in_group = [node for node in nodes if node.attrs["group"] == receive.attrs["group"]]
        return [node for node in in_group if _peer(graphs, own, node) == other]

    send = transfers(sender, rank, "send")[transfers(rank, sender, "receive").index(receive)]
    return sender, send.input("x")
