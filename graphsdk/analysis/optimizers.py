"""Which variables a graph trains, and whose state the others are."""

import hashlib
import json
from collections.abc import Iterator

from graphsdk.builder.builder import variable_of
from graphsdk.ir import Node
from graphsdk.ir.graph import Graph
from graphsdk.ir.marks import OWNER_MARK, UPDATE_MARK
from graphsdk.ops.optimizers import ADAMS

# The owner of state whose optimiser trains a variable with no name. Like that variable, it belongs to its graph.
THIS_GRAPH = "this graph"


def weight_updates(graph: Graph) -> Iterator[Node]:
    """The Assigns with which `minimize` updates weights, as opposed to its own state."""
    for node in graph.nodes:
        is_update = node.op.name == "Assign" and UPDATE_MARK in node.annotations
        if is_update and UPDATE_MARK not in variable_of(node).annotations:
            yield node


def state_owners(graph: Graph) -> dict[str, str]:
    """The optimiser that each of the graph's moments, step counts and loss scales belongs to, by the node's name.

    Two graphs have the same optimiser if it has the same name and kind and trains the same variables. The names of
    the state cannot tell, because they are the same by default, and checkpoints hold them.
    """
    trained: dict[str, set[tuple[str, str]]] = {}
    for assign in weight_updates(graph):
        update = assign.operands[1].node.op.name
        kind = update if update in ADAMS else ""
        trained.setdefault(assign.annotations[UPDATE_MARK], set()).add((variable_of(assign).attrs["shared_name"], kind))
    identities = {name: _identity(name, variables) for name, variables in trained.items()}

    owners = {}
    for node in graph.nodes:
        if node.op.name == "Variable":
            if OWNER_MARK in node.annotations:
                owners[node.name] = node.annotations[OWNER_MARK]
            elif node.annotations.get(UPDATE_MARK) in identities:
                owners[node.name] = identities[node.annotations[UPDATE_MARK]]
    return owners


def _identity(optimizer_name: str, variables: set[tuple[str, str]]) -> str:
    if not all(name for name, _ in variables):
        return THIS_GRAPH
    return hashlib.sha256(json.dumps([optimizer_name, sorted(variables)]).encode()).hexdigest()[:16]
