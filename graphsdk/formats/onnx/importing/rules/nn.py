"""Softmax and normalisation. The unusual settings of a norm are left to the function that ONNX defines it with."""

from typing import Literal

import numpy as np

from graphsdk import ops
from graphsdk.builder import draft_of, type_of
from graphsdk.errors import require
from graphsdk.formats.onnx.importing.registry import OnnxCall, import_rule
from graphsdk.formats.onnx.importing.rules.common import along, from_front, rank, spread_along
from graphsdk.formats.onnx.importing.rules.reductions import log_softmax
from graphsdk.ir import dims, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import (
    as_dtype,
    at_least_fp32,
    count_up_to,
    known_shape,
    shape_of,
    size_of,
    sum_along,
)

_FP32 = dtypes.onnx_number(dtypes.FP32)
_ONE_AXIS_OPSET = 13  # Before it, the softmaxes work on all dimensions from their axis on.


def _softmax_axes(x: Tensor, axis: int, call: OnnxCall) -> list[int]:
    return [axis] if call.version >= _ONE_AXIS_OPSET or axis == -1 else list(range(from_front(axis, x), rank(x)))


@import_rule("Softmax")
def _softmax(x: Tensor, *, axis: int, call: OnnxCall) -> Tensor:
    return ops.SoftmaxV2(x, axes=_softmax_axes(x, axis, call))


@import_rule("LogSoftmax")
def _log_softmax(x: Tensor, *, axis: int, call: OnnxCall) -> Tensor:
    return log_softmax(x, _softmax_axes(x, axis, call))


@import_rule("Hardmax")
def _hardmax(x: Tensor, *, axis: int, call: OnnxCall) -> Tensor:
    axis = from_front(axis, x)
    rows = x if call.version >= _ONE_AXIS_OPSET else ops.Reshape(x, [-1], axis=axis)
    positions = spread_along(count_up_to(x, size_of(rows, axis)), axis, rank(rows))
    is_largest = ops.Equal(positions, ops.Unsqueeze(ops.ArgMaxV2(rows, axis), axes=[axis]))
    return ops.Reshape(as_dtype(is_largest, x.data_type), shape_of(x))


def _spans_normalized_dims(x: Tensor, axis: int, *parameters: Tensor | None) -> bool:
    """Whether each parameter has the shape of x from the axis on, so that none has to be broadcast."""
    if x.shape is None:
        return False
    return all(own is None or own.shape == x.shape[from_front(axis, x) :] for own in parameters)


@import_rule("LayerNormalization")
def _layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int, call: OnnxCall
) -> Tensor | None:
    gives_statistics = any(call.outputs[1:])
    is_plain = _spans_normalized_dims(x, axis, scale, bias) and type_of(scale).is_static
    if stash_type != _FP32 or gives_statistics or not is_plain:
        return None
    if bias is None:
        bias = draft_of(x).constant(np.zeros(type_of(scale).sizes, scale.data_type.numpy))
    return ops.LayerNorm(x, scale, bias, begin_norm_axis=axis, begin_params_axis=axis, epsilon=epsilon).y


@import_rule("RMSNormalization")
def _rms_normalization(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor | None:
    if stash_type != _FP32 or x.data_type is not scale.data_type or not _spans_normalized_dims(x, axis, scale):
        return None
    return ops.RmsNorm(x, scale, epsilon=epsilon).y


@import_rule("BatchNormalization")
def _batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
) -> list[Tensor]:
    if not training_mode:
        return [ops.BNInfer(x, scale, bias, mean, variance, epsilon=epsilon)]
    axes = [0, *range(2, rank(x))]
    wide = at_least_fp32(x)
    batch_mean = ops.ReduceMean(wide, axes)
    centered = wide - spread_along(batch_mean, 1, rank(x))
    batch_variance = ops.ReduceMean(centered * centered, axes)
    return [
        ops.BNInfer(x, scale, bias, batch_mean, batch_variance, epsilon=epsilon),
        as_dtype(mean * momentum + batch_mean * (1 - momentum), mean.data_type),
        as_dtype(variance * momentum + batch_variance * (1 - momentum), variance.data_type),
    ]


@import_rule("InstanceNormalization")
def _instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    channels = dims.merge(known_shape(scale)[0], known_shape(x)[1], "the channels of x and of the scale")
    require(dims.is_static(channels), "the number of channels must be known")
    return ops.GroupNorm(x, scale, bias, num_groups=int(channels), eps=epsilon).y


@import_rule("GroupNormalization")
def _group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int | None = None
) -> Tensor | None:
    if stash_type != _FP32:  # Opset 18 has no stash_type, and a scale for each group.
        return None
    return ops.GroupNorm(x, scale, bias, num_groups=num_groups, eps=epsilon).y


@import_rule("LpNormalization")
def _lp_normalization(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    wide = at_least_fp32(x)
    norm = sum_along(ops.Abs(wide), [axis]) if p == 1 else ops.Sqrt(sum_along(wide * wide, [axis]))
    return as_dtype(wide / ops.SelectV2(ops.Equal(norm, 0), 1, norm), x.data_type)


@import_rule("LRN")
def _local_response_normalization(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    require(0 < size <= 1024, "size must be from 1 to 1024")
    wide = at_least_fp32(x)
    squares = ops.PadV3(wide * wide, [0, 0, (size - 1) // 2, size // 2, *[0, 0] * (rank(x) - 2)])
    windows = [squares[along(1, slice(start, start + 1 - size or None))] for start in range(size)]
    return as_dtype(wide / (bias + alpha / size * sum(windows[1:], windows[0])) ** beta, x.data_type)
