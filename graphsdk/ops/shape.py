"""Operators that give the same elements another shape or order."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

from graphsdk.builder import draft_of
from graphsdk.builder.literals import size_vector
from graphsdk.errors import RuleError, require
from graphsdk.ir import TensorType, dims
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Operand, Static, Tensor, emit, operator
from graphsdk.ops.rules import checks, labels
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, NodePart
from graphsdk.ops.rules.tensors import known_ints, shape_of


def _reshape_type(x: TensorType, shape: TensorType, axis: int, num_axes: int) -> TensorType:
    target = checks.static_elements("shape", shape)
    replaces_all = axis == 0 and num_axes == -1
    if target is None or (x.shape is None and not replaces_all):
        return x.with_shape(None)
    require(target.count(-1) <= 1, "shape may hold only one -1")
    require(not any(isinstance(size, int) and size < -1 for size in target), "shape cannot hold a size below -1")
    if x.shape is None:
        return x.with_shape(tuple(map(dims.from_element, target)))
    start = axis if axis >= 0 else len(x.shape) + axis + 1
    stop = len(x.shape) if num_axes == -1 else start + num_axes
    require(0 <= start <= stop <= len(x.shape), f"axis {axis} and num_axes {num_axes} reach outside x")
    new_sizes = _sizes_holding(dims.product(x.shape[start:stop]), target)
    return x.with_shape(x.shape[:start] + new_sizes + x.shape[stop:])


def _sizes_holding(count: dims.Dim, target: Elements) -> dims.Shape:
    """Return the target shape for this many elements, with its -1 worked out."""
    sizes = tuple(map(dims.from_element, target))
    if -1 in target:
        open_dim = target.index(-1)
        others = dims.product(checks.replace_dim(sizes, open_dim))
        require(others != 0, "-1 cannot be worked out beside a size of 0; give every size")
        rest = dims.divide(count, others, f"to fill {dims.show(sizes)}, the element count")
        return checks.replace_dim(sizes, open_dim, rest)
    capacity = dims.product(sizes)
    if dims.differ(count, capacity):
        raise RuleError(f"{count} elements do not fill the shape {dims.show(sizes)}, which holds {capacity}")
    return sizes if count == capacity else tuple(map(checks.unknown_if_maybe_negative, sizes))


@operator(_reshape_type, copies_input=True, same_in_fixed_point=True, reshapes=True)
def Reshape(x: Operand, shape: Static, *, axis: int = 0, num_axes: int = -1) -> Tensor:
    """Gives the elements of x in another shape.

    `shape` may hold names and one -1, and 0 is a size of zero. It replaces `num_axes` dimensions from `axis` on, which
    by default is all of them.
    """
    if isinstance(x, Tensor) and (axis, num_axes) == (0, -1) and _regroups_named_sizes(x, shape):
        shape = size_vector(draft_of(x), cast(Sequence[Any], shape), is_exact=True)
    return emit(Reshape, locals())


def _regroups_named_sizes(x: Tensor, shape: Static) -> bool:
    """Whether the shape is like ["n/2", 2] for an x of shape ["n"]: it fits only if its divisions are exact."""
    if x.shape is None or not isinstance(shape, list | tuple):
        return False
    if not all(isinstance(size, str) or (isinstance(size, int) and size >= 0) for size in shape):
        return False
    if not any(isinstance(size, str) and "/" in size for size in shape):
        return False
    sizes = [dims.parse(size) if isinstance(size, str) else size for size in shape]
    return dims.product(sizes) == dims.product(x.shape) != dims.UNKNOWN


def _unsqueeze_type(x: TensorType, axes: Sequence[int]) -> TensorType:
    if x.shape is None:
        return x
    rank = len(x.shape) + len(axes)
    added = set(checks.normalize_axes(axes, rank))
    old_sizes = iter(x.shape)
    return x.with_shape(tuple(1 if dim in added else next(old_sizes) for dim in range(rank)))


@operator(_unsqueeze_type, copies_input=True, same_in_fixed_point=True, reshapes=True)
def Unsqueeze(x: Operand, *, axes: Sequence[int] = ()) -> Tensor:
    """Adds dimensions of size 1 to x. `axes` are their positions in the output."""
    return emit(Unsqueeze, locals())


def _squeeze_type(x: TensorType, axis: Sequence[int]) -> TensorType:
    if x.shape is None or not (axis or x.is_static):
        return x.with_shape(None)
    dropped = checks.normalize_axes(axis, len(x.shape)) or [dim for dim, size in enumerate(x.shape) if size == 1]
    for dim in dropped:
        require(not dims.differ(x.shape[dim], 1), f"dimension {dim} must have size 1, not {x.shape[dim]}")
    return x.with_shape(tuple(size for dim, size in enumerate(x.shape) if dim not in dropped))


@operator(_squeeze_type, copies_input=True, same_in_fixed_point=True, reshapes=True)
def Squeeze(x: Operand, *, axis: Sequence[int] = ()) -> Tensor:
    """Drops dimensions of size 1 from x: those that `axis` lists, or by default all."""
    return emit(Squeeze, locals())


@Reshape.known_values
@Unsqueeze.known_values
@Squeeze.known_values
def _reshape_values(x: TensorType) -> Elements | None:
    return x.known


@Reshape.gradient
@Unsqueeze.gradient
@Squeeze.gradient
def _reshape_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": Reshape(dy, shape_of(x))}


@Reshape.sharding
@Unsqueeze.sharding
@Squeeze.sharding
def _reshape_sharding(x: TensorType, y: TensorType) -> Iterator[Label]:
    """Two dimensions can be split together if the same elements lie before both, as those of [9, 64] and [576] do."""
    old, new = labels.shape(x), labels.shape(y)
    if new.count(dims.UNKNOWN) > 1 or 0 in old:
        return
    for old_dim, old_size in enumerate(old):
        for new_dim, new_size in enumerate(new):
            start_together = _same_count(old[:old_dim], new[:new_dim]) or _same_count(old[old_dim:], new[new_dim:])
            if start_together and old_size != 1 and new_size != 1:
                are_numbers = dims.is_static(old_size) and dims.is_static(new_size)
                units = math.gcd(int(old_size), int(new_size)) if are_numbers else dims.UNKNOWN
                yield Label({"x": old_dim}, {0: new_dim}, units)


def _same_count(first: dims.Shape, second: dims.Shape) -> bool:
    return dims.product(first) == dims.product(second) != dims.UNKNOWN


@Reshape.local_node
@Unsqueeze.local_node
@Squeeze.local_node
def _reshape_part(part: NodePart, x: Tensor) -> list[Tensor]:
    return part.add_as(Reshape, x=x, shape=part.output_sizes())


def _transpose_type(x: TensorType, perm: TensorType) -> TensorType:
    order = checks.static_ints("perm", perm)
    if order is None:
        return x.with_shape(checks.unknown_sizes(x.shape))
    sizes = checks.shape_with_rank(f"for a perm of length {len(order)}, x", x, len(order))
    return x.with_shape(tuple(sizes[axis] for axis in checks.normalize_axes(order, len(order))))


@operator(_transpose_type, copies_input=True, same_in_fixed_point=True)
def Transpose(x: Operand, perm: Static) -> Tensor:
    """Reorders the dimensions of x, so that dimension i of the output is dimension perm[i] of x."""
    return emit(Transpose, locals())


@Transpose.gradient
def _transpose_gradient(dy: Tensor, perm: Tensor) -> Gradients:
    order = known_ints(perm)
    inverse = sorted(range(len(order)), key=lambda dim: order[dim] % len(order))
    return {"x": Transpose(dy, inverse)}


@Transpose.sharding
def _transpose_sharding(x: TensorType, perm: TensorType) -> Iterator[Label]:
    sizes = labels.shape(x)
    for new_dim, old_dim in enumerate(perm.ints or ()):
        yield Label({"x": old_dim % len(sizes)}, {0: new_dim}, sizes[old_dim])
