"""The kernels of products over dimensions, and of running products."""

import functools

import torch

from graphsdk import ops
from graphsdk.formats.torch.standalone import operators
from graphsdk.ir import Node, dtypes
from graphsdk.ops.products import LinearRecurrence
from graphsdk.runtime.engines.kernels.conversions import with_unsigned
from graphsdk.runtime.engines.kernels.reduce import axes_of, running_kernel
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel


@kernel(ops.ReduceProd)
def reduce_prod(node: Node) -> Kernel:
    """Floats are multiplied in double, so that a partial product does not overflow where the whole does not."""
    axes = axes_of(node)
    sizes = node.type.sizes
    compute_dtype = torch.float64 if node.type.dtype in dtypes.FLOATS else torch.int64

    def run(x: Tensor) -> Tensor:
        product = x
        for axis in axes:
            product = product.prod(axis, keepdim=True, dtype=compute_dtype)
        return product.to(x.dtype).reshape(sizes)

    return with_unsigned(run, node.type.dtype)


@kernel(ops.Cumprod)
def cumprod(node: Node) -> Kernel:
    return running_kernel(node, torch.cumprod, neutral=1)


@kernel(LinearRecurrence)
def linear_recurrence(node: Node) -> Kernel:
    return functools.partial(operators.linear_recurrence, **node.attrs)
