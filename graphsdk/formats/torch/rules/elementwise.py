"""Arithmetic, comparisons, and functions of one element. Operands are first cast as torch promotes them."""

import math
from collections.abc import Callable

from graphsdk import ops
from graphsdk.formats.torch.rules.call import TorchCall, as_number, is_number, rule
from graphsdk.formats.torch.sizes import Number
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32

Unary = Callable[[Tensor], Tensor]
Binary = Callable[[Tensor, Tensor], Tensor]

_FUNCTIONS: dict[str, Unary] = {
    "acos": ops.Acos,
    "acosh": ops.Acosh,
    "asin": ops.Asin,
    "asinh": ops.Asinh,
    "atan": ops.Atan,
    "atanh": ops.Atanh,
    "cos": ops.Cos,
    "cosh": ops.Cosh,
    "erf": ops.Erf,
    "erfc": ops.Erfc,
    "exp": ops.Exp,
    "exp2": lambda x: ops.Exp(x, base=2),
    "expm1": ops.Expm1,
    "log": ops.Log,
    "log10": lambda x: ops.Log(x, base=10),
    "log1p": ops.Log1p,
    "log2": lambda x: ops.Log(x, base=2),
    "mish": ops.Mish,
    "neg": lambda x: 0 - x if x.data_type in dtypes.UNSIGNED else -x,
    "reciprocal": ops.Reciprocal,
    "relu": lambda x: ops.Relu(x) if x.data_type in dtypes.FLOATS else ops.Maximum(x, 0),
    "rsqrt": ops.Rsqrt,
    "sigmoid": ops.Sigmoid,
    "silu": ops.Swish,
    "sin": ops.Sin,
    "sinh": ops.Sinh,
    "sqrt": ops.Sqrt,
    "tan": ops.Tan,
    "tanh": ops.Tanh,
    "abs": lambda x: x if x.data_type in dtypes.UNSIGNED else ops.Abs(x),
    "bitwise_not": lambda x: ops.LogicalNot(x) if x.data_type is dtypes.BOOL else ops.Invert(x),
    "logical_not": ops.LogicalNot,
}
# These leave an integer as it is.
_ROUNDINGS: dict[str, Unary] = {
    "ceil": ops.Ceil,
    "floor": ops.Floor,
    "round": ops.Round,
    "trunc": lambda x: ops.SelectV2(x < 0, ops.Ceil(x), ops.Floor(x)),
}
_ARITHMETIC: dict[tuple[str, ...], Binary] = {
    ("div.Tensor", "div.Scalar"): ops.Div,
    ("floor_divide", "floor_divide.Scalar"): ops.FloorDiv,
    ("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"): ops.FloorMod,
    ("fmod.Tensor", "fmod.Scalar"): ops.Mod,
    ("atan2",): ops.Atan2,
    ("bitwise_left_shift.Tensor", "bitwise_left_shift.Tensor_Scalar"): ops.LeftShift,
    ("bitwise_right_shift.Tensor", "bitwise_right_shift.Tensor_Scalar"): ops.RightShift,
    ("bitwise_left_shift.Scalar_Tensor",): ops.LeftShift,
    ("bitwise_right_shift.Scalar_Tensor",): ops.RightShift,
    ("__lshift__.Tensor", "__lshift__.Scalar"): ops.LeftShift,
    ("__rshift__.Tensor", "__rshift__.Scalar"): ops.RightShift,
    ("logical_and",): ops.LogicalAnd,
    ("logical_or",): ops.LogicalOr,
    ("logical_xor",): ops.NotEqual,
}
# The operator for bools, and the one for numbers.
_LOGIC_OR_ARITHMETIC: dict[tuple[str, ...], tuple[Binary, Binary]] = {
    ("bitwise_and.Tensor", "bitwise_and.Scalar", "__and__.Tensor"): (ops.LogicalAnd, ops.BitwiseAnd),
    ("bitwise_or.Tensor", "bitwise_or.Scalar", "__or__.Tensor"): (ops.LogicalOr, ops.BitwiseOr),
    ("bitwise_xor.Tensor", "bitwise_xor.Scalar", "__xor__.Tensor"): (ops.NotEqual, ops.BitwiseXor),
    ("maximum", "max.other"): (ops.LogicalOr, ops.Maximum),
    ("minimum", "min.other"): (ops.LogicalAnd, ops.Minimum),
}
_COMPARISONS: dict[str, Binary] = {
    "eq": ops.Equal,
    "ne": ops.NotEqual,
    "lt": ops.Less,
    "le": ops.LessEqual,
    "gt": ops.Greater,
    "ge": ops.GreaterEqual,
}


def _function(function: Unary) -> Callable[..., Tensor]:
    return lambda call, x: function(call.cast(x))


def _rounding(function: Unary) -> Callable[..., Tensor]:
    return lambda call, x: function(x) if x.data_type in dtypes.FLOATS else x


def _arithmetic(function: Binary) -> Callable[..., Tensor]:
    return lambda call, x, other: function(call.operand(x), call.operand(other))


def _logic_or_arithmetic(on_bools: Binary, on_numbers: Binary) -> Callable[..., Tensor]:
    def translate(call: TorchCall, x: Tensor, other: Number) -> Tensor:
        function = on_bools if call.dtype is dtypes.BOOL else on_numbers
        return function(call.cast(x), call.cast(other))

    return translate


def _comparison(function: Binary) -> Callable[..., Tensor]:
    def translate(call: TorchCall, x: Tensor, other: Number) -> Tensor:
        dtype = call.promoted_dtype
        if dtype is dtypes.BOOL and function not in (ops.Equal, ops.NotEqual):
            dtype = dtypes.UINT8  # graphsdk does not order bools.
        return function(call.cast(x, dtype), call.cast(other, dtype))

    return translate


for _name, _unary in _FUNCTIONS.items():
    rule(_name)(_function(_unary))
for _name, _unary in _ROUNDINGS.items():
    rule(_name)(_rounding(_unary))
for _names, _binary in _ARITHMETIC.items():
    rule(*_names)(_arithmetic(_binary))
for _names, _pair in _LOGIC_OR_ARITHMETIC.items():
    rule(*_names)(_logic_or_arithmetic(*_pair))
for _name, _binary in _COMPARISONS.items():
    rule(f"{_name}.Tensor", f"{_name}.Scalar")(_comparison(_binary))


def scaled(call: TorchCall, x: Number, factor: Number) -> Tensor:
    """Return factor * x in the result's dtype, or in fp32 if that is a half type and the factor is not 1."""
    if is_number(factor, 1):
        return call.operand(x)
    return at_least_fp32(call.operand(x)) * call.operand(factor)


@rule("add.Tensor", "add.Scalar")
def _add(call: TorchCall, x: Number, other: Number, alpha: Number) -> Tensor:
    if is_number(other, 0) and call.dtype in dtypes.INTEGERS:  # A float's sign of zero would change.
        return call.operand(x)
    return call.operand(x) + scaled(call, other, alpha)


@rule("mul.Tensor", "mul.Scalar")
def _mul(call: TorchCall, x: Number, other: Number) -> Tensor:
    return call.operand(x) if is_number(other, 1) else call.operand(x) * call.operand(other)


@rule("sub.Tensor", "sub.Scalar")
def _sub(call: TorchCall, x: Number, other: Number, alpha: Number) -> Tensor:
    return call.operand(x) - scaled(call, other, alpha)


@rule("rsub.Tensor", "rsub.Scalar")
def _rsub(call: TorchCall, x: Number, other: Number, alpha: Number) -> Tensor:
    return _sub(call, other, x, alpha)


# torch can decompose the next three, but slowly, and a recorded step of Adam has them for each parameter.
@rule("addcmul")
def _addcmul(call: TorchCall, x: Tensor, first: Tensor, second: Tensor, value: Number) -> Tensor:
    return call.operand(x) + at_least_fp32(scaled(call, first, value)) * call.operand(second)


@rule("addcdiv")
def _addcdiv(call: TorchCall, x: Tensor, dividend: Tensor, divisor: Tensor, value: Number) -> Tensor:
    return call.operand(x) + at_least_fp32(scaled(call, dividend, value)) / call.operand(divisor)


@rule("lerp.Scalar")
def _lerp(call: TorchCall, start: Tensor, end: Tensor, weight: Number) -> Tensor:
    """It goes from the nearer of the two, so that the weights 0 and 1 give them exactly."""
    start, end = at_least_fp32(call.cast(start)), at_least_fp32(call.cast(end))
    if not isinstance(weight, Tensor) and abs(weight) >= 0.5:
        start, end, weight = end, start, 1 - weight
    return start + (end - start) * call.cast(weight, start.data_type)


@rule("div.Tensor_mode", "div.Scalar_mode")
def _div(call: TorchCall, x: Number, other: Number, rounding_mode: str | None) -> Tensor:
    dividend, divisor = call.operand(x), call.operand(other)
    if rounding_mode == "floor":
        return ops.FloorDiv(dividend, divisor)
    quotient = dividend / divisor  # Integers round toward zero here.
    return _ROUNDINGS["trunc"](quotient) if rounding_mode and call.dtype in dtypes.FLOATS else quotient


@rule("pow.Tensor_Scalar")
def _pow_by_number(call: TorchCall, x: Tensor, power: Number) -> Tensor:
    """torch takes a square root where it can, which differs from a power at -0.0 and -inf."""
    if is_number(power, 0.5):
        return ops.Sqrt(call.cast(x))
    return ops.Rsqrt(call.cast(x)) if is_number(power, -0.5) else ops.Pow(call.operand(x), call.operand(power))


@rule("pow.Tensor_Tensor", "pow.Scalar")
def _pow(call: TorchCall, x: Number, power: Tensor) -> Tensor:
    base, power = call.operand(x), call.operand(power)
    if call.dtype not in dtypes.SIGNED:
        return ops.Pow(base, power)
    # A negative power of an integer is cut to 0, unless that is 1 or -1.
    return ops.MaskedFill(ops.Pow(base, ops.Abs(power)), ops.LogicalAnd(power < 0, ops.NotEqual(ops.Abs(base), 1)), 0)


def _ignoring_nan(is_first: Binary) -> Callable[..., Tensor]:
    def translate(call: TorchCall, x: Tensor, other: Tensor) -> Tensor:
        x, other = as_number(call.cast(x)), as_number(call.cast(other))
        return ops.SelectV2(ops.LogicalOr(is_first(x, other), ops.NotEqual(other, other)), x, other)

    return translate


rule("fmax")(_ignoring_nan(ops.GreaterEqual))
rule("fmin")(_ignoring_nan(ops.LessEqual))


@rule("signbit")
def _sign_bit(call: TorchCall, x: Tensor) -> Tensor:
    """The reciprocal tells -0.0 from 0.0. A NaN counts as positive, since no operator promises to keep its sign."""
    return ops.LogicalOr(x < 0, ops.Reciprocal(x) < 0) if x.data_type in dtypes.FLOATS else as_number(x) < 0


@rule("copysign.Tensor", "copysign.Scalar")
def _copy_sign(call: TorchCall, x: Tensor, other: Number) -> Tensor:
    size = ops.Abs(call.cast(x))
    return ops.SelectV2(_sign_bit(call, call.cast(other)), -size, size)


@rule("hypot")
def _hypot(call: TorchCall, x: Tensor, other: Tensor) -> Tensor:
    """Both sides are scaled to at most 1 first, so that their squares cannot overflow."""
    x, other = at_least_fp32(call.cast(x)), at_least_fp32(call.cast(other))
    longer = ops.StopGradient(ops.Maximum(ops.Abs(x), ops.Abs(other)))
    scale = ops.MaskedFill(longer, ops.Equal(longer, 0), 1)
    length = ops.Sqrt((x / scale) ** 2 + (other / scale) ** 2) * scale
    return ops.MaskedFill(length, ops.LogicalOr(ops.IsInf(x), ops.IsInf(other)), math.inf)


@rule("round.decimals")
def _round(call: TorchCall, x: Tensor, decimals: int) -> Tensor:
    return ops.Round(x, decimals=decimals)


@rule("sign", "sgn")
def _sign(call: TorchCall, x: Tensor) -> Tensor:
    if x.data_type in dtypes.FLOATS:
        return ops.MaskedFill(ops.Sign(x), ops.IsNan(x), 0)  # torch gives 0 for NaN.
    return ops.Sign(x) if x.data_type in dtypes.SIGNED else as_dtype(x, dtypes.BOOL)


@rule("isnan")
def _is_nan(call: TorchCall, x: Tensor) -> Tensor:
    return ops.IsNan(x) if x.data_type in dtypes.FLOATS else call.full(False)


@rule("isinf")
def _is_inf(call: TorchCall, x: Tensor) -> Tensor:
    return ops.IsInf(x) if x.data_type in dtypes.FLOATS else call.full(False)


@rule("clamp", "clamp.Tensor", "hardtanh")
def _clamp(call: TorchCall, x: Tensor, low: Number | None, high: Number | None) -> Tensor:
    """Clamp by selecting, so that an element that lies on a bound gets the whole gradient, as in torch."""
    x = call.cast(x)
    if isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
        return ops.ClipByValue(x, call.cast(low), call.cast(high))
    for bound, is_beyond in ((low, ops.Less), (high, ops.Greater)):
        if bound is not None:
            limit = call.cast(bound)
            is_replaced = is_beyond(x, limit)
            if call.dtype in dtypes.FLOATS and (isinstance(bound, Tensor) or math.isnan(bound)):
                is_replaced = ops.LogicalOr(is_replaced, ops.IsNan(limit))
            x = ops.SelectV2(is_replaced, limit, x)
    return x


@rule("clamp_min", "clamp_min.Tensor")
def _clamp_min(call: TorchCall, x: Tensor, low: Number) -> Tensor:
    return _clamp(call, x, low, None)


@rule("clamp_max", "clamp_max.Tensor")
def _clamp_max(call: TorchCall, x: Tensor, high: Number) -> Tensor:
    return _clamp(call, x, None, high)


@rule("where.self", "where.Scalar", "where.ScalarSelf", "where.ScalarOther")
def _where(call: TorchCall, condition: Tensor, if_true: Number, if_false: Number) -> Tensor:
    return ops.SelectV2(as_dtype(condition, dtypes.BOOL), call.cast(if_true), call.cast(if_false))


@rule("masked_fill.Scalar", "masked_fill.Tensor")
def _masked_fill(call: TorchCall, x: Tensor, mask: Tensor, value: Number) -> Tensor:
    return ops.SelectV2(mask, call.cast(value), x)
