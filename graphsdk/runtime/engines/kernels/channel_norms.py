"""The kernels of the batch norm and the group norm."""

import math
from collections.abc import Sequence

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, first_output_kernel, kernel
from graphsdk.runtime.engines.tensors import TORCH


@kernel(ops.BNInfer)
def batch_norm(node: Node) -> Kernel:
    if 0 in node.type.sizes:
        return lambda x, *parameters: x.clone()
    epsilon = node.attrs["epsilon"]
    result_dtype, dtype = TORCH[node.type.dtype], working_dtype(node.type.dtype)

    def run(x: Tensor, *parameters: Tensor) -> Tensor:
        scale, offset, mean, variance = (parameter.to(dtype).contiguous() for parameter in parameters)
        y = torch.batch_norm(x.to(dtype), scale, offset, mean, variance, False, 0.0, epsilon, False)
        return y.to(result_dtype)

    return run


def _group_statistics(x: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return x less the mean of its group, and the mean and the variance of each group. x has three dimensions."""
    batch, channels, _ = x.shape
    grouped_sizes = batch, groups, channels // groups
    mean = x.mean(2).view(grouped_sizes).mean(2)
    centred = x - mean.repeat_interleave(channels // groups, 1)[:, :, None]
    return centred, mean, centred.square().mean(2).view(grouped_sizes).mean(2)


@kernel(ops.GroupNorm)
def group_norm(node: Node) -> Kernel:
    """This keeps the order of x in memory, so the channels stay last between two convolutions."""
    groups, epsilon = node.attrs["num_groups"], node.attrs["eps"]
    batch, channels, *others = sizes = node.type.sizes
    result_dtype, dtype = TORCH[node.type.dtype], working_dtype(node.type.dtype)

    def run(x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
        centred, mean, variance = _group_statistics(x.to(dtype).reshape(batch, channels, math.prod(others)), groups)
        factor = (variance + epsilon).rsqrt_().repeat_interleave(channels // groups, 1).mul_(gamma)
        y = centred.mul_(factor[:, :, None]).add_(beta[:, None]).reshape(sizes)
        return y.to(result_dtype), mean.to(result_dtype), variance.to(result_dtype)

    return run


@first_output_kernel(ops.GroupNorm)
def group_norm_without_statistics(node: Node) -> Kernel:
    groups, epsilon = node.attrs["num_groups"], node.attrs["eps"]
    result_dtype, dtype = TORCH[node.type.dtype], working_dtype(node.type.dtype)
    in_steps = group_norm(node)

    def run(x: Tensor, gamma: Tensor, beta: Tensor) -> Sequence[Tensor | None]:
        # With the channels last, torch finds the variance from the sum of squares, and loses it if the mean is large.
        if not x.is_contiguous() or not x.numel():
            return in_steps(x, gamma, beta)[0], None, None
        y = torch.group_norm(x.to(dtype), groups, gamma.to(dtype).contiguous(), beta.to(dtype).contiguous(), epsilon)
        return y.to(result_dtype), None, None

    return run
