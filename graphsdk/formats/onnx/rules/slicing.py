"""Slices in standard ONNX."""

from typing import NamedTuple

from graphsdk import ops
from graphsdk.formats.onnx.emitter import INT64_MAX, Emitter, Unsupported, constant_ints, onnx_rule, shape_of
from graphsdk.ir import Node, dims, dtypes
from graphsdk.ops.slicing import slice_key


class _Bounds(NamedTuple):
    """What ONNX's Slice takes of one axis. The fields are in the order of that operator's inputs."""

    start: int
    stop: int
    axis: int
    step: int


@onnx_rule(ops.Slice)
def _slice(emitter: Emitter, node: Node) -> str:
    starts = emitter.int_vector(node.input("offsets"))
    sizes = emitter.int_vector(node.input("size"))
    reaches_end = emitter.predicate("Equal", sizes, emitter.ints(-1))
    stops = emitter.where(reaches_end, emitter.ints(INT64_MAX), emitter.op("Add", starts, sizes))
    return emitter.op("Slice", emitter.get(node.input("x")), starts, stops)


@onnx_rule(ops.StridedSlice)
def _strided_slice(emitter: Emitter, node: Node) -> str:
    x = emitter.get(node.input("x"))
    steps = constant_ints(node.input("strides"))
    has_constant_bounds = node.input("begin").type.ints is not None and node.input("end").type.ints is not None
    keeps_axes = not any(node.attrs[mask] for mask in ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask"))
    if not has_constant_bounds and keeps_axes and min(steps) > 0:
        return _slice_by_computed_bounds(emitter, node, x, steps)
    return _slice_by_constant_bounds(emitter, node, x, steps)


def _slice_by_computed_bounds(emitter: Emitter, node: Node, x: str, steps: tuple[int, ...]) -> str:
    """Take a forward slice of each leading axis, with bounds that only a run tells."""
    axes = range(len(steps))

    def unless_masked(mask: str, if_masked: str, given: str) -> str:
        is_masked = emitter.const([node.attrs[mask] >> axis & 1 for axis in axes], dtypes.BOOL)
        return emitter.where(is_masked, if_masked, given)

    first, begin = emitter.ints(0), emitter.int_vector(node.input("begin"))
    last, end = emitter.ints(INT64_MAX), emitter.int_vector(node.input("end"))
    starts = unless_masked("begin_mask", first, begin)
    stops = unless_masked("end_mask", last, end)
    return emitter.op("Slice", x, starts, stops, emitter.ints(*axes), emitter.ints(*steps))


def _slice_by_constant_bounds(emitter: Emitter, node: Node, x: str, steps: tuple[int, ...]) -> str:
    """Slice, then drop the axes that an integer indexes, and then insert the new ones."""
    shape = shape_of(node.input("x"))
    begin, end = constant_ints(node.input("begin")), constant_ints(node.input("end"))
    key = slice_key(len(shape), begin, end, steps, node.attrs)  # It is as in numpy, where None is a new axis.
    by_input_axis = [item for item in key if item is not None]
    by_output_axis = [item for item in key if not isinstance(item, int)]

    bounds = [
        _bounds_of(item, axis, shape[axis]) for axis, item in enumerate(by_input_axis) if item != slice(None, None, 1)
    ]
    if bounds:
        x = emitter.op("Slice", x, *(emitter.ints(*field) for field in zip(*bounds, strict=True)))
    if dropped_axes := [axis for axis, item in enumerate(by_input_axis) if isinstance(item, int)]:
        x = emitter.op("Squeeze", x, emitter.ints(*dropped_axes))
    if new_axes := [axis for axis, item in enumerate(by_output_axis) if item is None]:
        x = emitter.op("Unsqueeze", x, emitter.ints(*new_axes))
    return x


def _bounds_of(item: int | slice, axis: int, size: dims.Dim) -> _Bounds:
    """Return the bounds that take from an axis what this index takes in numpy."""
    if isinstance(item, int):
        return _Bounds(item, INT64_MAX if item == -1 else item + 1, axis, step=1)
    if item.step > 0:
        return _Bounds(item.start or 0, INT64_MAX if item.stop is None else item.stop, axis, item.step)

    # If a backward slice starts before the first element, numpy gives nothing, but ONNX starts at that element.
    start = -1 if item.start is None else item.start
    if dims.is_static(size):
        if not range(int(size))[item]:
            return _Bounds(0, 0, axis, step=1)
    elif start < -1:
        raise Unsupported("a backward slice from a negative start needs a fixed size")
    return _Bounds(start, -INT64_MAX if item.stop is None else item.stop, axis, item.step)
