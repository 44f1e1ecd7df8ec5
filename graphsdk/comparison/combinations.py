"""The ways in which the ranks' arrays can make up one value."""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphsdk.comparison.expected import Expected, rms
from graphsdk.ir.dtypes import Array
from graphsdk.ir.node import WORLD_GROUP, RankSets


class Combined(enum.Enum):
    """How the ranks' arrays are put together. The values are the words that reports use."""

    WHOLE = "whole"
    CONCATENATED = "concatenated"
    SUMMED = "summed"
    AVERAGED = "averaged"
    MAXIMUM = "at its maximum"
    MINIMUM = "at its minimum"

    @property
    def is_partial(self) -> bool:
        """Whether the ranks still have to reduce their arrays."""
        return self not in (Combined.WHOLE, Combined.CONCATENATED)


_REDUCTIONS: Mapping[Combined, Callable[..., Array]] = {
    Combined.SUMMED: np.sum,
    Combined.AVERAGED: np.mean,
    Combined.MAXIMUM: np.max,
    Combined.MINIMUM: np.min,
}


class Combination(NamedTuple):
    """The result of putting the ranks' arrays together in one way."""

    how: Combined
    arrays: list[Array]  # Each must match. There are several if each rank, or each set of ranks, has the whole value.
    parts: Sequence[Array] = ()  # what was concatenated
    dim: int = 0  # the dimension along which it was
    group: str = WORLD_GROUP  # over which they were reduced

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.arrays[0].shape)

    def matches(self, expected: Expected, tolerance: float) -> bool:
        return self.shape == expected.exact.shape and all(expected.accepts(array, tolerance) for array in self.arrays)

    def rms_error(self, expected: Expected) -> float:
        return max(rms(expected.error(array)) for array in self.arrays)


def combinations(arrays: Mapping[int, Array], groups: Mapping[str, RankSets] | None = None) -> Iterator[Combination]:
    """Yield the ways to put the ranks' arrays together, over all ranks or first within the sets of one of `groups`."""
    by_rank = {rank: array.astype(np.float64) for rank, array in arrays.items()}
    parts = list(by_rank.values())
    if _have_one_shape(parts):
        yield Combination(Combined.WHOLE, parts)
        if all(np.array_equal(part, parts[0]) for part in parts[1:]) and len(parts) > 1:
            yield from _concatenations(Combined.CONCATENATED, parts)
            yield Combination(Combined.SUMMED, [np.sum(parts, 0)])
            return
    if len(parts) > 1:
        yield from _concatenations(Combined.CONCATENATED, parts)
    for group, rank_sets in {WORLD_GROUP: (tuple(by_rank),), **(groups or {})}.items():
        present = [ranks for ranks in rank_sets if len(ranks) > 1 and by_rank.keys() >= set(ranks)]
        if sum(map(len, present)) == len(by_rank):
            parts_by_set = [[by_rank[rank] for rank in ranks] for ranks in present]
            yield from (own._replace(group=group) for own in _within_sets(parts_by_set))


def _within_sets(parts_by_set: Sequence[list[Array]]) -> Iterator[Combination]:
    """Reduce or concatenate the parts of each set. The sets' results are then the whole value, or parts of it."""
    results: list[tuple[Combined, list[Array]]] = []
    if all(map(_have_one_shape, parts_by_set)):
        results += [(how, [reduce(parts, 0) for parts in parts_by_set]) for how, reduce in _REDUCTIONS.items()]
    if len(parts_by_set) > 1:
        for joined in zip(*(_concatenations(Combined.CONCATENATED, parts) for parts in parts_by_set), strict=False):
            results.append((Combined.CONCATENATED, [own.arrays[0] for own in joined]))
    for how, arrays in results:
        if _have_one_shape(arrays) and how.is_partial:
            yield Combination(how, arrays)
        if len(arrays) > 1:
            yield from _concatenations(how, arrays)


def _have_one_shape(arrays: Sequence[Array]) -> bool:
    return len({array.shape for array in arrays}) == 1


def _concatenations(how: Combined, parts: list[Array]) -> Iterator[Combination]:
    """Concatenate along each dimension that allows it. Try it without repeats too, as on a mesh ranks share parts."""
    selections = [parts]
    distinct = list({(part.shape, part.tobytes()): part for part in parts}.values())
    if 1 < len(distinct) < len(parts):
        selections.append(distinct)
    for selected in selections:
        for dim in range(selected[0].ndim):
            other_sizes = {(part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in selected}
            if len(other_sizes) == 1:
                yield Combination(how, [np.concatenate(selected, dim)], parts=selected, dim=dim)
