"""What a plan says of one axis: which rank has which part of each node and value."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from graphsdk.analysis.labels import NodeLabel
from graphsdk.ir import Node, SplitDimension, Value
from graphsdk.ir.dims import Dim
from graphsdk.ops.rules.labels import Interval
from graphsdk.transforms.shard.fused import Fusion


class Intervals(tuple[Interval, ...]):
    """The part of each rank along an axis. Several ranks can have the same.

    Thousands of nodes share one such object, and fractions are slow, so it keeps what it has worked out.
    """

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    @functools.cached_property
    def are_equal_blocks(self) -> bool:
        count = len(self)
        return all(own == (Fraction(rank, count), Fraction(rank + 1, count)) for rank, own in enumerate(self))

    @functools.cached_property
    def unit_count(self) -> int:
        """The fewest equal units into which a dimension can be divided so that each part has whole ones."""
        return math.lcm(*(bound.denominator for interval in self for bound in interval))


class FusedSegment(NamedTuple):
    """One segment of a fused dimension, such as the keys of QKV, and which rank has which part of it."""

    size: int
    intervals: Intervals


class ValueSplit(NamedTuple):
    """The dimension of a value that an axis splits, and which rank has which part of it.

    If it has `segments`, each rank has a part of each of those, and `intervals` tell only how much that is in all.
    """

    dim: int
    intervals: Intervals
    segments: tuple[FusedSegment, ...] = ()

    def held_at(self, position: int, whole_shape: Sequence[Dim]) -> SplitDimension:
        """Return the ranges of the dimension that the rank at this position has."""
        whole_size = int(whole_shape[self.dim])
        ranges, offset = [], 0
        for size, intervals in self.segments or [FusedSegment(whole_size, self.intervals)]:
            start, stop = intervals[position].bounds(size)
            ranges.append((offset + start, offset + stop))
            offset += size
        return SplitDimension(self.dim, whole_size, tuple(ranges))

    def own_sizes(self, position: int) -> list[int]:
        """Return how much the rank at this position has of each segment."""
        return [int(intervals[position].size(size)) for size, intervals in self.segments]


class LabelSplit(NamedTuple):
    """A label of a node that is split, with the ranks' parts as in a ValueSplit."""

    label: NodeLabel
    intervals: Intervals
    segments: tuple[FusedSegment, ...] = ()
    fusion: Fusion | None = None  # if the label passes between a fused dimension and its segments

    def of_input(self, index: int) -> ValueSplit:
        is_piece = self.fusion is not None and not self.fusion.cuts
        return self._of_value(self.label.inputs[index], index if is_piece else None)

    def of_output(self, index: int) -> ValueSplit:
        is_piece = self.fusion is not None and self.fusion.cuts
        return self._of_value(self.label.outputs[index], index if is_piece else None)

    def _of_value(self, dim: int, segment: int | None) -> ValueSplit:
        if segment is None:
            return ValueSplit(dim, self.intervals, self.segments)
        return ValueSplit(dim, self.segments[segment].intervals)


@dataclasses.dataclass
class AxisPlan:
    """What is split along one axis."""

    node_splits: dict[Node, list[LabelSplit]]
    hinted: dict[Value, ValueSplit | None]  # what the user's hints ask for; None is replicated
    # The weights that are gathered anew for the backward pass, so that no rank keeps them whole in between.
    gathered_for_each_pass: set[Value] = dataclasses.field(default_factory=set)
    sums_in_fp16: bool = False  # whether the parts of an fp16 product are joined as they are, and not in fp32

    def shares_by_position(self, rank_count: int) -> list[Hashable]:
        """Return a key for each rank along the axis. Ranks with equal keys do the same work, on parts of one size."""
        splits: list[LabelSplit | ValueSplit] = [own for splits in self.node_splits.values() for own in splits]
        splits += filter(None, self.hinted.values())
        all_intervals = [own.intervals for own in splits] + [part.intervals for own in splits for part in own.segments]
        distinct = set(all_intervals)
        # Of the ranks that hold the same part, only the first counts it in a sum.
        return [
            tuple((own[rank].share, rank > 0 and own[rank] == own[rank - 1]) for own in distinct)
            for rank in range(rank_count)
        ]


@functools.lru_cache(maxsize=1024)
def rank_intervals(group_count: int, units_per_group: int, rank_count: int) -> Intervals:
    """Give each rank whole groups. If there are more ranks than groups, those that share one divide its units."""
    if group_count >= rank_count:
        ranges = _even_ranges(group_count, rank_count)
        return _shared(*(Interval(Fraction(own.start, group_count), Fraction(own.stop, group_count)) for own in ranges))
    intervals = []
    for group, ranks in enumerate(_even_ranges(rank_count, group_count)):
        if units_per_group > 1:
            parts = rank_intervals(units_per_group, 1, len(ranks))
        else:
            parts = Intervals([Interval(Fraction(0), Fraction(1))] * len(ranks))
        intervals += [Interval((group + part.start) / group_count, (group + part.stop) / group_count) for part in parts]
    return _shared(*intervals)


def laid_end_to_end(segments: Sequence[FusedSegment]) -> Intervals:
    """Return the intervals that the ranks would have if the fused dimension were ordered by rank."""
    whole_size = sum(segment.size for segment in segments)
    parts_by_rank = list(zip(*(segment.intervals for segment in segments), strict=True))
    intervals, start = {}, Fraction(0)
    for parts in dict.fromkeys(parts_by_rank):  # Several ranks can have the same.
        size = sum(part.share * segment.size for part, segment in zip(parts, segments, strict=True))
        intervals[parts] = Interval(start, start + Fraction(size, whole_size))
        start = intervals[parts].stop
    return _shared(*(intervals[parts] for parts in parts_by_rank))


@functools.lru_cache(maxsize=1024)
def _shared(*intervals: Interval) -> Intervals:
    """Return one object for equal intervals. Layouts then compare without looking at a fraction."""
    return Intervals(intervals)


def _even_ranges(total: int, count: int) -> list[range]:
    """Divide `range(total)` into `count` ranges whose lengths differ by at most 1, with the longer ones first."""
    length, remainder = divmod(total, count)
    bounds = [index * length + min(index, remainder) for index in range(count + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]
