"""Operators that take blocks of a tensor."""

from graphsdk import ops
from graphsdk.builder import type_of
from graphsdk.errors import require
from graphsdk.formats.onnx.importing import elements
from graphsdk.formats.onnx.importing.registry import OnnxCall, import_rule
from graphsdk.formats.onnx.importing.rules.common import (
    Size,
    along,
    elements_of,
    from_front,
    is_empty,
    is_number,
    is_same,
    length_of,
    rank,
    scattered_over_dims,
    size_tensor,
    vector_of,
)
from graphsdk.ir import dims
from graphsdk.ir.types import MAX_RANK
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import count_up_to, size_of

_THE_END = 2**31 - 1  # Exporters write the largest int32 or int64 for the end of a dimension.
_LARGEST_BOUND = 2**62


@import_rule("Slice")
def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None, *, call: OnnxCall
) -> Tensor:
    length = length_of(starts)
    listed = None if axes is None else type_of(axes).ints
    if axes is None and length is not None:
        listed = tuple(range(length))
    if listed is None or length is None:  # Only the run tells which dimensions are sliced, so each one gets bounds.
        listed = tuple(range(rank(x)))
        axes = count_up_to(x, size_of(starts, 0)) if axes is None else axes
        starts, ends = scattered_over_dims(x, starts, axes, 0), scattered_over_dims(x, ends, axes, _LARGEST_BOUND)
        steps = None if steps is None else scattered_over_dims(x, steps, axes, 1)
    first, last = elements_of(starts), elements_of(ends, len(listed))
    strides = [1] * len(first) if steps is None else elements_of(steps, len(listed))
    require(len(listed) == len(first) == len(last) == len(strides), "starts, ends, axes and steps must have one length")
    for axis, start, stop, stride in zip(listed, first, last, strides, strict=True):
        x = _slice_along(x, axis, start, stop, stride, call)
    return x


def _slice_along(x: Tensor, axis: int, start: Size, stop: Size, step: Size, call: OnnxCall) -> Tensor:
    if axis < 0 or x.shape is not None:
        axis = from_front(axis, x)
    require(axis < MAX_RANK, f"axis {axis} is out of range")
    size = dims.UNKNOWN if x.shape is None else x.shape[axis]
    goes_forward = isinstance(step, int) and step > 0
    is_open_ended = goes_forward and _is_at_the_end(stop, size)
    if is_number(step, 1):
        if is_number(start, 0) and is_open_ended:
            return x
        block = _block_of_named_size(x, axis, start, None if is_open_ended else stop, call)
        if block is not None:
            return block
    if is_number(step, -1) and is_number(start, -1) and isinstance(stop, int) and stop <= -_THE_END:
        return x[along(axis, slice(None, None, -1))]  # In this form, the type keeps a named size.
    if not goes_forward:
        start = _not_before_the_first(start, x, axis)
    return x[along(axis, slice(_as_bound(start, x), None if is_open_ended else _as_bound(stop, x), _as_bound(step, x)))]


def _is_at_the_end(bound: Size, size: dims.Dim) -> bool:
    if isinstance(bound, int):
        return bound >= (int(size) if dims.is_static(size) else _THE_END)
    return is_same(bound, size)


def _not_before_the_first(start: Size, x: Tensor, axis: int) -> Size:
    """Going backward from before the first element, ONNX takes that element, and Python takes none."""
    if isinstance(start, int) and start >= -1:
        return start
    size = size_of(x, axis)
    if isinstance(start, int) and isinstance(size, int):
        return max(start, -size)
    return ops.Maximum(size_tensor(x, start), -size)


def _as_bound(bound: Size, beside: Tensor) -> int | Tensor:
    if isinstance(bound, int):
        return max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND))
    return size_tensor(beside, bound)


def _block_of_named_size(x: Tensor, axis: int, start: Size, stop: Size | None, call: OnnxCall) -> Tensor | None:
    """Return x[start:stop] along the axis with its size in its type, where StridedSlice would leave that unknown.

    The result is None if StridedSlice does as well, or if it is not sure where the bounds lie.
    """
    if x.shape is None or isinstance(start, Tensor) or isinstance(stop, Tensor):
        return None
    size = dims.to_element(x.shape[axis])
    first = _from_the_start(start, size)
    last = size if stop is None else _from_the_start(stop, size)
    if first is None or last is None or all(isinstance(own, int) for own in (first, last, size)):
        return None
    length = elements.minus(last, first)
    if length is None or not elements.is_at_most(0, first) or not elements.is_at_most(0, length):
        return None
    fits = last == 0 or (size is not None and elements.is_at_most(last, size))
    # A size of 1 broadcasts to any other, so a slice of it works however short it is cut.
    may_assume = isinstance(length, str) and size != 1 and call.slice_bounds.may_assume(call.outputs[0])
    if not fits and not may_assume:
        return None
    offsets = [first if dim == axis else 0 for dim in range(rank(x))]
    lengths = [length if dim == axis else -1 for dim in range(rank(x))]
    block = ops.Slice(x, vector_of(x, offsets), vector_of(x, lengths))
    if not fits:
        call.slice_bounds.assume(call.outputs[0], block, length)
    return block


def _from_the_start(bound: dims.Dim, size: dims.Dim | None) -> dims.Dim | None:
    """A bound that is sure to be negative counts from the end."""
    return dims.plus(bound, size) if elements.is_less(bound, 0) else bound


@import_rule("Split")
def _split(
    x: Tensor, split: Tensor | None = None, *, axis: int, num_outputs: int | None = None, call: OnnxCall
) -> list[Tensor]:
    """With `num_outputs`, the last part may be shorter than the others."""
    count = len(call.outputs)
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but it has {count} outputs")
    if split is not None and not is_empty(split):
        return ops.SplitV(x, split, axis, count, num_split=count)
    size = None if x.shape is None else dims.to_element(x.shape[from_front(axis, x)])
    divides = size is not None and dims.times(dims.quotient(size, count), count) == size
    if num_outputs is None or divides:
        return ops.Split(axis, x, count, num_split=count)
    rounded_up = size_of(x, axis) + (count - 1)
    longest = rounded_up // count if isinstance(rounded_up, int) else rounded_up / count
    return ops.SplitV(x, [*[longest] * (count - 1), -1], axis, count, num_split=count)
