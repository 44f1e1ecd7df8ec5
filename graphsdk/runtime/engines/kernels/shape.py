import torch

from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.registry import Kernel, kernel, static
from graphsdk.runtime.engines.tensors import TORCH


@kernel("Shape")
def shape(node: Node) -> Kernel:
    dtype = TORCH[node.type.dtype]
    return lambda x: torch.tensor(x.shape, dtype=dtype)


@kernel("DivideSize")
def divide_size(node: Node) -> Kernel:
    part = static(node, 0)[0] // node.attrs["parts"]
    return lambda: torch.tensor(part)


@kernel("Range")
def range_(node: Node) -> Kernel:
    (start,), (count,), (step,) = static(node, 0), node.type.sizes, static(node, 2)
    return lambda: torch.arange(count).mul_(step).add_(start)


@kernel("Fill")
def fill(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda value: value.reshape(()).expand(sizes)


@kernel("BroadcastTo")
def broadcast_to(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda x: x.expand(sizes)


@kernel("Reshape", "Squeeze", "Unsqueeze")
def reshape(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda x: x.reshape(sizes)


@kernel("Transpose")
def transpose(node: Node) -> Kernel:
    perm = static(node, 1)
    return lambda x: x.permute(perm)


@kernel("ConcatV2")
def concat(node: Node) -> Kernel:
    (dim,) = static(node, -1)
    return lambda *parts: torch.cat(parts, dim)


@kernel("Split", "SplitV")
def split(node: Node) -> Kernel:
    (dim,) = static(node, 0 if node.op.name == "Split" else 2)
    sizes = [value.type.sizes[dim] for value in node.outputs]
    return (lambda x: x.split_with_sizes(sizes, dim)) if len(sizes) > 1 else (lambda x: x)
