"""Operators that pick elements by index, and put them in place."""

from typing import Literal

from graphsdk import ops
from graphsdk.builder import node_of
from graphsdk.errors import require
from graphsdk.formats.onnx.importing.registry import import_rule
from graphsdk.formats.onnx.importing.rules.common import (
    along,
    as_scalar,
    constant_or_none,
    from_front,
    rank,
    shape_tensor,
    spread_along,
)
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, count_up_to, shape_of, size_of

Reduction = Literal["none", "add", "mul", "max", "min"]


@import_rule("Gather")
def _gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    known = constant_or_none(indices)
    if known is not None and known.ndim == 0 and x.shape is not None:
        return x[along(from_front(axis, x), int(known))]  # As a slice, it lets `shard` see a fused weight behind it.
    if known is not None and (known >= 0).all():
        return ops.GatherV2(x, indices, axis)
    if node_of(x).is_constant and x.data_type in dtypes.FLOATS:
        # `shard` can split an embedding table's rows only if the lookup takes no negative index.
        return ops.GatherV2(x, _counted_from_front(indices, size_of(x, from_front(axis, x))), axis)
    return ops.GatherV2(x, indices, axis, negative_index_support=True)


def _counted_from_front(indices: Tensor, size: int | Tensor) -> Tensor:
    return ops.SelectV2(indices < 0, indices + size, indices)


@import_rule("GatherElements")
def _gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return ops.GatherElements(x, indices, dim=axis)


@import_rule("GatherND")
def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if batch_dims:  # Each index gets its own position in the batch before it.
        require(0 < batch_dims < rank(indices), "batch_dims must be less than the rank of the indices")
        column = ops.ConcatV2([shape_tensor(indices)[:-1], [1]], 0)
        positions = [
            spread_along(count_up_to(x, size_of(indices, dim)), dim, rank(indices)) for dim in range(batch_dims)
        ]
        indices = ops.ConcatV2(
            [*(ops.BroadcastTo(own, column) for own in positions), as_dtype(indices, dtypes.INT64)], -1
        )
    return ops.GatherNd(x, indices, negative_index_support=True)


@import_rule("ScatterElements")
def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    return ops.ScatterElements(x, indices, updates, axis=axis, reduction=reduction)


@import_rule("ScatterND")
def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    return ops.ScatterNdUpdate(x, indices, updates, reduction=reduction)


@import_rule("TensorScatter")
def _tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: Literal["linear", "circular"]
) -> Tensor:
    axis = from_front(axis, cache)
    positions = spread_along(count_up_to(cache, size_of(update, axis)), axis, rank(cache))
    if starts is not None:
        positions = positions + spread_along(starts, 0, rank(cache))
    if mode == "circular":
        positions = ops.FloorMod(positions, size_of(cache, axis))
    return _scatter_elements(cache, ops.BroadcastTo(positions, shape_of(update)), update, axis=axis)


@import_rule("OneHot")
def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int) -> Tensor:
    known = constant_or_none(depth)
    count = as_dtype(as_scalar(depth), dtypes.INT64) if known is None else int(known.reshape(()))
    indices = _counted_from_front(as_dtype(indices, dtypes.INT64), count)
    if axis < -1:
        axis += rank(indices) + 1
    return ops.OneHot(indices, count, values[1], values[0], axis=axis)


@import_rule("ReverseSequence")
def _reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1], time_axis: Literal[0, 1]) -> Tensor:
    require(batch_axis != time_axis, "batch_axis and time_axis must differ")
    times = spread_along(count_up_to(x, size_of(x, time_axis)), time_axis, rank(x))
    lengths = spread_along(lengths, batch_axis, rank(x))
    sources = ops.SelectV2(times < lengths, lengths - 1 - times, times)
    return ops.GatherElements(x, ops.BroadcastTo(sources, shape_of(x)), dim=time_axis)


@import_rule("NonZero")
def _non_zero(x: Tensor) -> Tensor:
    return ops.NonZero(x, transpose=True)


@import_rule("Compress")
def _compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return ops.GatherV2(ops.Reshape(x, [-1]) if axis is None else x, ops.NonZero(condition)[:, 0], axis or 0)
