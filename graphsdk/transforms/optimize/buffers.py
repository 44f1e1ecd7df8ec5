"""Which nodes may write into one of their inputs."""

import collections

from graphsdk.builder import rewrite
from graphsdk.ir import Node, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of


def reusable_inputs(graph: Graph) -> dict[Node, int]:
    """Element-wise nodes, each with an input of its own type that they read last, and that nothing views."""
    found = {}
    for node in graph.nodes:
        if (
            node.traits.can_overwrite_input
            and node.type.is_static
            and {v.type.dtype for v in node.operands} <= dtypes.FLOATS & {node.type.dtype}
        ):
            for index, value in enumerate(node.operands):
                is_fresh = value.node.traits.fresh_output and value.index == 0
                users = graph.users[value]
                if is_fresh and value.type == node.type and users[-1] is node and all(map(_only_reads, users)):
                    found[node] = index
                    break
    return found


def _only_reads(node: Node | None) -> bool:
    if node is not None and node.traits.sums_elements and not node.traits.fresh_output:
        return node.type.is_static and node.type.shape != node.operands[0].type.shape  # or it passes its input on
    return node is not None and node.traits.fresh_output and not node.effect


def mark_reuse(graph: Graph) -> Graph:
    """The graph with `reusable_inputs` in the nodes' provenance, for a dump. A plan works them out anew."""
    found = reusable_inputs(graph)
    return rewrite(
        graph,
        found,
        lambda replay, node: replay.copy(node, provenance=node.provenance._replace(reuses_input=found[node])),
    )


def state_updated_in_place(graph: Graph) -> dict[Node, Node]:
    """The variables that may be overwritten, each with the node that alone reads it and gives its next value."""
    assigns = [node for node in graph.nodes if node.is_assign]
    counts = collections.Counter(map(variable_of, assigns))
    found: dict[Node, list[Node]] = {}
    for ref, new in (assign.operands for assign in assigns):
        old = new.node.traits.updated_ports.get(new.index)
        if old is not None and new.node.input(old) == ref and counts[ref.node] == 1 and len(graph.users[ref]) == 2:
            found.setdefault(new.node, []).append(ref.node)
    return {
        variable: node for node, own in found.items() if len(own) == len(node.traits.updated_ports) for variable in own
    }


def final_updates(graph: Graph) -> dict[Node, list[Node]]:
    """The optimiser steps whose results go only into their variables, each with its Assigns.

    They can wait until the rest of the run has succeeded, and then overwrite the variables.
    """
    counts = collections.Counter(variable_of(node) for node in graph.nodes if node.is_assign)
    found = {}
    for node in (node for node in graph.nodes if node.traits.optimizer_step):
        assigns = [
            user
            for ref, new in zip(node.operands, node.outputs, strict=False)
            for user in graph.users[new]
            if user and user.is_assign and user.operands == [ref, new] and counts[ref.node] == 1
        ]
        uses = sum(len(graph.users[value]) for own in (node, *assigns) for value in own.outputs)
        if len(assigns) == uses == 3:
            found[node] = assigns
    return found
