"""Reductions, running sums and products, and searches along a dimension."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.builder import draft_of
from graphsdk.formats.onnx.importing.registry import OnnxCall, import_rule
from graphsdk.formats.onnx.importing.rules.common import along, as_scalar, from_front, is_empty, rank, shape_tensor
from graphsdk.ir import dtypes
from graphsdk.ops.define import Static, Tensor
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, element_count, size_of


class _Reducer(NamedTuple):
    """The settings of one reduction, which apply to any of graphsdk's."""

    axes: Static
    keep_dims: bool
    noop_with_empty_axes: bool

    def __call__(self, operator: Callable[..., Tensor], x: Tensor) -> Tensor:
        return operator(x, self.axes, keep_dims=self.keep_dims, noop_with_empty_axes=self.noop_with_empty_axes)


def _as_floats(x: Tensor) -> Tensor:
    return at_least_fp32(x) if x.data_type in dtypes.FLOATS else as_dtype(x, dtypes.FP64)


def _mean(reduce: _Reducer, x: Tensor) -> Tensor:
    if x.data_type in dtypes.FLOATS:
        return reduce(ops.ReduceMean, x)
    total = reduce(ops.ReduceSum, as_dtype(x, dtypes.INT64))
    return total / (element_count(x) / ops.Maximum(element_count(total), 1))


def _extreme(reduce: _Reducer, x: Tensor, *, is_max: bool) -> Tensor:
    if 0 in (x.shape or ()):  # graphsdk refuses the maximum of nothing, which ONNX defines as the lowest value.
        return ops.Fill(shape_tensor(reduce(ops.ReduceSum, _as_floats(x))), _limit(x, is_lowest=is_max))
    if x.data_type is dtypes.BOOL:
        x = as_dtype(x, dtypes.UINT8)
    return reduce(ops.ReduceMax if is_max else ops.ReduceMin, x)


def _limit(x: Tensor, *, is_lowest: bool) -> Tensor:
    """Return the lowest or the highest value of x's dtype."""
    dtype = x.data_type
    limits: tuple[float, float] = (False, True)
    if dtype in dtypes.FLOATS:
        limits = (-np.inf, np.inf)
    elif dtype in dtypes.INTEGERS:
        limits = (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    return draft_of(x).constant(np.array(limits[0 if is_lowest else 1], dtype.numpy))


def _sum_of_squares(reduce: _Reducer, x: Tensor) -> Tensor:
    x = at_least_fp32(x)
    return reduce(ops.ReduceSum, x * x)


def _shift_and_log_sum(reduce: _Reducer, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest element, with its dimensions kept, and log(sum(exp(x - that))).

    The largest element adds 1 to the sum, which would drown small terms. So it is left out, and log1p adds it.
    """
    largest = ops.StopGradient(_extreme(reduce._replace(keep_dims=True), x, is_max=True))
    shift = ops.SelectV2(ops.IsInf(largest), 0, largest)
    shifted = x - shift
    is_largest = ops.Equal(shifted, 0)
    terms = ops.SelectV2(is_largest, ops.Expm1(shifted), ops.Exp(shifted))
    other_ones = reduce(ops.ReduceSum, as_dtype(is_largest, x.data_type)) - 1
    return shift, ops.Log1p(reduce(ops.ReduceSum, terms) + other_ones)


def _log_sum_exp(reduce: _Reducer, x: Tensor) -> Tensor:
    shift, log_sum = _shift_and_log_sum(reduce, _as_floats(x))
    return log_sum + reduce(ops.ReduceSum, shift)  # This sum only drops the dimensions that are not kept.


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return a log-softmax. Unlike LogSoftmaxV2 it keeps the digits of a result near 0, as ONNX's tests demand."""
    wide = at_least_fp32(x)
    shift, log_sum = _shift_and_log_sum(_Reducer(axes, keep_dims=True, noop_with_empty_axes=False), wide)
    return as_dtype(wide - shift - log_sum, x.data_type)


def _product(reduce: _Reducer, x: Tensor) -> Tensor:
    is_for_all = isinstance(reduce.axes, list) and not reduce.axes and not reduce.noop_with_empty_axes
    return ops.ReduceProd(x, range(rank(x)) if is_for_all else reduce.axes, keep_dims=reduce.keep_dims)


_REDUCTIONS: dict[str, Callable[[_Reducer, Tensor], Tensor]] = {
    "ReduceSum": lambda reduce, x: reduce(ops.ReduceSum, x),
    "ReduceProd": _product,
    "ReduceMean": _mean,
    "ReduceMax": lambda reduce, x: _extreme(reduce, x, is_max=True),
    "ReduceMin": lambda reduce, x: _extreme(reduce, x, is_max=False),
    "ReduceL1": lambda reduce, x: reduce(ops.ReduceSum, ops.Abs(x)),
    "ReduceL2": lambda reduce, x: ops.Sqrt(_sum_of_squares(reduce, _as_floats(x))),
    "ReduceSumSquare": _sum_of_squares,
    "ReduceLogSum": lambda reduce, x: ops.Log(reduce(ops.ReduceSum, _as_floats(x))),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reducer(axes: Tensor | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> _Reducer:
    return _Reducer([] if axes is None or is_empty(axes) else axes, bool(keepdims), bool(noop_with_empty_axes))


@import_rule(*_REDUCTIONS)
def _reduce(
    x: Tensor, axes: Tensor | None = None, *, keepdims: int, noop_with_empty_axes: int = 0, call: OnnxCall
) -> Tensor:
    reduce = _reducer(axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)
    return as_dtype(_REDUCTIONS[call.op_type](reduce, x), x.data_type)


@import_rule("Log")
def _log(x: Tensor, *, call: OnnxCall) -> Tensor:
    """A log-softmax that is spelled out gets the digits that LogSoftmax has."""
    total = call.origin(x, "ReduceSum")
    exponential = total and call.origin(total.inputs[0], "Exp")
    if not total or not exponential:
        return ops.Log(x)
    return as_dtype(_log_sum_exp(_reducer(*total.inputs[1:], **total.attrs), exponential.inputs[0]), x.data_type)


@import_rule("CumSum")
def _cumsum(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return ops.Cumsum(x, axis, exclusive=bool(exclusive), reverse=bool(reverse))


@import_rule("CumProd")
def _cumprod(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
    return ops.Cumprod(x, axis, exclusive=bool(exclusive), reverse=bool(reverse))


@import_rule("ArgMax", "ArgMin")
def _arg_extreme(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0, call: OnnxCall) -> Tensor:
    search = {"ArgMax": ops.ArgMaxV2, "ArgMin": ops.ArgMin}[call.op_type]
    if select_last_index:
        backward = x[along(from_front(axis, x), slice(None, None, -1))]
        index = size_of(x, axis) - 1 - search(backward, axis)
    else:
        index = search(x, axis)
    return ops.Unsqueeze(index, axes=[axis]) if keepdims else index


@import_rule("TopK")
def _top_k(x: Tensor, k: Tensor, *, axis: int, largest: int, sorted: int) -> list[Tensor]:
    """Without `sorted` any order will do, and so does the sorted one."""
    return list(ops.TopKV2(x, as_scalar(k), dim=axis, largest=bool(largest), indices_dtype=dtypes.INT64))
