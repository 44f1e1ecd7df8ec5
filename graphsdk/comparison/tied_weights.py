"""A weight that several stages of a pipeline hold, of whose gradient each stage has only its own part.

Different nodes compute the parts, so they are no counterparts, and `Matches` never adds them up.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from graphsdk.comparison.causes import RootCause
from graphsdk.comparison.expected import Expected
from graphsdk.comparison.matches import Results
from graphsdk.comparison.stages import stages_before
from graphsdk.errors import name_ranks
from graphsdk.ir import Value
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import WORLD_GROUP


def unsummed_over_stages(
    graphs: Sequence[Graph], results: Sequence[Results], outputs: Mapping[int, Value], right: Expected, tolerance: float
) -> RootCause | None:
    """Return the cause if the outputs of several stages are gradients of one variable, and add up to the right one."""
    holders: dict[str, list[int]] = {}
    for rank, output in outputs.items():
        if results[rank][output].shape == right.exact.shape:
            for name in _differentiated_variables(graphs[rank], output):
                holders.setdefault(name, []).append(rank)
    for name, ranks in holders.items():
        # The replicas of a stage have summed their gradients already, so one of them stands for all.
        parts = {stages_before(graphs, rank): results[rank][outputs[rank]].astype(np.float64) for rank in ranks}
        if len(parts) > 1 and right.accepts(np.sum(list(parts.values()), 0), tolerance):
            message = (
                f"it is only a partial sum of the reference's {right.label}; "
                f"{name_ranks(ranks)} hold the variable {name!r}, and each stage has its own part of the gradient"
            )
            return RootCause("partial-output", outputs[ranks[0]].node, message, _remedy(graphs, name, ranks))
    return None


def _remedy(graphs: Sequence[Graph], name: str, ranks: Sequence[int]) -> str:
    """In a stage that uses groups, `replicated=True` stands for those groups, and not for all ranks."""
    used = {node.attrs["group"] for graph in graphs for node in graph.walk() if node.traits.collective}
    if len(ranks) == len(graphs) and used == {WORLD_GROUP}:
        return f"create {name!r} with replicated=True on every stage"
    return f"declare a group of {name_ranks(ranks)}, and create {name!r} with replicated=<that group's name>"


def _differentiated_variables(graph: Graph, output: Value) -> list[str]:
    """Return the variables whose gradients an output is made from, for instance as a sum over micro-batches."""
    needed = {output.node}
    for node in reversed(graph.nodes):
        if node in needed and node.provenance.gradient_of is None:
            needed.update(value.node for value in node.operands)
    differentiated = {node.provenance.gradient_of for node in needed}
    return [node.name for node in graph.nodes if node.is_variable and node.name in differentiated]
