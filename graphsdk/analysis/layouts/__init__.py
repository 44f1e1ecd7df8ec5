"""Inferring, from the ranks' graphs alone, whether each value is replicated, split or a partial sum.

docs/architecture.md explains the method. `inference.py` drives it along one axis of the world.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from graphsdk.analysis.layouts.axes import axes_of
from graphsdk.analysis.layouts.inference import Inference, Observer
from graphsdk.ir.graph import Graph


class AxisLayouts(NamedTuple):
    """An inference, and the ranks of all the sets that it holds for because they run the same graphs."""

    inference: Inference
    graph_numbers: dict[int, int]  # for each rank, the place of its value in a joint value


def infer_world(
    graphs: Sequence[Graph], output_count: int | None = None, observer: Observer | None = None
) -> list[AxisLayouts]:
    """Infer the layouts along each axis, given each rank's graph. Their communication must be known to match."""
    results: dict[Hashable, AxisLayouts] = {}
    for axis in axes_of(graphs):
        own_graphs = [graphs[rank] for rank in axis.ranks]
        case = (axis.name, *own_graphs, *axis.reaches.values())
        if case not in results:
            results[case] = AxisLayouts(Inference(axis, own_graphs, output_count, observer), {})
        inference, graph_numbers = results[case]
        graph_numbers.update(zip(axis.ranks, inference.facts.graph_numbers, strict=True))
    return list(results.values())
