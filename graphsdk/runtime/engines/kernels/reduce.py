"""The kernels of sums, means, maxima and minima over dimensions, and of running sums."""

import math
from collections.abc import Sequence

import torch

from graphsdk import ops
from graphsdk.formats.torch.standalone.operators import shifted_by
from graphsdk.ir import Node, dtypes
from graphsdk.ops.reduce import SumOfSquares, SumToShape, is_long_sum, reduced_axes
from graphsdk.runtime.engines.kernels.conversions import SIGNED_OF_SAME_SIZE, with_unsigned, working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, identity, kernel

_SQUARES_PER_ROW = 1024  # few enough to add one after another
_MAX_STORED_SQUARES = 1 << 15


def axes_of(node: Node) -> tuple[int, ...]:
    """Return the dimensions that a reduction removes."""
    rank = len(node.input("x").type.sizes)
    return reduced_axes(rank, node.static_ints("axes"), node.attrs)


def _needs_sum_axis_by_axis(node: Node, axes: Sequence[int]) -> bool:
    """Whether one sum over all these axes would lose digits.

    torch adds pairwise along one axis, but one term after another across several that are not adjacent in memory.
    """
    is_long = is_long_sum(node.input("x").type.sizes, axes, is_vectorized=False)
    return is_long and len(axes) > 1 and node.type.dtype in dtypes.FLOATS


def _sum_axis_by_axis(node: Node, axes: Sequence[int], *, is_mean: bool) -> Kernel:
    sizes = node.input("x").type.sizes
    result_sizes = node.type.sizes
    compute_dtype = working_dtype(node.type.dtype)
    longest_first = sorted(axes, key=lambda axis: -sizes[axis])
    count = math.prod(sizes[axis] for axis in axes)

    def run(x: Tensor) -> Tensor:
        total = x
        for axis in longest_first:
            total = total.sum(axis, keepdim=True, dtype=compute_dtype)
        if is_mean:
            total = total / count
        return total.to(x.dtype).reshape(result_sizes)

    return run


def _sum_or_mean(node: Node, *, is_mean: bool) -> Kernel:
    axes = axes_of(node)
    if not axes:
        return identity
    if _needs_sum_axis_by_axis(node, axes):
        return _sum_axis_by_axis(node, axes, is_mean=is_mean)
    function: Kernel = torch.mean if is_mean else torch.sum
    keep_dims = node.attrs["keep_dims"]
    compute_dtype = SIGNED_OF_SAME_SIZE.get(node.type.dtype, working_dtype(node.type.dtype))
    return with_unsigned(lambda x: function(x, axes, keep_dims, dtype=compute_dtype).to(x.dtype), node.type.dtype)


@kernel(ops.ReduceSum)
def reduce_sum(node: Node) -> Kernel:
    return _sum_or_mean(node, is_mean=False)


@kernel(ops.ReduceMean)
def reduce_mean(node: Node) -> Kernel:
    return _sum_or_mean(node, is_mean=True)


def _extreme(node: Node, function: Kernel) -> Kernel:
    axes = axes_of(node)
    if not axes:
        return identity
    keep_dims = node.attrs["keep_dims"]
    return with_unsigned(lambda x: function(x, axes, keep_dims), node.type.dtype, compares=True)


@kernel(ops.ReduceMax)
def reduce_max(node: Node) -> Kernel:
    return _extreme(node, torch.amax)


@kernel(ops.ReduceMin)
def reduce_min(node: Node) -> Kernel:
    return _extreme(node, torch.amin)


def running_kernel(node: Node, accumulate: Kernel, *, neutral: int) -> Kernel:
    """Return the kernel of a running sum or product, given torch's function and the result for no elements."""
    (axis,) = node.static_ints("axis")
    if node.type.sizes[axis] == 0:
        return identity
    exclusive = node.attrs["exclusive"]
    reverse = node.attrs["reverse"]
    compute_dtype = SIGNED_OF_SAME_SIZE.get(node.type.dtype, working_dtype(node.type.dtype))

    def run(x: Tensor) -> Tensor:
        terms = x.flip(axis) if reverse else x
        if exclusive:
            # Taking each element out of its result instead would lose digits, and turn an infinity into NaN.
            terms = shifted_by(terms, 1, axis, neutral)
        results: Tensor = accumulate(terms, axis, dtype=compute_dtype).to(x.dtype)
        return results.flip(axis) if reverse else results

    return with_unsigned(run, node.type.dtype)


@kernel(ops.Cumsum)
def cumsum(node: Node) -> Kernel:
    """torch keeps a running total of fp32 terms in double, so a long sum keeps its digits."""
    return running_kernel(node, torch.cumsum, neutral=0)


@kernel(SumToShape)
def sum_to_shape(node: Node) -> Kernel:
    sizes = node.type.sizes
    missing_dims = len(node.input("x").type.sizes) - len(sizes)
    padded_sizes = (1,) * missing_dims + sizes
    axes = [axis for axis, size in enumerate(padded_sizes) if size == 1]
    if _needs_sum_axis_by_axis(node, axes):
        return _sum_axis_by_axis(node, axes, is_mean=False)
    return lambda x: x.sum_to_size(sizes)


@kernel(SumOfSquares)
def sum_of_squares(node: Node) -> Kernel:
    """Short rows are summed in one pass and then added pairwise, because torch.dot loses digits on a long tensor."""

    def run(x: Tensor) -> Tensor:
        if x.numel() <= _MAX_STORED_SQUARES:
            return (x * x).sum()
        flat = x.reshape(-1)
        in_whole_rows = x.numel() - x.numel() % _SQUARES_PER_ROW
        row_norms: Tensor = torch.linalg.vector_norm(flat[:in_whole_rows].view(-1, _SQUARES_PER_ROW), dim=1)
        return torch.cat([row_norms, flat[in_whole_rows:]]).square_().sum()

    return run
