"""Exponentials, logarithms, roots, reciprocals and error functions. They are element-wise, and take floats."""

import math
from collections.abc import Mapping
from typing import Any

from graphsdk.errors import require
from graphsdk.ir import TensorType, dtypes
from graphsdk.ops.define import Operand, Tensor, emit, operator
from graphsdk.ops.rules.checks import check_dtype, same_as_input
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.tensors import at_least_fp32

_BASE_E = -1  # as GE writes it


def log_of_base(attrs: Mapping[str, Any]) -> float:
    """Return the natural logarithm of the base of an Exp or a Log."""
    return 1.0 if attrs["base"] == _BASE_E else math.log(attrs["base"])


def is_natural(attrs: Mapping[str, Any]) -> bool:
    """Whether an Exp or a Log has the base e, and takes x as it is."""
    return (attrs["base"], attrs["scale"], attrs["shift"]) == (_BASE_E, 1, 0)


def _exp_type(x: TensorType, base: float) -> TensorType:
    require(base == _BASE_E or base > 0, f"base must be above 0, or -1 for e; got {base}")
    check_dtype(dtypes.FLOATS, x=x)
    return x


@operator(_exp_type, elementwise=True, fresh_output=True, can_overwrite_input=True)
def Exp(x: Operand, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    """Computes `base` to the power shift + scale * x. A base of -1 stands for e."""
    return emit(Exp, locals())


@Exp.gradient
def _exp_gradient(dy: Tensor, y: Tensor, scale: float, attrs: Mapping[str, Any]) -> Gradients:
    if is_natural(attrs):
        return {"x": dy * y}
    return {"x": at_least_fp32(dy) * y * (scale * log_of_base(attrs))}


def _log_type(x: TensorType, base: float) -> TensorType:
    require(base != 1, "there is no logarithm to the base 1")
    return _exp_type(x, base)


@operator(_log_type, elementwise=True, fresh_output=True, can_overwrite_input=True)
def Log(x: Operand, *, base: float = -1.0, scale: float = 1.0, shift: float = 0.0) -> Tensor:
    """Computes the logarithm of shift + scale * x to `base`. A base of -1 stands for e."""
    return emit(Log, locals())


@Log.gradient
def _log_gradient(dy: Tensor, x: Tensor, scale: float, shift: float, attrs: Mapping[str, Any]) -> Gradients:
    if is_natural(attrs):
        return {"x": dy / x}
    return {"x": at_least_fp32(dy) * (scale / log_of_base(attrs)) / (at_least_fp32(x) * scale + shift)}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Expm1(x: Operand) -> Tensor:
    """Computes e^x - 1, without losing the digits of a small result."""
    return emit(Expm1, locals())


@Expm1.gradient
def _expm1_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": dy * Exp(at_least_fp32(x))}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Log1p(x: Operand) -> Tensor:
    """Computes log(1 + x), without losing the digits of a small x."""
    return emit(Log1p, locals())


@Log1p.gradient
def _log1p_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": at_least_fp32(dy) / (1 + at_least_fp32(x))}


@operator(same_as_input(dtypes.FLOATS), elementwise=True, fresh_output=True, can_overwrite_input=True)
def Sqrt(x: Operand) -> Tensor:
    """Computes the square root of x."""
    return emit(Sqrt, locals())


@Sqrt.gradient
def _sqrt_gradient(dy: Tensor, y: Tensor) -> Gradients:
    return {"x": dy * 0.5 / y}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Rsqrt(x: Operand) -> Tensor:
    """Computes 1 / sqrt(x)."""
    return emit(Rsqrt, locals())


@Rsqrt.gradient
def _rsqrt_gradient(dy: Tensor, y: Tensor) -> Gradients:
    return {"x": at_least_fp32(dy) * -0.5 * y * y * y}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Reciprocal(x: Operand) -> Tensor:
    """Computes 1 / x."""
    return emit(Reciprocal, locals())


@Reciprocal.gradient
def _reciprocal_gradient(dy: Tensor, y: Tensor) -> Gradients:
    return {"x": -at_least_fp32(dy) * y * y}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Erf(x: Operand) -> Tensor:
    """Computes the error function of x."""
    return emit(Erf, locals())


@Erf.gradient
def _erf_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": dy * Exp(-at_least_fp32(x) * x) * (2 / math.sqrt(math.pi))}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Erfc(x: Operand) -> Tensor:
    """Computes 1 - erf(x), without losing the digits of a small result."""
    return emit(Erfc, locals())


@Erfc.gradient
def _erfc_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return _erf_gradient(-dy, x)
