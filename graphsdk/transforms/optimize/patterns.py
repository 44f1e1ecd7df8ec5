"""What the passes share to find patterns of nodes, and to rewrite them.

A node with control edges is never fused into another or skipped, because its edges would be lost.
"""

from collections.abc import Mapping

from graphsdk.builder import Replay
from graphsdk.ir import Node, Value
from graphsdk.ir.graph import Graph


def nodes_without_controls(graph: Graph) -> list[Node]:
    """Return the nodes that have no control edges."""
    return [node for node in graph.nodes if not node.controls]


def can_absorb(graph: Graph, user: Node, value: Value) -> bool:
    """Whether `user` can take in the node that computes `value`: nothing else reads it, and it has no control edges."""
    return not value.node.controls and set(graph.users[value]) == {user}


def inputs_with(replay: Replay, node: Node, replacements: Mapping[str, Value]) -> list[Value | None]:
    """Return the inputs for a copy of a node, with other new values at the named ports."""
    ports = node.op.port_of_each(len(node.inputs))
    return [replacements.get(port.name, value) for port, value in zip(ports, replay.inputs(node), strict=True)]


def new_inputs(replay: Replay, node: Node, *ports: str) -> list[Value]:
    """Return the new values that stand for an old node's inputs at these ports."""
    return [replay.values[node.input(port)] for port in ports]
