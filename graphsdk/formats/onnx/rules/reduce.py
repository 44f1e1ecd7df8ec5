"""Sums, running sums, means, maxima and minima in standard ONNX.

onnxruntime adds floats one after another, so long sums are done in double. ONNX does not say what its maxima make of
NaN, so NaN is looked for separately. Axes are never negative here, because onnxruntime ignores a negative axis of an
empty tensor. The functions whose names end in `_along` keep the reduced axes, with size 1.
"""

import math
from collections.abc import Callable, Sequence

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, constant_ints, onnx_rule, rank_of, shape_of
from graphsdk.formats.onnx.rules import integers
from graphsdk.ir import Node, dims, dtypes
from graphsdk.ops.reduce import SumToShape, is_long_sum, reduced_axes


def _float_sum(emitter: Emitter, x: str, shape: dims.Shape, axes: Sequence[int]) -> str:
    """Return the sum in x's dtype, or in double if it is long."""
    if is_long_sum(shape, axes):
        x = emitter.cast(x, dtypes.FP64)
    return emitter.op("ReduceSum", x, emitter.ints(*axes))


def sum_along(emitter: Emitter, x: str, shape: dims.Shape, axes: Sequence[int]) -> str:
    """Return the sum of x, which has this shape."""
    if emitter.dtypes[x] in dtypes.FLOATS:
        return emitter.cast(_float_sum(emitter, x, shape, axes), emitter.dtypes[x])
    return integers.sum_along(emitter, x, axes)


def mean_along(emitter: Emitter, x: str, shape: dims.Shape, axes: Sequence[int]) -> str:
    """Return the mean of x, which has this shape. That of no elements is NaN, where onnxruntime's own gives 0."""
    total = _float_sum(emitter, x, shape, axes)
    size = dims.product(shape[axis] for axis in axes)
    if dims.is_static(size):
        count = emitter.const(size, total)
    else:
        sizes = emitter.op("Gather", emitter.shape(x), emitter.ints(*axes))
        count = emitter.cast(emitter.op("ReduceProd", sizes, keepdims=0), emitter.dtypes[total])
    return emitter.cast(emitter.op("Div", total, emitter.hide_from_optimizer(count)), emitter.dtypes[x])


def any_along(emitter: Emitter, flags: str, axes: Sequence[int]) -> str:
    """Return whether any flag is true."""
    largest = emitter.op("ReduceMax", emitter.cast(flags, dtypes.UINT8), emitter.ints(*axes))
    return emitter.cast(largest, dtypes.BOOL)


def max_along(emitter: Emitter, x: str, axes: Sequence[int]) -> str:
    """Return the largest element, or NaN if there is one."""
    return _extreme_along(emitter, x, axes, reduction="ReduceMax", search="ArgMax")


def _extreme_along(emitter: Emitter, x: str, axes: Sequence[int], *, reduction: str, search: str) -> str:
    if emitter.dtypes[x] is dtypes.INT64:
        # The reductions of onnxruntime 1.28 misorder values from 2^31 on. Its searches do not.
        for axis in axes:
            index = emitter.op(search, x, axis=axis)
            x = emitter.op("GatherElements", x, index, axis=axis)
        return x
    extreme = emitter.op(reduction, x, emitter.ints(*axes))
    if emitter.dtypes[x] not in dtypes.FLOATS:
        return extreme
    has_nan = any_along(emitter, emitter.predicate("IsNaN", x), axes)
    return emitter.where(has_nan, emitter.const(math.nan, x), extreme)


def reduce_with(emitter: Emitter, node: Node, reduce_along: Callable[[str, Sequence[int]], str]) -> str:
    """Handle the axes and `keep_dims` of a node, around a function of a tensor and its axes."""
    value = node.input("x")
    axes = reduced_axes(rank_of(value), constant_ints(node.input("axes")), node.attrs)
    if not axes:
        return emitter.get(value)
    result = reduce_along(emitter.upcast(value), axes)
    return result if node.attrs["keep_dims"] else emitter.op("Squeeze", result, emitter.ints(*axes))


@onnx_rule(ops.ReduceSum)
def _reduce_sum(emitter: Emitter, node: Node) -> str:
    shape = shape_of(node.input("x"))
    return reduce_with(emitter, node, lambda x, axes: sum_along(emitter, x, shape, axes))


@onnx_rule(ops.ReduceMean)
def _reduce_mean(emitter: Emitter, node: Node) -> str:
    shape = shape_of(node.input("x"))
    return reduce_with(emitter, node, lambda x, axes: mean_along(emitter, x, shape, axes))


@onnx_rule(ops.ReduceMax)
def _reduce_max(emitter: Emitter, node: Node) -> str:
    return reduce_with(emitter, node, lambda x, axes: max_along(emitter, x, axes))


@onnx_rule(ops.ReduceMin)
def _reduce_min(emitter: Emitter, node: Node) -> str:
    return reduce_with(
        emitter, node, lambda x, axes: _extreme_along(emitter, x, axes, reduction="ReduceMin", search="ArgMin")
    )


@onnx_rule(ops.Cumsum)
def _cumsum(emitter: Emitter, node: Node) -> str:
    value = node.input("x")
    (given_axis,) = constant_ints(node.input("axis"))
    axis = given_axis % rank_of(value)
    x = emitter.upcast(value)
    # Each sum needs the one before it, so no vector lanes share the terms.
    is_long = is_long_sum(shape_of(value), [axis], is_vectorized=False)
    if is_long and emitter.dtypes[x] in dtypes.FLOATS:
        x = emitter.cast(x, dtypes.FP64)
    return emitter.op(
        "CumSum",
        x,
        emitter.const(axis, dtypes.INT64),
        exclusive=int(node.attrs["exclusive"]),
        reverse=int(node.attrs["reverse"]),
    )


@onnx_rule(SumToShape)
def _sum_to_shape(emitter: Emitter, node: Node) -> str:
    """Sum over every dimension that the target lacks or has with size 1."""
    x = node.input("x")
    target = emitter.int_vector(node.input("shape"))
    leading_ones = [1] * (rank_of(x) - rank_of(node.outputs[0]))
    padded_target = emitter.concat(emitter.ints(*leading_ones), target)
    is_summed = emitter.predicate("Equal", padded_target, emitter.ints(1))
    axes = emitter.reshape(emitter.op("NonZero", is_summed, dtype=dtypes.INT64), -1)
    total = emitter.op("ReduceSum", emitter.get(x, dtypes.FP64), axes, noop_with_empty_axes=1)
    return emitter.reshape_to(total, target)
