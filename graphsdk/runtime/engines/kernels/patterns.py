"""The kernels that keep a triangle of a matrix. Tile and OneHot run as their decompositions."""

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.conversions import with_unsigned
from graphsdk.runtime.engines.kernels.registry import Kernel, kernel


def _triangle(node: Node, function: Kernel) -> Kernel:
    rows, columns = node.type.sizes[-2:]
    diagonal = min(max(node.attrs["diagonal"], -rows), columns)  # torch overflows on one near the limits of int64.
    return with_unsigned(lambda x: function(x, diagonal), node.type.dtype)


@kernel(ops.Tril)
def tril(node: Node) -> Kernel:
    return _triangle(node, torch.tril)


@kernel(ops.Triu)
def triu(node: Node) -> Kernel:
    return _triangle(node, torch.triu)
