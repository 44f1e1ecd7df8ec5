import math

import torch

from graphsdk import ops
from graphsdk.errors import RuleError
from graphsdk.ir import Node
from graphsdk.ir.dtypes import BLOCKS
from graphsdk.ops.reduce import is_long_sum
from graphsdk.ops.slicing import StridedSliceGrad, key_of
from graphsdk.runtime.engines.kernels.packed import unpacked
from graphsdk.runtime.engines.kernels.registry import (
    IN_PLACE_KERNELS,
    SIGNED_TWIN,
    Kernel,
    Tensor,
    checked_indices,
    kernel,
    with_unsigned,
    working_dtype,
)


@kernel(ops.Slice)
def slice_(node: Node) -> Kernel:
    key = tuple(
        slice(start, start + size) for start, size in zip(node.static_ints("offsets"), node.type.sizes, strict=True)
    )
    return lambda x: x[key]


def _forward_key(node: Node, whole: tuple[int, ...]) -> tuple[tuple[int | slice | None, ...], list[int]]:
    """torch has no negative steps. So: the index of the same elements forwards, and the dimensions to flip then."""
    sizes = iter(whole)
    key = key_of(node, len(whole))
    assert key is not None
    flips = []
    for at, item in enumerate(key):
        size = 0 if item is None else next(sizes)
        if isinstance(item, slice):
            picked = range(size)[item]
            if picked.step < 0:
                picked = picked[::-1]
                flips.append(sum(not isinstance(earlier, int) for earlier in key[:at]))
            key[at] = slice(picked[0], picked[-1] + 1, min(picked.step, size)) if picked else slice(0, 0)
    return tuple(key), flips


@kernel(ops.StridedSlice)
def strided_slice(node: Node) -> Kernel:
    index, flips = _forward_key(node, node.operands[0].type.sizes)
    return with_unsigned(lambda x: x[index].flip(flips), node.type.dtype) if flips else lambda x: x[index]


@kernel(StridedSliceGrad)
def strided_slice_grad(node: Node) -> Kernel:
    sizes = node.type.sizes
    index, flips = _forward_key(node, sizes)

    def run(dy: Tensor) -> Tensor:
        dx = dy.new_zeros(sizes)
        dx[index] = dy.flip(flips) if flips else dy
        return dx

    return run


def _has_long_segment(ids: Tensor) -> bool:
    longest = int(ids.bincount().max()) if len(ids) else 0
    return is_long_sum((longest,), [0], is_vectorized=False)


@kernel(ops.UnsortedSegmentSum)
def segment_sum(node: Node) -> Kernel:
    (count, *inner), wide = node.type.sizes, working_dtype(node.type.dtype)

    def run(x: Tensor, ids: Tensor) -> Tensor:
        ids = checked_indices(ids, count, "segment_ids", negative=False).reshape(-1)
        total, rows = torch.zeros((count, *inner), dtype=wide), x.reshape(len(ids), *inner)
        if wide is torch.float32 and _has_long_segment(ids):
            used, places = ids.unique(return_inverse=True)
            exact = torch.zeros((len(used), *inner), dtype=torch.float64).index_add_(0, places, rows.double())
            return total.index_copy_(0, used, exact.float()).to(x.dtype)
        return total.index_add_(0, ids, rows.to(wide)).to(x.dtype)

    return run


@kernel(ops.GatherV2)
def gather(node: Node) -> Kernel:
    sizes, picks, result = node.operands[0].type.sizes, node.operands[1].type.sizes, node.type.sizes
    axis = node.static_ints("axis")[0] % len(sizes)
    batch = node.attrs["batch_dims"] + len(picks) * (node.attrs["batch_dims"] < 0)
    negative, source = node.attrs["negative_index_support"], node.operands[0].type.dtype

    def run(x: Tensor, indices: Tensor) -> Tensor:
        remedy = "; pass negative_index_support=True to count from the end"
        indices = checked_indices(indices, sizes[axis], "indices", negative=negative, remedy=remedy)
        if source in BLOCKS:
            return unpacked(x.index_select(0, indices.reshape(-1)), source).reshape(result)
        if not batch:
            return x.index_select(axis, indices.reshape(-1)).reshape(result)
        outer, middle, inner = (math.prod(part) for part in (sizes[:batch], sizes[batch:axis], sizes[axis + 1 :]))
        spread = indices.reshape(outer, 1, math.prod(picks[batch:]), 1).expand(-1, middle, -1, inner)
        return x.reshape(outer, middle, sizes[axis], inner).gather(2, spread).reshape(result)

    return with_unsigned(run, node.type.dtype)


@kernel(ops.GatherElements)
def gather_elements(node: Node) -> Kernel:
    dim = node.attrs["dim"]

    def run(x: Tensor, index: Tensor) -> Tensor:
        return x.gather(dim, checked_indices(index, x.shape[dim], "index", negative=True))

    return with_unsigned(run, node.type.dtype)


@kernel(ops.ScatterElements)
def scatter_elements(node: Node) -> Kernel:
    axis, reduction = node.attrs["axis"], node.attrs["reduction"]
    wide = SIGNED_TWIN.get(node.type.dtype, working_dtype(node.type.dtype))
    if wide is torch.float32 and is_long_sum(node.operands[1].type.sizes, [axis], is_vectorized=False):
        wide = torch.float64 if reduction == "add" else wide

    def run(data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        indices = checked_indices(indices, data.shape[axis], "indices", negative=True)
        if reduction == "none":
            return data.scatter(axis, indices, updates)
        how = "sum" if reduction == "add" else "prod"
        return torch.scatter_reduce(data.to(wide), axis, indices, updates.to(wide), how).to(data.dtype)

    return with_unsigned(run, node.type.dtype)


def check_fits(start: int, count: int, capacity: int) -> None:
    if not 0 <= start <= capacity - count:
        raise RuleError(f"{count} positions from {start} on do not fit the capacity of {capacity}")


@IN_PLACE_KERNELS.register(ops.Scatter)
def scatter_in_place(node: Node) -> Kernel:
    axis = node.attrs["axis"] % len(node.type.sizes)
    capacity, count = node.type.sizes[axis], node.operands[2].type.sizes[axis]

    def run(var: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        starts = indices.tolist() if indices.dim() else [int(indices)]
        for batch, start in enumerate(starts):
            check_fits(start, count, capacity)
            if len(starts) == 1:
                var.narrow(axis, start, count).copy_(updates)
            else:
                var[batch].narrow(axis - 1, start, count).copy_(updates[batch])
        return var

    return run


@kernel(ops.Scatter)
def scatter(node: Node) -> Kernel:
    update = scatter_in_place(node)
    return lambda var, *rest: update(var.clone(memory_format=torch.contiguous_format), *rest)
