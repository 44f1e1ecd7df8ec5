"""`check`, which runs all the checks on the graphs of a world."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from graphsdk.analysis.communication import trace_of
from graphsdk.analysis.layouts import AxisLayouts, infer_world
from graphsdk.analysis.layouts.inference import Observer
from graphsdk.checker.cards import check_on_card
from graphsdk.checker.deadlock import check_communication
from graphsdk.checker.findings import Finding, Findings, LocatedFinding, finding
from graphsdk.checker.forms import with_composites_decomposed, with_products_unfused
from graphsdk.checker.ignoring import is_ignored
from graphsdk.checker.layouts import check_layouts
from graphsdk.checker.replicas import check_gradients
from graphsdk.checker.sums import check_values
from graphsdk.errors import ConfigError
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.ops.logic import select_alignment_problem
from graphsdk.topology.table import checked_nproc

_ALSO_REPORTED_AS = {
    "unsummed-gradient": ("tied-mismatch",),
    "already-reduced": ("wrong-group",),
    "counted-n-times": ("wrong-group",),
}


def check(graphs: Graphs, nproc: int | None = None, *, target: str | None = None) -> list[Finding]:
    """Find what would hang, mismatch, give wrong numbers, or mean something else on an NPU, without running anything.

    Ranks are followed only as far as their first mismatch, and numbers are checked only once the communication fits. So
    check again after a fix. docs/checks.md has an example of each finding.

    Args:
        graphs: One Graph that every rank runs, a Program, or a list with a Graph for each rank.
        nproc: The number of ranks. It is needed only with a single Graph.
        target: A card to check for too. With "a2", the dtypes and reductions that an Ascend A2 lacks give warnings.

    Returns:
        A list of the findings, with the errors first. It is empty if nothing was found, and a notebook shows it as
        a table.

    Raises:
        ConfigError: `nproc` is missing for a single Graph, or is not a valid number of ranks, or `target` is unknown.
        GraphError: `graphs` is none of the above, or is for another number of ranks than `nproc`.
    """
    per_rank = graphs_to_check(graphs, nproc)
    on_card = [] if target is None else check_on_card(per_rank, target)
    return Findings(check_ranks(per_rank) + _check_differences_on_npus(per_rank) + on_card)


def graphs_to_check(graphs: Graphs, nproc: int | None) -> list[Graph]:
    """Return each rank's graph, given the arguments of `check`."""
    if isinstance(graphs, Graph) and nproc is None:
        raise ConfigError("one graph can run on any number of ranks; say how many with nproc=")
    return graph_per_rank(graphs, None if nproc is None else checked_nproc(nproc))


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
        problem = select_alignment_problem(node)
        if problem and "select-alignment" not in node.provenance.ignored_findings:
            problems.append((f"at {node.name}, {problem}", node.label))
    return problems


def check_ranks(
    graphs: Sequence[Graph], *, output_count: int | None = None, with_layouts: bool = True
) -> list[Finding]:
    """Return the findings about how the ranks work together, given each rank's graph. Errors come first.

    Outputs beyond the first `output_count` are fetches, which may well be partial.
    """
    found = locate_findings(graphs, output_count=output_count, with_layouts=with_layouts)
    return reported(found)


def reported(found: Sequence[LocatedFinding], *, is_of_loop: bool = False) -> list[Finding]:
    """Return the findings that are neither silenced nor repeats. In a loop, any kind of finding can repeat."""
    return [own.finding for own in _once_per_line([own for own in found if not is_ignored(own)], is_of_loop)]


def locate_findings(
    graphs: Sequence[Graph],
    *,
    output_count: int | None = None,
    with_layouts: bool = True,
    observer: Observer | None = None,
    judge_layouts: Callable[[Sequence[AxisLayouts]], list[LocatedFinding]] = check_layouts,
) -> list[LocatedFinding]:
    """Return the findings of `check_ranks` with their nodes. None is left out as silenced or as a repeat."""
    trace_by_graph = {graph: trace_of(graph) for graph in dict.fromkeys(graphs)}
    communicates = any(trace.events for trace in trace_by_graph.values())
    # Copies of one graph that never communicate show no split, unless one is declared or seen in a run.
    has_declarations = any(node.provenance.declared_layouts for node in graphs[0].nodes)
    may_be_split = len(graphs) > 1 and (len(trace_by_graph) > 1 or has_declarations or observer is not None)
    if not communicates and not (may_be_split and with_layouts):
        return []
    traces = {rank: trace_by_graph[graph] for rank, graph in enumerate(graphs)}
    found = [LocatedFinding(own) for own in check_communication(traces, len(graphs))]
    if not found:
        decomposed = with_composites_decomposed(graphs)
        of_gradients = check_gradients(graphs) if communicates else []
        of_sums = check_values(decomposed, traces) if communicates else []
        axes = infer_world(with_products_unfused(decomposed), output_count, observer) if with_layouts else []
        of_layouts = judge_layouts(axes)
        for inference, _ in axes:
            inference.release()
        # The checks see some of the same mistakes. A finding is kept from the one that can say more about it.
        found = _not_among(of_sums, of_layouts) + of_gradients + _not_among(of_layouts, of_gradients)
    return sorted(found, key=lambda own: own.finding.severity != "error")


def _not_among(found: Sequence[LocatedFinding], better: Sequence[LocatedFinding]) -> list[LocatedFinding]:
    """Return the findings at whose nodes no better one tells of the same mistake."""
    reported = {(node.name, own.finding.code) for own in better for node in own.nodes}

    def is_reported(own: LocatedFinding) -> bool:
        codes = (own.finding.code, *_ALSO_REPORTED_AS.get(own.finding.code, ()))
        return any((node.name, code) in reported for node in own.nodes for code in codes)

    return [own for own in found if not is_reported(own)]


def _once_per_line(found: Sequence[LocatedFinding], is_of_loop: bool) -> list[LocatedFinding]:
    """Keep one of the findings with evidence that the same lines give again, as in each layer of a model."""
    by_lines: dict[Hashable, list[LocatedFinding]] = {}
    for number, own in enumerate(found):
        lines = tuple(dict.fromkeys(node.source for node in own.nodes))
        can_repeat = (is_of_loop or own.finding.evidence) and lines and None not in lines and own.nodes[0].inputs
        by_lines.setdefault((own.finding.code, lines, *own.finding.ranks) if can_repeat else number, []).append(own)
    kept = []
    for first, *others in by_lines.values():
        more = [f"and at {len(others)} more {'nodes' if len(others) > 1 else 'node'} from that line"] if others else []
        kept.append(first._replace(finding=dataclasses.replace(first.finding, places=first.finding.places + more)))
    return kept
