"""Gradients of operators that move elements: they move them back."""

from typing import Any

from graphsdk import ops
from graphsdk.builder.call import Call, ints_known, shape_known
from graphsdk.ir import dims, dtypes
from graphsdk.ops.backward import StridedSliceGrad
from graphsdk.ops.elementwise import as_dtype
from graphsdk.ops.shape import count_up_to, positions_in, shape_of, size_of
from graphsdk.transforms.grad.rules import Gradients, Tensor, filled_like, or_zeros, rule, sum_all


@rule("Reshape", "Squeeze", "Unsqueeze")
def _reshape(call: Call, dy: Tensor) -> Gradients:
    return [ops.Reshape(dy, shape_of(call.inputs[0]))]


@rule("Fill")
def _fill(call: Call, dy: Tensor) -> Gradients:
    return [None, ops.Reshape(sum_all(dy), shape_of(call.inputs[1]))]


@rule("Transpose")
def _transpose(call: Call, dy: Tensor) -> Gradients:
    perm = ints_known(call.inputs[1])
    return [ops.Transpose(dy, sorted(range(len(perm)), key=lambda at: perm[at] % len(perm)))]


@rule("ConcatV2")
def _concat(call: Call, dy: Tensor) -> Gradients:
    *parts, dim = call.inputs
    sizes = [size_of(part, ints_known(dim)[0]) for part in parts]
    return ops.SplitV(dy, sizes, dim, len(parts), num_split=len(parts))


@rule("Split")
def _split(call: Call, *dys: Tensor | None) -> Gradients:
    return [None, ops.ConcatV2(or_zeros(call, dys), call.inputs[0])]


@rule("SplitV")
def _split_v(call: Call, *dys: Tensor | None) -> Gradients:
    return [ops.ConcatV2(or_zeros(call, dys), call.inputs[2])]


def _placed(dy: Tensor, offsets: Tensor, x: Tensor) -> Tensor:
    """Zeros like x, with dy from these offsets on."""
    if (starts := offsets._value.type.ints) is not None and x.shape is not None and dy.shape is not None:
        whole = [start == 0 and a == b != dims.UNKNOWN for start, a, b in zip(starts, x.shape, dy.shape, strict=True)]
        ends = [0 if is_whole else size_of(dy, at) + starts[at] for at, is_whole in enumerate(whole)]
        mask = sum(is_whole << at for at, is_whole in enumerate(whole))  # Sharding can cut these dimensions.
        return StridedSliceGrad(dy, starts, ends, [1] * len(starts), shape_of(x), begin_mask=mask, end_mask=mask)
    begin = ops.Reshape(as_dtype(offsets, dtypes.INT64), [-1])
    count = size_of(begin, 0)
    steps = [1] * count if isinstance(count, int) else filled_like(begin, 1)
    return StridedSliceGrad(dy, begin, begin + shape_of(dy), steps, shape_of(x))


@rule("Slice")
def _slice(call: Call, dy: Tensor) -> Gradients:
    return [_placed(dy, call.inputs[1], call.inputs[0])]


@rule("StridedSlice")
def _strided_slice(call: Call, dy: Tensor) -> Gradients:
    x, begin, end, strides = call.inputs
    return [StridedSliceGrad(dy, begin, end, strides, shape_of(x), **call.attrs)]


@rule("StridedSliceGrad")
def _strided_slice_grad(call: Call, dy: Tensor) -> Gradients:
    return [ops.StridedSlice(dy, *call.inputs[1:4], **call.attrs)]


@rule("GatherV2")
def _gather(call: Call, dy: Tensor) -> Gradients:
    x, indices, (axis,) = *call.inputs[:2], ints_known(call.inputs[2])
    size = size_of(x, axis)
    if call.attrs["negative_index_support"]:
        indices = ops.SelectV2(indices < 0, indices + size, indices)
    if axis == 0:
        return [ops.UnsortedSegmentSum(dy, indices, size)]
    rank, picks = len(shape_known(x)), len(shape_known(indices))
    axis, batch = axis % rank, call.attrs["batch_dims"] + picks * (call.attrs["batch_dims"] < 0)
    if batch:  # Each element of dy learns its index, along one flat axis.
        flat = ops.Reshape(dy, [-1], axis=axis, num_axes=picks - batch)
        ones = [*range(batch, axis), *range(axis + 1, rank)]
        index = ops.BroadcastTo(ops.Unsqueeze(ops.Reshape(indices, [-1], axis=batch), axes=ones), shape_of(flat))
        return [ops.ScatterElements(filled_like(x, 0), index, flat, axis=axis, reduction="add")]
    rows = ops.Transpose(dy, [*range(axis, axis + picks), *range(axis), *range(axis + picks, rank + picks - 1)])
    return [
        ops.Transpose(ops.UnsortedSegmentSum(rows, indices, size), [*range(1, axis + 1), 0, *range(axis + 1, rank)])
    ]


@rule("UnsortedSegmentSum")
def _segment_sum(call: Call, dy: Tensor) -> Gradients:
    return [ops.GatherV2(dy, call.inputs[1], 0)]


@rule("GatherElements", "TopKV2")
def _gather_elements(call: Call, dy: Tensor, _: None = None) -> Gradients:
    index = call.outputs[1] if call.node.op.name == "TopKV2" else call.inputs[1]
    return [ops.ScatterElements(filled_like(call.inputs[0], 0), index, dy, axis=call.attrs["dim"], reduction="add")]


@rule("ScatterElements")
def _scatter_elements(call: Call, dy: Tensor) -> Gradients:
    (data, indices, all_updates), reduction = call.inputs, call.attrs["reduction"]
    is_whole = indices.shape == all_updates.shape and dims.UNKNOWN not in (indices.shape or (dims.UNKNOWN,))
    origin = ops.Shape(indices) * 0
    updates = all_updates if is_whole else ops.Slice(all_updates, origin, shape_of(indices))

    def scatter(base: Tensor, values: Tensor, how: Any = reduction) -> Tensor:
        return call.again(base, indices, values, reduction=how)[0]

    def gather(x: Tensor) -> Tensor:
        return ops.GatherElements(x, indices, dim=call.attrs["axis"])

    if reduction == "add":
        ddata, dupdates = dy, gather(dy)
    elif reduction == "none":  # Of several updates to one place, only one counts.
        numbers = positions_in(indices)
        has_won = ops.Equal(gather(scatter(positions_in(data), numbers)), numbers)
        ddata, dupdates = scatter(dy, filled_like(updates, 0)), ops.SelectV2(has_won, gather(dy), 0)
    else:  # The product of the others cannot come from dividing by a zero.
        is_zero = ops.Equal(updates, 0)
        zeros, nonzero = as_dtype(is_zero, dy.data_type), ops.SelectV2(is_zero, 1, updates)
        vanishing = ops.SelectV2(is_zero, updates, 0)  # It is 0, but a second derivative needs its slope.
        count, other = (gather(scatter(filled_like(data, 0), x, "add")) - x for x in (zeros, vanishing))
        of_zeros = ops.SelectV2(count < 1, 1, ops.SelectV2(count < 2, other, 0))
        ddata, dupdates = scatter(dy, updates), gather(dy * scatter(data, nonzero)) / nonzero * of_zeros
    return [ddata, None, dupdates if is_whole else _placed(dupdates, origin, all_updates)]


@rule("Scatter")
def _scatter(call: Call, dy: Tensor) -> Gradients:
    (var, indices, updates), axis = call.inputs, call.attrs["axis"]
    starts = ops.BroadcastTo(ops.Reshape(indices, [-1, 1]), [size_of(var, 0), 1])
    written = ops.GatherV2(dy, starts + count_up_to(dy, size_of(updates, axis)), axis, batch_dims=1)
    return [call.again(dy, indices, filled_like(updates, 0))[0], None, written]
