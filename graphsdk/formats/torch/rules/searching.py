"""Sorting, and finding extremes, ranks and distinct values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.errors import RuleError, require
from graphsdk.formats.torch.rules.call import TorchCall, as_number, axis_of, rank, rule
from graphsdk.formats.torch.rules.shape import along
from graphsdk.formats.torch.sizes import Number, Size, doubling_steps, floor_div
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype

Search = Callable[[Tensor, int], Tensor]


def _position(search: Search, call: TorchCall, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is None or not rank(x):
        x, dim = ops.Reshape(x, [-1]), 0
    return call.reshape(search(as_number(x), axis_of(x, dim)), call.sizes())


def _value_and_position(call: TorchCall, x: Tensor, axis: int, position: Tensor) -> list[Tensor]:
    """The value is read at the position, so that of equal ones only that one gets the gradient, as in torch."""
    return [call.reshape(own, call.sizes()) for own in (ops.GatherElements(x, position, dim=axis), position)]


def _extreme(search: Search, call: TorchCall, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    x, axis = x if rank(x) else x[None], axis_of(x, dim)
    return _value_and_position(call, x, axis, ops.Unsqueeze(search(as_number(x), axis), axes=[axis]))


rule("argmax")(functools.partial(_position, ops.ArgMaxV2))
rule("argmin")(functools.partial(_position, ops.ArgMin))
rule("max.dim")(functools.partial(_extreme, ops.ArgMaxV2))
rule("min.dim")(functools.partial(_extreme, ops.ArgMin))


@rule("sort")
def _sort(call: TorchCall, x: Tensor, dim: int, descending: bool) -> Sequence[Any]:
    if not rank(x):
        return [x, call.cast(0, dtypes.INT64)]
    return ops.Sort(as_number(x), axis=dim, descending=descending, stable=True)


@rule("sort.stable")
def _stable_sort(call: TorchCall, x: Tensor, stable: bool | None, dim: int, descending: bool) -> Sequence[Any]:
    return _sort(call, x, dim, descending)


@rule("topk")
def _topk(call: TorchCall, x: Tensor, k: Size, dim: int, largest: bool, is_sorted: bool) -> Sequence[Any]:
    if not rank(x):
        return [x, call.cast(0, dtypes.INT64)]
    return ops.TopKV2(x, k, dim=dim, largest=largest, indices_dtype=dtypes.INT64)


def _position_in_order(x: Tensor, axis: int, place: Size) -> Tensor:
    """Return where the element lies that has this place after sorting. The axis stays, with size 1."""
    return ops.Unsqueeze(ops.GatherV2(ops.Sort(x, axis=axis).y2, place, axis), axes=[axis])


@rule("kthvalue")
def _kth_value(call: TorchCall, x: Tensor, k: Size, dim: int, keepdim: bool) -> list[Tensor]:
    x, axis = x if rank(x) else x[None], axis_of(x, dim)
    return _value_and_position(call, x, axis, _position_in_order(x, axis, k - 1))


@rule("median.dim")
def _median_along(call: TorchCall, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """Give the lower of two middle values, or the first NaN."""
    x, axis = x if rank(x) else x[None], axis_of(x, dim)
    position = as_dtype(_position_in_order(x, axis, floor_div(call.sizes_of(x)[axis] - 1, 2)), dtypes.INT64)
    if x.data_type in dtypes.FLOATS:
        first_nan = ops.Unsqueeze(ops.ArgMaxV2(as_number(ops.IsNan(x)), axis), axes=[axis])
        position = ops.SelectV2(ops.ReduceAny(ops.IsNan(x), [axis], keep_dims=True), first_nan, position)
    return _value_and_position(call, x, axis, position)


@rule("median")
def _median(call: TorchCall, x: Tensor) -> Tensor:
    values = ops.Reshape(x, [-1])
    require(values.shape != (0,), "the tensor is empty")
    median = ops.StopGradient(_median_along(call, values, 0, False)[0])
    if x.data_type not in dtypes.FLOATS:
        return median
    # As the largest of all that equal it, it shares its gradient among them, which torch does here.
    return ops.ReduceMax(ops.MaskedFill(values, ops.LogicalOr(values < median, values > median), float("-inf")), [0])


def _running_extreme(beats: Callable[[Tensor, Tensor], Tensor], call: TorchCall, x: Tensor, dim: int) -> list[Tensor]:
    """Give cummax or cummin. Each step doubles the stretch before an element whose winner is known."""
    x, axis = x if rank(x) else x[None], axis_of(x, dim)
    sizes = call.sizes_of(x)
    places = call.count_up_to(sizes[axis])
    winners = call.broadcast(call.reshape(places, [sizes[axis], *[1] * (rank(x) - axis - 1)]), sizes)
    values = ops.StopGradient(as_number(x))
    for step in range(doubling_steps(sizes[axis])):
        earlier = ops.Maximum(places - 2**step, 0)
        earlier_values = ops.GatherV2(values, earlier, axis)
        stays = beats(values, earlier_values)  # Of equal values and of NaNs, the last one wins.
        stays = ops.LogicalOr(stays, ops.IsNan(values)) if x.data_type in dtypes.FLOATS else stays
        values = ops.SelectV2(stays, values, earlier_values)
        winners = ops.SelectV2(stays, winners, ops.GatherV2(winners, earlier, axis))
    return _value_and_position(call, x, axis, winners)


rule("cummax")(functools.partial(_running_extreme, ops.GreaterEqual))
rule("cummin")(functools.partial(_running_extreme, ops.LessEqual))


def _bisect(call: TorchCall, sequence: Tensor, values: Tensor, is_right: bool) -> Tensor:
    """Return how many elements of each sorted row come before each value, by a binary search."""
    length = call.sizes_of(sequence)[-1]
    count = call.full(0, dtype=dtypes.INT64)
    # The extra element gives a probe beyond the end something to read.
    padded = ops.PadV3(sequence, [*[0, 0] * (rank(sequence) - 1), 0, 1])
    for step in reversed(range(doubling_steps(length))):
        probe = ops.Minimum(count + (2**step - 1), length)
        met = ops.GatherV2(padded, probe, 0) if rank(sequence) == 1 else ops.GatherElements(padded, probe, dim=-1)
        is_after = met > values if is_right else met >= values  # No element comes after a NaN.
        count = ops.SelectV2(ops.LogicalOr(is_after, probe >= length), count, count + 2**step)
    return count


@rule("searchsorted.Tensor", "searchsorted.Scalar")
def _search_sorted(
    call: TorchCall,
    sequence: Tensor,
    values: Number,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Tensor:
    sequence = sequence if sorter is None else ops.GatherElements(sequence, sorter, dim=-1)
    dtype = call.promoted_dtype
    return _bisect(call, call.cast(sequence, dtype), call.cast(values, dtype), right or side == "right")


@rule("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(call: TorchCall, values: Number, boundaries: Tensor, out_int32: bool, right: bool) -> Tensor:
    return _search_sorted(call, boundaries, values, out_int32, right, None, None)


def _runs(call: TorchCall, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the value of each run of equal elements, the run that each element is in, and the runs' lengths."""
    places = call.count_up_to(call.sizes_of(values)[0])
    is_first = ops.LogicalOr(
        ops.Equal(places, 0), ops.NotEqual(values, ops.GatherV2(values, ops.Maximum(places - 1, 0), 0))
    )
    starts = along(ops.NonZero(is_first), 1, 0)
    runs = ops.Cumsum(as_dtype(is_first, dtypes.INT64), 0) - 1
    lengths = ops.UnsortedSegmentSum(ops.ZerosLike(runs) + 1, runs, call.sizes_of(starts)[0])
    return ops.GatherV2(values, starts, 0), runs, lengths


def _wanted(
    call: TorchCall, x: Tensor, runs: Tensor, lengths: Tensor, wants_runs: bool, wants_lengths: bool
) -> list[Any]:
    unwanted = RuleError("it was not asked for")
    return [call.reshape(runs, call.sizes_of(x)) if wants_runs else unwanted, lengths if wants_lengths else unwanted]


@rule("unique_consecutive")
def _unique_consecutive(
    call: TorchCall, x: Tensor, return_inverse: bool, return_counts: bool, dim: int | None
) -> list[Any]:
    require(dim is None or rank(x) == 1, "it is implemented for single elements, and not for slices along `dim`")
    distinct, runs, lengths = _runs(call, ops.Reshape(x, [-1]))
    return [distinct, *_wanted(call, x, runs, lengths, return_inverse, return_counts)]


@rule("_unique2")
def _unique(call: TorchCall, x: Tensor, is_sorted: bool, return_inverse: bool, return_counts: bool) -> list[Any]:
    values, order = ops.Sort(as_number(ops.Reshape(x, [-1])))
    distinct, runs, lengths = _runs(call, values)
    runs = ops.ScatterElements(runs, order, runs)
    return [distinct, *_wanted(call, x, runs, lengths, return_inverse, return_counts)]
