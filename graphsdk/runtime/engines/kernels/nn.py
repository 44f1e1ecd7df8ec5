import math

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.ops.nn import AddLayerNorm
from graphsdk.ops.reduce import is_long_sum
from graphsdk.runtime.engines.kernels.registry import FIRST_OUTPUT_KERNELS, Kernel, Tensor, kernel, working_dtype
from graphsdk.runtime.engines.tensors import TORCH


def softmax_along(x: Tensor, axis: int, dtype: torch.dtype, is_long: bool) -> Tensor:
    weights = torch.softmax(x, axis, dtype)
    # torch.softmax adds in a row. torch.sum adds in a tree, so it can divide that error out.
    return weights.div_(weights.sum(axis, keepdim=True)) if is_long else weights


@kernel(ops.SoftmaxV2)
def softmax(node: Node) -> Kernel:
    axes, result, wide = node.attrs["axes"], TORCH[node.type.dtype], working_dtype(node.type.dtype)
    is_long = is_long_sum(node.type.sizes, axes)
    if len(axes) == 1:
        return lambda x: softmax_along(x, axes[0], wide, is_long).to(result)
    last = tuple(range(-len(axes), 0))

    def run(x: Tensor) -> Tensor:
        moved = x.movedim(axes, last)
        weights = softmax_along(moved.flatten(last[0]), -1, wide, is_long)
        return weights.reshape(moved.shape).movedim(last, axes).to(result)

    return run


@kernel(ops.RmsNorm)
def rms_norm(node: Node) -> Kernel:
    sizes, epsilon = node.operands[-1].type.sizes, node.attrs["epsilon"]
    axes, share = tuple(range(-len(sizes), 0)), 1 / max(math.prod(sizes), 1)
    is_one_pass = 0 not in sizes and not is_long_sum(sizes, axes)
    result, wide = TORCH[node.type.dtype], working_dtype(node.type.dtype)
    floor = torch.tensor(epsilon, dtype=wide)

    def run(x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
        if wide is not result:
            x = x.to(wide)
        if is_one_pass:
            norm = torch.linalg.vector_norm(x, dim=axes, keepdim=True)  # It makes no tensor of squares.
            rstd = torch.addcmul(floor, norm, norm, value=share).rsqrt_()
        else:
            rstd = (x * x).mean(axes, keepdim=True).add_(floor).rsqrt_()
        if wide is result:
            return (x * rstd).mul_(gamma), rstd
        return x.mul_(rstd).mul_(gamma.to(wide)).to(result), rstd

    return run


@kernel(ops.AddRmsNorm)
def add_rms_norm(node: Node) -> Kernel:
    normalize, result = rms_norm(node), TORCH[node.type.dtype]
    common = torch.promote_types(result, TORCH[node.operands[1].type.dtype])

    def run(x1: Tensor, x2: Tensor, gamma: Tensor) -> tuple[Tensor, ...]:
        x = x1 + x2 if x2.dtype is result else (x1.to(common) + x2.to(common)).to(result)
        return *normalize(x, gamma), x

    return run


def _normalized(node: Node, start: int) -> Kernel:
    sizes, epsilon = node.type.sizes[start:], node.attrs["epsilon"]
    result, wide = TORCH[node.type.dtype], working_dtype(node.type.dtype)

    def run(x: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
        x, gamma, beta = x.to(wide), gamma.to(wide), beta.to(wide)
        if gamma.shape == sizes:
            return torch.layer_norm(x, sizes, gamma, beta, epsilon).to(result)
        return torch.addcmul(beta, torch.layer_norm(x, sizes, None, None, epsilon), gamma).to(result)

    return run


@FIRST_OUTPUT_KERNELS.register(ops.LayerNorm)
def layer_norm_alone(node: Node) -> Kernel:
    normalize = _normalized(node, node.attrs["begin_norm_axis"])
    return lambda x, gamma, beta: (normalize(x, gamma, beta), None, None)


@kernel(ops.LayerNorm)
def layer_norm(node: Node) -> Kernel:
    normalize, wide = _normalized(node, node.attrs["begin_norm_axis"]), working_dtype(node.type.dtype)
    axes = tuple(range(-len(node.type.sizes[node.attrs["begin_norm_axis"] :]), 0))

    def run(x: Tensor, gamma: Tensor, beta: Tensor) -> tuple[Tensor, ...]:
        mean = x.mean(axes, keepdim=True, dtype=wide)
        variance = (x - mean).square_().mean(axes, keepdim=True)
        return normalize(x, gamma, beta), mean.to(x.dtype), variance.to(x.dtype)

    return run


@kernel(AddLayerNorm)
def add_layer_norm(node: Node) -> Kernel:
    normalize = _normalized(node, -1)
    return lambda x1, x2, gamma, beta: (normalize(x := x1 + x2, gamma, beta), x)


@kernel(ops.RotaryMul)
def rotary(node: Node) -> Kernel:
    half, result, wide = node.type.sizes[-1] // 2, TORCH[node.type.dtype], working_dtype(node.type.dtype)
    signs = torch.tensor([-1] * half + [1] * half, dtype=wide)

    def run(x: Tensor, r1: Tensor, r2: Tensor) -> Tensor:
        return x.roll(half, -1).mul_(signs).mul_(r2).addcmul_(x, r1)

    if all(TORCH[value.type.dtype] is wide for value in node.operands):
        return run
    return lambda *inputs: run(*(x.to(wide) for x in inputs)).to(result)
