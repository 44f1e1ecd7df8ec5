"""Gathers and scatters in standard ONNX."""

import math

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, compute_dtype, constant_ints, onnx_rule, rank_of, shape_of
from graphsdk.ir import Node, dtypes
from graphsdk.ops.reduce import is_long_sum


@onnx_rule(ops.GatherV2)
def _gather(emitter: Emitter, node: Node) -> str:
    x = emitter.get(node.input("x"))
    indices = emitter.get(node.input("indices"), dtypes.INT64)
    (axis,) = constant_ints(node.input("axis"))
    batch_dims = node.attrs["batch_dims"]
    if batch_dims == 0:
        return emitter.op("Gather", x, indices, axis=axis)

    rank, index_rank = rank_of(node.input("x")), rank_of(node.input("indices"))
    axis %= rank
    if batch_dims < 0:
        batch_dims += index_rank
    batch_axes = range(batch_dims)
    # GatherND indexes the dimension right after the batch, so the axis is moved there.
    x = emitter.op("Transpose", x, perm=[*batch_axes, axis, *range(batch_dims, axis), *range(axis + 1, rank)])
    gathered = emitter.op("GatherND", x, emitter.op("Unsqueeze", indices, emitter.ints(-1)), batch_dims=batch_dims)
    # The dimensions that lay between the batch and the axis go back in front of those of the indices.
    index_axes = range(batch_dims, index_rank)
    between_axes = range(index_rank, index_rank + axis - batch_dims)
    trailing_axes = range(between_axes.stop, rank_of(node.outputs[0]))
    return emitter.op("Transpose", gathered, perm=[*batch_axes, *between_axes, *index_axes, *trailing_axes])


@onnx_rule(ops.GatherElements)
def _gather_elements(emitter: Emitter, node: Node) -> str:
    return emitter.op(
        "GatherElements", emitter.get(node.input("x")), emitter.get(node.input("index")), axis=node.attrs["dim"]
    )


@onnx_rule(ops.ScatterElements)
def _scatter_elements(emitter: Emitter, node: Node) -> str:
    data, indices = node.input("data"), node.input("indices")
    axis, reduction = node.attrs["axis"], node.attrs["reduction"]
    dtype = compute_dtype(data.type.dtype)
    if reduction == "add" and dtype is dtypes.FP32 and is_long_sum(shape_of(indices), [axis], is_vectorized=False):
        dtype = dtypes.FP64
    # The updates may be larger than the indices, but ONNX wants one shape for both.
    updates = emitter.get(node.input("updates"), dtype)
    origin = emitter.ints(*[0] * rank_of(indices))
    updates = emitter.op("Slice", updates, origin, emitter.shape(emitter.get(indices)))

    def scatter(target: str, source: str, how: str) -> str:
        return emitter.op("ScatterElements", target, emitter.get(indices), source, axis=axis, reduction=how)

    result = scatter(emitter.get(data, dtype), updates, reduction)
    if reduction not in ("max", "min") or dtype not in dtypes.FLOATS:
        return result
    # ONNX does not say what these reductions make of NaN.
    data_nans, update_nans = (
        emitter.cast(emitter.predicate("IsNaN", x), dtypes.INT32) for x in (emitter.get(data, dtype), updates)
    )
    has_nan = emitter.cast(scatter(data_nans, update_nans, "max"), dtypes.BOOL)
    return emitter.where(has_nan, emitter.const(math.nan, dtype), result)


@onnx_rule(ops.Scatter)
def _scatter(emitter: Emitter, node: Node) -> str:
    """Write each batch entry's updates at consecutive positions along the axis, from that entry's start."""
    target = emitter.movable(node.input("var"))
    starts = emitter.int_vector(node.input("indices"))
    updates = emitter.movable(node.input("updates"))
    rank = rank_of(node.input("var"))
    axis = node.attrs["axis"] % rank
    offsets = emitter.reshape(emitter.arange(emitter.size(updates, axis)), -1, *[1] * (rank - axis - 1))
    starts = emitter.reshape(starts, -1, *[1] * (rank - 1))
    positions = emitter.op("Expand", emitter.op("Add", starts, offsets), emitter.shape(updates))
    return emitter.op("ScatterElements", target, positions, updates, axis=axis)
