"""`check`, which runs all the checks on the graphs of a world."""

from collections.abc import Sequence

from graphsdk.analysis.communication import trace_of
from graphsdk.checker.deadlock import check_communication
from graphsdk.checker.findings import Finding, Findings, finding
from graphsdk.checker.replicas import check_gradients
from graphsdk.checker.sums import check_values
from graphsdk.errors import ConfigError
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.ops.logic import select_alignment_problem
from graphsdk.topology.table import checked_nproc
from graphsdk.transforms.decompose import decompose, is_composite


def check(graphs: Graphs, nproc: int | None = None) -> list[Finding]:
    """Find what would hang, mismatch, be summed wrongly, or mean something else on an NPU, without running anything.

    Ranks are followed only as far as their first mismatch, and sums are checked only once the communication fits. So
    check again after a fix. docs/checks.md has an example of each finding.

    Args:
        graphs: One Graph that every rank runs, a Program, or a list with a Graph for each rank.
        nproc: The number of ranks. It is needed only with a single Graph.

    Returns:
        A list of the findings, with the errors first. It is empty if nothing was found, and a notebook shows it as
        a table.

    Raises:
        ConfigError: `nproc` is missing for a single Graph, or is not a valid number of ranks.
        GraphError: `graphs` is none of the above, or is for another number of ranks than `nproc`.
    """
    if isinstance(graphs, Graph) and nproc is None:
        raise ConfigError("one graph can run on any number of ranks; say how many with nproc=")
    per_rank = graph_per_rank(graphs, None if nproc is None else checked_nproc(nproc))
    return Findings(check_ranks(per_rank) + _check_differences_on_npus(per_rank))


def _check_differences_on_npus(graphs: Sequence[Graph]) -> list[Finding]:
    """Find the nodes that would compute something else on an NPU.

    Runs leave this check out, because it concerns none of their results and the builder has already warned.
    """
    problems_of = {graph: _problems_on_npus(graph) for graph in set(graphs)}
    places: dict[str, dict[int, str]] = {}
    for rank, graph in enumerate(graphs):
        for message, label in problems_of[graph]:
            places.setdefault(message, {})[rank] = label
    return [finding("select-alignment", message, labels) for message, labels in places.items()]


def _problems_on_npus(graph: Graph) -> list[tuple[str, str]]:
    """Return a message and the node's label for each such node of one graph."""
    problems = []
    for node in graph.walk():
        if problem := select_alignment_problem(node):
            problems.append((f"at {node.name}, {problem}", node.label))
    return problems


def check_ranks(graphs: Sequence[Graph]) -> list[Finding]:
    """Return the findings about how the ranks work together, given each rank's graph. Errors come first."""
    trace_by_graph = {graph: trace_of(graph) for graph in dict.fromkeys(graphs)}
    if not any(trace.events for trace in trace_by_graph.values()):
        return []
    traces = {rank: trace_by_graph[graph] for rank, graph in enumerate(graphs)}
    findings = check_communication(traces, len(graphs))
    if not findings:
        findings = check_values(_with_composites_decomposed(graphs), traces) + check_gradients(graphs)
    return sorted(findings, key=lambda item: item.severity != "error")


def _with_composites_decomposed(graphs: Sequence[Graph]) -> list[Graph]:
    """Decompose composite operators, so that the sums in them are seen. This adds no collective, so traces hold."""
    decomposed = {graph: decompose(graph, is_composite, where_possible=True) for graph in set(graphs)}
    return [decomposed[graph] for graph in graphs]
