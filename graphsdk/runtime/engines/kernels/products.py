"""The kernels of products over dimensions, and of running products."""

import torch

from graphsdk import ops
from graphsdk.ir import Node, dtypes
from graphsdk.ops.products import LinearRecurrence
from graphsdk.runtime.engines.kernels.conversions import with_unsigned
from graphsdk.runtime.engines.kernels.reduce import axes_of, running_kernel, shifted_by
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
    """Each round joins every step with the one before it, so the steps that one covers double."""
    axis, reverse = node.attrs["axis"], node.attrs["reverse"]
    length = node.type.sizes[axis]
    if length == 0:
        return lambda factors, terms: terms

    def run(factors: Tensor, terms: Tensor) -> Tensor:
        dtype = terms.dtype
        factors, terms = (x.double().flip(axis) if reverse else x.double() for x in (factors, terms))
        distance = 1
        while distance < length:
            count = length - distance
            carried = factors.narrow(axis, distance, count) * terms.narrow(axis, 0, count)
            terms = terms.clone()
            terms.narrow(axis, distance, count).add_(carried)
            factors = factors * shifted_by(factors, distance, axis, 1)
            distance *= 2
        results = shifted_by(terms, 1, axis, 0).to(dtype)
        return results.flip(axis) if reverse else results

    return run
