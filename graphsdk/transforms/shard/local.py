"""Computing one rank's part of a node, and moving between a whole value and its parts."""

import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction

from graphsdk import ops
from graphsdk.analysis.labels import NodeLabel
from graphsdk.builder import Replay, TensorHolder
from graphsdk.ir import Node, Value, dims, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ops.rules.labels import Interval, NodePart
from graphsdk.ops.rules.tensors import known_shape
from graphsdk.transforms.blocks import blocks_along_rows
from graphsdk.transforms.shard.splits import Intervals, ValueSplit


def add_part(
    replay: Replay,
    add_like: Callable[..., Node],
    node: Node,
    inputs: Sequence[Value | None],
    cuts: Sequence[tuple[NodeLabel, Interval]],
    row_count: TensorHolder | None = None,
) -> list[TensorHolder]:
    """Add one rank's part of a node, on inputs that are already split. Under a reduced label the result is partial.

    `add_like` and `row_count` are as in NodePart.
    """
    rule = node.op.rules.local_node
    if not cuts or (rule is None and not any(label.declared.counts for label, _ in cuts)):
        return [replay.tensor(value) for value in add_like(node, inputs=inputs).outputs]
    declared = [(label.declared, interval) for label, interval in cuts]
    part = NodePart(replay, add_like, node, inputs, declared, row_count)
    outputs: list[TensorHolder] = part.add() if rule is None else rule(part.inputs, part.attrs, part=part)
    return outputs


def add_uneven_split(
    replay: Replay, node: Node, inputs: Sequence[Value | None], sizes: Sequence[int]
) -> list[TensorHolder]:
    """Add a rank's part of the Split of a fused dimension. Its shares of the segments need not be equal."""
    part = NodePart(replay, replay.copy, node, inputs, [])
    given = dict(zip(node.op.port_numbers, part.inputs, strict=True))
    size_splits = replay.sizes(sizes)
    return part.add_as(ops.SplitV, x=given["x"], size_splits=size_splits, split_dim=given["split_dim"], **node.attrs)


def slice_of(x: TensorHolder, dim: int, interval: Interval) -> TensorHolder:
    """Return one part of a whole value."""
    size = known_shape(x)[dim]
    if dims.is_static(size):
        return _along(x, dim, slice(*interval.bounds(size)))
    count = Intervals([interval]).unit_count  # A named size must divide into these, which Split checks in each run.
    units = ops.Split(dim, x, count, num_split=count)[slice(*interval.bounds(count))]
    return units[0] if len(units) == 1 else ops.ConcatV2(units, dim)


def part_of(x: TensorHolder, split: ValueSplit, position: int) -> TensorHolder:
    """Return what the rank at this position has of a whole value."""
    if not split.segments:
        return slice_of(x, split.dim, split.intervals[position])
    ranges = split.held_at(position, known_shape(x)).segments
    return ops.ConcatV2([_along(x, split.dim, slice(start, stop)) for start, stop in ranges], split.dim)


def cut(x: TensorHolder, dim: int, sizes: Sequence[int]) -> list[TensorHolder]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [_along(x, dim, slice(start, stop)) for start, stop in bounds]


def _along(x: TensorHolder, dim: int, part: slice) -> TensorHolder:
    return x[(slice(None),) * dim + (part,)]


def gather(x: TensorHolder, dim: int, whole_size: Dim, intervals: Intervals, group: str) -> TensorHolder:
    """Return the whole value from each rank's part. HcomAllGather joins only equal blocks, and only on dimension 0."""
    if x.data_type is dtypes.BOOL:
        as_bytes = gather(ops.Cast(x, dst_type=dtypes.UINT8), dim, whole_size, intervals, group)
        return ops.Cast(as_bytes, dst_type=dtypes.BOOL)
    count = len(intervals)
    if intervals.are_equal_blocks:
        return _gather_equal_parts(x, dim, count, group)
    if not dims.is_static(whole_size):  # The parts are whole numbers of units, whose size is the named one.
        units = intervals.unit_count
        unit_size = Interval(Fraction(0), Fraction(1, units)).size(whole_size)
        in_units = ops.Reshape(x, [-1, unit_size], axis=dim, num_axes=1)
        return ops.Reshape(gather(in_units, dim, units, intervals, group), [whole_size], axis=dim, num_axes=2)

    # Each part is padded to the longest, and the padding is dropped again after the exchange.
    longest = max(int(interval.size(whole_size)) for interval in intervals)
    blocks = ops.Split(0, ops.HcomAllGather(_padded(x, dim, longest), count, group), count, num_split=count)
    distinct = dict(zip(intervals, blocks, strict=True))  # Several ranks can hold the same part.
    return ops.ConcatV2([_along(block, dim, slice(own.size(whole_size))) for own, block in distinct.items()], dim)


def blocks_to_scatter(x: TensorHolder, dim: int, intervals: Intervals) -> TensorHolder:
    """Return the ranks' parts of a value as equal blocks of dimension 0. Uneven parts are padded to the longest."""
    if intervals.are_equal_blocks:
        return blocks_along_rows(x, dim, len(intervals))
    longest = max(int(interval.size(known_shape(x)[dim])) for interval in intervals)
    return ops.ConcatV2([_padded(slice_of(x, dim, interval), dim, longest) for interval in intervals], 0)


def without_padding(block: TensorHolder, dim: int, size: Dim) -> TensorHolder:
    is_padded = dims.is_static(size) and known_shape(block)[dim] != size
    return _along(block, dim, slice(size)) if is_padded else block


def _padded(x: TensorHolder, dim: int, size: int) -> TensorHolder:
    """Lengthen a dimension by repeating its elements."""
    own_size = int(known_shape(x)[dim])
    return x if own_size == size else _along(ops.ConcatV2([x] * -(-size // own_size), dim), dim, slice(size))


def _gather_equal_parts(x: TensorHolder, dim: int, count: int, group: str) -> TensorHolder:
    joined = ops.HcomAllGather(x, count, group)
    if dim == 0:
        return joined
    sizes = known_shape(x)
    if set(sizes[:dim]) == {1}:  # The blocks already lie as they should.
        return ops.Reshape(joined, [*sizes[:dim], dims.product((sizes[dim], count))], num_axes=dim + 1)
    return ops.ConcatV2(ops.Split(0, joined, count, num_split=count), dim)
