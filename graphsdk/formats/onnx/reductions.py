"""Sums, maxima and searches in standard ONNX.

onnxruntime adds floats one after another, so long sums are done in double. ONNX leaves open what its maxima and
searches make of NaN, so NaN is looked for separately. Axes are never negative here, because onnxruntime ignores a
negative axis of an empty tensor.
"""

import math
from collections.abc import Sequence

from graphsdk import ops
from graphsdk.formats.onnx import integers
from graphsdk.formats.onnx.emitter import Emitter, ints_of, lowers, rank_of, shape_known
from graphsdk.ir import Node, dims, dtypes
from graphsdk.ops.reduce import SumToShape, is_long_sum, reduced_axes


def _float_sum(e: Emitter, x: str, shape: dims.Shape, axes: Sequence[int]) -> str:
    """The sum in x's dtype, or in double if it is long."""
    return e.op("ReduceSum", e.cast(x, dtypes.FP64) if is_long_sum(shape, axes) else x, e.ints(*axes))


def total(e: Emitter, x: str, shape: dims.Shape, axes: Sequence[int]) -> str:
    """The sum of x, which has this shape, over axes that stay with size 1."""
    if e.dtypes[x] in dtypes.FLOATS:
        return e.cast(_float_sum(e, x, shape, axes), e.dtypes[x])
    return integers.total(e, x, axes)


def mean(e: Emitter, x: str, shape: dims.Shape, axes: Sequence[int]) -> str:
    """Like `total`. The mean of nothing is NaN, where onnxruntime's ReduceMean gives 0."""
    summed = _float_sum(e, x, shape, axes)
    size = dims.product(shape[axis] for axis in axes)
    if dims.is_static(size):
        count = e.const(size, summed)
    else:
        sizes = e.op("Gather", e.shape(x), e.ints(*axes))
        count = e.cast(e.op("ReduceProd", sizes, keepdims=0), e.dtypes[summed])
    return e.cast(e.op("Div", summed, e.opaque(count)), e.dtypes[x])


def any_along(e: Emitter, flags: str, axes: Sequence[int]) -> str:
    """Whether any flag is true, over axes that stay with size 1."""
    return e.cast(e.op("ReduceMax", e.cast(flags, dtypes.UINT8), e.ints(*axes)), dtypes.BOOL)


def extreme(e: Emitter, kind: str, x: str, axes: Sequence[int]) -> str:
    """ReduceMax or ReduceMin, or NaN where there is one, over axes that stay with size 1."""
    if e.dtypes[x] is dtypes.INT64:  # Those of onnxruntime 1.28 misorder values from 2^31 on; its searches do not.
        for axis in axes:
            index = e.op("ArgMax" if kind == "ReduceMax" else "ArgMin", x, axis=axis)
            x = e.op("GatherElements", x, index, axis=axis)
        return x
    found = e.op(kind, x, e.ints(*axes))
    if e.dtypes[x] not in dtypes.FLOATS:
        return found
    return e.where(any_along(e, e.test("IsNaN", x), axes), e.const(math.nan, x), found)


@lowers(ops.ReduceSum, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin)
def _reduce(e: Emitter, node: Node) -> str:
    value, shape = node.operands[0], shape_known(node.operands[0])
    axes = reduced_axes(len(shape), ints_of(node.operands[1]), node.attrs["noop_with_empty_axes"])
    if not axes:
        return e.get(value)
    if node.op.name == "ReduceSum":
        result = total(e, e.widened(value), shape, axes)
    elif node.op.name == "ReduceMean":
        result = mean(e, e.widened(value), shape, axes)
    else:
        result = extreme(e, node.op.name, e.widened(value), axes)
    return result if node.attrs["keep_dims"] else e.op("Squeeze", result, e.ints(*axes))


@lowers(SumToShape)
def _sum_to_shape(e: Emitter, node: Node) -> str:
    x, target = node.operands[0], e.vector(node.operands[1])
    padded = e.op("Concat", e.ints(*[1] * (rank_of(x) - rank_of(node.outputs[0]))), target, axis=0)
    axes = e.reshape(e.op("NonZero", e.test("Equal", padded, e.ints(1)), dtype=dtypes.INT64), -1)
    summed = e.op("ReduceSum", e.get(x, dtypes.FP64), axes, noop_with_empty_axes=1)
    return e.op("Reshape", summed, target, allowzero=1)


@lowers(ops.ArgMax, ops.ArgMaxV2)
def _arg_max(e: Emitter, node: Node) -> str:
    x, axis = e.widened(node.operands[0]), ints_of(node.operands[1])[0] % rank_of(node.operands[0])
    index = e.op("ArgMax", x, axis=axis, dtype=dtypes.INT64)
    if e.dtypes[x] in dtypes.FLOATS:
        is_nan = e.test("IsNaN", x)
        first_nan = e.op("ArgMax", e.cast(is_nan, dtypes.INT32), axis=axis, dtype=dtypes.INT64)
        index = e.where(any_along(e, is_nan, [axis]), first_nan, index)
    return e.op("Squeeze", index, e.ints(axis))


def top_k(e: Emitter, x: str, k: str, axis: int, largest: bool = True) -> list[str]:
    """The values and their indices. NaN counts as larger than infinity."""

    def search(keys: str) -> list[str]:
        return e.multi("TopK", [keys, k], [e.dtypes[keys], dtypes.INT64], axis=axis, largest=largest)

    if e.dtypes[x] not in dtypes.FLOATS:
        return search(x)
    # The first search takes NaN for infinity. The second orders just those two, which fill the same places in both.
    is_nan, infinity = e.test("IsNaN", x), e.const(math.inf, x)
    keys = e.where(is_nan, infinity, x)
    _, by_value = search(keys)
    levels = e.op("Add", e.cast(e.test("Equal", keys, infinity), dtypes.INT32), e.cast(is_nan, dtypes.INT32))
    found_levels, by_level = search(levels)
    indices = e.where(e.cast(found_levels, dtypes.BOOL), by_level, by_value)
    return [e.op("GatherElements", x, indices, axis=axis), indices]


@lowers(ops.TopKV2)
def _top_k(e: Emitter, node: Node) -> list[str]:
    x, k = node.operands
    return top_k(e, e.widened(x), e.vector(k), node.attrs["dim"] % rank_of(x), node.attrs["largest"])
