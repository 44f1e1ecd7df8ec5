"""Taking a block of a tensor. Python's indexing of a tensor adds a StridedSlice."""

from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any

from graphsdk import ops
from graphsdk.builder import type_of
from graphsdk.errors import RuleError, require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Operand, Static, Tensor, emit, operator
from graphsdk.ops.rules import checks, labels
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, NodePart, Slicing
from graphsdk.ops.rules.tensors import as_dtype, filled_like, flat_positions, scalar_like, shape_of, size_of

Key = list[int | slice | None]  # a numpy index
Masks = Mapping[str, int]  # the attributes of a StridedSlice

_WHOLE = slice(None, None, 1)
_KEEPS_SIZE = (_WHOLE, slice(None, None, -1), slice(0, None, 1))
_UNKNOWN_BOUND = "?"
_STOP_FOR_THE_END = 2**63 - 1  # as torch and ONNX write an open end


def _slice_type(x: TensorType, offsets: TensorType, size: TensorType) -> TensorType:
    starts, lengths = checks.static_elements("offsets", offsets), checks.static_elements("size", size)
    if starts is None or lengths is None:
        return x.with_shape(checks.unknown_sizes(x.shape))
    require(len(starts) == len(lengths), "offsets and size must have the same length")
    sizes: list[dims.Dim] = []
    for dim, whole in enumerate(checks.shape_with_rank(f"for {len(starts)} offsets, x", x, len(starts))):
        start = starts[dim]
        to_the_end = dims.plus(dims.to_element(whole), dims.times(start, -1))
        length = to_the_end if lengths[dim] == -1 else lengths[dim]
        left_over = dims.plus(to_the_end, dims.times(length, -1))
        if any(isinstance(number, int) and number < 0 for number in (start, length, left_over)):
            raise RuleError(f"offset {start} and size {lengths[dim]} reach outside dimension {dim}, of size {whole}")
        result = dims.from_element(length)
        sizes.append(result if length == to_the_end else checks.unknown_if_maybe_negative(result))
    return x.with_shape(tuple(sizes))


@operator(_slice_type, copies_input=True, same_in_fixed_point=True)
def Slice(x: Operand, offsets: Static, size: Static) -> Tensor:
    """Gives the block of x that starts at `offsets` and has this `size`. A size of -1 reaches the end."""
    return emit(Slice, locals())


@Slice.known_values
def _slice_values(x: TensorType, offsets: TensorType, y: TensorType) -> Elements | None:
    if not x.known or not offsets.ints or not y.is_static:
        return None
    return x.known[offsets.ints[0] :][: y.sizes[0]]


@Slice.gradient
def _slice_gradient(dy: Tensor, x: Tensor, offsets: Tensor) -> Gradients:
    return {"x": padded_with_zeros(dy, offsets, like=x)}


def padded_with_zeros(block: Tensor, offsets: Tensor, like: Tensor) -> Tensor:
    """Return zeros in the shape of `like`, with the block in them from these offsets on."""
    starts = type_of(offsets).ints
    if starts is None or like.shape is None or block.shape is None:
        begin = ops.Reshape(as_dtype(offsets, dtypes.INT64), [-1])
        rank = size_of(begin, 0)
        steps = [1] * rank if isinstance(rank, int) else filled_like(begin, 1)
        return StridedSliceGrad(block, begin, begin + shape_of(block), steps, shape_of(like))
    ends: list[int | Tensor] = []
    whole_mask = 0  # The dimensions that the block fills are marked as such, so that `shard` can split them.
    for dim, start in enumerate(starts):
        if start == 0 and like.shape[dim] == block.shape[dim] != dims.UNKNOWN:
            whole_mask |= 1 << dim
            ends.append(0)
        else:
            ends.append(size_of(block, dim) + start)
    steps = [1] * len(starts)
    return StridedSliceGrad(block, starts, ends, steps, shape_of(like), begin_mask=whole_mask, end_mask=whole_mask)


def _dims_that_slice_keeps(x: TensorType, offsets: TensorType, y: TensorType) -> list[int]:
    whole, taken = labels.shape(x), labels.shape(y)
    starts = enumerate(offsets.known or ())
    return [dim for dim, start in starts if start == 0 and whole[dim] == taken[dim] != dims.UNKNOWN]


@Slice.sharding
def _slice_sharding(x: TensorType, offsets: TensorType, y: TensorType) -> Iterator[Label]:
    if dims.UNKNOWN not in labels.shape(y):
        for dim in _dims_that_slice_keeps(x, offsets, y):
            yield Label({"x": dim}, {0: dim}, labels.shape(x)[dim])


@Slice.local_node
def _slice_part(part: NodePart) -> list[Tensor]:
    return part.add(size=part.output_sizes())


@Slice.slicing
def _slice_slicing(node: Node, x: TensorType, offsets: TensorType, y: TensorType) -> Slicing | None:
    dim = _only_sliced_dim(x, _dims_that_slice_keeps(x, offsets, y))
    if dim is None:
        return None
    start = node.static_ints("offsets")[dim]
    return dim, [range(start, start + y.sizes[dim])]


def _only_sliced_dim(x: TensorType, kept: Sequence[int]) -> int | None:
    """Return the dimension that is not kept whole, if there is just one and its size is a number."""
    sliced = labels.dims_except(x, *kept)
    return sliced[0] if len(sliced) == 1 and dims.is_static(labels.shape(x)[sliced[0]]) else None


def written_key(
    begin: Sequence[Any], end: Sequence[Any], strides: Sequence[Any], masks: Masks
) -> list[int | slice | EllipsisType | None]:
    """Return the numpy index that a StridedSlice stands for, as a user would write it."""
    require(len(begin) == len(end) == len(strides), "begin, end and strides must have the same length")
    key: list[int | slice | EllipsisType | None] = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        flags = {name for name, mask in masks.items() if mask >> position & 1}
        if "ellipsis_mask" in flags:
            key.append(...)
        elif "new_axis_mask" in flags:
            key.append(None)
        elif "shrink_axis_mask" in flags:
            key.append(start)
        else:
            require(step != 0, "a step cannot be 0")
            key.append(slice(None if "begin_mask" in flags else start, None if "end_mask" in flags else stop, step))
    require(key.count(...) <= 1, "an index may hold only one ...")
    return key


def slice_key(rank: int, begin: Sequence[Any], end: Sequence[Any], strides: Sequence[int], masks: Masks) -> Key:
    """Return the numpy index that a StridedSlice stands for, with an entry for every dimension."""
    key = written_key(begin, end, strides, masks)
    index_count = sum(isinstance(item, int | slice) for item in key)
    require(index_count <= rank, f"there are {index_count} indices for {rank} dimensions")
    full_key: Key = []
    for item in key if ... in key else [*key, ...]:
        if isinstance(item, EllipsisType):
            full_key += [_WHOLE] * (rank - index_count)
        else:
            full_key.append(item)
    return full_key


def key_of(node: Node, rank: int) -> Key | None:
    """Return the index of a StridedSlice or of its gradient into a tensor of this rank, if its bounds are known."""
    begin, end, strides = (node.input(port).type.ints for port in ("begin", "end", "strides"))
    if begin is None or end is None or strides is None:
        return None
    return slice_key(rank, begin, end, strides, node.attrs)


def _strided_slice_type(
    x: TensorType, begin: TensorType, end: TensorType, strides: TensorType, attrs: Masks
) -> TensorType:
    starts, stops = checks.static_elements("begin", begin), checks.static_elements("end", end)
    steps = checks.static_ints("strides", strides)
    if x.shape is None or starts is None or stops is None or steps is None:
        return x.with_shape(None)
    # A bound that is not yet a number goes through slice_key as text, and makes its dimension unknown.
    first_bounds = [_UNKNOWN_BOUND if start is None else start for start in starts]
    last_bounds = [_UNKNOWN_BOUND if stop is None else stop for stop in stops]
    for position, start in enumerate(first_bounds):
        if isinstance(start, str) and attrs["shrink_axis_mask"] >> position & 1:
            first_bounds[position] = 0  # A single index drops its dimension, whatever it turns out to be.
    sizes: list[dims.Dim] = []
    whole_sizes = iter(x.shape)
    for item in slice_key(len(x.shape), first_bounds, last_bounds, steps, attrs):
        if item is None:
            sizes.append(1)
        elif isinstance(item, slice):
            sizes.append(_sliced_size(next(whole_sizes), item))
        elif dims.is_static(whole := next(whole_sizes)):
            require(-int(whole) <= item < int(whole), f"index {item} is out of range for size {whole}")
    return x.with_shape(tuple(sizes))


def _sliced_size(whole: dims.Dim, item: slice) -> dims.Dim:
    if item in _KEEPS_SIZE:
        return whole
    if dims.is_static(whole) and not isinstance(item.start, str) and not isinstance(item.stop, str):
        return len(range(int(whole))[item])
    return dims.UNKNOWN


def sizes_if_long_enough(node: Node) -> dims.Shape:
    """Return the shape of a StridedSlice, if no named size is less than what a slice such as `1:-1` leaves out."""
    whole_sizes, sizes = labels.shape(node.input("x").type), list(labels.shape(node.type))
    key = key_of(node, len(whole_sizes)) or []
    items_by_input_dim = [(position, item) for position, item in enumerate(key) if item is not None]
    for (position, item), whole in zip(items_by_input_dim, whole_sizes, strict=False):
        if not (isinstance(item, slice) and isinstance(whole, str) and item.step == 1):
            continue
        start = item.start or 0
        reaches_end = item.stop is None or item.stop >= _STOP_FOR_THE_END
        if start >= 0 and (reaches_end or item.stop < 0):
            left_out = start if reaches_end else start - item.stop
            result_dim = sum(not isinstance(own, int) for own in key[:position])
            sizes[result_dim] = dims.from_element(dims.plus(whole, -left_out))
    return tuple(sizes)


@operator(_strided_slice_type, copies_input=True, same_in_fixed_point=True)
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
    """Gives what an index such as `x[1, 2:5, None, ..., ::-1]` does in numpy.

    Entry i of the index is begin[i]:end[i]:strides[i], unless bit i of a mask is set, as in TensorFlow.

    Args:
        begin_mask: The entry has no start.
        end_mask: The entry has no stop.
        ellipsis_mask: The entry is `...`.
        new_axis_mask: The entry is None.
        shrink_axis_mask: The entry is the single index begin[i].
    """
    return emit(StridedSlice, locals())


@StridedSlice.known_values
def _strided_slice_values(
    x: TensorType, begin: TensorType, end: TensorType, strides: TensorType, attrs: Masks
) -> Elements | None:
    if x.known is None or begin.ints is None or end.ints is None or strides.ints is None:
        return None
    match slice_key(len(labels.shape(x)), begin.ints, end.ints, strides.ints, attrs):
        case [slice() as part]:
            return x.known[part]
        case [int() as index]:
            return (x.known[index],)
    return None


@StridedSlice.gradient
def _strided_slice_gradient(
    dy: Tensor, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, attrs: Masks
) -> Gradients:
    return {"x": StridedSliceGrad(dy, begin, end, strides, shape_of(x), **attrs)}


def _dims_that_key_keeps(key: Key | None) -> dict[int, int]:
    """Map each dimension that an index takes whole to its place in the result."""
    kept = {}
    source_dim = result_dim = 0
    for item in key or ():
        if item == _WHOLE:
            kept[source_dim] = result_dim
        if item is not None:
            source_dim += 1
        if not isinstance(item, int):
            result_dim += 1
    return kept


@StridedSlice.sharding
def _strided_slice_sharding(node: Node, x: TensorType) -> Iterator[Label]:
    sizes = labels.shape(x)
    for source_dim, result_dim in _dims_that_key_keeps(key_of(node, len(sizes))).items():
        yield Label({"x": source_dim}, {0: result_dim}, sizes[source_dim])


@StridedSlice.slicing
def _strided_slice_slicing(node: Node, x: TensorType) -> Slicing | None:
    key = key_of(node, len(labels.shape(x)))
    dim = _only_sliced_dim(x, list(_dims_that_key_keeps(key)))
    if key is None or None in key or dim is None:
        return None
    positions, item = range(x.sizes[dim]), key[dim]
    if isinstance(item, int):
        return dim, [range(positions[item], positions[item] + 1)]
    assert item is not None
    return dim, [positions[item]]


def _strided_slice_grad_type(
    output_grad: TensorType, begin: TensorType, end: TensorType, strides: TensorType, shape: TensorType, attrs: Masks
) -> TensorType:
    result = output_grad.with_shape(checks.static_shape("shape", shape))
    checks.check_shape(_strided_slice_type(result, begin, end, strides, attrs).shape, output_grad=output_grad)
    return result


@operator(_strided_slice_grad_type, internal=True, same_in_fixed_point=True, linear_ports=linear_in("output_grad"))
def StridedSliceGrad(
    output_grad: Operand,
    begin: Static,
    end: Static,
    strides: Static,
    shape: Static,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """Gives zeros of this shape, with output_grad where the StridedSlice with the same bounds reads."""
    return emit(StridedSliceGrad, locals())


@StridedSliceGrad.decomposition
def _strided_slice_grad_decomposition(
    output_grad: Tensor, begin: Tensor, end: Tensor, strides: Tensor, shape: Tensor, attrs: Masks
) -> Tensor:
    zeros = ops.Fill(shape, scalar_like(output_grad, 0))
    places = ops.Reshape(StridedSlice(flat_positions(zeros), begin, end, strides, **attrs), [-1])
    flat = ops.ScatterElements(ops.Reshape(zeros, [-1]), places, ops.Reshape(output_grad, [-1]))
    return ops.Reshape(flat, shape)


@StridedSliceGrad.gradient
def _strided_slice_grad_gradient(dy: Tensor, begin: Tensor, end: Tensor, strides: Tensor, attrs: Masks) -> Gradients:
    return {"output_grad": StridedSlice(dy, begin, end, strides, **attrs)}


@StridedSliceGrad.sharding
def _strided_slice_grad_sharding(node: Node, y: TensorType) -> Iterator[Label]:
    sizes = labels.shape(y)
    if dims.UNKNOWN not in sizes:
        for whole_dim, sliced_dim in _dims_that_key_keeps(key_of(node, len(sizes))).items():
            yield Label({"output_grad": sliced_dim}, {0: whole_dim}, sizes[whole_dim])


@StridedSliceGrad.local_node
def _strided_slice_grad_part(part: NodePart) -> list[Tensor]:
    return part.add(shape=part.output_sizes())
