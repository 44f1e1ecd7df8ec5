"""Writing by index, and counting into bins."""

from collections.abc import Sequence
from typing import Any

from graphsdk import ops
from graphsdk.formats.torch.rules.call import TorchCall, axis_of, inverse_of, rank, rule, transposed
from graphsdk.formats.torch.rules.elementwise import scaled
from graphsdk.formats.torch.rules.indexing import advanced_index, index_tensors
from graphsdk.formats.torch.rules.shape import narrow
from graphsdk.formats.torch.sizes import Number, Size
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.indexing import ScatterReduction
from graphsdk.ops.rules.tensors import as_dtype

_REDUCTIONS: dict[str, ScatterReduction] = {
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


def _scattered(
    call: TorchCall, x: Tensor, dim: int, index: Tensor, source: Number, reduction: ScatterReduction
) -> Tensor:
    """Return torch.scatter's result. Its source may be a number, or larger than the index, and scalars may occur."""
    sizes = call.sizes_of(index) or [1]
    if isinstance(source, Tensor) and rank(source):
        for axis, size in enumerate(sizes):
            source = narrow(call, source, axis, 0, size)
    else:
        source = call.full(source, sizes, x.data_type)
    if x.data_type is dtypes.BOOL and reduction != "none":
        x, source = as_dtype(x, dtypes.INT64), as_dtype(source, dtypes.INT64)
    target, index = (tensor if rank(tensor) else tensor[None] for tensor in (x, index))
    return call.reshape(ops.ScatterElements(target, index, source, axis=dim, reduction=reduction), call.sizes())


@rule("scatter.src", "scatter.value")
def _scatter(call: TorchCall, x: Tensor, dim: int, index: Tensor, source: Number) -> Tensor:
    return _scattered(call, x, dim, index, source, "none")


@rule("scatter.reduce", "scatter.value_reduce")
def _scatter_with(call: TorchCall, x: Tensor, dim: int, index: Tensor, source: Number, reduce: str) -> Tensor:
    return _scattered(call, x, dim, index, source, _REDUCTIONS[reduce])


@rule("scatter_add")
def _scatter_add(call: TorchCall, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _scattered(call, x, dim, index, source, "add")


@rule("scatter_reduce.two")
def _scatter_reduce(
    call: TorchCall, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    reduction = _REDUCTIONS[reduce]
    start = x if include_self else _scattered(call, x, dim, index, _neutral_element(call, reduction), "none")
    result = _scattered(call, start, dim, index, source, reduction)
    if reduce != "mean":
        return result
    counts = ops.Maximum(_scattered(call, call.full(int(include_self)), dim, index, 1, "add"), 1)
    return result / counts if call.dtype in dtypes.FLOATS else ops.FloorDiv(result, counts)


def _neutral_element(call: TorchCall, reduction: ScatterReduction) -> float:
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if call.dtype is dtypes.BOOL:
        return reduction == "min"
    if call.dtype in dtypes.FLOATS:
        return float("-inf" if reduction == "max" else "inf")
    bits = 8 * call.dtype.itemsize
    lowest = -(1 << bits - 1) if call.dtype in dtypes.SIGNED else 0
    return lowest if reduction == "max" else lowest + (1 << bits) - 1


@rule("index_put", "_unsafe_index_put")
def _index_put(
    call: TorchCall, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    values = call.cast(values)
    if accumulate and call.dtype is dtypes.BOOL:
        x, values = as_dtype(x, dtypes.INT64), as_dtype(values, dtypes.INT64)
    *leading, last = indices
    is_one_mask = last is not None and last.data_type is dtypes.BOOL and all(index is None for index in leading)
    if last is not None and is_one_mask:
        trailing_count = rank(x) - len(leading) - rank(last)
        if rank(values) <= trailing_count:  # Every chosen place gets the same values, so their number does not matter.
            mask = ops.Unsqueeze(last, axes=range(-trailing_count, 0))
            return ops.SelectV2(mask, x + values if accumulate else values, x)

    order, coordinates, result_order = advanced_index(x, index_tensors(call, indices))
    target = transposed(x, order)
    sizes = call.sizes_of(coordinates)[:-1]
    sizes += call.sizes_of(target)[len(order) - (len(result_order) - len(sizes)) :]
    while rank(values) > len(sizes):  # torch ignores leading dimensions of size 1.
        values = ops.Squeeze(values, axis=[0])
    updates = transposed(call.broadcast(values, [sizes[dim] for dim in result_order]), inverse_of(result_order))
    written = ops.ScatterNdUpdate(target, coordinates, updates, reduction="add" if accumulate else "none")
    return transposed(written, inverse_of(order))


def _put_along(call: TorchCall, x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    indices = [*[None] * axis_of(x, dim), index if rank(index) else index[None]]
    return call.reshape(_index_put(call, x if rank(x) else x[None], indices, source, accumulate), call.sizes())


@rule("index_copy")
def _index_copy(call: TorchCall, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _put_along(call, x, dim, index, source, accumulate=False)


@rule("index_add")
def _index_add(call: TorchCall, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Number) -> Tensor:
    return _put_along(call, x, dim, index, scaled(call, source, alpha), accumulate=True)


@rule("index_fill.int_Scalar", "index_fill.int_Tensor")
def _index_fill(call: TorchCall, x: Tensor, dim: int, index: Tensor, value: Number) -> Tensor:
    return _put_along(call, x, dim, index, call.cast(value), accumulate=False)


@rule("index_reduce")
def _index_reduce(
    call: TorchCall, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    column = ops.Reshape(index, [-1, *[1] * (rank(x) - axis_of(x, dim) - 1)] if rank(x) else [])
    return _scatter_reduce(call, x, dim, call.broadcast(column, call.sizes_of(source)), source, reduce, include_self)


@rule("put")
def _put(call: TorchCall, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat = (ops.Reshape(own, [-1]) for own in (x, index, source))
    return call.reshape(ops.ScatterElements(*flat, reduction="add" if accumulate else "none"), call.sizes())


@rule("masked_scatter")
def _masked_scatter(call: TorchCall, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    is_written = ops.Reshape(call.broadcast(mask, call.sizes()), [-1])
    # The zero in front serves the places that are not written, even if the source is empty.
    supply = ops.ConcatV2([call.full(0, [1]), ops.Reshape(source, [-1])], 0)
    positions = ops.Cumsum(as_dtype(is_written, dtypes.INT64), 0)
    taken = call.reshape(ops.GatherV2(supply, positions, 0), call.sizes())
    return ops.SelectV2(mask, taken, x)


@rule("bincount")
def _bincount(call: TorchCall, x: Tensor, weights: Tensor | None, minlength: Size) -> Tensor:
    bins = as_dtype(x, dtypes.INT64)
    count = ops.ReduceMax(ops.PadV3(bins + 1, [0, 1], call.cast(minlength, dtypes.INT64)), [0])
    return ops.UnsortedSegmentSum(
        call.full(1, call.sizes_of(x)) if weights is None else call.cast(weights), bins, count
    )


@rule("histc")
def _histc(call: TorchCall, x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    values = ops.Reshape(ops.StopGradient(x), [-1])
    values = values if values.data_type is dtypes.FP64 else as_dtype(values, dtypes.FP32)
    if low == high:  # The data then give the range.
        low, high = ops.ReduceMin(values, [0]), ops.ReduceMax(values, [0])
        margin = as_dtype(ops.Equal(low, high), values.data_type)
        low, high = low - margin, high + margin
    is_counted = ops.LogicalAnd(values >= low, values <= high)
    positions = ops.SelectV2(is_counted, (values - low) * bins / (high - low), 0)
    bin_numbers = ops.Minimum(as_dtype(positions, dtypes.INT64), bins - 1)
    return ops.UnsortedSegmentSum(as_dtype(is_counted, dtypes.INT64), bin_numbers, bins)
