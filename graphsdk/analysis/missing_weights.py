"""Refusing the graphs of a module on the meta device, wherever the values of their weights are needed."""

from collections.abc import Sequence

from graphsdk.errors import GraphError
from graphsdk.ir.graph import Graph
from graphsdk.ir.weights.base import WHY_MISSING

_MAX_NAMES_SHOWN = 3


def refuse_missing_weights(graphs: Sequence[Graph], action: str) -> None:
    """Raise a GraphError that names the missing weights, if there are any. `action` is a verb, such as "run"."""
    for graph in graphs:
        if graph.missing_weights:
            raise GraphError(f"cannot {action} {graph.name!r}: {_describe(graph)}. {WHY_MISSING}")


def _describe(graph: Graph) -> str:
    names = [repr(node.name) for node in graph.missing_weights]
    listed = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        listed += f" and {len(names) - _MAX_NAMES_SHOWN} more"
    noun = "weights" if len(names) > 1 else "weight"
    return f"it has no values for the {noun} {listed}"
