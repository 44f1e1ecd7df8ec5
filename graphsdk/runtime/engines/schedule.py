"""The order in which a rank runs the nodes of a graph, and which of them need no work."""

from collections.abc import Collection, Iterator, Sequence

from graphsdk.analysis.agreement import Batch
from graphsdk.analysis.communication import depends_on
from graphsdk.ir import Node
from graphsdk.ir.graph import Graph
from graphsdk.runtime.engines.nodes import is_known

Step = tuple[Node, ...]  # one node, or all-reduces that share a message


def needs_no_call(graph: Graph, node: Node, in_place: Collection[Node]) -> bool:
    """Whether the node's value is there without any work. `in_place` has the nodes that overwrite their variables."""
    if node.is_assign:
        is_already_stored = node.input("value").node in in_place
        return is_already_stored and not graph.users[node.outputs[0]]
    return node.is_constant or node.is_input or node.is_variable or is_known(node)


def scheduled(graph: Graph, batches: Sequence[Batch]) -> Iterator[Step]:
    """Yield the nodes in the order to run them, one at a time, or together if they share a message.

    That is the graph's order, except that a batch waits for its last member, and its dependents wait for the batch.
    """
    batch_of = {name: batch for batch in batches for message in batch for name in message}
    members: dict[str, Node] = {}  # of the batch that is being collected
    dependents: list[Node] = []
    waiting: set[Node] = set()  # both of those
    for node in graph.nodes:
        if node.name in batch_of:
            batch = batch_of[node.name]
            members[node.name] = node
            waiting.add(node)
            is_complete = len(members) == sum(map(len, batch))
            if is_complete:
                yield from (tuple(members[name] for name in message) for message in batch)
                yield from ((dependent,) for dependent in dependents)
                members.clear()
                dependents.clear()
                waiting.clear()
        elif waiting and depends_on(node, waiting):
            dependents.append(node)
            waiting.add(node)
        else:
            yield (node,)
