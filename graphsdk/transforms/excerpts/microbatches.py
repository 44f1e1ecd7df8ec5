"""Telling the first micro-batch of a rank's graph from the others, which only repeat it."""

from collections.abc import Set

from graphsdk.ir import Graph, Node
from graphsdk.ir.plan import MICROBATCH_MARK


def original_name(node: Node) -> str:
    """Return the name that a node had before it was repeated. A gradient knows its forward node by that name."""
    return node.name.partition(MICROBATCH_MARK)[0]


def later_microbatches(graph: Graph, activations: Set[Node]) -> set[Node]:
    """Return the nodes that serve only the micro-batches after the first."""
    first_copies: dict[str, Node] = {}
    copies = set()
    for node in graph.nodes:
        if node in activations and first_copies.setdefault(original_name(node), node) is not node:
            copies.add(node)

    # Sends, and the sums over the micro-batches, have names of their own.
    unmarked = (node for node in graph.nodes if MICROBATCH_MARK not in node.name)
    later = copies | {node for node in unmarked if any(value.node in copies for value in node.operands)}

    for node in reversed(graph.nodes):
        if node not in activations or node.direction == "receive":
            readers = [reader for value in node.outputs for reader in graph.users[value]]
            if readers and later.issuperset(readers):
                later.add(node)
    return later
