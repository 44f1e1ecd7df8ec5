"""The kernels of pooling. They compute on NCHW views, whatever the node's data_format."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from graphsdk import ops
from graphsdk.ir import Node, dtypes
from graphsdk.ops.pooling import MaxPoolIndices
from graphsdk.ops.reduce import is_long_sum
from graphsdk.ops.rules.images import IMAGE_DIMS, inverse
from graphsdk.ops.rules.pooling_windows import PoolingAxis, pooling_axes
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel
from graphsdk.runtime.engines.tensors import TORCH


def _in_nchw(node: Node, pool: Kernel) -> Kernel:
    """Return the kernel of a node, given a function that pools an NCHW image which is not empty."""
    sizes, dtype = node.type.sizes, TORCH[node.type.dtype]
    if 0 in sizes:
        return lambda x: torch.empty(sizes, dtype=dtype)
    order = IMAGE_DIMS[node.attrs.get("data_format", "NCHW")]
    result_order = inverse(order)
    return lambda x: pool(x.permute(order)).to(dtype).permute(result_order)


def _fitted_axes(node: Node) -> list[PoolingAxis]:
    sizes = node.input("x").type.sizes
    return [axis.fitted(sizes[axis.dim]) for axis in pooling_axes(node.attrs)]


def _torch_can_pad(node: Node, axes: Sequence[PoolingAxis]) -> bool:
    """Whether torch's own padding, which is the same at both ends and at most half a window, gives these windows."""
    sizes = node.input("x").type.sizes
    return all(
        2 * axis.slide.before <= axis.window
        and axis.slide._replace(after=axis.slide.before).window_count(sizes[axis.dim], axis.window)
        == node.type.sizes[axis.dim]
        for axis in axes
    )


def _pool_and_pads(node: Node, axes: Sequence[PoolingAxis]) -> tuple[dict[str, Any], list[int]]:
    """Return the arguments of torch's pooling, and the padding to add beforehand in the order of F.pad."""
    settings = {"kernel_size": [axis.window for axis in axes], "stride": [axis.slide.stride for axis in axes]}
    if _torch_can_pad(node, axes):
        return settings | {"padding": [axis.slide.before for axis in axes]}, [0, 0, 0, 0]
    return settings, [pad for axis in reversed(axes) for pad in (axis.slide.before, axis.slide.after)]


def _max_pool(node: Node, *, gives_indices: bool) -> Kernel:
    axes = _fitted_axes(node)
    settings, pads = _pool_and_pads(node, axes)
    settings["dilation"] = [axis.slide.dilation for axis in axes]
    dtype = node.input("x").type.dtype
    lowest = -math.inf if dtype in dtypes.FLOATS else torch.iinfo(TORCH[dtype]).min
    left, right, top, _ = pads

    def pool(x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        if dtype not in dtypes.FLOATS:  # With the channels last, torch limits the size of an image of integers.
            x = x.contiguous()
        if any(pads):
            x = F.pad(x, pads, value=lowest)
        maxima: Tensor
        indices: Tensor
        maxima, indices = F.max_pool2d_with_indices(x, **settings)
        if not gives_indices:
            return maxima
        if not any(pads):
            return indices
        # Padding is picked only where the window holds nothing larger.
        padded_width = left + width + right
        rows, columns = indices // padded_width - top, indices % padded_width - left
        return rows.clamp_(0, height - 1) * width + columns.clamp_(0, width - 1)

    return pool


@kernel(ops.MaxPoolV3)
def max_pool(node: Node) -> Kernel:
    if node.attrs["global_pooling"]:
        return _in_nchw(node, lambda x: x.amax((2, 3), keepdim=True))
    return _in_nchw(node, _max_pool(node, gives_indices=False))


@kernel(MaxPoolIndices)
def max_pool_indices(node: Node) -> Kernel:
    if node.attrs["global_pooling"]:
        return _in_nchw(node, lambda x: x.flatten(2).argmax(2)[:, :, None, None])
    return _in_nchw(node, _max_pool(node, gives_indices=True))


def _summing_dtype(node: Node, window_size: int) -> torch.dtype:
    """Return the dtype for torch's poolings, which add a window's elements one after another."""
    return torch.float64 if is_long_sum((window_size,), [0], is_vectorized=False) else working_dtype(node.type.dtype)


def _element_counts(node: Node, axis: PoolingAxis) -> Tensor:
    """Return the number that the sum of each window along one axis is divided by."""
    length = node.input("x").type.sizes[axis.dim]
    starts = torch.arange(node.type.sizes[axis.dim]) * axis.slide.stride - axis.slide.before
    if node.attrs["exclusive"]:
        return (starts + axis.window).clamp(max=length) - starts.clamp(min=0)
    return (length + axis.padding_after - starts).clamp(max=axis.window)


@kernel(ops.AvgPoolV2)
def average_pool(node: Node) -> Kernel:
    divisor = node.attrs["divisor_override"]
    if node.attrs["global_pooling"]:
        return _in_nchw(node, _global_average(node, divisor))
    axes = _fitted_axes(node)
    settings, pads = _pool_and_pads(node, axes)
    dtype = _summing_dtype(node, math.prod(settings["kernel_size"]))
    if not divisor and not any(axis.slide.before or axis.slide.after for axis in axes):
        divisor = math.prod(settings["kernel_size"])

    @functools.cache  # They are made in the run, where a lack of memory is reported with the node.
    def counts() -> Tensor:
        return torch.outer(*(_element_counts(node, axis) for axis in axes)).to(dtype)

    def pool(x: Tensor) -> Tensor:
        x = F.pad(x.to(dtype), pads) if any(pads) else x.to(dtype)
        y = F.avg_pool2d(x, **settings, divisor_override=divisor or 1)
        return y if divisor else y.div_(counts())

    return _in_nchw(node, pool)


def _global_average(node: Node, divisor: int) -> Kernel:
    dtype = working_dtype(node.type.dtype)
    return lambda x: x.sum((2, 3), keepdim=True, dtype=dtype).div_(divisor or x.shape[2] * x.shape[3])


@kernel(ops.AdaptiveAvgPool2d)
def adaptive_average_pool(node: Node) -> Kernel:
    height, width = node.attrs["output_size"]
    if height == width == 1:
        return _in_nchw(node, _global_average(node, divisor=0))
    _, _, x_height, x_width = node.input("x").type.sizes
    dtype = _summing_dtype(node, (x_height // height + 1) * (x_width // width + 1))
    return _in_nchw(node, lambda x: F.adaptive_avg_pool2d(x.to(dtype), (height, width)))
