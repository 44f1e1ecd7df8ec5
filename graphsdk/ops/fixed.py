"""Operators that only `fixed_point` makes. They are not public, but graph files hold them.

A fixed value is int32, with `frac_bits` bits of fraction. A wide one has twice as many, and is int64 with a last
dimension of 2: high * 2^32 + low. Its halves are added each by itself, so sums of wide values are exact in any order.
"""

from typing import Any, Literal

from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ops import linalg, rules
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, emit_all, operator

Rounding = Literal["stochastic", "nearest"]
LARGEST = 2**31 - 1
FRAC_BITS = range(2, 31, 2)
COEFFICIENT_BITS = 30  # of a polynomial's fraction
# A polynomial's pieces share a span evenly: the sigmoid's is 0 to 16, and that of Rsqrt 1 to 4.
SIGMOID_SPAN = 16
# These report overflows, so they run in every run: nothing may fold them.
SATURATING = {"ToFixed", "Narrow", "FixedAdd", "FixedSub", "FixedMul", "FixedMatMul", "FixedRsqrt", "FixedAdam"}


def largest_frac_bits(magnitude: float) -> int | None:
    return next((bits for bits in range(30, 0, -2) if magnitude * 2**bits < 2**31 - 0.5), None)


def _check(attrs: Any, **operands: TensorType | None) -> None:
    rules.check_dtype(frozenset({dtypes.INT32}), **operands)
    require(attrs.get("frac_bits", 2) in FRAC_BITS, "frac_bits must be even, from 2 to 30")


def _wide(shape: dims.Shape | None) -> TensorType:
    return TensorType(dtypes.INT64, None if shape is None else (*shape, 2))


def _to_fixed(x: TensorType, **attrs: Any) -> TensorType:
    _check(attrs)
    return x.with_dtype(dtypes.INT32)


@operator(_to_fixed)
def ToFixed(x: Operand, *, frac_bits: int) -> Tensor:
    """round(x 2^frac_bits), ties to even."""
    return emit(ToFixed, locals())


def _from_fixed(x: TensorType, **attrs: Any) -> TensorType:
    _check(attrs, x=x)
    return x.with_dtype(dtypes.FP64)


@operator(_from_fixed)
def FromFixed(x: Operand, *, frac_bits: int) -> Tensor:
    """The same number as a double."""
    return emit(FromFixed, locals())


def _binary(x1: TensorType, x2: TensorType, **attrs: Any) -> TensorType:
    _check(attrs, x1=x1, x2=x2)
    return x1.with_shape(dims.broadcast(x1.shape, x2.shape))


@operator(_binary)
def FixedAdd(x1: Operand, x2: Operand, *, frac_bits: int) -> Tensor:
    return emit(FixedAdd, locals())


@operator(_binary)
def FixedSub(x1: Operand, x2: Operand, *, frac_bits: int) -> Tensor:
    return emit(FixedSub, locals())


@operator(_binary)
def FixedMul(x1: Operand, x2: Operand, *, frac_bits: int, rounding: Rounding) -> Tensor:
    return emit(FixedMul, locals())


@operator(lambda x1, x2: _wide(_binary(x1, x2).shape))
def WideMul(x1: Operand, x2: Operand) -> Tensor:
    return emit(WideMul, locals())


def _matmul(x1: TensorType, x2: TensorType, **attrs: Any) -> TensorType:
    _check(attrs, x1=x1, x2=x2)
    return x1.with_shape(linalg.product_shape(x1, x2, attrs))


@operator(_matmul)
def FixedMatMul(x1: Operand, x2: Operand, *, adj_x1: bool, adj_x2: bool, frac_bits: int, rounding: Rounding) -> Tensor:
    """BatchMatMul, accumulated exactly and rounded once."""
    return emit(FixedMatMul, locals())


@operator(lambda x1, x2, **attrs: _wide(_matmul(x1, x2, **attrs).shape))
def WideMatMul(x1: Operand, x2: Operand, *, adj_x1: bool, adj_x2: bool) -> Tensor:
    return emit(WideMatMul, locals())


@operator(lambda x, **attrs: _wide(_from_fixed(x, **attrs).shape))
def Widen(x: Operand, *, frac_bits: int) -> Tensor:
    return emit(Widen, locals())


def _narrow(x: TensorType, divisor: TensorType | None, **attrs: Any) -> TensorType:
    _check(attrs)
    rules.check_dtype(frozenset({dtypes.INT64}), x=x, divisor=divisor)
    require(x.shape is None or (x.shape and not dims.differ(x.shape[-1], 2)), "x's last dimension must be 2")
    shape = x.shape and x.shape[:-1]
    return TensorType(dtypes.INT32, shape if divisor is None else dims.broadcast(shape, divisor.shape))


@operator(_narrow)
def Narrow(x: Operand, divisor: Auxiliary | None, *, frac_bits: int, rounding: Rounding) -> Tensor:
    """A wide value, over a plain integer if one is given, rounded to a fixed one."""
    return emit(Narrow, locals())


def _function(x: TensorType, pieces: TensorType | None, **attrs: Any) -> TensorType:
    _check(attrs, x=x, pieces=pieces)
    require(pieces is None or 0 not in rules.shape_of("pieces", pieces, 2), "pieces cannot be empty")
    return x.with_shape(x.shape)


@operator(_function)
def FixedSigmoid(x: Operand, pieces: Auxiliary | None, *, frac_bits: int) -> Tensor:
    """A row of `pieces` is one polynomial on 0 to 1, its highest power first. With none, the result is a table's."""
    return emit(FixedSigmoid, locals())


@operator(_function)
def FixedTanh(x: Operand, pieces: Auxiliary | None, *, frac_bits: int) -> Tensor:
    """2 sigmoid(2 x) - 1, with the sigmoid's pieces."""
    return emit(FixedTanh, locals())


@operator(_function)
def FixedRsqrt(x: Operand, pieces: Auxiliary | None, *, frac_bits: int) -> Tensor:
    """x is scaled by a power of 4 into the span of the pieces."""
    return emit(FixedRsqrt, locals())


def _adam(var: TensorType, m: TensorType, v: TensorType, grad: TensorType, settings: TensorType, **attrs: Any) -> Any:
    _check(attrs, var=var, m=m, v=v, grad=grad, settings=settings)
    rules.check_shape(var.shape, m=m, v=v, grad=grad)
    rules.check_shape((7 if attrs["is_adam_w"] else 6,), settings=settings)
    return [var.with_shape(var.shape)] * 3


@operator(_adam)
def FixedAdam(
    var: Operand,
    m: Operand,
    v: Operand,
    grad: Operand,
    settings: Operand,
    *,
    is_adam_w: bool,
    use_nesterov: bool,
    frac_bits: int,
    rounding: Rounding,
) -> list[Tensor]:
    """The next var, m and v. `settings` holds the scalar inputs of ApplyAdam or ApplyAdamW, in their order."""
    return emit_all(FixedAdam, locals())
