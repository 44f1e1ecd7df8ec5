"""Fetches: values inside a graph that a run returns after the graph's own outputs."""

from collections.abc import Sequence

from graphsdk.errors import GraphError, suggestion
from graphsdk.ir import dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.plan import MICROBATCH_MARK


def fetch_names(fetch: Sequence[str]) -> tuple[str, ...]:
    """Check the `fetch` argument of a run, and return it as a tuple. A single name is allowed too."""
    names = (fetch,) if isinstance(fetch, str) else fetch
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise GraphError(f"fetch takes a list of names, such as [tensor.name]; got {fetch!r:.60}")
    return tuple(names)


def with_fetches(graph: Graph, fetch: Sequence[str]) -> Graph:
    """Return a new graph that also outputs these values, each named `<node>` or `<node>:<index>`."""
    values = graph.values_by_name if fetch else {}
    for name in fetch:
        if name not in values and any(own.startswith(name + MICROBATCH_MARK) for own in values):
            raise GraphError(
                f"cannot fetch {name!r}, which is computed once for each micro-batch; make it an output before you "
                "shard the graph"
            )
        if name not in values:
            raise GraphError(
                f"cannot fetch {name!r}: the graph {graph.name!r} has no such value{suggestion(name, values)}"
            )
        if values[name].type.dtype in dtypes.BLOCKS:
            raise GraphError(f"cannot fetch {name!r}, which is {values[name].type.dtype}; fetch a Cast of it")
    outputs = [*graph.outputs, *(values[name] for name in fetch)]
    output_names = [*graph.output_names, *(f"fetched {index}: {name}" for index, name in enumerate(fetch))]
    return Graph(graph.name, graph.nodes, outputs, output_names, graph.groups)
