"""Running both sides again with all their inner values, in order to find a cause."""

import numpy as np

from graphsdk.comparison.causes import RootCause
from graphsdk.comparison.expected import TOLERANCE_AS_WRITTEN
from graphsdk.comparison.fed_graphs import FedGraphs
from graphsdk.comparison.inferred_causes import InferredCauses
from graphsdk.comparison.matches import Matches
from graphsdk.comparison.near_ties import chooses
from graphsdk.comparison.search import find_cause, find_near_tie, wrongly_received
from graphsdk.comparison.stages import sent_value
from graphsdk.comparison.tied_weights import unsummed_over_stages
from graphsdk.ir import dtypes


def diagnose(reference: FedGraphs, ranks: FedGraphs, index: int, *, use_float64: bool, tolerance: float) -> RootCause:
    """Return why an output is wrong, in float64 or else only in the graphs' own dtypes."""
    expected = reference.expected_values(all_values=True)
    results = ranks.run(use_float64=use_float64, all_values=True)
    right = expected[reference.graphs[0].outputs[index]]
    outputs = {rank: graph.outputs[index] for rank, graph in enumerate(ranks.graphs) if graph.outputs}
    if unsummed := unsummed_over_stages(ranks.graphs, results, outputs, right, tolerance):
        return unsummed
    arrays = {rank: results[rank][output] for rank, output in outputs.items()}
    wrong_ranks = [
        rank
        for rank, array in arrays.items()
        if array.shape != right.exact.shape or not right.accepts(array.astype(np.float64), tolerance)
    ]
    rank = (wrong_ranks or list(arrays))[0]
    wrong = ranks.graphs[rank].outputs[index]
    is_pipeline = not all(graph.outputs for graph in ranks.graphs)
    while True:  # Each step goes back to an earlier send, so it ends.
        matches = Matches(reference.graphs[0], expected, ranks.graphs, results, rank=rank, tolerance=tolerance)
        tie = None if use_float64 else find_near_tie([wrong], matches)
        if tie is not None:
            return tie
        receive = wrongly_received(wrong, matches) if is_pipeline else None
        if receive is None:
            break
        rank, wrong = sent_value(ranks.graphs, rank, receive)
    cause = find_cause(wrong, matches, InferredCauses(ranks.graphs, results, expected))
    return cause if use_float64 or cause.code == "not-finite" else RootCause("rounding", cause.node, cause.message)


def harmless_near_tie(reference: FedGraphs, ranks: FedGraphs) -> RootCause | None:
    """Return a choice that rounding in a 16-bit type has changed, although the ranks' results are right.

    The reference's own rounding changes such choices too, so its error, and with it the tolerance, can be large.
    """
    rank = next(rank for rank, graph in enumerate(ranks.graphs) if graph.outputs)
    graph = ranks.graphs[rank]
    has_halves = any(type.dtype in dtypes.HALVES for node in graph.nodes for type in node.types)
    if not has_halves or not any(map(chooses, graph.nodes)):
        return None
    expected = reference.expected_values(all_values=True)
    results = ranks.run(use_float64=False, all_values=True)
    matches = Matches(reference.graphs[0], expected, ranks.graphs, results, rank=rank, tolerance=TOLERANCE_AS_WRITTEN)
    return find_near_tie(graph.outputs, matches)
