"""Choosing among the planner's candidates. Those that share a node exclude each other."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

from graphsdk.ir import Node, Value


@dataclasses.dataclass(eq=False)
class Candidate:
    """Labels that are split together or not at all."""

    labels: list[tuple[Node, int]] = dataclasses.field(default_factory=list)  # each a node and its label's number
    hints: list[tuple[Value, int]] = dataclasses.field(default_factory=list)  # each a value and its dimension
    gain: float = 0  # the multiply-adds that it spreads over the ranks, less the price of its traffic
    traffic: float = 0  # the elements that it makes the ranks exchange


Conflicts = Mapping[Candidate, set[Candidate]]


def best_set(candidates: list[Candidate]) -> list[Candidate]:
    """Choose candidates that share no node, with as much gain as a local search finds."""
    by_node: dict[Node, list[Candidate]] = {}
    for candidate in candidates:
        for node, _ in candidate.labels:
            by_node.setdefault(node, []).append(candidate)
    conflicts = {
        candidate: {other for node, _ in candidate.labels for other in by_node[node]} - {candidate}
        for candidate in candidates
    }
    chosen = _local_search(candidates, conflicts)
    if chosen:
        # A candidate that runs through all layers, as the residual stream does, is not displaced by any single swap.
        widest = max((own for own in candidates if own in chosen), key=lambda own: len(conflicts[own]))
        without_widest = _local_search([own for own in candidates if own is not widest], conflicts)
        chosen = max(chosen, without_widest, key=_total_gain)
    return [candidate for candidate in candidates if candidate in chosen]


def _total_gain(candidates: Iterable[Candidate]) -> float:
    return math.fsum(candidate.gain for candidate in candidates)


def _local_search(candidates: list[Candidate], conflicts: Conflicts) -> set[Candidate]:
    """Start greedily, from the least traffic for each unit of gain, and then swap candidates in while that pays."""
    best_first = sorted(candidates, key=lambda candidate: candidate.traffic / candidate.gain)
    priority = {candidate: position for position, candidate in enumerate(best_first)}

    def extended(chosen: set[Candidate], others: Iterable[Candidate]) -> set[Candidate]:
        for other in sorted(others, key=priority.__getitem__):
            if conflicts[other].isdisjoint(chosen):
                chosen.add(other)
        return chosen

    chosen = extended(set(), candidates)
    has_improved = True
    while has_improved:
        has_improved = False
        for candidate in best_first:
            if candidate in chosen:
                continue
            dropped = chosen & conflicts[candidate]
            freed = {other for own in dropped for other in conflicts[own] if other in priority}
            trial = extended((chosen - dropped) | {candidate}, freed)
            if _total_gain(trial - chosen) > _total_gain(dropped):
                chosen = trial
                has_improved = True
    return chosen
