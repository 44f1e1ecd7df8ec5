"""The operators of quantized models, on integers of 8 bits or more. They are spelled out in plain arithmetic."""

import numpy as np

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.onnx.importing.registry import import_rule
from graphsdk.formats.onnx.importing.rules.common import as_scalar, from_front, length_of, rank, spread_along
from graphsdk.formats.onnx.importing.rules.convolution import AutoPad, Ints, KernelShape, convolution
from graphsdk.formats.onnx.importing.rules.linalg import matmul
from graphsdk.formats.onnx.importing.tensors import to_dtype
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, count_up_to, size_of


def _lined_up(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Return a scale or a zero point in a shape that broadcasts to x. It is for all of x, each slice, or each block."""
    if block_size:
        return ops.GatherV2(parameter, count_up_to(x, size_of(x, axis)) / block_size, axis)
    if length_of(parameter) == 1:
        return as_scalar(parameter)
    return spread_along(parameter, from_front(axis, x), rank(x)) if rank(parameter) == 1 else parameter


def _less_zero_point(x: Tensor, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    wide = as_dtype(x, dtypes.INT32)
    return wide if zero_point is None else wide - as_dtype(_lined_up(zero_point, x, axis, block_size), dtypes.INT32)


def _rounded_and_saturated(x: Tensor, zero_point: Tensor | None, dtype: DataType) -> Tensor:
    require(dtype in dtypes.INTEGERS and dtype.itemsize <= 2, f"it cannot quantize to {dtype}")
    steps = ops.Round(at_least_fp32(x))
    if zero_point is not None:
        steps = steps + as_dtype(zero_point, steps.data_type)
    limits = np.iinfo(dtype.numpy)
    return as_dtype(ops.Minimum(ops.Maximum(steps, limits.min), limits.max), dtype)


@import_rule("QuantizeLinear")
def _quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """`saturate` acts only on the 8-bit floats, which are refused."""
    dtype = to_dtype(output_dtype) if output_dtype else dtypes.UINT8
    if zero_point is not None:
        require(not output_dtype or dtype is zero_point.data_type, "output_dtype must be the zero point's dtype")
        dtype = zero_point.data_type
        zero_point = _lined_up(zero_point, x, axis, block_size)
    working = to_dtype(precision) if precision else scale.data_type
    require(working in dtypes.FLOATS, f"dividing in {working} is not supported")
    steps = as_dtype(x, working) / as_dtype(_lined_up(scale, x, axis, block_size), working)
    return _rounded_and_saturated(steps, zero_point, dtype)


@import_rule("DequantizeLinear")
def _dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = as_dtype(_less_zero_point(x, zero_point, axis, block_size), dtypes.FP32)
    values = steps * _lined_up(scale, x, axis, block_size)
    return as_dtype(values, to_dtype(output_dtype) if output_dtype else scale.data_type)


@import_rule("DynamicQuantizeLinear")
def _dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    """ONNX's own function divides by zero if x is all zeros."""
    low = ops.Minimum(ops.ReduceMin(x, [], noop_with_empty_axes=False), 0)
    high = ops.Maximum(ops.ReduceMax(x, [], noop_with_empty_axes=False), 0)
    scale = ops.SelectV2(ops.Equal(high, low), 1, (high - low) / 255)
    zero_point = _rounded_and_saturated(-low / scale, None, dtypes.UINT8)
    return [_rounded_and_saturated(x / scale, zero_point, dtypes.UINT8), scale, zero_point]


@import_rule("MatMulInteger")
def _matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return matmul(_less_zero_point(a, a_zero, -2), _less_zero_point(b, b_zero, -1))


@import_rule("QLinearMatMul")
def _qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    product = _matmul_integer(a, b, a_zero, b_zero)
    factor = _lined_up(a_scale, a, -2) * _lined_up(b_scale, b, -1) / _lined_up(scale, product, -2)
    return _rounded_and_saturated(as_dtype(product, dtypes.FP64) * factor, _lined_up(zero, product, -2), zero.data_type)


@import_rule("ConvInteger")
def _conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: KernelShape = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Tensor:
    """A double holds every sum exactly."""
    y = convolution(
        as_dtype(_less_zero_point(x, x_zero, 1), dtypes.FP64),
        as_dtype(_less_zero_point(weight, weight_zero, 0), dtypes.FP64),
        auto_pad=auto_pad,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
    )
    return as_dtype(y, dtypes.INT32)


@import_rule("QLinearConv")
def _qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: KernelShape = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Tensor:
    window = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations, "pads": pads}
    y = _conv_integer(x, weight, x_zero, weight_zero, auto_pad=auto_pad, group=group, **window)
    if bias is not None:
        y = y + spread_along(bias, 1, rank(y))
    factor = x_scale * _lined_up(weight_scale, y, 1) / scale
    return _rounded_and_saturated(as_dtype(y, dtypes.FP64) * factor, zero, zero.data_type)
