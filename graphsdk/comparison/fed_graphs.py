"""Graphs with their feeds, which can be run in their own dtypes and in float64."""

from collections.abc import Sequence

from graphsdk.comparison.expected import Expected
from graphsdk.comparison.matches import Results, computed_from_feeds, readable
from graphsdk.ir import Value
from graphsdk.ir.graph import Graph
from graphsdk.runtime.feeds import Feeds, bind, feed_per_rank, with_shapes
from graphsdk.runtime.simulation import simulate
from graphsdk.transforms.precision import in_float64


class FedGraphs:
    """One side of the comparison: a graph for each rank, with its feeds."""

    def __init__(self, graphs: Sequence[Graph], feeds: Feeds) -> None:
        # The feeds are converted first, so that the run in float64 sees them as the graph's own dtypes round them.
        pairs = zip(graphs, feed_per_rank(feeds, len(graphs)), strict=True)
        self._feeds = [dict(zip(graph.input_names, bind(graph, feed), strict=True)) for graph, feed in pairs]
        # With every size known, the checker can follow the splits further.
        cases = [
            (graph, tuple(own.shape for own in feed.values())) for graph, feed in zip(graphs, self._feeds, strict=True)
        ]
        specialized = {case: with_shapes(*case) for case in dict.fromkeys(cases)}
        self.graphs = [specialized[case] for case in cases]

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

    def expected_values(self, *, all_values: bool) -> dict[Value, Expected]:
        """Return the results of a single graph, each with the error that rounding gives it."""
        (rounded,) = self.run(use_float64=False, all_values=all_values)
        (exact,) = self.run(use_float64=True, all_values=all_values)
        from_feeds = computed_from_feeds(self.graphs[0])
        expected = {}
        for value in rounded:
            measured = Expected.of(value.node.label, rounded[value], exact[value], value.type.dtype)
            expected[value] = measured._replace(value=value, from_feeds=value.node in from_feeds)
        return expected
