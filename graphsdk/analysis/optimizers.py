"""Which variables a graph trains, and which optimiser each of the other variables belongs to."""

import hashlib
import json
from collections.abc import Iterator

from graphsdk.ir import Node
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of

# The owner of state whose optimiser trains a variable with no name. Like that variable, it belongs to its graph.
THIS_GRAPH = "this graph"


def weight_updates(graph: Graph) -> Iterator[Node]:
    """Yield the Assigns with which `minimize` updates weights, and not those that update the optimiser's state."""
    for node in graph.nodes:
        is_update = node.is_assign and node.provenance.update_of is not None
        if is_update and variable_of(node).provenance.update_of is None:
            yield node


def state_owners(graph: Graph) -> dict[str, str]:
    """Return the optimiser that each of the graph's moments, step counts and loss scales belongs to, by node name.

    Two graphs have the same optimiser if it has the same name and kind and trains the same variables. The names of
    the state's variables cannot tell two optimisers apart: they are the same by default, and they cannot be changed
    because checkpoints hold them.
    """
    # A weight's Assign does not tell the kind: a Cast of a master weight or ZeRO's all-gather may come before it.
    kinds = {node.provenance.update_of: node.op.name for node in graph.nodes if node.traits.optimizer_step}
    trained: dict[str, set[tuple[str, str]]] = {}  # by optimiser: each variable's name and kind of update
    for assign in weight_updates(graph):
        optimizer_name = assign.provenance.update_of or ""
        variable_name = variable_of(assign).attrs["shared_name"]
        kind = kinds.get(optimizer_name, "")
        trained.setdefault(optimizer_name, set()).add((variable_name, kind))
    identities = {name: _identity(name, variables) for name, variables in trained.items()}

    owners = {}
    for node in graph.nodes:
        if node.is_variable:
            if node.provenance.state_of is not None:
                owners[node.name] = node.provenance.state_of
            elif node.provenance.update_of in identities:
                owners[node.name] = identities[node.provenance.update_of]
    return owners


def _identity(optimizer_name: str, variables: set[tuple[str, str]]) -> str:
    if not all(name for name, _ in variables):
        return THIS_GRAPH
    return hashlib.sha256(json.dumps([optimizer_name, sorted(variables)]).encode()).hexdigest()[:16]
