"""The kernels that join tensors, or split one into views."""

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.registry import Kernel, identity, kernel


@kernel(ops.ConcatV2)
def concat(node: Node) -> Kernel:
    (dim,) = node.static_ints("concat_dim")
    return lambda *parts: torch.cat(parts, dim)


@kernel(ops.Split, ops.SplitV)
def split(node: Node) -> Kernel:
    (dim,) = node.static_ints("split_dim")
    sizes = [value.type.sizes[dim] for value in node.outputs]
    if len(sizes) == 1:
        return identity
    return lambda x: x.split_with_sizes(sizes, dim)
