"""Refusing to compute with a graph that lacks the values of its weights, or the meaning of an operator."""

from collections.abc import Sequence

from graphsdk.errors import GraphError
from graphsdk.ir.graph import Graph
from graphsdk.ir.weights.base import WHY_MISSING
from graphsdk.support.text import name_some

_MAX_NAMES_SHOWN = 3


def refuse_incomplete(graphs: Sequence[Graph], action: str) -> None:
    """Raise a GraphError that names the missing weights or the opaque nodes. `action` is a verb, such as "run"."""
    for graph in graphs:
        if graph.missing_weights:
            raise GraphError(f"cannot {action} {graph.name!r}: {_describe(graph)}. {WHY_MISSING}")
        if graph.opaque_nodes:
            first = graph.opaque_nodes[0]
            raise GraphError(
                f"cannot {action} {graph.name!r}: graphsdk does not know the operator {first.attrs['op_type']} at "
                f"{first.label}, so the graph can only be checked and saved. Write that part with other operators"
            )


def _describe(graph: Graph) -> str:
    names = [repr(node.name) for node in graph.missing_weights]
    noun = "weights" if len(names) > 1 else "weight"
    return f"it has no values for the {noun} {name_some(names, at_most=_MAX_NAMES_SHOWN)}"
