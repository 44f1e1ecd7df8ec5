"""Telling which of the ranks' graphs run together, when each rank has dumped several."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class MatchedGraphs(Generic[T]):
    """One graph of each rank. If the match is not certain, each has any number, to be taken one after the other."""

    by_rank: Mapping[int, Sequence[T]]
    is_certain: bool = True


def match_graphs(
    graphs: Mapping[int, Sequence[tuple[int, T]]], communicates: Callable[[T], bool]
) -> Iterator[MatchedGraphs[T]]:
    """Match graphs, which come with their ids, in the order in which each rank compiled them."""
    if all(len(own) == 1 for own in graphs.values()):
        yield MatchedGraphs({rank: [graph for _, graph in own] for rank, own in graphs.items()})
        return
    keyed = {rank: _by_key(own) for rank, own in graphs.items()}
    first_ranks = next(iter(keyed.values()))
    if all(own.keys() == first_ranks.keys() for own in keyed.values()):
        for key in first_ranks:
            yield MatchedGraphs({rank: [own[key]] for rank, own in keyed.items()})
        return
    # A rank may have graphs of its own, such as one that saves a checkpoint, which shift the ids of the later ones.
    left = {rank: [key for key, graph in own.items() if communicates(graph)] for rank, own in keyed.items()}
    while all(left.values()) and len({keys[0] for keys in left.values()}) == 1:
        yield MatchedGraphs({rank: [keyed[rank][keys.pop(0)]] for rank, keys in left.items()})
    if any(left.values()):
        rest = {rank: [keyed[rank][key] for key in keys] for rank, keys in left.items()}
        yield MatchedGraphs(rest, is_certain=False)


def _by_key(graphs: Sequence[tuple[int, T]]) -> dict[tuple[int, int], T]:
    """Number the graphs that share an id, as all do that no session has compiled."""
    counts: collections.Counter[int] = collections.Counter()
    keyed = {}
    for graph_id, graph in graphs:
        keyed[graph_id, counts[graph_id]] = graph
        counts[graph_id] += 1
    return keyed
