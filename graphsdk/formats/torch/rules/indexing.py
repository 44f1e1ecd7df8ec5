"""Reading by index. A negative index counts from the end wherever torch lets it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from graphsdk import ops
from graphsdk.errors import RuleError, require
from graphsdk.formats.torch.rules.call import TorchCall, axis_of, is_number, rank, rule, transposed
from graphsdk.formats.torch.sizes import Size
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, filled_like, known_shape, shape_of

_BAG_SUM, _BAG_MEAN, _BAG_MAX = range(3)


@rule("embedding")
def _embedding(
    call: TorchCall, weight: Tensor, indices: Tensor, padding_idx: Size, scale_grad_by_freq: bool, sparse: bool
) -> Tensor:
    require(not scale_grad_by_freq, "scale_grad_by_freq is not implemented; turn it off")
    rows = ops.GatherV2(weight, indices, 0)
    if is_number(padding_idx, -1):
        return rows
    is_padding = ops.Unsqueeze(ops.Equal(indices, padding_idx), axes=[-1])
    return ops.SelectV2(is_padding, ops.StopGradient(rows), rows)  # Training leaves the padding's row as it is.


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    call: TorchCall,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int,
) -> list[Tensor | RuleError]:
    rows = _embedding(call, weight, indices, -1, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    bag_count, width = call.sizes()
    has_started = call.count_up_to(call.sizes_of(indices)[0])[:, None] >= offsets
    bags = ops.ReduceSum(as_dtype(has_started, dtypes.INT64), [1]) - 1
    bags = ops.MaskedFill(bags, ops.Equal(indices, padding_idx), bag_count)  # One more bag takes what is left out.
    counts = ops.UnsortedSegmentSum(call.full(1, call.sizes_of(indices)), bags, bag_count + 1)[:, None]
    if mode == _BAG_MAX:
        lowest = call.full(-float("inf"), [bag_count + 1, width])
        pooled = ops.ScatterNdUpdate(lowest, bags[:, None], rows, reduction="max")
        pooled = ops.MaskedFill(pooled, ops.Equal(counts, 0), 0)
    else:
        pooled = ops.UnsortedSegmentSum(rows, bags, bag_count + 1)
        pooled = pooled / ops.Maximum(counts, 1) if mode == _BAG_MEAN else pooled
    return [pooled[:-1], *[RuleError("only the bags of embedding_bag are computed")] * 3]


@rule("index_select")
def _index_select(call: TorchCall, x: Tensor, dim: int, index: Tensor) -> Tensor:
    picked = ops.GatherV2(x if rank(x) else x[None], index if rank(index) else index[None], axis_of(x, dim))
    return call.reshape(picked, call.sizes())


@rule("gather")
def _gather(call: TorchCall, x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    if 0 in known_shape(index):  # torch then checks neither its dtype nor its rank.
        return call.full(0)
    picked = ops.GatherElements(x if rank(x) else x[None], index if rank(index) else index[None], dim=axis_of(x, dim))
    return call.reshape(picked, call.sizes())


@rule("take")
def _take(call: TorchCall, x: Tensor, index: Tensor) -> Tensor:
    return ops.GatherV2(ops.Reshape(x, [-1]), index, 0, negative_index_support=True)


@rule("nonzero")
def nonzero(call: TorchCall, x: Tensor) -> Tensor:
    return ops.NonZero(x)


@rule("nonzero_static")
def _nonzero_static(call: TorchCall, x: Tensor, size: Size, fill_value: int) -> Tensor:
    found = ops.NonZero(x)
    return ops.PadV3(found, call.vector([0, size - call.sizes_of(found)[0], 0, 0]), call.cast(fill_value))


@rule("masked_select")
def _masked_select(call: TorchCall, x: Tensor, mask: Tensor) -> Tensor:
    # torch.export asserts that the result is no larger than x, which a larger mask would break in the run.
    pairs = itertools.zip_longest(reversed(known_shape(x)), reversed(known_shape(mask)), fillvalue=1)
    require(all(size != 1 or own == 1 for size, own in pairs), "its mask is larger than the tensor; expand that first")
    is_chosen = ops.LogicalAnd(mask, call.full(True, call.sizes_of(x), dtypes.BOOL))
    return ops.GatherV2(ops.Reshape(x, [-1]), ops.NonZero(ops.Reshape(is_chosen, [-1]))[:, 0], 0)


@rule("repeat_interleave.Tensor")
def _repeated_positions(call: TorchCall, repeats: Tensor, output_size: Size | None) -> Tensor:
    """Give each position as often as `repeats` says. A place of the result holds the number of runs that have ended."""
    repeats = as_dtype(repeats, dtypes.INT64)
    call.assumptions.require(ops.ReduceAll(repeats >= 0, [0]), "repeat_interleave got a negative count")
    total = ops.ReduceSum(repeats, [0])
    if output_size is not None:
        call.assumptions.require(ops.Equal(total, output_size), "repeat_interleave got a wrong output_size")
    endings = ops.UnsortedSegmentSum(filled_like(repeats, 1), ops.Cumsum(repeats, 0), total + 1)
    return ops.Cumsum(endings, 0)[:-1]


class AdvancedIndex(NamedTuple):
    """An index that is made of tensors, such as x[:, rows, columns], in the form that GatherNd takes."""

    order: list[int]  # x's dimensions, with the indexed ones first
    coordinates: Tensor  # for each place in the indices' common shape, a position in each indexed dimension
    result_order: list[int]  # the transposition from what GatherNd gives to what torch gives


def index_tensors(call: TorchCall, indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """Return the integer index of each dimension that has one. A mask stands for the positions where it is true."""
    by_dim: dict[int, Tensor] = {}
    dim = 0
    for index in indices:
        if index is not None and index.data_type in (dtypes.BOOL, dtypes.UINT8):
            positions = nonzero(call, index)
            by_dim |= {dim + column: positions[:, column] for column in range(rank(index))}
            dim += rank(index)
            continue
        if index is not None:
            by_dim[dim] = as_dtype(index, dtypes.INT64)
        dim += 1
    return by_dim


def advanced_index(x: Tensor, by_dim: dict[int, Tensor]) -> AdvancedIndex:
    indexed, others = list(by_dim), [dim for dim in range(rank(x)) if dim not in by_dim]
    first, *rest = by_dim.values()
    common = sum(rest, start=first)  # Only its shape is used, which is that of the indices when they are broadcast.
    columns = [index if not rest else ops.BroadcastTo(index, shape_of(common)) for index in by_dim.values()]
    coordinates = ops.ConcatV2([ops.Unsqueeze(column, axes=[-1]) for column in columns], -1)

    # As in numpy, the indices' dimensions replace the indexed ones if those are neighbours, and else go first.
    are_neighbours = indexed[-1] - indexed[0] == len(indexed) - 1
    leading_count = indexed[0] if are_neighbours else 0
    from_indices = list(range(rank(common)))
    from_x = list(range(rank(common), rank(common) + len(others)))
    return AdvancedIndex(indexed + others, coordinates, from_x[:leading_count] + from_indices + from_x[leading_count:])


@rule("index.Tensor", "_unsafe_index.Tensor")
def _index(call: TorchCall, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    by_dim = index_tensors(call, indices)
    if len(by_dim) == 1:
        ((dim, index),) = by_dim.items()
        return ops.GatherV2(x, index, dim, negative_index_support=True)
    order, coordinates, result_order = advanced_index(x, by_dim)
    return transposed(ops.GatherNd(transposed(x, order), coordinates, negative_index_support=True), result_order)


@rule("one_hot")
def _one_hot(call: TorchCall, x: Tensor, num_classes: Size) -> Tensor:
    require(not is_number(num_classes, -1), "the number of classes depends on the data; pass num_classes")
    is_class = ops.LogicalAnd(x >= 0, x < num_classes)
    call.assumptions.require(ops.ReduceAll(ops.Reshape(is_class, [-1]), [0]), "one_hot got a value that is no class")
    return ops.OneHot(x, num_classes, call.cast(1), call.cast(0))
