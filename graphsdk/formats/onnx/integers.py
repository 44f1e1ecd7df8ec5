"""Exact integer arithmetic in standard ONNX, which wraps around as the kernels do.

onnxruntime computes integer sums and powers through doubles, so they lose digits and saturate.
"""

from collections.abc import Sequence

from graphsdk.formats.onnx.emitter import INT64_MAX, Emitter
from graphsdk.ir import Value, dtypes


def quotient(e: Emitter, dividend: str, divisor: str) -> str:
    """Divide, rounding toward zero. The lowest integer over -1 would kill the process, so -1 negates instead."""
    is_minus_one = e.test("Equal", divisor, e.const(-1, divisor))
    safe_divisor = e.where(is_minus_one, e.const(1, divisor), divisor)
    return e.where(is_minus_one, e.op("Neg", dividend), e.op("Div", dividend, safe_divisor))


def power(e: Emitter, base: str, exponent: Value) -> str:
    """Square and multiply, with one step for each bit that the exponent may have."""
    if exponent.node.is_constant:
        bit_count = int(exponent.node.attrs["value"].read().max(initial=1)).bit_length()
    else:
        bit_count = 8 * exponent.type.dtype.itemsize - (exponent.type.dtype in dtypes.SIGNED)
    bits = e.get(exponent, e.dtypes[base])
    result = one = e.const(1, base)
    for bit in range(bit_count):
        is_set = e.cast(e.op("BitwiseAnd", bits, e.const(1 << bit, bits)), dtypes.BOOL)
        result = e.op("Mul", result, e.where(is_set, base, one))
        base = e.op("Mul", base, base)
    return result


def total(e: Emitter, x: str, axes: Sequence[int]) -> str:
    """Sum over axes, which stay with size 1, as the last of the running totals."""
    for axis in axes:
        # A leading zero gives an empty axis a last total too.
        one_slice = e.op("Concat", e.shape(x, end=axis), e.ints(1), e.shape(x, axis + 1), axis=0)
        padded = e.op("Concat", e.filled(0, x, one_slice), x, axis=axis)
        running_totals = e.op("CumSum", padded, e.const(axis, dtypes.INT64))
        x = e.op("Slice", running_totals, e.ints(-1), e.ints(INT64_MAX), e.ints(axis))
    return x


def rounded(e: Emitter, x: str, unit: int) -> str:
    """Round to a multiple of `unit`, with ties to even."""
    x = e.cast(x, dtypes.INT64)
    step, two = e.const(unit, x), e.const(2, x)
    rest = e.op("Mod", x, step)  # It is never negative.
    toward_zero = e.op("Div", x, step)
    was_rounded_up = e.test("Greater", e.op("Mul", toward_zero, step), x)
    floor = e.op("Sub", toward_zero, e.cast(was_rounded_up, dtypes.INT64))
    goes_up = e.test("Greater", e.op("Add", e.op("Mul", rest, two), e.op("Mod", floor, two)), step)
    return e.op("Mul", e.op("Add", floor, e.cast(goes_up, dtypes.INT64)), step)
