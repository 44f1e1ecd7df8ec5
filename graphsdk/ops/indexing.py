"""Operators that pick and place elements. An index out of range is an error."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Literal

from graphsdk.errors import RuleError, require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ops import rules
from graphsdk.ops.define import Auxiliary, Operand, Static, Tensor, emit, operator

Key = list[int | slice | None]


def _slice(x: TensorType, offsets: TensorType, size: TensorType) -> TensorType:
    starts, lengths = rules.elements("offsets", offsets), rules.elements("size", size)
    if starts is None or lengths is None:
        return x.with_shape(rules.unknown_dims(x.shape))
    require(len(starts) == len(lengths), "offsets and size must have the same length")
    shape: list[dims.Dim] = []
    for at, dim in enumerate(rules.shape_of(f"for {len(starts)} offsets, x", x, len(starts))):
        rest = dims.plus(dims.to_element(dim), dims.times(starts[at], -1))
        length = rest if lengths[at] == -1 else lengths[at]
        slack = dims.plus(rest, dims.times(length, -1))
        if any(isinstance(number, int) and number < 0 for number in (starts[at], length, slack)):
            raise RuleError(f"offset {starts[at]} and size {lengths[at]} reach outside dimension {at}, of size {dim}")
        size_of_result = dims.from_element(length)
        shape += [size_of_result] if length == rest else rules.unless_minus_one([size_of_result])
    result = x.with_shape(tuple(shape))
    if x.known and offsets.ints and result.is_static:
        return rules.with_known(result, x.known[offsets.ints[0] :][: result.sizes[0]])
    return result


@operator(_slice)
def Slice(x: Operand, offsets: Static, size: Static) -> Tensor:
    """The block of this size that starts at `offsets`. A size of -1 reaches the end."""
    return emit(Slice, locals())


def slice_key(rank: int, begin: Sequence[int], end: Sequence[int], strides: Sequence[int], **masks: int) -> Key:
    """The numpy index that a StridedSlice stands for, with an entry for every dimension."""
    require(len(begin) == len(end) == len(strides), "begin, end and strides must have the same length")
    key: list[int | slice | EllipsisType | None] = []
    for at, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        flags = {name for name, mask in masks.items() if mask >> at & 1}
        if flags & {"ellipsis_mask", "new_axis_mask"}:
            key.append(... if "ellipsis_mask" in flags else None)
        elif "shrink_axis_mask" in flags:
            key.append(start)
        else:
            require(step != 0, "a step cannot be 0")
            key.append(slice(None if "begin_mask" in flags else start, None if "end_mask" in flags else stop, step))
    require(key.count(...) <= 1, "an index may hold only one ...")
    spare = rank - sum(isinstance(item, int | slice) for item in key)
    require(spare >= 0, f"there are {rank - spare} indices for {rank} dimensions")
    full: Key = []
    for item in key if ... in key else [*key, ...]:
        full += [slice(None, None, 1)] * spare if isinstance(item, EllipsisType) else [item]
    return full


def strided_slice_type(x: TensorType, begin: TensorType, end: TensorType, strides: TensorType, **masks: int) -> Any:
    starts, stops, steps = (rules.elements("begin", begin), rules.elements("end", end), rules.ints("strides", strides))
    if x.shape is None or starts is None or stops is None or steps is None:
        return x.with_shape(None)
    # A bound that is not yet a number travels through slice_key as text, and makes its dimension unknown.
    bounds: list[Any] = [["?" if item is None else item for item in items] for items in (starts, stops)]
    bounds[0] = [
        0 if masks["shrink_axis_mask"] >> at & 1 and isinstance(b, str) else b for at, b in enumerate(bounds[0])
    ]
    key = slice_key(len(x.shape), bounds[0], bounds[1], steps, **masks)
    shape: list[dims.Dim] = []
    sizes = iter(x.shape)
    for item in key:
        dim = 1 if item is None else next(sizes)
        if isinstance(item, int):
            require(
                not dims.is_static(dim) or -int(dim) <= item < int(dim), f"index {item} is out of range for size {dim}"
            )
        elif item is None or item in (slice(None, None, 1), slice(None, None, -1), slice(0, None, 1)):
            shape.append(dim)
        elif dims.is_static(dim) and not isinstance(item.start, str) and not isinstance(item.stop, str):
            shape.append(len(range(int(dim))[item]))
        else:
            shape.append(dims.UNKNOWN)
    result = x.with_shape(tuple(shape))
    if x.known is None or len(key) != 1 or key[0] is None or begin.ints is None or end.ints is None:
        return result
    return rules.with_known(result, x.known[key[0]] if isinstance(key[0], slice) else (x.known[key[0]],))


@operator(strided_slice_type)
def StridedSlice(
    x: Operand,
    begin: Static,
    end: Static,
    strides: Static,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """What `x[1, 2:5, None, ..., ::-1]` makes. Bit i of each mask is about entry i, as in TensorFlow."""
    return emit(StridedSlice, locals())


def _gather(
    x: TensorType, indices: TensorType, axis: TensorType, *, batch_dims: int, is_preprocessed: bool, **_: Any
) -> TensorType:
    require(not is_preprocessed, "is_preprocessed=True is not implemented")
    rules.check_dtype(dtypes.INDICES, indices=indices)
    dim = rules.one_int("axis", axis)
    if x.dtype in dtypes.BLOCKS:
        require(len(x.sizes) == 2 and dim in (0, -2), f"of {x.dtype}, only a matrix's rows can be taken; Cast it first")
        x = x.with_dtype(dtypes.FP32)
    if dim is None or x.shape is None or indices.shape is None:
        return x.with_shape(None)
    at = rules.axis(dim, len(x.shape))
    batch = batch_dims + len(indices.shape) * (batch_dims < 0)
    require(0 <= batch <= min(at, len(indices.shape)), "batch_dims cannot exceed axis or the rank of indices")
    leading = tuple(dims.merge(x.shape[i], indices.shape[i], "the batch sizes") for i in range(batch))
    result = x.with_shape(leading + x.shape[batch:at] + indices.shape[batch:] + x.shape[at + 1 :])
    if x.known is not None and indices.ints is not None and all(0 <= i < len(x.known) for i in indices.ints):
        return rules.with_known(result, tuple(x.known[i] for i in indices.ints))
    return result


@operator(_gather, packed="x")
def GatherV2(
    x: Operand,
    indices: Auxiliary,
    axis: Static,
    *,
    batch_dims: int = 0,
    is_preprocessed: bool = False,
    negative_index_support: bool = False,
) -> Tensor:
    """numpy's take. The shape is x[:axis] + indices[batch_dims:] + x[axis+1:]. Rows of a block format come as fp32."""
    return emit(GatherV2, locals())


def _segment_sum(
    x: TensorType, segment_ids: TensorType, num_segments: TensorType, *, is_preprocessed: bool, **_: Any
) -> TensorType:
    require(not is_preprocessed, "is_preprocessed=True is not implemented")
    rules.check_dtype(dtypes.FLOATS | dtypes.INDICES, x=x)
    rules.check_dtype(dtypes.INDICES, segment_ids=segment_ids)
    rules.check_scalar(num_segments=num_segments)
    (count,) = rules.sizes("num_segments", num_segments) or (dims.UNKNOWN,)
    if x.shape is None or segment_ids.shape is None:
        return x.with_shape(None)
    rules.check_shape(x.shape[: len(segment_ids.shape)], segment_ids=segment_ids)
    return x.with_shape((count, *x.shape[len(segment_ids.shape) :]))


@operator(_segment_sum)
def UnsortedSegmentSum(
    x: Operand, segment_ids: Auxiliary, num_segments: Static, *, is_preprocessed: bool = False, check_ids: bool = False
) -> Tensor:
    """Row i is the sum of the parts of x whose id is i. The ids have the shape of x's first dimensions.

    An id out of range is an error, whatever `check_ids` is.
    """
    return emit(UnsortedSegmentSum, locals())


def _check_within(index: TensorType, other: TensorType, name: str, except_along: int | None) -> None:
    if index.shape is None or other.shape is None:
        return
    require(len(index.shape) == len(other.shape), f"the indices and {name} must have the same rank")
    free = None if except_along is None else rules.axis(except_along, len(index.shape))
    for at, (size, limit) in enumerate(zip(index.shape, other.shape, strict=True)):
        if at != free and dims.is_static(size) and dims.is_static(limit):
            require(int(size) <= int(limit), f"the indices are larger than {name} in dimension {at}")


def _gather_elements(x: TensorType, index: TensorType, *, dim: int) -> TensorType:
    rules.check_dtype(dtypes.INDICES, index=index)
    _check_within(index, x, "x", dim)
    return x.with_shape(index.shape)


@operator(_gather_elements)
def GatherElements(x: Operand, index: Auxiliary, *, dim: int = 0) -> Tensor:
    """As torch.gather. Negative indices count from the end."""
    return emit(GatherElements, locals())


def _scatter_elements(data: TensorType, indices: TensorType, updates: TensorType, *, axis: int, **_: Any) -> Any:
    rules.check_dtype(dtypes.NUMBERS, data=data)
    rules.check_dtype(dtypes.INDICES, indices=indices)
    rules.check_dtype(frozenset({data.dtype}), updates=updates)
    _check_within(indices, data, "data", axis)
    _check_within(indices, updates, "updates", None)
    return data.with_shape(data.shape)


@operator(_scatter_elements)
def ScatterElements(
    data: Operand,
    indices: Auxiliary,
    updates: Operand,
    *,
    axis: int = 0,
    reduction: Literal["none", "add", "mul"] = "none",
) -> Tensor:
    """As torch.scatter, on a copy of data. Negative indices count from the end."""
    return emit(ScatterElements, locals())


def _scatter(var: TensorType, indices: TensorType, updates: TensorType, *, axis: int, **_: Any) -> TensorType:
    rules.check_dtype(frozenset({var.dtype}), updates=updates)
    rules.check_dtype(dtypes.INDICES, indices=indices)
    require(len(indices.shape or ()) <= 1, "indices must be a number or a flat list")
    if var.shape is not None:
        at = rules.axis(axis, len(var.shape))
        require(at > 0, "axis cannot be 0, which is the batch")
        rules.check_shape(rules.with_dim(var.shape, at, dims.UNKNOWN), updates=updates)
        if indices.shape and dims.differ(indices.shape[0], 1):
            dims.merge(indices.shape[0], var.shape[0], "the number of indices and the batch size")
    return var.with_shape(var.shape)


@operator(_scatter)
def Scatter(
    var: Operand, indices: Auxiliary, updates: Operand, *, axis: int, reduce: Literal["update"] = "update"
) -> Tensor:
    """var with `updates` written along `axis`, from position indices[b] on in batch b. One index serves all.

    This is how a KV cache grows. Where var is a variable that nothing else reads and the result is assigned
    to it, the update is done in place; a run that then fails loses that variable.
    """
    return emit(Scatter, locals())
