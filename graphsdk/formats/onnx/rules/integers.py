"""Exact integer arithmetic in standard ONNX, which wraps around as the kernels do.

onnxruntime computes integer sums and powers through doubles, so its own lose digits and saturate.
"""

from collections.abc import Sequence

from graphsdk.formats.onnx.emitter import INT64_MAX, Emitter
from graphsdk.ir import Value, dtypes


def divide(emitter: Emitter, dividend: str, divisor: str) -> str:
    """Divide, rounding toward zero. The lowest integer over -1 would kill the process, so -1 negates instead."""
    is_minus_one = emitter.predicate("Equal", divisor, emitter.const(-1, divisor))
    safe_divisor = emitter.where(is_minus_one, emitter.const(1, divisor), divisor)
    return emitter.where(is_minus_one, emitter.op("Neg", dividend), emitter.op("Div", dividend, safe_divisor))


def power(emitter: Emitter, base: str, exponent: Value) -> str:
    """Square and multiply, with one step for each bit that the exponent may have."""
    bits = emitter.get(exponent, emitter.dtypes[base])
    one, two = emitter.const(1, base), emitter.const(2, base)
    result = one
    for _ in range(_bit_count(exponent)):
        is_set = emitter.cast(emitter.op("Mod", bits, two), dtypes.BOOL)
        bits = emitter.op("Div", bits, two)
        result = emitter.op("Mul", result, emitter.where(is_set, base, one))
        base = emitter.op("Mul", base, base)
    return result


def _bit_count(exponent: Value) -> int:
    if exponent.node.is_constant:
        return int(exponent.node.attrs["value"].read().max(initial=1)).bit_length()
    width = 8 * exponent.type.dtype.itemsize
    return width - 1 if exponent.type.dtype in dtypes.SIGNED else width


def sum_along(emitter: Emitter, x: str, axes: Sequence[int]) -> str:
    """Sum over axes, which stay with size 1. Each sum is the last of the running totals."""
    for axis in axes:
        # A leading zero gives an empty axis a last total too.
        slice_shape = emitter.concat(emitter.shape(x, end=axis), emitter.ints(1), emitter.shape(x, axis + 1))
        padded = emitter.op("Concat", emitter.full(0, x, slice_shape), x, axis=axis)
        running_totals = emitter.op("CumSum", padded, emitter.const(axis, dtypes.INT64))
        x = emitter.op("Slice", running_totals, emitter.ints(-1), emitter.ints(INT64_MAX), emitter.ints(axis))
    return x


def round_to_multiple(emitter: Emitter, x: str, unit: int) -> str:
    """Round to a multiple of `unit`, with ties to even."""
    x = emitter.cast(x, dtypes.INT64)
    step = emitter.const(unit, x)
    two = emitter.const(2, x)
    remainder = emitter.op("Mod", x, step)  # It is never negative.
    toward_zero = emitter.op("Div", x, step)
    was_rounded_up = emitter.predicate("Greater", emitter.op("Mul", toward_zero, step), x)
    floor = emitter.op("Sub", toward_zero, emitter.cast(was_rounded_up, dtypes.INT64))
    # An odd floor adds 1 to twice the remainder, which sends a tie up to the even neighbour.
    biased = emitter.op("Add", emitter.op("Mul", remainder, two), emitter.op("Mod", floor, two))
    goes_up = emitter.predicate("Greater", biased, step)
    return emitter.op("Mul", emitter.op("Add", floor, emitter.cast(goes_up, dtypes.INT64)), step)
