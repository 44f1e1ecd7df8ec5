"""Joining tensors along a dimension, and splitting one into several."""

import itertools
from collections.abc import Iterable, Sequence

from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims
from graphsdk.ir.traits import linear_in
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Operand, OutputCount, Static, Tensor, check_output_count, emit, emit_all, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Gradients, OutputGradients, or_zeros
from graphsdk.ops.rules.labels import Label, Slicing, dims_except, passing_through, shape
from graphsdk.ops.rules.tensors import known_ints, size_of

MAX_PARTS = 65536


def _other_dimensions(node: Node, axis: TensorType) -> Iterable[Label]:
    return passing_through(node, dims_except(node.type, *axis.ints), ports=["x"]) if axis.ints else ()


def _concat_type(x: list[TensorType], concat_dim: TensorType, N: int) -> TensorType:
    require(len(x) == N > 0, f"N must be the number of tensors, which is {len(x)}; got {N}")
    require(len({part.dtype for part in x}) == 1, "the tensors must have one dtype; Cast them first")
    axis = checks.static_int("concat_dim", concat_dim)
    ranked = next((part.shape for part in x if part.shape is not None), None)
    if axis is None or ranked is None:
        return x[0].with_shape(checks.unknown_sizes(ranked))
    shapes = [checks.shape_with_rank("each tensor", part, len(ranked)) for part in x]
    axis = checks.normalize_axis(axis, len(ranked))
    sizes = list(checks.replace_dim(shapes[0], axis, dims.total(own[axis] for own in shapes)))
    for other in shapes[1:]:
        for dim in range(len(sizes)):
            if dim != axis:
                sizes[dim] = dims.merge(sizes[dim], other[dim], f"the sizes of dimension {dim}")
    return x[0].with_shape(tuple(sizes))


@operator(_concat_type, same_in_fixed_point=True, linear_ports=linear_in("x"), joins_along="concat_dim")
def ConcatV2(x: Sequence[Operand], concat_dim: Static, *, N: int = 1) -> Tensor:
    """Joins the list of tensors x along the dimension `concat_dim`. N is the list's length, and may be left out."""
    if N == 1 and isinstance(x, list | tuple):
        N = len(x)
    return emit(ConcatV2, locals())


@ConcatV2.known_values
def _concat_values(x: list[TensorType], y: TensorType) -> Elements | None:
    if len(shape(y)) != 1 or not any(part.known for part in x):
        return None
    return tuple(element for part in x for element in checks.static_elements("x", part) or ())


@ConcatV2.gradient
def _concat_gradient(dy: Tensor, x: list[Tensor], concat_dim: Tensor) -> Gradients:
    (axis,) = known_ints(concat_dim)
    sizes = [size_of(part, axis) for part in x]
    return {"x": SplitV(dy, sizes, concat_dim, len(x), num_split=len(x))}


@ConcatV2.sharding
def _concat_sharding(node: Node, concat_dim: TensorType) -> Iterable[Label]:
    return _other_dimensions(node, concat_dim)


def _split_axis(x: TensorType, split_dim: TensorType, num_split: int) -> int | None:
    require(1 <= num_split <= MAX_PARTS, f"num_split must be from 1 to {MAX_PARTS}; got {num_split}")
    axis = checks.static_int("split_dim", split_dim)
    return None if axis is None or x.shape is None else checks.normalize_axis(axis, len(x.shape))


def _split_type(split_dim: TensorType, x: TensorType, num_split: int) -> list[TensorType]:
    axis = _split_axis(x, split_dim, num_split)
    if axis is None or x.shape is None:
        return [x.with_shape(checks.unknown_sizes(x.shape))] * num_split
    size = dims.divide(x.shape[axis], num_split, f"dimension {axis}")
    return [x.with_shape(checks.replace_dim(x.shape, axis, size))] * num_split


@operator(_split_type, same_in_fixed_point=True, linear_ports=linear_in("x"), cuts_along="split_dim")
def Split(split_dim: Static, x: Operand, y_num: OutputCount, *, num_split: int) -> list[Tensor]:
    """Splits x into `num_split` equal parts along `split_dim`, which comes first. y_num must equal num_split."""
    check_output_count(y_num, num_split, "num_split")
    return emit_all(Split, locals())


def _split_v_type(x: TensorType, size_splits: TensorType, split_dim: TensorType, num_split: int) -> list[TensorType]:
    axis = _split_axis(x, split_dim, num_split)
    given = checks.static_elements("size_splits", size_splits)
    require(given is None or len(given) == num_split, f"size_splits must hold num_split = {num_split} sizes")
    if axis is None or x.shape is None:
        return [x.with_shape(checks.unknown_sizes(x.shape))] * num_split
    parts = list(given or [None] * num_split)
    require(parts.count(-1) <= 1, "size_splits may hold only one -1")
    if -1 in parts:
        used = dims.to_element(dims.total(dims.from_element(part) for part in parts if part != -1))
        parts[parts.index(-1)] = dims.plus(dims.to_element(x.shape[axis]), dims.times(used, -1))
    require(not any(isinstance(part, int) and part < 0 for part in parts), "size_splits leaves a negative size")
    sizes = list(map(dims.from_element, parts))
    dims.merge(dims.total(sizes), x.shape[axis], f"the sum of size_splits and dimension {axis}")
    if dims.total(sizes) != x.shape[axis]:
        sizes = list(map(checks.unknown_if_maybe_negative, sizes))
    return [x.with_shape(checks.replace_dim(x.shape, axis, size)) for size in sizes]


@operator(_split_v_type, same_in_fixed_point=True, linear_ports=linear_in("x"), cuts_along="split_dim")
def SplitV(x: Operand, size_splits: Static, split_dim: Static, y_num: OutputCount, *, num_split: int) -> list[Tensor]:
    """Splits x along `split_dim` into parts of the sizes in `size_splits`, one of which may be -1 for the rest.

    y_num and num_split must both be the number of parts.
    """
    check_output_count(y_num, num_split, "num_split")
    return emit_all(SplitV, locals())


@Split.gradient
@SplitV.gradient
def _split_gradient(dys: OutputGradients, ys: list[Tensor], split_dim: Tensor) -> Gradients:
    return {"x": ConcatV2(or_zeros(dys, ys), split_dim)}


@Split.sharding
@SplitV.sharding
def _split_sharding(node: Node, split_dim: TensorType) -> Iterable[Label]:
    return _other_dimensions(node, split_dim)


@Split.slicing
@SplitV.slicing
def _split_slicing(node: Node, x: TensorType) -> Slicing | None:
    axis = node.static_ints("split_dim")[0] % len(shape(x))
    if not dims.is_static(shape(x)[axis]):
        return None
    bounds = itertools.accumulate((type.sizes[axis] for type in node.types), initial=0)
    return axis, [range(start, stop) for start, stop in itertools.pairwise(bounds)]
