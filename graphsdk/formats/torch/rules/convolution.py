"""Convolution.

graphsdk's operators work on [batch, channels, height, width]. A missing batch or height is added with size 1. With a
depth, each layer of the kernel is a convolution of its own.
"""

import functools
import operator
from typing import Any

from graphsdk import ops
from graphsdk.formats.torch.rules.call import TorchCall, fixed, rank, rule
from graphsdk.formats.torch.rules.shape import along
from graphsdk.formats.torch.rules.windows import Ints, for_each_dim, per_nchw, top_to_right
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import at_least_fp32, known_shape


def _convolved(
    call: TorchCall,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    output_padding: Ints | None = None,
) -> Tensor:
    """Return a convolution, which is a transposed one if it has an `output_padding`."""
    count = rank(weight) - 2
    stride, dilation = for_each_dim(stride, count), for_each_dim(dilation, count)
    if isinstance(padding, str):
        kernel = fixed("the kernel's size", call.sizes_of(weight)[2:])
        totals = [step * (size - 1) if padding == "same" else 0 for step, size in zip(dilation, kernel, strict=True)]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        before = after = for_each_dim(padding, count)
    x = x if rank(x) == rank(weight) else x[None]
    settings: dict[str, Any] = {
        "strides": per_nchw(stride[-2:], 1),
        "pads": top_to_right(before, after),
        "dilations": per_nchw(dilation[-2:], 1),
        "groups": groups,
        "data_format": "NCHW",
    }
    if output_padding is not None:
        output_padding = for_each_dim(output_padding, count)
        settings["output_padding"] = per_nchw(output_padding[-2:], 0)
    if count == 3:
        fixed("the kernel's depth", call.sizes_of(weight)[2:3])
        # The layers are added up, and a half type should be rounded only once.
        x, weight, bias = at_least_fp32(x), at_least_fp32(weight), None if bias is None else at_least_fp32(bias)
    if count == 3 and output_padding is not None:
        spread = _spread_in_depth(call, x, weight, stride[0], dilation[0], before[0], settings)
        return call.reshape(spread if bias is None else spread + bias[:, None, None, None], call.sizes())
    if count == 3:
        padded = ops.PadV3(x, [0, 0, 0, 0, before[0], after[0], 0, 0, 0, 0]) if before[0] or after[0] else x
        return _convolved_in_depth(call, padded, weight, bias, stride[0], dilation[0], settings)
    if count == 1:
        x, weight = ops.Unsqueeze(x, axes=[2]), ops.Unsqueeze(weight, axes=[2])
    if output_padding is None:
        return call.reshape(ops.Conv2D(x, weight, bias, **settings), call.sizes())
    return call.reshape(ops.Conv2DTranspose([0] * 4, x, weight, bias, **settings), call.sizes())


def _convolved_in_depth(
    call: TorchCall,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    dilation: int,
    settings: dict[str, Any],
) -> Tensor:
    """Return a convolution in three dimensions: a sum of planar ones, one for each layer of the kernel."""
    batch, channels, _, height, width = call.sizes_of(x)
    out_channels, depth, out_height, out_width = call.sizes()[-4:]
    planes = ops.Transpose(x, [0, 2, 1, 3, 4])
    terms = []
    for layer in range(int(known_shape(weight)[2])):
        met = ops.GatherV2(planes, call.count_up_to(depth) * stride + layer * dilation, 1)
        images = call.reshape(met, [batch * depth, channels, height, width])
        terms.append(ops.Conv2D(images, along(weight, 2, layer), None if layer else bias, **settings))
    stacked = call.reshape(functools.reduce(operator.add, terms), [batch, depth, out_channels, out_height, out_width])
    return call.reshape(ops.Transpose(stacked, [0, 2, 1, 3, 4]), call.sizes())


def _spread_in_depth(
    call: TorchCall, x: Tensor, weight: Tensor, stride: int, dilation: int, padding: int, settings: dict[str, Any]
) -> Tensor:
    """Return a transposed convolution in three dimensions. Each layer of the kernel adds each plane at some depth."""
    batch, channels, depth, height, width = call.sizes_of(x)
    out_channels, out_depth, out_height, out_width = call.sizes()[-4:]
    images = call.reshape(ops.Transpose(x, [2, 0, 1, 3, 4]), [depth * batch, channels, height, width])
    terms = []
    for layer in range(int(known_shape(weight)[2])):
        planes = ops.Conv2DTranspose([0] * 4, images, along(weight, 2, layer), **settings)
        planes = call.reshape(planes, [depth, batch, out_channels, out_height, out_width])
        depths = call.count_up_to(depth) * stride + layer * dilation
        terms.append(ops.UnsortedSegmentSum(planes, depths, out_depth + 2 * padding))
    total = functools.reduce(operator.add, terms)
    return ops.Transpose(total[padding:-padding] if padding else total, [1, 2, 0, 3, 4])


@rule("conv1d", "conv2d", "conv3d", "conv1d.padding", "conv2d.padding", "conv3d.padding")
def _conv(
    call: TorchCall,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Any,
    dilation: Ints,
    groups: int,
) -> Tensor:
    return _convolved(call, x, weight, bias, stride, padding, dilation, groups)


@rule("convolution")
def _convolution(
    call: TorchCall,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    extra = output_padding if is_transposed else None
    return _convolved(call, x, weight, bias, stride, padding, dilation, groups, extra)
