"""The kernels that make a tensor from shapes and sizes."""

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.ops.creation import DivideSize, RequireSize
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


@kernel(RequireSize)
def require_size(node: Node) -> Kernel:
    (size,) = node.static_ints("size")  # The type rule has checked it.
    return lambda: torch.tensor(size)


@kernel(ops.Range)
def range_(node: Node) -> Kernel:
    (start,) = node.static_ints("start")
    (step,) = node.static_ints("delta")
    (count,) = node.type.sizes
    return lambda: torch.arange(count).mul_(step).add_(start)


@kernel(ops.ZerosLike)
def zeros_like(node: Node) -> Kernel:
    return torch.zeros_like


@kernel(ops.Fill)
def fill(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda value: value.reshape(()).expand(sizes)


@kernel(ops.BroadcastTo)
def broadcast_to(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda x: x.expand(sizes)
