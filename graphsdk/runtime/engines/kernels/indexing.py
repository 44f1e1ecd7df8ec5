"""The kernels that gather and scatter by indices. Each checks its indices, and names one that is out of range."""

import math

import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.ir.dtypes import BLOCKS
from graphsdk.ops.reduce import is_long_sum
from graphsdk.runtime.engines.kernels.conversions import (
    SIGNED_OF_SAME_SIZE,
    with_unsigned,
    without_repeats,
    working_dtype,
)
from graphsdk.runtime.engines.kernels.packed import unpacked
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, in_place_kernel, kernel
from graphsdk.runtime.engines.nodes import NEGATIVE_INDEX_REMEDY, check_fits, check_index_range

_TORCH_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def checked_indices(indices: Tensor, size: int, port: str, *, allow_negative: bool, remedy: str = "") -> Tensor:
    """Return the indices as int64 from 0 to size - 1, or raise the RuleError of `check_index_range`."""
    if not indices.numel():
        return indices.long()
    sizes = indices.shape
    indices = without_repeats(indices).long()  # Indices that were broadcast are checked once, and stay a view.
    smallest, largest = map(int, torch.aminmax(indices))
    check_index_range(smallest, largest, size, port, allow_negative=allow_negative, remedy=remedy)
    if smallest < 0:
        indices = torch.where(indices < 0, indices + size, indices)
    return indices if indices.shape == sizes else indices.expand(sizes)


@kernel(ops.GatherV2)
def gather(node: Node) -> Kernel:
    x_type = node.input("x").type
    sizes = x_type.sizes
    index_sizes = node.input("indices").type.sizes
    result_sizes = node.type.sizes
    axis = node.static_ints("axis")[0] % len(sizes)
    batch_dims = node.attrs["batch_dims"]
    if batch_dims < 0:
        batch_dims += len(index_sizes)
    allow_negative = node.attrs["negative_index_support"]
    is_packed = x_type.dtype in BLOCKS

    def run(x: Tensor, indices: Tensor) -> Tensor:
        indices = checked_indices(
            indices, sizes[axis], "indices", allow_negative=allow_negative, remedy=NEGATIVE_INDEX_REMEDY
        )
        if is_packed:
            return unpacked(x.index_select(0, indices.reshape(-1)), x_type.dtype).reshape(result_sizes)
        if not batch_dims:
            return x.index_select(axis, indices.reshape(-1)).reshape(result_sizes)
        batch = math.prod(sizes[:batch_dims])
        before_axis = math.prod(sizes[batch_dims:axis])
        after_axis = math.prod(sizes[axis + 1 :])
        indices = indices.reshape(batch, 1, math.prod(index_sizes[batch_dims:]), 1)
        indices = indices.expand(-1, before_axis, -1, after_axis)
        return x.reshape(batch, before_axis, sizes[axis], after_axis).gather(2, indices).reshape(result_sizes)

    return with_unsigned(run, node.type.dtype)


def _has_long_segment(segment_ids: Tensor) -> bool:
    """Whether some segment has too many rows to add one after another in fp32."""
    longest = int(segment_ids.bincount().max()) if len(segment_ids) else 0
    return is_long_sum((longest,), [0], is_vectorized=False)


@kernel(ops.UnsortedSegmentSum)
def segment_sum(node: Node) -> Kernel:
    segment_count, *row_sizes = node.type.sizes
    compute_dtype = working_dtype(node.type.dtype)

    def run(x: Tensor, segment_ids: Tensor) -> Tensor:
        ids = checked_indices(segment_ids, segment_count, "segment_ids", allow_negative=False).reshape(-1)
        rows = x.reshape(len(ids), *row_sizes)
        sums = torch.zeros((segment_count, *row_sizes), dtype=compute_dtype)
        if compute_dtype is torch.float32 and _has_long_segment(ids):
            # Only the segments that occur are summed in double, since an embedding's gradient has very many.
            used_ids, positions = ids.unique(return_inverse=True)
            used_sums = torch.zeros((len(used_ids), *row_sizes), dtype=torch.float64)
            used_sums.index_add_(0, positions, rows.double())
            return sums.index_copy_(0, used_ids, used_sums.float()).to(x.dtype)
        return sums.index_add_(0, ids, rows.to(compute_dtype)).to(x.dtype)

    return run


@kernel(ops.GatherElements)
def gather_elements(node: Node) -> Kernel:
    dim = node.attrs["dim"]

    def run(x: Tensor, index: Tensor) -> Tensor:
        return x.gather(dim, checked_indices(index, x.shape[dim], "index", allow_negative=True))

    return with_unsigned(run, node.type.dtype)


@kernel(ops.ScatterElements)
def scatter_elements(node: Node) -> Kernel:
    axis, reduction = node.attrs["axis"], node.attrs["reduction"]
    compute_dtype = SIGNED_OF_SAME_SIZE.get(node.type.dtype, working_dtype(node.type.dtype))
    is_fp32_sum = reduction == "add" and compute_dtype is torch.float32
    if is_fp32_sum and is_long_sum(node.input("indices").type.sizes, [axis], is_vectorized=False):
        compute_dtype = torch.float64

    def run(data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        indices = checked_indices(indices, data.shape[axis], "indices", allow_negative=True)
        if reduction == "none":
            return data.scatter(axis, indices, updates)
        target, source = data.to(compute_dtype), updates.to(compute_dtype)
        return torch.scatter_reduce(target, axis, indices, source, _TORCH_REDUCTIONS[reduction]).to(data.dtype)

    return with_unsigned(run, node.type.dtype, compares=reduction in ("max", "min"))


@in_place_kernel(ops.Scatter)
def scatter_in_place(node: Node) -> Kernel:
    axis = node.attrs["axis"] % len(node.type.sizes)
    capacity = node.type.sizes[axis]
    count = node.input("updates").type.sizes[axis]

    def run(var: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        starts = indices.tolist() if indices.dim() else [int(indices)]
        for batch, start in enumerate(starts):
            check_fits(start, count, capacity)
            if len(starts) == 1:  # One start serves the whole batch.
                var.narrow(axis, start, count).copy_(updates)
            else:
                var[batch].narrow(axis - 1, start, count).copy_(updates[batch])
        return var

    return run


@kernel(ops.Scatter)
def scatter(node: Node) -> Kernel:
    update = scatter_in_place(node)
    return lambda var, indices, updates: update(var.clone(memory_format=torch.contiguous_format), indices, updates)
