"""Operators that make, change, join and cut shapes."""

import math
from collections.abc import Sequence
from typing import Any

from graphsdk.errors import RuleError, require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops import rules
from graphsdk.ops.define import Operand, OutputCount, Static, Tensor, check_count, emit, emit_all, operator

MAX_PARTS = 65536


def _shape(x: TensorType, *, dtype: DataType) -> TensorType:
    require(dtype in dtypes.INDICES, f"dtype must be int32 or int64, not {dtype}")
    if x.shape is None:
        return TensorType(dtype, (dims.UNKNOWN,))
    return rules.with_known(TensorType(dtype, (len(x.shape),)), tuple(map(dims.to_element, x.shape)))


@operator(_shape, packed="x")
def Shape(x: Operand, *, dtype: DataType = DataType.DT_INT32) -> Tensor:
    """x's sizes as a vector."""
    return emit(Shape, locals())


def shape_of(x: Tensor) -> Static:
    """x's shape, for an operator that takes one."""
    return list(x.shape or ()) if x._value.type.is_static else Shape(x, dtype=dtypes.INT64)


def size_of(x: Tensor, dim: int) -> int | Tensor:
    return int(x.shape[dim]) if x.shape and dims.is_static(x.shape[dim]) else Shape(x, dtype=dtypes.INT64)[dim]


def _divide_size(size: TensorType, *, parts: int) -> TensorType:
    rules.check_scalar(size=size)
    require(parts > 0, "parts must be at least 1")
    (whole,) = rules.sizes("size", size) or (dims.UNKNOWN,)
    part = dims.divide(whole, parts, "the size")
    return TensorType(dtypes.INT64, (), (dims.to_element(part),))


@operator(_divide_size)
def DivideSize(size: Static, *, parts: int) -> Tensor:
    """size / parts, as an int64 scalar. A remainder is an error, so unlike Div's, the result keeps a name: "n/2"."""
    return emit(DivideSize, locals())


def _range(start: TensorType, limit: TensorType, delta: TensorType, *, is_closed: bool) -> TensorType:
    rules.check_scalar(start=start, limit=limit, delta=delta)
    first, last = ((rules.elements(name, x) or (None,))[0] for name, x in (("start", start), ("limit", limit)))
    step = rules.one_int("delta", delta)
    require(step != 0, "delta cannot be 0")
    if is_closed and step is not None:
        last = dims.plus(last, 1 if step > 0 else -1)
    if isinstance(first, int) and isinstance(last, int) and step is not None:
        return TensorType(dtypes.INT64, (len(range(first, last, step)),))
    counts_to_limit = (first, step) == (0, 1) and not dims.may_be_negative(last)
    return TensorType(dtypes.INT64, (dims.from_element(last) if counts_to_limit else dims.UNKNOWN,))


@operator(_range)
def Range(start: Static, limit: Static, delta: Static, *, is_closed: bool = False) -> Tensor:
    """Python's range, in int64. The limit may be a named size. With `is_closed`, the limit itself can be reached."""
    return emit(Range, locals())


def count_up_to(like: Tensor, size: int | Tensor) -> Tensor:
    """0, 1, ... in the builder of `like`."""
    return Range(like._builder.create_const(0), size, 1)


def count_of(x: Tensor) -> Tensor:
    """The number of elements, as an int64 scalar that does not keep x alive."""
    if x._value.type.is_static:
        return x._builder.create_const(math.prod(x._value.type.sizes))
    sizes = Shape(x if x.shape is not None else Reshape(x, [-1]), dtype=dtypes.INT64)
    return math.prod((sizes[dim] for dim in range(1, len(x.shape or ()))), start=sizes[0])


def positions_in(x: Tensor) -> Tensor:
    """0, 1, ... in x's shape."""
    return Reshape(count_up_to(x, count_of(x)), shape_of(x))


def _fill(sizes: TensorType, value: TensorType) -> TensorType:
    rules.check_scalar(value=value)
    return value.with_shape(rules.sizes("dims", sizes))


@operator(_fill)
def Fill(dims: Static, value: Operand) -> Tensor:
    """A tensor of shape `dims`, full of the scalar `value`."""
    return emit(Fill, locals())


def _reshape(x: TensorType, shape: TensorType, *, axis: int, num_axes: int) -> TensorType:
    target = rules.elements("shape", shape)
    whole = (axis, num_axes) == (0, -1)
    if target is None or (x.shape is None and not whole):
        return x.with_shape(None)
    require(target.count(-1) <= 1, "shape may hold only one -1")
    require(not any(isinstance(size, int) and size < -1 for size in target), "shape cannot hold a size below -1")
    new = tuple(map(dims.from_element, target))
    if x.shape is None:
        return x.with_shape(new)
    start = axis if axis >= 0 else len(x.shape) + axis + 1
    stop = len(x.shape) if num_axes == -1 else start + num_axes
    require(0 <= start <= stop <= len(x.shape), f"axis {axis} and num_axes {num_axes} reach outside x")
    count = dims.product(x.shape[start:stop])
    if -1 in target:
        at = target.index(-1)
        rest = dims.product(rules.with_dim(new, at))
        require(rest != 0, "-1 cannot be worked out beside a size of 0; give every size")
        new = rules.with_dim(new, at, dims.divide(count, rest, f"to fill {dims.show(new)}, the element count"))
    elif dims.differ(count, dims.product(new)):
        raise RuleError(f"{count} elements do not fill the shape {dims.show(new)}, which holds {dims.product(new)}")
    elif count != dims.product(new):
        new = rules.unless_minus_one(new)
    return rules.with_known(x.with_shape(x.shape[:start] + new + x.shape[stop:]), x.known)


@operator(_reshape)
def Reshape(x: Operand, shape: Static, *, axis: int = 0, num_axes: int = -1) -> Tensor:
    """`shape` may hold names and one -1, and 0 is a size of zero. It replaces `num_axes` dims from `axis` on."""
    if isinstance(x, Tensor) and (axis, num_axes) == (0, -1) and _regroups_named_sizes(x, shape):
        shape = x._builder._sizes(list(shape), is_exact=True)  # type: ignore[arg-type]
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


def _transpose(x: TensorType, perm: TensorType) -> TensorType:
    order = rules.ints("perm", perm)
    if order is None:
        return x.with_shape(rules.unknown_dims(x.shape))
    shape = rules.shape_of(f"for a perm of length {len(order)}, x", x, len(order))
    return x.with_shape(tuple(shape[axis] for axis in rules.axes(order, len(order))))


@operator(_transpose)
def Transpose(x: Operand, perm: Static) -> Tensor:
    """Output dimension i is input dimension perm[i]."""
    return emit(Transpose, locals())


def _unsqueeze(x: TensorType, *, axes: Sequence[int]) -> TensorType:
    if x.shape is None:
        return x
    rank = len(x.shape) + len(axes)
    new, old = set(rules.axes(axes, rank)), iter(x.shape)
    return rules.with_known(x.with_shape(tuple(1 if at in new else next(old) for at in range(rank))), x.known)


@operator(_unsqueeze)
def Unsqueeze(x: Operand, *, axes: Sequence[int] = ()) -> Tensor:
    """Adds dimensions of size 1 at these positions of the output."""
    return emit(Unsqueeze, locals())


def _squeeze(x: TensorType, *, axis: Sequence[int]) -> TensorType:
    if x.shape is None or not (axis or x.is_static):
        return x.with_shape(None)
    dropped = rules.axes(axis, len(x.shape)) or [at for at, dim in enumerate(x.shape) if dim == 1]
    for at in dropped:
        require(not dims.differ(x.shape[at], 1), f"dimension {at} must have size 1, not {x.shape[at]}")
    return rules.with_known(x.with_shape(tuple(d for at, d in enumerate(x.shape) if at not in dropped)), x.known)


@operator(_squeeze)
def Squeeze(x: Operand, *, axis: Sequence[int] = ()) -> Tensor:
    """Drops these dimensions of size 1, or by default all such."""
    return emit(Squeeze, locals())


def _broadcast_to(x: TensorType, shape: TensorType) -> TensorType:
    target = rules.sizes("shape", shape)
    rules.check_broadcasts_to(target, x=x)
    return x.with_shape(target)


@operator(_broadcast_to)
def BroadcastTo(x: Operand, shape: Static) -> Tensor:
    """x repeated to `shape`, as numpy broadcasts."""
    return emit(BroadcastTo, locals())


def _concat(x: list[TensorType], concat_dim: TensorType, *, N: int) -> TensorType:
    require(len(x) == N > 0, f"N must be the number of tensors, which is {len(x)}; got {N}")
    require(len({part.dtype for part in x}) == 1, "the tensors must have one dtype; Cast them first")
    dim = rules.one_int("concat_dim", concat_dim)
    ranked = [part.shape for part in x if part.shape is not None]
    if dim is None or not ranked:
        return x[0].with_shape(rules.unknown_dims(ranked[0]) if ranked else None)
    shapes = [rules.shape_of("each tensor", part, len(ranked[0])) for part in x]
    at = rules.axis(dim, len(ranked[0]))
    result = rules.with_dim(shapes[0], at, dims.total(shape[at] for shape in shapes))
    for shape in shapes[1:]:
        pairs = enumerate(zip(result, shape, strict=True))
        result = tuple(a if i == at else dims.merge(a, b, f"the sizes of dimension {i}") for i, (a, b) in pairs)
    joined = x[0].with_shape(result)
    if joined.dtype not in dtypes.INDICES or len(result) != 1 or not any(part.known for part in x):
        return joined
    return rules.with_known(joined, tuple(e for part in x for e in rules.elements("x", part) or ()))


@operator(_concat)
def ConcatV2(x: Sequence[Operand], concat_dim: Static, *, N: int = 1) -> Tensor:
    """Joins a list of tensors along a dimension. N, the length of the list, may be left out."""
    if N == 1 and isinstance(x, list | tuple):
        N = len(x)
    return emit(ConcatV2, locals())


def _split_axis(x: TensorType, split_dim: TensorType, num_split: int) -> int | None:
    require(1 <= num_split <= MAX_PARTS, f"num_split must be from 1 to {MAX_PARTS}; got {num_split}")
    dim = rules.one_int("split_dim", split_dim)
    return None if dim is None or x.shape is None else rules.axis(dim, len(x.shape))


def _split(split_dim: TensorType, x: TensorType, *, num_split: int) -> list[TensorType]:
    at = _split_axis(x, split_dim, num_split)
    if at is None or x.shape is None:
        return [x.with_shape(rules.unknown_dims(x.shape))] * num_split
    size = dims.divide(x.shape[at], num_split, f"dimension {at}")
    return [x.with_shape(rules.with_dim(x.shape, at, size))] * num_split


@operator(_split)
def Split(split_dim: Static, x: Operand, y_num: OutputCount, *, num_split: int) -> list[Tensor]:
    """Cuts x into equal parts. The dimension comes first."""
    check_count(Split, y_num, num_split, "num_split")
    return emit_all(Split, locals())


def _split_v(x: TensorType, size_splits: TensorType, split_dim: TensorType, *, num_split: int) -> Any:
    at = _split_axis(x, split_dim, num_split)
    given = rules.elements("size_splits", size_splits)
    require(given is None or len(given) == num_split, f"size_splits must hold num_split = {num_split} sizes")
    if at is None or x.shape is None:
        return [x.with_shape(rules.unknown_dims(x.shape))] * num_split
    parts = list(given or [None] * num_split)
    require(parts.count(-1) <= 1, "size_splits may hold only one -1")
    if -1 in parts:
        used = dims.to_element(dims.total(dims.from_element(part) for part in parts if part != -1))
        parts[parts.index(-1)] = dims.plus(dims.to_element(x.shape[at]), dims.times(used, -1))
    require(not any(isinstance(part, int) and part < 0 for part in parts), "size_splits leaves a negative size")
    sizes = list(map(dims.from_element, parts))
    dims.merge(dims.total(sizes), x.shape[at], f"the sum of size_splits and dimension {at}")
    if dims.total(sizes) != x.shape[at]:
        sizes = list(rules.unless_minus_one(sizes))
    return [x.with_shape(rules.with_dim(x.shape, at, size)) for size in sizes]


@operator(_split_v)
def SplitV(x: Operand, size_splits: Static, split_dim: Static, y_num: OutputCount, *, num_split: int) -> list[Tensor]:
    """Cuts x into parts of the given sizes, one of which may be -1 for the rest."""
    check_count(SplitV, y_num, num_split, "num_split")
    return emit_all(SplitV, locals())
