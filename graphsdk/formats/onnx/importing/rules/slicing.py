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
    for_each_dimension,
    from_front,
    is_empty,
    is_number,
    is_same,
    rank,
    size_tensor,
    vector_of,
)
from graphsdk.ir import dims
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import size_of

_THE_END = 2**31 - 1  # Exporters write the largest int32 or int64 for the end of a dimension.
_LARGEST_BOUND = 2**62


@import_rule("Slice")
def _slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None, *, call: OnnxCall
) -> Tensor:
    first, last = elements_of(starts), elements_of(ends)
    strides = [1] * len(first) if steps is None else elements_of(steps)
    require(len(first) == len(last) == len(strides), "starts, ends and steps must have the same length")
    listed = range(len(first)) if axes is None else type_of(axes).ints
    if listed is None:
        begin = for_each_dimension(x, first, axes, [0] * rank(x))
        end = for_each_dimension(x, last, axes, [_LARGEST_BOUND] * rank(x))
        step = for_each_dimension(x, strides, axes, [1] * rank(x))
        listed, first, last, strides = range(rank(x)), begin, end, step
    require(len(listed) == len(first), "axes must have the length of starts")
    for axis, start, stop, stride in zip(listed, first, last, strides, strict=True):
        x = _slice_along(x, axis, start, stop, stride, call)
    return x


def _slice_along(x: Tensor, axis: int, start: Size, stop: Size, step: Size, call: OnnxCall) -> Tensor:
    if axis < 0 or x.shape is not None:
        axis = from_front(axis, x)
    size = dims.UNKNOWN if x.shape is None else x.shape[axis]
    reaches_end = is_same(stop, size) if size != dims.UNKNOWN else False
    reaches_end |= isinstance(stop, int) and stop >= (int(size) if dims.is_static(size) else _THE_END)
    if is_number(step, 1):
        if is_number(start, 0) and reaches_end:
            return x
        block = _block_of_named_size(x, axis, start, size if reaches_end else stop, call)
        if block is not None:
            return block
    elif not (isinstance(step, int) and step > 0) and not (isinstance(start, int) and start >= -1):
        # Going backward from before the first element, ONNX takes that element, and Python takes none.
        if isinstance(start, int) and dims.is_static(size):
            start = max(start, -int(size))
        else:
            start = ops.Maximum(size_tensor(x, start), -size_of(x, axis))
    elif is_number(step, -1) and is_number(start, -1) and isinstance(stop, int) and stop <= -_THE_END:
        return x[along(axis, slice(None, None, -1))]
    if isinstance(start, str) or isinstance(stop, str):
        start, stop = size_tensor(x, start), size_tensor(x, stop)
    if isinstance(stop, int):
        stop = max(-_LARGEST_BOUND, min(stop, _LARGEST_BOUND))
    return x[along(axis, slice(start, None if reaches_end and is_number(step, 1) else stop, step))]


def _block_of_named_size(x: Tensor, axis: int, start: Size, stop: Size, call: OnnxCall) -> Tensor | None:
    """Return x[start:stop] along the axis with a named size in its type, or None if that cannot be done."""
    if x.shape is None or isinstance(start, Tensor) or isinstance(stop, Tensor):
        return None
    size = x.shape[axis]
    if all(isinstance(own, int) for own in (start, stop)) and dims.is_static(size):
        return None
    if size != dims.UNKNOWN:
        # A bound that is sure to be negative counts from the end.
        start, stop = (dims.plus(own, size) if elements.is_less(own, 0) else own for own in (start, stop))
    elif stop == dims.UNKNOWN:
        return None
    length = elements.minus(stop, start)
    if length is None or not elements.is_at_most(0, start) or not elements.is_at_most(0, length):
        return None
    fits = stop == 0 or (size != dims.UNKNOWN and elements.is_at_most(stop, size))
    if not fits and not (isinstance(length, str) and call.slice_bounds.may_assume(call.outputs[0])):
        return None
    offsets = [start if dim == axis else 0 for dim in range(rank(x))]
    lengths = [length if dim == axis else -1 for dim in range(rank(x))]
    block = ops.Slice(x, vector_of(x, offsets), vector_of(x, lengths))
    if not fits:
        call.slice_bounds.assume(call.outputs[0], block, length)
    return block


@import_rule("Split")
def _split(
    x: Tensor, split: Tensor | None = None, *, axis: int, num_outputs: int | None = None, call: OnnxCall
) -> list[Tensor]:
    count = len(call.outputs)
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but it has {count} outputs")
    if split is not None and not is_empty(split):
        return ops.SplitV(x, split, axis, count, num_split=count)
    size = dims.UNKNOWN if x.shape is None else x.shape[from_front(axis, x)]
    divides = dims.is_static(size) and int(size) % count == 0
    if num_outputs is None or divides or (isinstance(size, str) and dims.quotient(size, count) is not None):
        return ops.Split(axis, x, count, num_split=count)
    longest = (size_of(x, axis) + (count - 1)) / count if not dims.is_static(size) else -(-int(size) // count)
    return ops.SplitV(x, [*[longest] * (count - 1), -1], axis, count, num_split=count)
