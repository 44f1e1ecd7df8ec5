"""The kernels that change a shape or the order of dimensions. They return views where torch can."""

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.registry import Kernel, kernel


@kernel(ops.Reshape, ops.Squeeze, ops.Unsqueeze)
def reshape(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda x: x.reshape(sizes)


@kernel(ops.Transpose)
def transpose(node: Node) -> Kernel:
    perm = node.static_ints("perm")
    return lambda x: x.permute(perm)
