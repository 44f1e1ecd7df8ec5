"""Finding rotary positions, and slices that only undo a concatenation."""

from typing import NamedTuple

from graphsdk import ops
from graphsdk.ir import Graph, Value, dims, dtypes
from graphsdk.transforms.recognize.matching import Replacement, argument_of, in_either_order, producer


class _Part(NamedTuple):
    whole: Value
    dim: int
    positions: range


def _part_in(value: Value) -> _Part | None:
    """Return what the value is a slice of, if it is a fixed range of one dimension."""
    node = value.node
    rule = node.op.rules.slicing
    if rule is None or node.controls:
        return None
    whole = node.input("x")
    has_fixed_bounds = all(bound.type.ints is not None for bound in node.operands if bound != whole)
    if not has_fixed_bounds or not whole.type.shape or len(whole.type.shape) != len(value.type.shape or ()):
        return None
    slicing = rule(node.op.by_port([own and own.type for own in node.inputs]), node.attrs, y=node.type, node=node)
    return None if slicing is None else _Part(whole, slicing[0], slicing[1][value.index])


def _joined(value: Value) -> tuple[list[Value], int] | None:
    """Return the parts of a concatenation, and its dimension."""
    node = producer(value, ops.ConcatV2)
    axis = node.input("concat_dim").type.ints if node else None
    if node is None or axis is None or not value.type.shape:
        return None
    return node.input_list("x"), axis[0] % len(value.type.shape)


def find_rotary_positions(graph: Graph, value: Value) -> Replacement | None:
    """Match x * cosines + concat(-second half of x, first half of x) * sines."""
    for straight, crossed in in_either_order(value, ops.Add) if value.type.dtype in dtypes.FLOATS else ():
        for rotated, sines in in_either_order(crossed, ops.Mul):
            x = _with_halves_swapped(rotated)
            cosines = [other for own, other in in_either_order(straight, ops.Mul) if own == x]
            if x is not None and cosines and x.type == value.type and dims.UNKNOWN not in (x.type.shape or ()):
                return _rotation(x, cosines[0], sines)
    return None


def _rotation(x: Value, cosines: Value, sines: Value) -> Replacement:
    return lambda new: ops.RotaryMul(new(x), new(cosines), new(sines))


def _with_halves_swapped(value: Value) -> Value | None:
    """Return x, if the value is concat(-second half of x, first half of x) in the last dimension."""
    parts, dim = _joined(value) or ([], 0)
    negated = argument_of(parts[0], ops.Neg) if len(parts) == 2 else None
    second = _part_in(negated) if negated else None
    if second is None or dim != len(value.type.shape or ()) - 1:
        return None
    x, half = second.whole, len(second.positions)
    is_second_half = second == _Part(x, dim, range(half, 2 * half)) and x.type.sizes[dim] == 2 * half
    return x if is_second_half and _part_in(parts[1]) == _Part(x, dim, range(half)) else None


def find_part_of_concatenation(graph: Graph, value: Value) -> Replacement | None:
    """Match a slice that gives back one part of a concatenation. Writing into slices of a tensor leaves such pairs."""
    taken = _part_in(value)
    parts, dim = (taken and _joined(taken.whole)) or ([], 0)
    start = 0
    for part in parts:
        if taken is None or dim != taken.dim or part.type.shape is None or not dims.is_static(part.type.shape[dim]):
            return None
        stop = start + part.type.sizes[dim]
        if taken.positions == range(start, stop) and part.type == value.type:
            return _unchanged(part)
        start = stop
    return None


def _unchanged(value: Value) -> Replacement:
    return lambda new: new(value)
