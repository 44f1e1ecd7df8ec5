"""The checker's entry."""

from collections.abc import Sequence

from graphsdk.analysis.communication import trace_of
from graphsdk.checker.deadlock import play
from graphsdk.checker.findings import Finding, finding
from graphsdk.checker.replicas import check_gradients
from graphsdk.checker.sums import check_values
from graphsdk.errors import ConfigError
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.ops.logic import select_alignment_problem
from graphsdk.topology.table import checked_nproc
from graphsdk.transforms.decompose import decompose, is_composite


def check(graphs: Graphs, nproc: int | None = None) -> list[Finding]:
    """Find what would hang, mismatch, be summed wrongly or mean something else on a card. Errors come first."""
    if isinstance(graphs, Graph) and nproc is None:
        raise ConfigError("one graph can run on any number of ranks; say how many with nproc=")
    per_rank = graph_per_rank(graphs, None if nproc is None else checked_nproc(nproc))
    return check_ranks(per_rank) + _check_for_cards(per_rank)


def _check_for_cards(graphs: Sequence[Graph]) -> list[Finding]:
    """Runs leave this out: it changes none of their results, and the builder has warned of it."""
    problems = {graph: [(node, select_alignment_problem(node)) for node in graph.walk()] for graph in set(graphs)}
    places: dict[str, dict[int, str]] = {}
    for rank, graph in enumerate(graphs):
        for node, problem in problems[graph]:
            if problem:
                places.setdefault(f"at {node.name}, {problem}", {})[rank] = node.label
    return [finding("select-alignment", message, by_rank) for message, by_rank in places.items()]


def check_ranks(graphs: Sequence[Graph]) -> list[Finding]:
    by_graph = {graph: trace_of(graph) for graph in dict.fromkeys(graphs)}
    if not any(trace.events for trace in by_graph.values()):
        return []
    traces = {rank: by_graph[graph] for rank, graph in enumerate(graphs)}
    found = play(traces, len(graphs)) or check_values(_with_composites_decomposed(graphs), traces) + check_gradients(
        graphs
    )
    return sorted(found, key=lambda item: item.severity != "error")


def _with_composites_decomposed(graphs: Sequence[Graph]) -> list[Graph]:
    """A decomposition adds no collective, so the graphs' communication stays as it is."""
    decomposed = {graph: decompose(graph, is_composite, where_possible=True) for graph in set(graphs)}
    return [decomposed[graph] for graph in graphs]
