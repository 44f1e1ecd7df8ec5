import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.ops.creation import DivideSize
from graphsdk.runtime.engines.kernels.registry import Kernel, kernel
from graphsdk.runtime.engines.tensors import TORCH


@kernel(ops.Shape)
def shape(node: Node) -> Kernel:
    dtype = TORCH[node.type.dtype]
    return lambda x: torch.tensor(x.shape, dtype=dtype)


@kernel(DivideSize)
def divide_size(node: Node) -> Kernel:
    part = node.static_ints("size")[0] // node.attrs["parts"]
    return lambda: torch.tensor(part)


@kernel(ops.Range)
def range_(node: Node) -> Kernel:
    (start,), (count,), (step,) = node.static_ints("start"), node.type.sizes, node.static_ints("delta")
    return lambda: torch.arange(count).mul_(step).add_(start)


@kernel(ops.Fill)
def fill(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda value: value.reshape(()).expand(sizes)


@kernel(ops.BroadcastTo)
def broadcast_to(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda x: x.expand(sizes)


@kernel(ops.Reshape, ops.Squeeze, ops.Unsqueeze)
def reshape(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda x: x.reshape(sizes)


@kernel(ops.Transpose)
def transpose(node: Node) -> Kernel:
    perm = node.static_ints("perm")
    return lambda x: x.permute(perm)


@kernel(ops.ConcatV2)
def concat(node: Node) -> Kernel:
    (dim,) = node.static_ints("concat_dim")
    return lambda *parts: torch.cat(parts, dim)


@kernel(ops.Split, ops.SplitV)
def split(node: Node) -> Kernel:
    (dim,) = node.static_ints("split_dim")
    sizes = [value.type.sizes[dim] for value in node.outputs]
    return (lambda x: x.split_with_sizes(sizes, dim)) if len(sizes) > 1 else (lambda x: x)
