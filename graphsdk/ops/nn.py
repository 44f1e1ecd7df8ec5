"""Softmax, normalisation and rotary positions. On fp16 and bf16 they compute in fp32 and round once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Operand, Tensor, emit, emit_all, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Call, Gradients, OutputGradients, add_present, or_zero, unbroadcast
from graphsdk.ops.rules.labels import Label, dims_except, passing_through, shape, unless_broadcast
from graphsdk.ops.rules.tensors import (
    at_least_fp32,
    element_count,
    known_shape,
    mean_along,
    scalar_like,
    size_of,
    sum_along,
)


def _softmax_type(x: TensorType, axes: Sequence[int], half_to_float: bool) -> TensorType:
    checks.check_dtype(dtypes.FLOATS, x=x)
    require(axes, "axes cannot be empty")
    require(not half_to_float or x.dtype is dtypes.FP16, "half_to_float is for float16 inputs only")
    if x.shape is not None:
        checks.normalize_axes(axes, len(x.shape))
    return x.with_dtype(dtypes.FP32) if half_to_float else x


@operator(_softmax_type, fresh_output=True, whole_ports=("x",))
def SoftmaxV2(x: Operand, *, axes: Sequence[int] = (-1,), half_to_float: bool = False) -> Tensor:
    """Computes one softmax of x over all of `axes` together. With `half_to_float`, an fp16 input gives fp32."""
    return emit(SoftmaxV2, locals())


def softmax_backward(y: Tensor, dy: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the gradient of a softmax's input, given its output and that output's gradient."""
    return (dy - sum_along(dy * y, axes)) * y


@SoftmaxV2.gradient
def _softmax_gradient(dy: Tensor, y: Tensor, axes: Sequence[int]) -> Gradients:
    return {"x": softmax_backward(at_least_fp32(y), at_least_fp32(dy), axes)}


@SoftmaxV2.sharding
def _softmax_sharding(node: Node, y: TensorType, axes: Sequence[int]) -> Iterable[Label]:
    return passing_through(node, dims_except(y, *axes))


def _statistics_shape(sizes: dims.Shape, first_normalized: int) -> dims.Shape:
    return sizes[:first_normalized] + (1,) * (len(sizes) - first_normalized)


class RmsNormOutput(NamedTuple):
    y: Tensor
    rstd: Tensor


def _rms_norm_type(x: TensorType, gamma: TensorType, epsilon: float) -> list[TensorType]:
    checks.check_dtype(dtypes.FLOATS, x=x, gamma=gamma)
    require(epsilon >= 0, "epsilon cannot be negative")
    rstd = TensorType(dtypes.promote(x.dtype, dtypes.FP32), checks.unknown_sizes(x.shape))
    if x.shape is None or gamma.shape is None:
        return [x, rstd]
    first = len(x.shape) - len(gamma.shape)
    require(0 <= first < len(x.shape), "gamma must have the shape of x's last dimensions, at least one of them")
    checks.check_shape(x.shape[first:], gamma=gamma)
    return [x, rstd.with_shape(_statistics_shape(x.shape, first))]


@operator(_rms_norm_type, fresh_output=True, whole_ports=("x",))
def RmsNorm(x: Operand, gamma: Operand, *, epsilon: float = 1e-6) -> RmsNormOutput:
    """Computes y = x * rstd * gamma, where rstd = 1 / sqrt(mean(x^2) + epsilon).

    The mean is over as many of the last dimensions as gamma has.
    """
    return RmsNormOutput(*emit_all(RmsNorm, locals()))


def _rms_norm_backward(
    x: Tensor, gamma: Tensor, rstd: Tensor, dy: Tensor | None, drstd: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and of gamma, both in x's shape."""
    axes = list(range(-len(known_shape(gamma)), 0))
    dy = at_least_fp32(or_zero(dy, x))
    normalized = at_least_fp32(x) * rstd
    dgamma = dy * normalized
    radial = mean_along(dgamma * gamma, axes)  # the part that moves x along itself, which the norm takes out again
    if drstd is not None:
        radial = radial + drstd * rstd / element_count(gamma)
    return (dy * gamma - normalized * radial) * rstd, dgamma


@RmsNorm.gradient
def _rms_norm_gradient(dys: OutputGradients, ys: list[Tensor], x: Tensor, gamma: Tensor, call: Call) -> Gradients:
    dy, drstd = dys
    dx, dgamma = _rms_norm_backward(x, gamma, RmsNormOutput(*ys).rstd, dy, drstd)
    return unbroadcast({"x": dx, "gamma": dgamma}, call.inputs)


class AddRmsNormOutput(NamedTuple):
    y: Tensor
    rstd: Tensor
    x: Tensor


def _add_rms_norm_type(x1: TensorType, x2: TensorType, gamma: TensorType, epsilon: float) -> list[TensorType]:
    checks.check_dtype(dtypes.FLOATS, x1=x1, x2=x2)
    checks.check_broadcasts_to(x1.shape, x2=x2)
    return [*_rms_norm_type(x1, gamma, epsilon), x1]


@operator(_add_rms_norm_type, addends={2: ("x1", "x2")}, fresh_output=True, whole_ports=("x1", "x2"))
def AddRmsNorm(x1: Operand, x2: Operand, gamma: Operand, *, epsilon: float = 1e-6) -> AddRmsNormOutput:
    """Computes x = x1 + x2 in x1's dtype, and then the RmsNorm of x with `gamma` and `epsilon`."""
    return AddRmsNormOutput(*emit_all(AddRmsNorm, locals()))


@AddRmsNorm.gradient
def _add_rms_norm_gradient(dys: OutputGradients, ys: list[Tensor], gamma: Tensor, call: Call) -> Gradients:
    outputs = AddRmsNormOutput(*ys)
    dy, drstd, dsum = dys
    through_norm, dgamma = _rms_norm_backward(outputs.x, gamma, outputs.rstd, dy, drstd)
    dx = add_present(through_norm, dsum)
    return unbroadcast({"x1": dx, "x2": dx, "gamma": dgamma}, call.inputs)


@RmsNorm.sharding
@AddRmsNorm.sharding
def _rms_norm_sharding(node: Node, y: TensorType, gamma: TensorType) -> Iterable[Label]:
    return passing_through(node, range(len(shape(y)) - len(shape(gamma))))


class LayerNormOutput(NamedTuple):
    y: Tensor
    mean: Tensor
    variance: Tensor


def _layer_norm_type(
    x: TensorType, gamma: TensorType, beta: TensorType, begin_norm_axis: int, begin_params_axis: int, epsilon: float
) -> list[TensorType]:
    checks.check_dtype(dtypes.FLOATS, x=x, gamma=gamma, beta=beta)
    require(epsilon >= 0, "epsilon cannot be negative")
    if x.shape is None:
        return [x, x, x]
    parameter_shape = x.shape[checks.normalize_axis(begin_params_axis, len(x.shape)) :]
    for name, operand in (("gamma", gamma), ("beta", beta)):
        checks.check_shape(parameter_shape, **{f"with begin_params_axis={begin_params_axis}, {name}": operand})
    statistics = x.with_shape(_statistics_shape(x.shape, checks.normalize_axis(begin_norm_axis, len(x.shape))))
    return [x, statistics, statistics]


@operator(_layer_norm_type, fresh_output=True, whole_ports=("x",))
def LayerNorm(
    x: Operand,
    gamma: Operand,
    beta: Operand,
    *,
    begin_norm_axis: int = 0,
    begin_params_axis: int = 0,
    epsilon: float = 1e-7,
) -> LayerNormOutput:
    """Computes y = gamma (x - mean) / sqrt(variance + epsilon) + beta.

    The defaults of the two axes are GE's. For the usual layer norm, set both to -1.

    Args:
        begin_norm_axis: The mean and the variance are over the dimensions from this one on.
        begin_params_axis: gamma and beta have the shape of x's dimensions from this one on.
    """
    return LayerNormOutput(*emit_all(LayerNorm, locals()))


@LayerNorm.gradient
def _layer_norm_gradient(
    dys: OutputGradients, x: Tensor, gamma: Tensor, begin_norm_axis: int, epsilon: float, call: Call
) -> Gradients:
    dy, dmean, dvariance = dys
    x = at_least_fp32(x)
    axes = list(range(begin_norm_axis, 0 if begin_norm_axis < 0 else len(known_shape(x))))
    dy = at_least_fp32(or_zero(dy, x))
    mean = mean_along(x, axes)  # The node's own statistics may be rounded to a half type.
    centred = x - mean
    rstd = ops.Rsqrt(mean_along(centred * centred, axes) + epsilon)
    normalized = centred * rstd
    dnormalized = dy * gamma
    dx = (dnormalized - mean_along(dnormalized, axes) - normalized * mean_along(dnormalized * normalized, axes)) * rstd
    through_statistics = add_present(dmean, None if dvariance is None else centred * dvariance * 2)
    if through_statistics is not None:
        dx += at_least_fp32(through_statistics) / (element_count(x) / ops.Maximum(element_count(mean), 1))
    return unbroadcast({"x": dx, "gamma": dy * normalized, "beta": dy}, call.inputs)


@LayerNorm.sharding
def _layer_norm_sharding(node: Node, y: TensorType, begin_norm_axis: int) -> Iterable[Label]:
    return passing_through(node, range(begin_norm_axis % len(shape(y))))


def _add_layer_norm_type(
    x1: TensorType, x2: TensorType, gamma: TensorType, beta: TensorType, epsilon: float
) -> list[TensorType]:
    checks.check_broadcasts_to(x1.shape, x2=x2)
    y, _, _ = _layer_norm_type(x1, gamma, beta, begin_norm_axis=-1, begin_params_axis=-1, epsilon=epsilon)
    return [y, x1]


@operator(_add_layer_norm_type, internal=True, fresh_output=True, no_gradient="use the graph from before compilation")
def AddLayerNorm(x1: Operand, x2: Operand, gamma: Operand, beta: Operand, *, epsilon: float) -> list[Tensor]:
    """Gives the LayerNorm of x1 + x2 over the last dimension, and that sum. Only a pass adds it."""
    return emit_all(AddLayerNorm, locals())


def _rotary_type(x: TensorType, r1: TensorType, r2: TensorType) -> TensorType:
    checks.check_dtype(dtypes.FLOATS, x=x, r1=r1, r2=r2)
    checks.check_broadcasts_to(x.shape, r1=r1, r2=r2)
    require(x.shape != (), "x cannot be a scalar")
    if x.shape:
        dims.divide(x.shape[-1], 2, "x's last dimension")
    return x


@operator(_rotary_type, fresh_output=True, linear_ports=linear_in("x"))
def RotaryMul(x: Operand, r1: Operand, r2: Operand) -> Tensor:
    """Applies rotary positions: x * r1 + concat(-b, a) * r2, where a and b are the halves of x's last dimension.

    r1 holds the cosines and r2 the sines.
    """
    return emit(RotaryMul, locals())


@RotaryMul.gradient
def _rotary_gradient(dy: Tensor, x: Tensor, r1: Tensor, r2: Tensor, call: Call) -> Gradients:
    first_half, second_half = ops.Split(-1, x, 2, num_split=2)
    sines = r2 + ops.Fill([size_of(x, -1)], scalar_like(r2, 0))  # One sine may stand for a whole row.
    first_sines, second_sines = ops.Split(-1, sines, 2, num_split=2)
    gradients = {
        "x": RotaryMul(dy, r1, -ops.ConcatV2([second_sines, first_sines], -1)),
        "r1": dy * x,
        "r2": dy * ops.ConcatV2([-second_half, first_half], -1),
    }
    return unbroadcast(gradients, call.inputs)


@RotaryMul.sharding
def _rotary_sharding(node: Node, y: TensorType) -> Iterable[Label]:
    return unless_broadcast(node, passing_through(node, dims_except(y, -1)))
