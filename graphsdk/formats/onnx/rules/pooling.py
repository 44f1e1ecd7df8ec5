"""Pooling in standard ONNX. Settings that onnxruntime's poolings lack are left to the decompositions."""

import math
from typing import Any

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule, shape_of
from graphsdk.formats.onnx.rules.images import from_nchw, to_nchw, window_attributes
from graphsdk.formats.onnx.rules.limits import rule_covers
from graphsdk.formats.onnx.rules.reduce import mean_along
from graphsdk.ir import Node, dims, dtypes
from graphsdk.ops.reduce import is_long_sum
from graphsdk.ops.rules.images import IMAGE_DIMS
from graphsdk.ops.rules.pooling_windows import PoolingAxis, pooling_axes


def _padded_axes(node: Node) -> list[PoolingAxis] | None:
    """Return the axes with all their padding spelled out, or None if onnxruntime's poolings cannot take them."""
    sizes = node.input("x").type.shape
    if sizes is None or node.attrs["global_pooling"]:
        return None
    channels = sizes[IMAGE_DIMS[node.attrs["data_format"]][1]]
    if not dims.is_static(channels):  # There could be none, which onnxruntime refuses.
        return None
    axes = [
        axis.fitted(int(sizes[axis.dim])) if axis.is_centred and dims.is_static(sizes[axis.dim]) else axis
        for axis in pooling_axes(node.attrs)
    ]
    fits = all(not axis.is_centred and max(axis.slide.before, axis.slide.after) < axis.window for axis in axes)
    return axes if fits else None


def _pool_attributes(node: Node) -> dict[str, Any]:
    axes = _padded_axes(node) or []
    return window_attributes([axis.slide for axis in axes]) | {"kernel_shape": [axis.window for axis in axes]}


@rule_covers(ops.MaxPoolV3)
def _fits_max_pool(node: Node) -> bool:
    return _padded_axes(node) is not None and node.type.dtype not in (dtypes.INT16, dtypes.INT32)


@onnx_rule(ops.MaxPoolV3)
def _max_pool(emitter: Emitter, node: Node) -> str:
    """onnxruntime's MaxPool overlooks NaN, and gives the lowest float for -inf. A second pooling finds those two."""
    value = node.input("x")
    is_float = value.type.dtype in dtypes.FLOATS
    x = to_nchw(emitter, node, emitter.upcast(value) if is_float else emitter.get(value))
    y = emitter.op("MaxPool", x, **_pool_attributes(node))
    if is_float:
        nan, minus_inf = emitter.const(math.nan, x), emitter.const(-math.inf, x)
        is_ordinary = emitter.cast(emitter.predicate("Greater", x, minus_inf), dtypes.FP32)
        kinds = emitter.where(emitter.predicate("IsNaN", x), emitter.const(2, dtypes.FP32), is_ordinary)
        kinds = emitter.op("MaxPool", kinds, **_pool_attributes(node))
        y = emitter.where(emitter.predicate("Less", kinds, emitter.const(1, kinds)), minus_inf, y)
        y = emitter.where(emitter.predicate("Greater", kinds, emitter.const(1, kinds)), nan, y)
    return from_nchw(emitter, node, y)


@rule_covers(ops.AvgPoolV2)
def _fits_average_pool(node: Node) -> bool:
    if node.attrs["divisor_override"] or node.input("x").type.shape is None:
        return False
    if node.attrs["global_pooling"]:
        return True
    axes = _padded_axes(node)
    if axes is None or node.type.dtype is dtypes.FP64:
        return False
    counts_right = node.attrs["exclusive"] or all(axis.slide.after <= axis.padding_after for axis in axes)
    return counts_right and not is_long_sum(tuple(axis.window for axis in axes), [0, 1], is_vectorized=False)


@onnx_rule(ops.AvgPoolV2)
def _average_pool(emitter: Emitter, node: Node) -> str:
    value = node.input("x")
    x = emitter.upcast(value)
    if node.attrs["global_pooling"]:
        return mean_along(emitter, x, shape_of(value), IMAGE_DIMS[node.attrs["data_format"]][2:])
    attrs: dict[str, Any] = _pool_attributes(node) | {"count_include_pad": int(not node.attrs["exclusive"])}
    return from_nchw(emitter, node, emitter.op("AveragePool", to_nchw(emitter, node, x), **attrs))


@rule_covers(ops.AdaptiveAvgPool2d)
def _is_global(node: Node) -> bool:
    return max(node.attrs["output_size"]) == 1 and node.input("x").type.shape is not None


@onnx_rule(ops.AdaptiveAvgPool2d)
def _adaptive_average_pool(emitter: Emitter, node: Node) -> str:
    x = node.input("x")
    return mean_along(emitter, emitter.upcast(x), shape_of(x), [2, 3])
