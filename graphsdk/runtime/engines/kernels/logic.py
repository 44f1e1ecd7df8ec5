"""The kernels of comparisons, logical operators and selections."""

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.runtime.engines.kernels.conversions import promoted_dtype, with_promotion, with_unsigned
from graphsdk.runtime.engines.kernels.registry import Kernel, kernel


def _comparison(node: Node, function: Kernel) -> Kernel:
    """Make one of torch's comparisons work on mixed and on unsigned dtypes."""
    return with_promotion(with_unsigned(function, promoted_dtype(node), compares=True, returns_dtype=False), node)


@kernel(ops.Equal)
def equal(node: Node) -> Kernel:
    return _comparison(node, torch.eq)


@kernel(ops.NotEqual)
def not_equal(node: Node) -> Kernel:
    return _comparison(node, torch.ne)


@kernel(ops.Less)
def less(node: Node) -> Kernel:
    return _comparison(node, torch.lt)


@kernel(ops.LessEqual)
def less_equal(node: Node) -> Kernel:
    return _comparison(node, torch.le)


@kernel(ops.Greater)
def greater(node: Node) -> Kernel:
    return _comparison(node, torch.gt)


@kernel(ops.GreaterEqual)
def greater_equal(node: Node) -> Kernel:
    return _comparison(node, torch.ge)


@kernel(ops.LogicalAnd)
def logical_and(node: Node) -> Kernel:
    return torch.logical_and


@kernel(ops.LogicalOr)
def logical_or(node: Node) -> Kernel:
    return torch.logical_or


@kernel(ops.LogicalNot)
def logical_not(node: Node) -> Kernel:
    return torch.logical_not


@kernel(ops.Select)
def select(node: Node) -> Kernel:
    return with_promotion(with_unsigned(torch.where, node.type.dtype), node)


@kernel(ops.SelectV2)
def select_v2(node: Node) -> Kernel:
    return with_promotion(with_unsigned(torch.where, node.type.dtype), node, ports=("then", "else_"))


@kernel(ops.MaskedFill)
def masked_fill(node: Node) -> Kernel:
    return lambda x, mask, value: torch.where(mask, value.to(x.dtype), x)
