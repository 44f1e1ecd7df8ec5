"""Element-wise operators. Those with several operands broadcast as numpy does."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.opdef import TypeRule
from graphsdk.ops import rules
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, operator

_BOOL = frozenset({dtypes.BOOL})
_Arithmetic = Callable[[Dim | None, Dim | None], Dim | None]


def _unary(allowed: frozenset[DataType]) -> TypeRule:
    def infer(x: TensorType, **_: Any) -> TensorType:
        rules.check_dtype(allowed, x=x)
        return x if x.known is None else x.with_shape(x.shape)

    return infer


def _binary(
    allowed: frozenset[DataType],
    dtype: Callable[[DataType, DataType], DataType] = dtypes.promote,
    on_sizes: _Arithmetic | None = None,
) -> TypeRule:
    def infer(x1: TensorType, x2: TensorType) -> TensorType:
        rules.check_dtype(allowed, x1=x1, x2=x2)
        dtypes.promote(x1.dtype, x2.dtype)  # Kernels compute in this dtype, so there has to be one.
        result = TensorType(dtype(x1.dtype, x2.dtype), dims.broadcast(x1.shape, x2.shape))
        if on_sizes is None or not x1.known or not x2.known:
            return result
        count = max(len(x1.known), len(x2.known))
        left, right = (x.known * (count // len(x.known)) for x in (x1, x2) if x.known)
        return rules.with_known(result, tuple(map(on_sizes, left, right)))

    return infer


_float = _unary(dtypes.FLOATS)
_division = _binary(dtypes.NUMBERS, lambda x1, _: x1, dims.quotient)
_comparison = _binary(dtypes.ANY, lambda *_: dtypes.BOOL)


@operator(_binary(dtypes.ANY, on_sizes=dims.plus))
def Add(x1: Operand, x2: Operand) -> Tensor:
    """x1 + x2, with mixed dtypes promoted. On bools it is or."""
    return emit(Add, locals())


@operator(_binary(dtypes.ANY, on_sizes=lambda a, b: dims.plus(a, dims.times(b, -1))))
def Sub(x1: Operand, x2: Operand) -> Tensor:
    """x1 - x2, promoted as in Add. On two bools it is exclusive or."""
    return emit(Sub, locals())


@operator(_binary(dtypes.ANY, on_sizes=dims.times))
def Mul(x1: Operand, x2: Operand) -> Tensor:
    """x1 * x2, promoted as in Add. On bools it is and."""
    return emit(Mul, locals())


@operator(_division)
def Div(x1: Operand, x2: Operand) -> Tensor:
    """x1 / x2 in x1's dtype. Integers round toward zero, and an integer division by zero is an error."""
    return emit(Div, locals())


@operator(_division)
def RealDiv(x1: Operand, x2: Operand) -> Tensor:
    """The same as Div."""
    return emit(RealDiv, locals())


@operator(_binary(dtypes.NUMBERS))
def Pow(x1: Operand, x2: Operand) -> Tensor:
    """x1 to the power x2. With two integers, a negative power is an error."""
    return emit(Pow, locals())


@operator(_binary(dtypes.NUMBERS))
def Maximum(x1: Operand, x2: Operand) -> Tensor:
    """The larger of the two, or NaN if either is."""
    return emit(Maximum, locals())


@operator(_binary(dtypes.NUMBERS))
def Minimum(x1: Operand, x2: Operand) -> Tensor:
    """The smaller of the two, or NaN if either is."""
    return emit(Minimum, locals())


@operator(_comparison)
def Equal(x1: Operand, x2: Operand) -> Tensor:
    """x1 == x2, as bool."""
    return emit(Equal, locals())


@operator(_comparison)
def NotEqual(x1: Operand, x2: Operand) -> Tensor:
    """x1 != x2, as bool."""
    return emit(NotEqual, locals())


@operator(_comparison)
def Less(x1: Operand, x2: Operand) -> Tensor:
    """x1 < x2, as bool."""
    return emit(Less, locals())


@operator(_comparison)
def LessEqual(x1: Operand, x2: Operand) -> Tensor:
    """x1 <= x2, as bool."""
    return emit(LessEqual, locals())


@operator(_comparison)
def Greater(x1: Operand, x2: Operand) -> Tensor:
    """x1 > x2, as bool."""
    return emit(Greater, locals())


@operator(_comparison)
def GreaterEqual(x1: Operand, x2: Operand) -> Tensor:
    """x1 >= x2, as bool."""
    return emit(GreaterEqual, locals())


@operator(_binary(_BOOL))
def LogicalAnd(x1: Operand, x2: Operand) -> Tensor:
    """x1 and x2."""
    return emit(LogicalAnd, locals())


@operator(_binary(_BOOL))
def LogicalOr(x1: Operand, x2: Operand) -> Tensor:
    """x1 or x2."""
    return emit(LogicalOr, locals())


@operator(_unary(_BOOL))
def LogicalNot(x: Operand) -> Tensor:
    """not x."""
    return emit(LogicalNot, locals())


@operator(_unary(dtypes.FLOATS | dtypes.SIGNED))
def Neg(x: Operand) -> Tensor:
    """-x."""
    return emit(Neg, locals())


@operator(_unary(dtypes.NUMBERS))
def Abs(x: Operand) -> Tensor:
    """The magnitude of x."""
    return emit(Abs, locals())


@operator(_unary(dtypes.NUMBERS))
def Relu(x: Operand) -> Tensor:
    """max(x, 0)."""
    return emit(Relu, locals())


def _with_base(x: TensorType, *, base: float, **_: Any) -> TensorType:
    require(base == -1 or base > 0, f"base must be above 0, or -1 for e; got {base}")
    rules.check_dtype(dtypes.FLOATS, x=x)
    return x


def _logarithm(x: TensorType, *, base: float, **_: Any) -> TensorType:
    require(base != 1, "there is no logarithm to the base 1")
    return _with_base(x, base=base)


def log_of_base(attrs: Mapping[str, Any]) -> float:
    """The natural logarithm of the base of an Exp or a Log."""
    return 1.0 if attrs["base"] == -1 else math.log(attrs["base"])


def is_natural(attrs: Mapping[str, Any]) -> bool:
    """Whether an Exp or a Log has the base e, and takes x as it is."""
    return (attrs["base"], attrs["scale"], attrs["shift"]) == (-1, 1, 0)


@operator(_with_base)
def Exp(x: Operand, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    """`base` to the power shift + scale * x. A base of -1 stands for e."""
    return emit(Exp, locals())


@operator(_logarithm)
def Log(x: Operand, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    """The logarithm of shift + scale * x to `base`. A base of -1 stands for e."""
    return emit(Log, locals())


@operator(_float)
def Sqrt(x: Operand) -> Tensor:
    """The square root."""
    return emit(Sqrt, locals())


@operator(_float)
def Rsqrt(x: Operand) -> Tensor:
    """1 / sqrt(x)."""
    return emit(Rsqrt, locals())


@operator(_float)
def Sin(x: Operand) -> Tensor:
    """The sine."""
    return emit(Sin, locals())


@operator(_float)
def Cos(x: Operand) -> Tensor:
    """The cosine."""
    return emit(Cos, locals())


@operator(_float)
def Tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return emit(Tanh, locals())


@operator(_float)
def Erf(x: Operand) -> Tensor:
    """The error function."""
    return emit(Erf, locals())


@operator(_float)
def Sigmoid(x: Operand) -> Tensor:
    """1 / (1 + e^-x)."""
    return emit(Sigmoid, locals())


@operator(_float)
def Gelu(x: Operand) -> Tensor:
    """The tanh form: 0.5 x (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3)))."""
    return emit(Gelu, locals())


@operator(_float)
def GeluV2(x: Operand, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """The erf form of GELU, or with "tanh" the same as Gelu."""
    return emit(GeluV2, locals())


@operator(_float)
def Swish(x: Operand, *, scale: float = 1.0) -> Tensor:
    """x * sigmoid(scale * x), also known as SiLU."""
    return emit(Swish, locals())


@operator(_unary(dtypes.ANY))
def ZerosLike(x: Operand) -> Tensor:
    """Zeros of x's shape and dtype."""
    return emit(ZerosLike, locals())


@operator(lambda x: x)
def Identity(x: Operand) -> Tensor:
    """x itself."""
    return emit(Identity, locals())


@operator(lambda x: x)
def StopGradient(x: Operand) -> Tensor:
    """x itself, which `gs.grad` takes for a constant."""
    return emit(StopGradient, locals())


def _round(x: TensorType, *, decimals: int) -> TensorType:
    rules.check_dtype(dtypes.FLOATS | dtypes.INDICES, x=x)
    require(abs(decimals) <= 18, f"decimals = {decimals} is not implemented; use -18 to 18")
    return x.with_shape(x.shape)


@operator(_round)
def Round(x: Operand, *, decimals: int = 0) -> Tensor:
    """Rounds to `decimals` places, ties to even, and keeps the dtype."""
    return emit(Round, locals())


@operator(lambda x, dst_type: rules.with_known(x.with_dtype(dst_type), x.known), packed="x")
def Cast(x: Operand, *, dst_type: DataType) -> Tensor:
    """To bool it is x != 0. From a float to an integer it rounds toward zero, and x must be in range."""
    return emit(Cast, locals())


def as_dtype(x: Tensor, dtype: DataType) -> Tensor:
    return x if x.data_type is dtype else Cast(x, dst_type=dtype)


def widened(x: Tensor) -> Tensor:
    """A half type as fp32, so that a formula of several steps rounds only once."""
    return as_dtype(x, dtypes.FP32) if x.data_type in dtypes.HALVES else x


def _select(condition: TensorType, x1: TensorType, x2: TensorType) -> TensorType:
    rules.check_dtype(_BOOL, condition=condition)
    shape = dims.broadcast(condition.shape, dims.broadcast(x1.shape, x2.shape))
    return TensorType(dtypes.promote(x1.dtype, x2.dtype), shape)


@operator(_select)
def SelectV2(condition: Auxiliary, then: Operand, else_: Operand) -> Tensor:
    """`then` where the condition is true, and `else_` elsewhere. All three broadcast."""
    return emit(SelectV2, locals())


@operator(_select)
def Select(condition: Auxiliary, x1: Operand, x2: Operand) -> Tensor:
    """The same as SelectV2, but not on a card: see [the differences from GE](#differences-from-ge).

    It warns if the condition has fewer dimensions than the result, since a card would then pick other elements.
    """
    result = emit(Select, locals())
    if problem := select_alignment_problem(result._node):
        warnings.warn(f"{result._node.label}: {problem}; use SelectV2, which means the same on both", stacklevel=3)
    return result


def select_alignment_problem(node: Node) -> str | None:
    """How a card would read this Select differently, if it would."""
    condition, result = node.operands[0].type.shape, node.type.shape
    if condition is None or result is None or len(condition) == len(result) or set(condition) <= {1}:
        return None
    return (
        f"graphsdk lines the condition {dims.show(condition)} up with the last dimensions of {dims.show(result)}, "
        "but a card lines it up with the first"
    )


def _masked_fill(x: TensorType, mask: TensorType, value: TensorType) -> TensorType:
    rules.check_dtype(dtypes.FLOATS | dtypes.INDICES | {dtypes.INT8, dtypes.BOOL}, x=x)
    rules.check_dtype(_BOOL, mask=mask)
    return x.with_shape(dims.broadcast(x.shape, dims.broadcast(mask.shape, value.shape)))


@operator(_masked_fill)
def MaskedFill(x: Operand, mask: Auxiliary, value: Operand) -> Tensor:
    """`value`, in x's dtype, where the mask is true, else x."""
    return emit(MaskedFill, locals())
