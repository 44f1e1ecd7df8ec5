import math
from collections.abc import Sequence

import torch

from graphsdk import ops
from graphsdk.ir import Node, dtypes
from graphsdk.ops.reduce import SumOfSquares, SumToShape, is_long_sum, reduced_axes
from graphsdk.runtime.engines.kernels.registry import (
    SIGNED_TWIN,
    Kernel,
    Tensor,
    identity,
    kernel,
    with_unsigned,
    working_dtype,
)
from graphsdk.runtime.engines.tensors import TORCH

_SQUARES_PER_ROW = 1024  # few enough to add one after another
_MAX_STORED_SQUARES = 1 << 15


def _sum_axis_by_axis(node: Node, axes: Sequence[int]) -> Kernel:
    """torch adds in a tree along one axis, but in a row across several that are not adjacent in memory."""
    sizes, result_sizes, wide = node.operands[0].type.sizes, node.type.sizes, working_dtype(node.type.dtype)
    longest_first = sorted(axes, key=lambda axis: -sizes[axis])
    is_mean, count = node.op.name == "ReduceMean", math.prod(sizes[axis] for axis in axes)

    def run(x: Tensor) -> Tensor:
        total = x
        for axis in longest_first:
            total = total.sum(axis, keepdim=True, dtype=wide)
        return (total / count if is_mean else total).to(x.dtype).reshape(result_sizes)

    return run


def _is_long_over_several(node: Node, axes: Sequence[int]) -> bool:
    is_long = is_long_sum(node.operands[0].type.sizes, axes, is_vectorized=False)
    return is_long and len(axes) > 1 and node.type.dtype in dtypes.FLOATS


@kernel(ops.ReduceSum, ops.ReduceMean, ops.ReduceMax, ops.ReduceMin)
def reduce(node: Node) -> Kernel:
    dtype, keep = node.type.dtype, node.attrs["keep_dims"]
    axes = reduced_axes(len(node.operands[0].type.sizes), node.static_ints("axes"), node.attrs["noop_with_empty_axes"])
    if not axes:
        return identity
    if node.op.name in ("ReduceMax", "ReduceMin"):
        extreme = torch.amax if node.op.name == "ReduceMax" else torch.amin
        return with_unsigned(lambda x: extreme(x, axes, keep), dtype, ordered=True)
    if _is_long_over_several(node, axes):
        return _sum_axis_by_axis(node, axes)
    total = torch.sum if node.op.name == "ReduceSum" else torch.mean
    wide = SIGNED_TWIN.get(dtype, working_dtype(dtype))
    return with_unsigned(lambda x: total(x, axes, keep, dtype=wide).to(x.dtype), dtype)


@kernel(SumOfSquares)
def sum_of_squares(node: Node) -> Kernel:
    """torch.dot loses digits on a long tensor. So short rows are summed in one pass, and then added in a tree."""

    def run(x: Tensor) -> Tensor:
        if x.numel() <= _MAX_STORED_SQUARES:
            return (x * x).sum()
        flat, in_rows = x.reshape(-1), x.numel() - x.numel() % _SQUARES_PER_ROW
        norms: Tensor = torch.linalg.vector_norm(flat[:in_rows].view(-1, _SQUARES_PER_ROW), dim=1)
        return torch.cat([norms, flat[in_rows:]]).square_().sum()

    return run


@kernel(SumToShape)
def sum_to_shape(node: Node) -> Kernel:
    sizes = node.type.sizes
    padded = (1,) * (len(node.operands[0].type.sizes) - len(sizes)) + sizes
    axes = [axis for axis, size in enumerate(padded) if size == 1]
    if _is_long_over_several(node, axes):
        return _sum_axis_by_axis(node, axes)
    return lambda x: x.sum_to_size(sizes)


@kernel(ops.ArgMax, ops.ArgMaxV2)
def arg_max(node: Node) -> Kernel:
    (dim,), dtype = node.static_ints("dimension"), TORCH[node.type.dtype]
    return with_unsigned(lambda x: x.argmax(dim).to(dtype), node.operands[0].type.dtype, ordered=True, results=0)


def stable_top_k(x: Tensor, k: int, dim: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """torch.topk is fast, but breaks ties as it likes; sort only when there is one."""
    count = min(k + 1, x.shape[dim])
    values, indices = x.topk(count, dim, largest)
    if count > 1:
        earlier, later = values.narrow(dim, 0, count - 1), values.narrow(dim, 1, count - 1)
        is_strictly_ordered = earlier > later if largest else earlier < later  # never so beside a NaN
        if not is_strictly_ordered.all():
            values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


@kernel(ops.TopKV2)
def top_k(node: Node) -> Kernel:
    (k,), dim, largest = node.static_ints("k"), node.attrs["dim"], node.attrs["largest"]
    index_dtype = TORCH[node.attrs["indices_dtype"]]

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = stable_top_k(x, k, dim, largest)
        return values, indices.to(index_dtype)

    return with_unsigned(run, node.type.dtype, ordered=True)
