"""The kernels of convolutions. They compute on NCHW views, whatever the node's data_format."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.grad import conv2d_weight

from graphsdk import ops
from graphsdk.ir import Node, TensorType
from graphsdk.ops.convolution import Conv2DBackpropFilter
from graphsdk.ops.rules.images import FILTER_DIMS, IMAGE_DIMS, inverse, slides_of
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.engines.processor import slow_matmul_dtypes
from graphsdk.runtime.engines.tensors import TORCH


class TorchSettings(NamedTuple):
    """The arguments of torch's convolutions, and the padding to add beforehand in the order of F.pad."""

    strides: list[int]
    padding: list[int]
    dilations: list[int]
    groups: int
    own_pads: list[int]

    def padded(self, x: Tensor) -> Tensor:
        return F.pad(x, self.own_pads) if any(self.own_pads) else x


def torch_settings(node: Node, filter: TensorType) -> TorchSettings:
    """Return settings with the node's meaning that torch can take, and that oneDNN computes correctly.

    torch pads both ends alike. With the channels last, oneDNN crashes on some narrow images with wide padding, and
    gives wrong sums for some that hold a single window and have a stride. So those are padded or cropped beforehand.
    """
    data_format = node.attrs["data_format"]
    lengths = [node.input("x").type.sizes[dim] for dim in IMAGE_DIMS[data_format][2:]]
    windows = [filter.sizes[dim] for dim in FILTER_DIMS[data_format][2:]]
    settings = TorchSettings([], [], [], node.attrs["groups"], [])
    for slide, length, window in zip(slides_of(node.attrs), lengths, windows, strict=True):
        stride, dilation, before, after = slide
        extent, shared = slide.extent(window), min(before, after)
        if slide.window_count(length, window) == 1:
            stride, shared, before = 1, 0, min(before, extent)
            after = extent - length - before
        elif not 2 * shared < extent <= length:
            shared = 0
        settings.strides.append(stride)
        settings.padding.append(shared)
        settings.dilations.append(dilation)
        settings.own_pads[:0] = before - shared, after - shared
    return settings


def has_empty_tensor(node: Node) -> bool:
    """Whether an image or the filter is empty. torch refuses most such convolutions."""
    return any(0 in value.type.sizes for value in (*node.operands, *node.outputs))


def _in_nchw(node: Node, convolve: Kernel, dtype: torch.dtype) -> Kernel:
    """Return the kernel of a node, given a function of x, the filter and the bias in NCHW and in this dtype."""
    image_dims, filter_dims = IMAGE_DIMS[node.attrs["data_format"]], FILTER_DIMS[node.attrs["data_format"]]
    result_dims = inverse(image_dims)
    result_dtype = TORCH[node.type.dtype]
    nchw_sizes = [node.type.sizes[dim] for dim in image_dims]

    def only_bias(x: Tensor, filter: Tensor, bias: Tensor | None) -> Tensor:
        zeros = x.new_zeros(nchw_sizes)
        return zeros if bias is None else zeros.add_(bias[:, None, None])

    compute = only_bias if has_empty_tensor(node) else convolve

    def run(x: Tensor, filter: Tensor, bias: Tensor | None, offset_w: None = None) -> Tensor:
        bias = None if bias is None else bias.to(dtype)
        y = compute(x.permute(image_dims).to(dtype), filter.permute(filter_dims).to(dtype), bias)
        return y.to(result_dtype).permute(result_dims)

    return run


@kernel(ops.Conv2D)
def convolution(node: Node) -> Kernel:
    settings = torch_settings(node, node.input("filter").type)
    strides, padding, dilations, groups, _ = settings

    def convolve(x: Tensor, filter: Tensor, bias: Tensor | None) -> Tensor:
        return torch.conv2d(settings.padded(x), filter, bias, strides, padding, dilations, groups)

    return _in_nchw(node, convolve, _convolution_dtype(node))


def _convolution_dtype(node: Node) -> torch.dtype:
    """Return the node's own dtype if the processor convolves that well, and else fp32 for a half type."""
    dtype = node.type.dtype
    if dtype in slow_matmul_dtypes() or any(value.type.dtype is not dtype for value in node.operands):
        return working_dtype(dtype)
    # oneDNN reads halves in pairs of channels. With an odd number, an infinity would spoil the pixel before it.
    group_channels = node.input("filter").type.sizes[FILTER_DIMS[node.attrs["data_format"]][1]]
    is_depthwise = group_channels == 1 and node.attrs["groups"] > 1
    return TORCH[dtype] if group_channels % 2 == 0 or is_depthwise else working_dtype(dtype)


@kernel(ops.Conv2DTranspose)
def transposed_convolution(node: Node) -> Kernel:
    slides = slides_of(node.attrs)
    strides, dilations = [slide.stride for slide in slides], [slide.dilation for slide in slides]
    top, left = befores = [slide.before for slide in slides]
    groups = node.attrs["groups"]
    height, width = lengths = [node.type.sizes[dim] for dim in IMAGE_DIMS[node.attrs["data_format"]][2:]]

    def convolve(x: Tensor, filter: Tensor, bias: Tensor | None) -> Tensor:
        # torch crops both ends alike, and can then add less than a stride to the end.
        uncropped = [
            (count - 1) * slide.stride + slide.extent(window)
            for slide, count, window in zip(slides, x.shape[2:], filter.shape[2:], strict=True)
        ]
        extras = [
            length - whole + 2 * before for length, whole, before in zip(lengths, uncropped, befores, strict=True)
        ]
        if all(0 <= extra < stride for extra, stride in zip(extras, strides, strict=True)):
            return torch.conv_transpose2d(x, filter, bias, strides, befores, extras, groups, dilations)
        y = torch.conv_transpose2d(x, filter, None, strides, 0, 0, groups, dilations)
        y = F.pad(y, (0, max(left + width - uncropped[1], 0), 0, max(top + height - uncropped[0], 0)))
        y = y[:, :, top : top + height, left : left + width]
        return y if bias is None else y + bias[:, None, None]

    return _in_nchw(node, convolve, working_dtype(node.type.dtype))


@kernel(Conv2DBackpropFilter)
def filter_gradient(node: Node) -> Kernel:
    result_dtype, dtype = TORCH[node.type.dtype], working_dtype(node.type.dtype)
    if has_empty_tensor(node):
        return lambda x, dy: torch.zeros(node.type.sizes, dtype=result_dtype)
    settings = torch_settings(node, node.type)
    strides, padding, dilations, groups, _ = settings
    image_dims, filter_dims = IMAGE_DIMS[node.attrs["data_format"]], FILTER_DIMS[node.attrs["data_format"]]
    filter_sizes = [node.type.sizes[dim] for dim in filter_dims]

    def run(x: Tensor, dy: Tensor) -> Tensor:
        x, dy = x.permute(image_dims).to(dtype), dy.permute(image_dims).to(dtype)
        gradient: Tensor = conv2d_weight(settings.padded(x), filter_sizes, dy, strides, padding, dilations, groups)
        return gradient.to(result_dtype).permute(inverse(filter_dims))

    return run
