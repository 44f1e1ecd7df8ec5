"""The checker's entry."""

from collections.abc import Sequence

from graphsdk.analysis.findings import Finding
from graphsdk.analysis.play import play
from graphsdk.analysis.replicas import check_gradients
from graphsdk.analysis.sums import check_values
from graphsdk.analysis.trace import trace_of
from graphsdk.errors import ConfigError
from graphsdk.graph import Graph, Graphs, graph_per_rank
from graphsdk.topology.table import checked_nproc


def check(graphs: Graphs, nproc: int | None = None) -> list[Finding]:
    """Find what would hang, mismatch or be summed too often, without running anything. Errors come first."""
    if isinstance(graphs, Graph) and nproc is None:
        raise ConfigError("one graph can run on any number of ranks; say how many with nproc=")
    return check_ranks(graph_per_rank(graphs, None if nproc is None else checked_nproc(nproc)))


def check_ranks(graphs: Sequence[Graph]) -> list[Finding]:
    by_graph = {graph: trace_of(graph) for graph in dict.fromkeys(graphs)}
    if not any(trace.events for trace in by_graph.values()):
        return []
    traces = {rank: by_graph[graph] for rank, graph in enumerate(graphs)}
    found = play(traces, len(graphs)) or check_values(graphs, traces) + check_gradients(graphs)
    return sorted(found, key=lambda item: item.severity != "error")
