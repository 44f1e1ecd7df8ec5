"""The operators that `fixed_point` adds. They are not public, but graph files hold them.

A fixed value is int32, with `frac_bits` bits of fraction. A wide value has twice as many, and is int64 with a last
dimension of 2, which stands for high * 2^32 + low. Its two halves are added separately, so sums of wide values are
exact in any order.
"""

from collections.abc import Mapping
from typing import Any, Literal

from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ops import linalg
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, emit_all, operator
from graphsdk.ops.optimizers import ADAM_SCALARS, ADAM_W_SCALARS
from graphsdk.ops.rules import checks

Rounding = Literal["stochastic", "nearest"]

LARGEST = 2**31 - 1
FRAC_BITS = range(2, 31, 2)

_INT32 = frozenset({dtypes.INT32})
_EXACT: Mapping[str, Any] = {"internal": True, "no_gradient": "take gradients before fixed_point"}
_SATURATING: Mapping[str, Any] = {**_EXACT, "saturates": True}


def largest_frac_bits(magnitude: float) -> int | None:
    """Return the most bits of fraction with which a value of this magnitude fits, or None if it never does."""
    return next((bits for bits in reversed(FRAC_BITS) if magnitude * 2**bits < LARGEST + 0.5), None)


def _check_frac_bits(frac_bits: int) -> None:
    require(frac_bits in FRAC_BITS, "frac_bits must be even, from 2 to 30")


def _wide_type(shape: dims.Shape | None) -> TensorType:
    return TensorType(dtypes.INT64, None if shape is None else (*shape, 2))


def _to_fixed_type(x: TensorType, frac_bits: int) -> TensorType:
    _check_frac_bits(frac_bits)
    return x.with_dtype(dtypes.INT32)


@operator(_to_fixed_type, **_SATURATING)
def ToFixed(x: Operand, *, frac_bits: int) -> Tensor:
    """Computes round(x 2^frac_bits), with ties to even."""
    return emit(ToFixed, locals())


def _unary_type(x: TensorType, frac_bits: int) -> TensorType:
    checks.check_dtype(_INT32, x=x)
    _check_frac_bits(frac_bits)
    return x


@operator(lambda x, frac_bits: _unary_type(x, frac_bits).with_dtype(dtypes.FP64), **_EXACT)
def FromFixed(x: Operand, *, frac_bits: int) -> Tensor:
    """Gives the same number as a double."""
    return emit(FromFixed, locals())


def _broadcast_shape(x1: TensorType, x2: TensorType) -> dims.Shape | None:
    checks.check_dtype(_INT32, x1=x1, x2=x2)
    return dims.broadcast(x1.shape, x2.shape)


def _binary_type(x1: TensorType, x2: TensorType, frac_bits: int) -> TensorType:
    _check_frac_bits(frac_bits)
    return x1.with_shape(_broadcast_shape(x1, x2))


@operator(_binary_type, **_SATURATING)
def FixedAdd(x1: Operand, x2: Operand, *, frac_bits: int) -> Tensor:
    """Computes x1 + x2."""
    return emit(FixedAdd, locals())


@operator(_binary_type, **_SATURATING)
def FixedSub(x1: Operand, x2: Operand, *, frac_bits: int) -> Tensor:
    """Computes x1 - x2."""
    return emit(FixedSub, locals())


@operator(_binary_type, **_SATURATING)
def FixedMul(x1: Operand, x2: Operand, *, frac_bits: int, rounding: Rounding) -> Tensor:
    """Computes x1 * x2, rounded."""
    return emit(FixedMul, locals())


@operator(lambda x1, x2: _wide_type(_broadcast_shape(x1, x2)), **_EXACT)
def WideMul(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 * x2 exactly, as a wide value."""
    return emit(WideMul, locals())


def _product_shape(x1: TensorType, x2: TensorType, adj_x1: bool, adj_x2: bool) -> dims.Shape | None:
    checks.check_dtype(_INT32, x1=x1, x2=x2)
    return linalg.product_shape(x1, x2, adj_x1, adj_x2)


def _matmul_type(x1: TensorType, x2: TensorType, adj_x1: bool, adj_x2: bool, frac_bits: int) -> TensorType:
    _check_frac_bits(frac_bits)
    return x1.with_shape(_product_shape(x1, x2, adj_x1, adj_x2))


@operator(_matmul_type, transpose_flags=linalg.ADJOINT_FLAGS, **_SATURATING)
def FixedMatMul(x1: Operand, x2: Operand, *, adj_x1: bool, adj_x2: bool, frac_bits: int, rounding: Rounding) -> Tensor:
    """Computes a BatchMatMul, which is accumulated exactly and rounded once."""
    return emit(FixedMatMul, locals())


def _wide_matmul_type(x1: TensorType, x2: TensorType, adj_x1: bool, adj_x2: bool) -> TensorType:
    return _wide_type(_product_shape(x1, x2, adj_x1, adj_x2))


@operator(_wide_matmul_type, transpose_flags=linalg.ADJOINT_FLAGS, **_EXACT)
def WideMatMul(x1: Operand, x2: Operand, *, adj_x1: bool, adj_x2: bool) -> Tensor:
    """Computes a BatchMatMul exactly, as a wide value."""
    return emit(WideMatMul, locals())


@operator(lambda x, frac_bits: _wide_type(_unary_type(x, frac_bits).shape), **_EXACT)
def Widen(x: Operand, *, frac_bits: int) -> Tensor:
    """Gives the same number as a wide value."""
    return emit(Widen, locals())


def _narrow_type(x: TensorType, divisor: TensorType | None, frac_bits: int) -> TensorType:
    _check_frac_bits(frac_bits)
    checks.check_dtype(frozenset({dtypes.INT64}), x=x, divisor=divisor)
    require(x.shape is None or (x.shape and not dims.differ(x.shape[-1], 2)), "x's last dimension must be 2")
    shape = x.shape and x.shape[:-1]
    return TensorType(dtypes.INT32, shape if divisor is None else dims.broadcast(shape, divisor.shape))


@operator(_narrow_type, **_SATURATING)
def Narrow(x: Operand, divisor: Auxiliary | None, *, frac_bits: int, rounding: Rounding) -> Tensor:
    """Rounds a wide value to a fixed one, after dividing it by a plain integer if one is given."""
    return emit(Narrow, locals())


def _piecewise_type(x: TensorType, pieces: TensorType | None, frac_bits: int) -> TensorType:
    checks.check_dtype(_INT32, pieces=pieces)
    require(pieces is None or 0 not in checks.shape_with_rank("pieces", pieces, 2), "pieces cannot be empty")
    return _unary_type(x, frac_bits)


@operator(_piecewise_type, **_EXACT)
def FixedSigmoid(x: Operand, pieces: Auxiliary | None, *, frac_bits: int) -> Tensor:
    """Computes the sigmoid.

    A row of `pieces` is one polynomial on 0 to 1, with its highest power first. Without pieces, the result is what a
    full table would give.
    """
    return emit(FixedSigmoid, locals())


@operator(_piecewise_type, **_EXACT)
def FixedTanh(x: Operand, pieces: Auxiliary | None, *, frac_bits: int) -> Tensor:
    """Computes 2 sigmoid(2 x) - 1, with the sigmoid's pieces."""
    return emit(FixedTanh, locals())


@operator(_piecewise_type, **_SATURATING)
def FixedRsqrt(x: Operand, pieces: Auxiliary | None, *, frac_bits: int) -> Tensor:
    """Computes 1 / sqrt(x). x is scaled by a power of 4 into the interval of the pieces."""
    return emit(FixedRsqrt, locals())


@operator(_unary_type, **_SATURATING)
def FixedLog(x: Operand, *, frac_bits: int) -> Tensor:
    """Computes the natural logarithm, one bit at a time. That of 0 saturates."""
    return emit(FixedLog, locals())


def _adam_type(
    var: TensorType,
    m: TensorType,
    v: TensorType,
    grad: TensorType,
    settings: TensorType,
    is_adam_w: bool,
    frac_bits: int,
) -> list[TensorType]:
    checks.check_dtype(_INT32, var=var, m=m, v=v, grad=grad, settings=settings)
    _check_frac_bits(frac_bits)
    checks.check_shape(var.shape, m=m, v=v, grad=grad)
    checks.check_shape((len(ADAM_W_SCALARS if is_adam_w else ADAM_SCALARS),), settings=settings)
    return [var, var, var]


@operator(_adam_type, **_SATURATING)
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
    """Gives the next var, m and v. `settings` holds the scalar inputs of ApplyAdam or ApplyAdamW, in their order."""
    return emit_all(FixedAdam, locals())


FIXED_POINT_OPERATORS = (
    ToFixed,
    FromFixed,
    FixedAdd,
    FixedSub,
    FixedMul,
    WideMul,
    FixedMatMul,
    WideMatMul,
    Widen,
    Narrow,
    FixedSigmoid,
    FixedTanh,
    FixedRsqrt,
    FixedLog,
    FixedAdam,
)
