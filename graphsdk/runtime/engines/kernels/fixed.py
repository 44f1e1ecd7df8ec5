"""The fixed-point kernels. Exported models compute the same bits, so the arithmetic is shared with them."""

import functools
from collections.abc import Callable
from typing import Any

from graphsdk.formats.torch.standalone import fixed_point
from graphsdk.ir import Node
from graphsdk.ops.fixed import FIXED_POINT_OPERATORS
from graphsdk.runtime.engines.kernels.registry import (
    SATURATING_KERNELS,
    Kernel,
    Saturate,
    Tensor,
    kernel,
    saturating_kernel,
)
from graphsdk.support.text import snake_case

# Called with a node, the number of its elements that saturated, and the largest magnitude among them.
OverflowReporter = Callable[[Node, int, float], None]


def with_saturation(node: Node, report_overflow: OverflowReporter) -> Kernel:
    """Return the kernel of a node that can saturate."""
    saturate = fixed_point.saturation(node.attrs["frac_bits"], functools.partial(report_overflow, node))
    return SATURATING_KERNELS[node.op](node, saturate)


def _kernel_of(node: Node, **settings: Any) -> Kernel:
    compute = functools.partial(getattr(fixed_point, snake_case(node.op.name)), **node.attrs, **settings)

    def run(*inputs: Tensor | None) -> Any:
        results = compute(*inputs)
        if isinstance(results, list):
            return list(map(fixed_point.as_tensor, results))
        return fixed_point.as_tensor(results)

    return run


@kernel(*(op for op in FIXED_POINT_OPERATORS if not op.traits.saturates))
def exact(node: Node) -> Kernel:
    return _kernel_of(node)


@saturating_kernel(*(op for op in FIXED_POINT_OPERATORS if op.traits.saturates))
def saturating(node: Node, saturate: Saturate) -> Kernel:
    return _kernel_of(node, saturate=saturate)
