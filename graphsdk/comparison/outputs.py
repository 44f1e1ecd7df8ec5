"""`compare`: running the reference and the ranks, and comparing their outputs."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np

from graphsdk.analysis.missing_weights import refuse_missing_weights
from graphsdk.checker import CheckWarning
from graphsdk.comparison.matching import Combination, Combined, Expected, combinations
from graphsdk.comparison.search import FaultSearch, Results, readable
from graphsdk.errors import CheckError, ConfigError, GraphError
from graphsdk.ir import Value
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.runtime.feeds import Feed, Feeds, bind, feed_per_rank
from graphsdk.runtime.simulation import simulate
from graphsdk.support import notebook
from graphsdk.topology.table import checked_nproc
from graphsdk.transforms.precision import in_float64

# The ranks' error may be this many times the error that rounding gives the reference. In float64 they can differ from
# it only through constants that were rounded beforehand. In their own dtypes they round more often than one device.
_TOLERANCE_IN_FLOAT64 = 3
_TOLERANCE_AS_WRITTEN = 32


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It is true if the ranks are right, and it prints as its message.

    Args:
        ok: Whether the ranks give the reference's results.
        message: The error of each output if they do. Otherwise, where they first go wrong and how.
        node: The name of the first of the ranks' nodes that is wrong. It is None if they are right, or if the checker
            refused to run them.
    """

    ok: bool
    message: str
    node: str | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        verdict = "The ranks match the reference." if self.ok else "The ranks do not match the reference."
        return notebook.heading(verdict) + notebook.paragraph(self.message)


def compare(
    graph: Graph, graphs: Graphs, feeds: Feed | None, rank_feeds: Feeds = None, nproc: int | None = None
) -> Comparison:
    """Run a single-device graph and its multi-rank version in this process, and find where they begin to differ.

    The ranks are right if each output is the reference's, either whole on each rank or concatenated over the ranks.
    They may differ from it by a small multiple of its own rounding error, which is measured by a run in float64.

    Args:
        graph: The reference, a graph for one device.
        graphs: One Graph that every rank runs, a Program, or a list with a Graph for each rank. Each has the same
            outputs as the reference, or none.
        feeds: The reference's inputs by name.
        rank_feeds: The ranks' inputs: one dict for all, or a list with one for each rank. The default is `feeds`.
        nproc: The number of ranks. It is needed only with a single Graph, unless `rank_feeds` is a list.

    Returns:
        A Comparison. Errors that the checker finds in the ranks' graphs are reported in it, and are not raised.

    Raises:
        GraphError: `graph` is not a Graph, or the ranks' graphs have another number of outputs.
        ConfigError: Nothing says how many ranks there are.
        FeedError: The feeds do not fit the graphs' inputs.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"compare takes the single-device Graph first; got {graph!r:.60}")
    rank_graphs = graph_per_rank(graphs, _world_size(graphs, rank_feeds, nproc))
    refuse_missing_weights([graph, *rank_graphs], "compare")
    output_counts = {len(rank_graph.outputs) for rank_graph in rank_graphs} - {0}
    if output_counts != {len(graph.outputs)}:
        raise GraphError(
            f"the reference has {len(graph.outputs)} outputs; give each rank's graph the same ones, or none"
        )
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", CheckWarning)
        try:
            reference = _FedGraphs([graph], feeds)
            ranks = _FedGraphs(rank_graphs, feeds if rank_feeds is None else rank_feeds)
            return _compare_outputs(reference, ranks)
        except CheckError as error:
            return Comparison(ok=False, message=str(error))


def _world_size(graphs: Graphs, rank_feeds: Feeds, nproc: int | None) -> int | None:
    """Return the number of ranks, or None where the graphs themselves tell it."""
    if nproc is not None:
        return checked_nproc(nproc)
    if not isinstance(graphs, Graph):
        return None
    if isinstance(rank_feeds, list | tuple):
        return len(rank_feeds)
    raise ConfigError("one graph can run on any number of ranks; say how many with nproc=")


class _FedGraphs:
    """One side of the comparison: a graph for each rank, with its feeds."""

    def __init__(self, graphs: Sequence[Graph], feeds: Feeds) -> None:
        self.graphs = graphs
        # The feeds are converted first, so that the run in float64 sees them as the graph's own dtypes round them.
        pairs = zip(graphs, feed_per_rank(feeds, len(graphs)), strict=True)
        self._feeds = [dict(zip(graph.input_names, bind(graph, feed), strict=True)) for graph, feed in pairs]

    def run(self, *, use_float64: bool, all_values: bool) -> list[Results]:
        """Return each rank's outputs, or all the values that it computes."""
        wanted: dict[Graph, Sequence[Value]] = {}
        runnable: dict[Graph, Graph] = {}
        for graph in dict.fromkeys(self.graphs):
            values = readable(value for node in graph.nodes for value in node.outputs) if all_values else graph.outputs
            names = [str(index) for index in range(len(values))]
            with_values = Graph(graph.name, graph.nodes, values, names, graph.groups)
            wanted[graph] = values
            runnable[graph] = in_float64(with_values) if use_float64 else with_values
        arrays_by_rank = simulate([runnable[graph] for graph in self.graphs], self._feeds)
        pairs = zip(self.graphs, arrays_by_rank, strict=True)
        return [dict(zip(wanted[graph], arrays, strict=True)) for graph, arrays in pairs]


def _expected_values(reference: _FedGraphs, *, all_values: bool) -> dict[Value, Expected]:
    (rounded,) = reference.run(use_float64=False, all_values=all_values)
    (exact,) = reference.run(use_float64=True, all_values=all_values)
    return {value: Expected.of(value, rounded[value], exact[value], value.type.dtype) for value in rounded}


def _compare_outputs(reference: _FedGraphs, ranks: _FedGraphs) -> Comparison:
    """Compare in float64 first, where a fault stands out from rounding, and then in the graphs' own dtypes."""
    (graph,) = reference.graphs
    expected_outputs = _expected_values(reference, all_values=False)
    lines = [f"the {len(ranks.graphs)} ranks give the reference's results"]
    for use_float64, tolerance in ((True, _TOLERANCE_IN_FLOAT64), (False, _TOLERANCE_AS_WRITTEN)):
        results = ranks.run(use_float64=use_float64, all_values=False)
        for index, name in enumerate(graph.output_names):
            expected = expected_outputs[graph.outputs[index]]
            outputs = {rank: own.outputs[index] for rank, own in enumerate(ranks.graphs) if own.outputs}
            match = _matching_combination(results, outputs, expected, tolerance)
            if match is None:
                all_expected = _expected_values(reference, all_values=True)
                all_results = ranks.run(use_float64=use_float64, all_values=True)
                node, cause = FaultSearch(all_expected, ranks.graphs, all_results, tolerance).find(outputs, expected)
                message = f"the output {name!r} is wrong. The ranks first leave the reference at {node.label}:"
                message += f"\n  {cause}"
                if not use_float64:
                    message += "\n  in float64 the two agree, so the cause is rounding or overflow"
                return Comparison(ok=False, message=message, node=node.name)
            if not use_float64:
                lines.append(
                    f"  {name}: {match.how.value}; rms error {match.rms_error(expected):.1e}, "
                    f"against {expected.rms_rounding:.1e} on one device"
                )
    return Comparison(ok=True, message="\n".join(lines))


def _matching_combination(
    results: Sequence[Results], outputs: dict[int, Value], expected: Expected, tolerance: float
) -> Combination | None:
    """Return how the ranks' outputs make up the expected one. A sum does not count, since it lacks an all-reduce."""
    for combination in combinations({rank: results[rank][value] for rank, value in outputs.items()}):
        if combination.how is not Combined.SUMMED and combination.matches(expected, tolerance):
            return combination
    return None
