"""The kernels of softmax, the norms and rotary positions."""

import math

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.ops.nn import AddLayerNorm
from graphsdk.ops.reduce import is_long_sum
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, first_output_kernel, kernel
from graphsdk.runtime.engines.tensors import TORCH


def softmax_along(x: Tensor, axis: int, dtype: torch.dtype, is_long: bool) -> Tensor:
    """Compute a softmax in `dtype`. If the axis `is_long`, the result is normalised a second time.

    torch.softmax adds its terms one after another. torch.sum adds pairwise, so dividing by it removes that error.
    """
    weights = torch.softmax(x, axis, dtype)
    return weights.div_(weights.sum(axis, keepdim=True)) if is_long else weights


@kernel(ops.SoftmaxV2)
def softmax(node: Node) -> Kernel:
    axes = node.attrs["axes"]
    result_dtype = TORCH[node.type.dtype]
    compute_dtype = working_dtype(node.type.dtype)
    is_long = is_long_sum(node.type.sizes, axes)
    if len(axes) == 1:
        return lambda x: softmax_along(x, axes[0], compute_dtype, is_long).to(result_dtype)
    last_axes = tuple(range(-len(axes), 0))

    def over_several_axes(x: Tensor) -> Tensor:
        moved = x.movedim(axes, last_axes)
        weights = softmax_along(moved.flatten(last_axes[0]), -1, compute_dtype, is_long)
        return weights.reshape(moved.shape).movedim(last_axes, axes).to(result_dtype)

    return over_several_axes


@kernel(ops.RmsNorm)
def rms_norm(node: Node) -> Kernel:
    sizes = node.input("gamma").type.sizes
    axes = tuple(range(-len(sizes), 0))
    inverse_count = 1 / max(math.prod(sizes), 1)
    is_one_pass = 0 not in sizes and not is_long_sum(sizes, axes)
    result_dtype = TORCH[node.type.dtype]
    compute_dtype = working_dtype(node.type.dtype)
    is_half = compute_dtype is not result_dtype
    epsilon = torch.tensor(node.attrs["epsilon"], dtype=compute_dtype)

    def run(x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
        if is_half:
            x = x.to(compute_dtype)
        if is_one_pass:
            norm = torch.linalg.vector_norm(x, dim=axes, keepdim=True)  # It makes no tensor of squares.
            rstd = torch.addcmul(epsilon, norm, norm, value=inverse_count).rsqrt_()
        else:
            rstd = (x * x).mean(axes, keepdim=True).add_(epsilon).rsqrt_()
        if is_half:  # x is a copy by now, so it can be overwritten.
            return x.mul_(rstd).mul_(gamma.to(compute_dtype)).to(result_dtype), rstd
        return (x * rstd).mul_(gamma), rstd

    return run


@kernel(ops.AddRmsNorm)
def add_rms_norm(node: Node) -> Kernel:
    normalize = rms_norm(node)
    result_dtype = TORCH[node.type.dtype]
    sum_dtype = torch.promote_types(result_dtype, TORCH[node.input("x2").type.dtype])

    def run(x1: Tensor, x2: Tensor, gamma: Tensor) -> tuple[Tensor, ...]:
        total = x1 + x2 if x2.dtype is result_dtype else (x1.to(sum_dtype) + x2.to(sum_dtype)).to(result_dtype)
        return *normalize(total, gamma), total

    return run


def _layer_normalization(node: Node, first_axis: int) -> Kernel:
    """Return a function that normalises x over the axes from `first_axis` on, and then scales and shifts it."""
    sizes = node.type.sizes[first_axis:]
    epsilon = node.attrs["epsilon"]
    result_dtype = TORCH[node.type.dtype]
    compute_dtype = working_dtype(node.type.dtype)

    def run(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        x, gamma, beta = x.to(compute_dtype), gamma.to(compute_dtype), beta.to(compute_dtype)
        if gamma.shape == sizes:
            return torch.layer_norm(x, sizes, gamma, beta, epsilon).to(result_dtype)
        return torch.addcmul(beta, torch.layer_norm(x, sizes, None, None, epsilon), gamma).to(result_dtype)

    return run


@kernel(ops.LayerNorm)
def layer_norm(node: Node) -> Kernel:
    first_axis = node.attrs["begin_norm_axis"]
    normalize = _layer_normalization(node, first_axis)
    axes = tuple(range(-len(node.type.sizes[first_axis:]), 0))
    compute_dtype = working_dtype(node.type.dtype)

    def run(x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
        mean = x.mean(axes, keepdim=True, dtype=compute_dtype)
        variance = (x - mean).square_().mean(axes, keepdim=True)
        return normalize(x, gamma, beta), mean.to(x.dtype), variance.to(x.dtype)

    return run


@first_output_kernel(ops.LayerNorm)
def layer_norm_without_statistics(node: Node) -> Kernel:
    normalize = _layer_normalization(node, node.attrs["begin_norm_axis"])
    return lambda x, gamma, beta: (normalize(x, gamma, beta), None, None)


@kernel(AddLayerNorm)
def add_layer_norm(node: Node) -> Kernel:
    normalize = _layer_normalization(node, first_axis=-1)

    def run(x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        total = x1 + x2
        return normalize(total, gamma, beta), total

    return run


@kernel(ops.RotaryMul)
def rotary_mul(node: Node) -> Kernel:
    half_size = node.type.sizes[-1] // 2
    result_dtype = TORCH[node.type.dtype]
    compute_dtype = working_dtype(node.type.dtype)
    signs = torch.tensor([-1] * half_size + [1] * half_size, dtype=compute_dtype)

    def run(x: Tensor, r1: Tensor, r2: Tensor) -> Tensor:
        return x.roll(half_size, -1).mul_(signs).mul_(r2).addcmul_(x, r1)

    if all(TORCH[value.type.dtype] is compute_dtype for value in node.operands):
        return run
    return lambda *inputs: run(*(x.to(compute_dtype) for x in inputs)).to(result_dtype)
