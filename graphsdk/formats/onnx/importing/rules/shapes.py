"""Operators that give the same elements another shape or order, or repeat them."""

import itertools
from collections.abc import Sequence
from typing import Literal

from graphsdk import ops
from graphsdk.builder import type_of
from graphsdk.errors import require
from graphsdk.formats.onnx.importing.registry import OnnxCall, import_rule
from graphsdk.formats.onnx.importing.rules.common import (
    Size,
    elements_of,
    is_empty,
    is_number,
    is_same,
    length_of,
    rank,
    shape_tensor,
    size_tensor,
    sizes_of,
    vector_of,
)
from graphsdk.ir import dims, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import filled_like, known_shape, scalar_like, size_of

BlockOrder = Literal["DCR", "CRD"]


@import_rule("Reshape")
def _reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0, call: OnnxCall) -> Tensor:
    """Without `allowzero`, a 0 in the shape stands for x's size at that position."""
    known = type_of(shape).known
    if (matrices := _before_swapping_in_one_batch(x, call)) is not None:
        *batch, rows, columns = known_shape(matrices)
        if known == (*batch, columns, rows):
            return ops.Transpose(matrices, [*range(len(batch)), len(batch) + 1, len(batch)])
    if allowzero or (known is not None and 0 not in known and None not in known):
        return ops.Reshape(x, shape)
    if x.shape is None or length_of(shape) is None:
        old_sizes = ops.Slice(ops.ConcatV2([shape_tensor(x), shape], 0), [0], shape_tensor(shape))
        return ops.Reshape(x, ops.SelectV2(ops.Equal(shape, 0), old_sizes, shape))
    sizes = elements_of(shape)
    for dim, (new, old) in enumerate(zip(sizes, sizes_of(x), strict=False)):
        if isinstance(new, Tensor):
            sizes[dim] = ops.SelectV2(ops.Equal(new, 0), size_tensor(x, old), new)
        elif new == 0:
            sizes[dim] = old
    require(not any(is_number(size, 0) for size in sizes[rank(x) :]), "a 0 in the shape has no dimension to copy")
    return ops.Reshape(x, vector_of(x, sizes))


def _before_swapping_in_one_batch(x: Tensor, call: OnnxCall) -> Tensor | None:
    """Return the matrices that x is the transposes of, before their batch dimensions were merged into one.

    torch's exporter transposes attention's keys in this way, and `shard` cannot follow the heads through the merge.
    """
    transpose = call.origin(x, "Transpose")
    if not transpose or transpose.attrs.get("perm") != [0, 2, 1]:
        return None
    merged = transpose.inputs[0]
    reshape = call.origin(merged, "Reshape")
    matrices: Tensor | None = reshape.inputs[0] if reshape else None
    if matrices is None or matrices.shape is None or merged.shape is None:
        return None
    is_known = dims.UNKNOWN not in matrices.shape and 0 not in matrices.shape
    return matrices if is_known and matrices.shape[-2:] == merged.shape[1:] else None


@import_rule("Flatten")
def _flatten(x: Tensor, *, axis: int) -> Tensor:
    if axis < 0:
        axis += rank(x)
        require(axis >= 0, "axis is out of range")
    return ops.Reshape(ops.Reshape(x, [-1], axis=0, num_axes=axis), [-1], axis=1)


@import_rule("Squeeze")
def _squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None or is_empty(axes):
        return ops.Squeeze(x)
    if (listed := type_of(axes).ints) is not None:
        return ops.Squeeze(x, axis=listed)
    sizes = shape_tensor(x)
    is_kept = ops.ScatterElements(filled_like(sizes, 1), axes, filled_like(axes, 0))
    kept_dims = ops.TopKV2(is_kept, size_of(sizes, 0) - size_of(axes, 0)).indices  # Equal ones stay in order.
    return ops.Reshape(x, ops.GatherV2(sizes, kept_dims, 0))


@import_rule("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    if (listed := type_of(axes).ints) is not None:
        return ops.Unsqueeze(x, axes=listed)
    axes = ops.Reshape(axes, [-1])
    sizes = ops.ConcatV2([shape_tensor(x), filled_like(axes, 1)], 0)
    is_old = ops.ScatterElements(filled_like(sizes, 1), axes, filled_like(axes, 0))
    old_sizes = ops.GatherV2(sizes, ops.Cumsum(is_old, 0, exclusive=True), 0)
    return ops.Reshape(x, ops.SelectV2(ops.Equal(is_old, 1), old_sizes, 1))


@import_rule("Transpose")
def _transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return ops.Transpose(x, range(rank(x))[::-1] if perm is None else perm)


@import_rule("Concat")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else ops.ConcatV2(list(parts), axis)


@import_rule("Expand")
def _expand(x: Tensor, shape: Tensor) -> Tensor:
    """Unlike BroadcastTo, it keeps x's size where the shape has a 1."""
    if x.shape is None or length_of(shape) is None:
        zero = scalar_like(shape, 0)
        return ops.BroadcastTo(x, shape_tensor(ops.Fill(shape_tensor(x), zero) + ops.Fill(shape, zero)))
    old_sizes, wanted = sizes_of(x), elements_of(shape)
    pairs = itertools.zip_longest(reversed(old_sizes), reversed(wanted), fillvalue=1)
    sizes = [_broadcast_size(x, old, new) for old, new in pairs][::-1]
    if _are_same(sizes, old_sizes):
        return x
    return ops.BroadcastTo(x, shape if _are_same(sizes, wanted) else vector_of(x, sizes))


def _are_same(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(is_same, first, second))


def _broadcast_size(beside: Tensor, old: Size, new: Size) -> Size:
    if is_number(new, 1) or is_same(old, new):
        return old
    if is_number(old, 1) or isinstance(new, int):
        return new
    if isinstance(old, int):
        return old
    new = size_tensor(beside, new)
    return ops.SelectV2(ops.Equal(new, 1), size_tensor(beside, old), new)


@import_rule("Tile")
def _tile(x: Tensor, repeats: Tensor) -> Tensor:
    require(repeats.data_type is dtypes.INT64, "repeats must be int64")
    return ops.Tile(x, repeats)


@import_rule("DepthToSpace")
def _depth_to_space(x: Tensor, *, blocksize: int, mode: BlockOrder) -> Tensor:
    require(rank(x) == 4 and blocksize > 0, "it needs 4 dimensions and a positive blocksize")
    channels = [blocksize, blocksize, -1] if mode == "DCR" else [-1, blocksize, blocksize]
    blocks = ops.Reshape(x, channels, axis=1, num_axes=1)
    blocks = ops.Transpose(blocks, [0, 3, 4, 1, 5, 2] if mode == "DCR" else [0, 1, 4, 2, 5, 3])
    return ops.Reshape(ops.Reshape(blocks, [-1], axis=4), [-1], axis=2, num_axes=2)


@import_rule("SpaceToDepth")
def _space_to_depth(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    require(rank(x) == 4 and blocksize > 0, "it needs 4 dimensions and a positive blocksize")
    blocks = ops.Reshape(ops.Reshape(x, [-1, blocksize], axis=3), [-1, blocksize], axis=2, num_axes=1)
    blocks = ops.Transpose(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return ops.Reshape(blocks, [-1], axis=1, num_axes=3)
