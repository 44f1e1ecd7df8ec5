"""Softmax, normalisation and rotary positions. On fp16 and bf16 they compute in fp32 and round once."""

from collections.abc import Sequence
from typing import NamedTuple

from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ops import rules
from graphsdk.ops.define import Operand, Tensor, emit, emit_all, operator


def _softmax(x: TensorType, *, axes: Sequence[int], half_to_float: bool) -> TensorType:
    rules.check_dtype(dtypes.FLOATS, x=x)
    require(axes, "axes cannot be empty")
    require(not half_to_float or x.dtype is dtypes.FP16, "half_to_float is for float16 inputs only")
    if x.shape is not None:
        rules.axes(axes, len(x.shape))
    return x.with_dtype(dtypes.FP32) if half_to_float else x


@operator(_softmax)
def SoftmaxV2(x: Operand, *, axes: Sequence[int] = (-1,), half_to_float: bool = False) -> Tensor:
    """One softmax over all of `axes` together. `half_to_float` makes an fp16 input give fp32."""
    return emit(SoftmaxV2, locals())


def _statistics_shape(shape: dims.Shape, start: int) -> dims.Shape:
    return shape[:start] + (1,) * (len(shape) - start)


class RmsNormOutput(NamedTuple):
    y: Tensor
    rstd: Tensor


def _rms_norm(x: TensorType, gamma: TensorType, *, epsilon: float) -> list[TensorType]:
    rules.check_dtype(dtypes.FLOATS, x=x, gamma=gamma)
    require(epsilon >= 0, "epsilon cannot be negative")
    rstd = TensorType(dtypes.promote(x.dtype, dtypes.FP32), rules.unknown_dims(x.shape))
    if x.shape is None or gamma.shape is None:
        return [x, rstd]
    start = len(x.shape) - len(gamma.shape)
    require(0 <= start < len(x.shape), "gamma must have the shape of x's last dimensions, at least one of them")
    rules.check_shape(x.shape[start:], gamma=gamma)
    return [x, rstd.with_shape(_statistics_shape(x.shape, start))]


@operator(_rms_norm)
def RmsNorm(x: Operand, gamma: Operand, *, epsilon: float = 1e-6) -> RmsNormOutput:
    """y = x * rstd * gamma, where rstd = (mean(x^2) + epsilon)^-1/2 over as many last dims as gamma has."""
    return RmsNormOutput(*emit_all(RmsNorm, locals()))


class AddRmsNormOutput(NamedTuple):
    y: Tensor
    rstd: Tensor
    x: Tensor


def _add_rms_norm(x1: TensorType, x2: TensorType, gamma: TensorType, *, epsilon: float) -> list[TensorType]:
    rules.check_dtype(dtypes.FLOATS, x1=x1, x2=x2)
    rules.check_broadcasts_to(x1.shape, x2=x2)
    return [*_rms_norm(x1, gamma, epsilon=epsilon), x1]


@operator(_add_rms_norm)
def AddRmsNorm(x1: Operand, x2: Operand, gamma: Operand, *, epsilon: float = 1e-6) -> AddRmsNormOutput:
    """x = x1 + x2 in x1's dtype, then RmsNorm of x."""
    return AddRmsNormOutput(*emit_all(AddRmsNorm, locals()))


class LayerNormOutput(NamedTuple):
    y: Tensor
    mean: Tensor
    variance: Tensor


def layer_norm_type(
    x: TensorType, gamma: TensorType, beta: TensorType, *, begin_norm_axis: int, begin_params_axis: int, epsilon: float
) -> list[TensorType]:
    rules.check_dtype(dtypes.FLOATS, x=x, gamma=gamma, beta=beta)
    require(epsilon >= 0, "epsilon cannot be negative")
    if x.shape is None:
        return [x, x, x]
    spanned = x.shape[rules.axis(begin_params_axis, len(x.shape)) :]
    for name, operand in (("gamma", gamma), ("beta", beta)):
        rules.check_shape(spanned, **{f"with begin_params_axis={begin_params_axis}, {name}": operand})
    statistics = x.with_shape(_statistics_shape(x.shape, rules.axis(begin_norm_axis, len(x.shape))))
    return [x, statistics, statistics]


@operator(layer_norm_type)
def LayerNorm(
    x: Operand,
    gamma: Operand,
    beta: Operand,
    *,
    begin_norm_axis: int = 0,
    begin_params_axis: int = 0,
    epsilon: float = 1e-7,
) -> LayerNormOutput:
    """y = gamma (x - mean) / sqrt(variance + epsilon) + beta. Mind GE's defaults: the usual axes are -1."""
    return LayerNormOutput(*emit_all(LayerNorm, locals()))


def _rotary(x: TensorType, r1: TensorType, r2: TensorType) -> TensorType:
    rules.check_dtype(dtypes.FLOATS, x=x, r1=r1, r2=r2)
    rules.check_broadcasts_to(x.shape, r1=r1, r2=r2)
    require(x.shape != (), "x cannot be a scalar")
    if x.shape:
        dims.divide(x.shape[-1], 2, "x's last dimension")
    return x


@operator(_rotary)
def RotaryMul(x: Operand, r1: Operand, r2: Operand) -> Tensor:
    """Rotary positions: x * r1 + concat(-b, a) * r2, where a and b are the halves of x's last dimension.

    r1 holds the cosines and r2 the sines.
    """
    return emit(RotaryMul, locals())
