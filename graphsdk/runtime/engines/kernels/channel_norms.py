"""The kernels of the batch norm and the group norm."""

import math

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


def _group_normalization(node: Node) -> Kernel:
    if 0 in node.type.sizes:
        return lambda x, gamma, beta: x.clone()
    groups, epsilon = node.attrs["num_groups"], node.attrs["eps"]
    result_dtype, dtype = TORCH[node.type.dtype], working_dtype(node.type.dtype)

    def run(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        # With the channels last, torch finds the variance from the sum of squares, and loses it if the mean is large.
        x, gamma, beta = (tensor.to(dtype).contiguous() for tensor in (x, gamma, beta))
        return torch.group_norm(x, groups, gamma, beta, epsilon).to(result_dtype)

    return run


@kernel(ops.GroupNorm)
def group_norm(node: Node) -> Kernel:
    normalize = _group_normalization(node)
    batch, groups = node.types[1].sizes
    grouped_sizes = batch, groups, math.prod(node.type.sizes[1:]) // groups
    dtype = working_dtype(node.type.dtype)

    def run(x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
        grouped = x.reshape(grouped_sizes)
        mean = grouped.mean(2, dtype=dtype)
        variance = (grouped - mean[:, :, None]).square_().mean(2)
        return normalize(x, gamma, beta), mean.to(x.dtype), variance.to(x.dtype)

    return run


@first_output_kernel(ops.GroupNorm)
def group_norm_without_statistics(node: Node) -> Kernel:
    normalize = _group_normalization(node)
    return lambda x, gamma, beta: (normalize(x, gamma, beta), None, None)
