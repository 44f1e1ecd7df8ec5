"""Activation functions. All but SwiGlu and LogSoftmaxV2 are element-wise."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Operand, Tensor, emit, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.checks import check_dtype, check_same_dtype, check_shape, same_as_input
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, dims_except, every_dimension, passing_through
from graphsdk.ops.rules.tensors import at_least_fp32, sum_along

GeluForm = Literal["none", "tanh"]

# The tanh form of GELU equals x sigmoid(GELU_LINEAR x + GELU_CUBIC x^3), in which nothing cancels for negative x.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
GELU_FLAT_BEYOND = 40  # From this far out the slope of either form is exactly 0 or 1, even in double.

# Gradients are written with y where it serves, so that x can be freed or overwritten.


@operator(
    same_as_input(dtypes.NUMBERS),
    elementwise=True,
    same_in_fixed_point=True,
    fresh_output=True,
    can_overwrite_input=True,
)
def Relu(x: Operand) -> Tensor:
    """Computes max(x, 0)."""
    return emit(Relu, locals())


@Relu.gradient
def _relu_gradient(dy: Tensor, y: Tensor) -> Gradients:
    return {"x": ops.SelectV2(y <= 0, 0, dy)}


@operator(same_as_input(dtypes.FLOATS), elementwise=True, fresh_output=True)
def LeakyRelu(x: Operand, *, negative_slope: float = 0.0) -> Tensor:
    """Gives x where it is positive, and negative_slope * x elsewhere."""
    return emit(LeakyRelu, locals())


LeakyRelu.sharding(every_dimension)


@LeakyRelu.decomposition
def _leaky_relu_decomposition(x: Tensor, negative_slope: float) -> Tensor:
    x = at_least_fp32(x)
    return ops.SelectV2(x > 0, x, x * negative_slope)


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Elu(x: Operand, *, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    """Gives scale * x where x is positive, and scale * alpha * (e^(input_scale * x) - 1) elsewhere."""
    return emit(Elu, locals())


@Elu.decomposition
def _elu_decomposition(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    x = at_least_fp32(x)
    negative_part = ops.ClipByValue(x, -math.inf, 0)  # At 0 the gradient goes this way, and not through Relu.
    return Relu(x) * scale + ops.Expm1(negative_part * input_scale) * (scale * alpha)


@operator(same_as_input(dtypes.FLOATS), elementwise=True, fresh_output=True, can_overwrite_input=True)
def Sigmoid(x: Operand) -> Tensor:
    """Computes 1 / (1 + e^-x)."""
    return emit(Sigmoid, locals())


@Sigmoid.gradient
def _sigmoid_gradient(dy: Tensor, y: Tensor) -> Gradients:
    return {"x": dy * (y * (1 - y))}


@operator(same_as_input(dtypes.FLOATS), elementwise=True, fresh_output=True, can_overwrite_input=True)
def Tanh(x: Operand) -> Tensor:
    """Computes the hyperbolic tangent of x."""
    return emit(Tanh, locals())


@Tanh.gradient
def _tanh_gradient(dy: Tensor, y: Tensor) -> Gradients:
    return {"x": dy * (1 - at_least_fp32(y) * y)}


@operator(same_as_input(dtypes.FLOATS), elementwise=True, fresh_output=True)
def Swish(x: Operand, *, scale: float = 1.0) -> Tensor:
    """Computes x * sigmoid(scale * x), which is also known as SiLU."""
    return emit(Swish, locals())


@Swish.gradient
def _swish_gradient(dy: Tensor, x: Tensor, scale: float) -> Gradients:
    scaled = at_least_fp32(x) * scale
    gate = Sigmoid(scaled)
    return {"x": ((1 - gate) * scaled + 1) * gate * dy}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Softplus(x: Operand) -> Tensor:
    """Computes log(1 + e^x), without overflow for large x and without losing the digits of small results."""
    return emit(Softplus, locals())


@Softplus.decomposition
def _softplus_decomposition(x: Tensor) -> Tensor:
    """It is max(x, 0) - log(1 - sigmoid(-|x|)). With SelectV2 in place of Abs, the derivatives are right at 0 too."""
    x = at_least_fp32(x)
    is_positive = x > 0
    tail = Sigmoid(ops.SelectV2(is_positive, -x, x))
    rest = 1 - tail
    lost_in_rounding = tail + (rest - 1)
    return ops.SelectV2(is_positive, x, 0) + (lost_in_rounding - ops.Log(rest))


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Mish(x: Operand) -> Tensor:
    """Computes x * tanh(softplus(x))."""
    return emit(Mish, locals())


@Mish.decomposition
def _mish_decomposition(x: Tensor) -> Tensor:
    x = at_least_fp32(x)
    return x * Tanh(Softplus(x))


@operator(same_as_input(dtypes.FLOATS), elementwise=True, fresh_output=True)
def Gelu(x: Operand) -> Tensor:
    """Computes the tanh form of GELU: 0.5 x (1 + tanh(sqrt(2/pi) (x + 0.044715 x^3)))."""
    return emit(Gelu, locals())


@Gelu.gradient
def _gelu_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": GeluGrad(dy, x, approximate="tanh")}


@operator(same_as_input(dtypes.FLOATS), elementwise=True, fresh_output=True)
def GeluV2(x: Operand, *, approximate: GeluForm = "none") -> Tensor:
    """Computes the erf form of GELU of x. With `approximate="tanh"` it is the same as Gelu."""
    return emit(GeluV2, locals())


@GeluV2.gradient
def _gelu_v2_gradient(dy: Tensor, x: Tensor, approximate: GeluForm) -> Gradients:
    return {"x": GeluGrad(dy, x, approximate=approximate)}


def _gelu_grad_type(output_grad: TensorType, x: TensorType) -> TensorType:
    check_dtype(dtypes.FLOATS, x=x)
    check_same_dtype(x, output_grad=output_grad)
    check_shape(x.shape, output_grad=output_grad)
    return x


@operator(_gelu_grad_type, internal=True, fresh_output=True, linear_ports=linear_in("output_grad"))
def GeluGrad(output_grad: Operand, x: Operand, *, approximate: GeluForm) -> Tensor:
    """Multiplies output_grad by the slope of GeluV2 at x, in the form that `approximate` names."""
    return emit(GeluGrad, locals())


GeluGrad.sharding(every_dimension)


@GeluGrad.decomposition
def _gelu_grad_decomposition(output_grad: Tensor, x: Tensor, approximate: GeluForm) -> Tensor:
    output_grad = at_least_fp32(output_grad)
    x = ops.Minimum(ops.Maximum(at_least_fp32(x), -GELU_FLAT_BEYOND), GELU_FLAT_BEYOND)
    if approximate == "none":
        distribution = 0.5 + 0.5 * ops.Erf(x * 0.5**0.5)
        return output_grad * (distribution + x * ops.Exp(x * x * -0.5) / math.sqrt(2 * math.pi))
    logit = x * (GELU_LINEAR + GELU_CUBIC * x * x)
    logit_slope = GELU_LINEAR + 3 * GELU_CUBIC * x * x
    return output_grad * (Sigmoid(logit) * (1 + x * Sigmoid(-logit) * logit_slope))


def _swi_glu_type(x: TensorType, dim: int) -> TensorType:
    check_dtype(dtypes.FLOATS, x=x)
    if x.shape is None:
        return x
    dim = checks.normalize_axis(dim, len(x.shape))
    return x.with_shape(checks.replace_dim(x.shape, dim, dims.divide(x.shape[dim], 2, f"dimension {dim} of x")))


@operator(_swi_glu_type)
def SwiGlu(x: Operand, *, dim: int = -1) -> Tensor:
    """Computes Swish(a) * b, where a and b are the first and the second half of x along `dim`."""
    return emit(SwiGlu, locals())


@SwiGlu.decomposition
def _swi_glu_decomposition(x: Tensor, dim: int) -> Tensor:
    gate, linear = ops.Split(dim, x, 2, num_split=2)
    return Swish(at_least_fp32(gate)) * at_least_fp32(linear)


def _log_softmax_type(logits: TensorType, axes: Sequence[int]) -> TensorType:
    check_dtype(dtypes.FLOATS, logits=logits)
    require(axes, "axes cannot be empty")
    if logits.shape is not None:
        checks.normalize_axes(axes, len(logits.shape))
    return logits


@operator(_log_softmax_type, fresh_output=True, whole_ports=("logits",))
def LogSoftmaxV2(logits: Operand, *, axes: Sequence[int] = (-1,)) -> Tensor:
    """Computes the logarithm of one softmax of `logits` over all of `axes` together. It does not underflow."""
    return emit(LogSoftmaxV2, locals())


@LogSoftmaxV2.gradient
def _log_softmax_gradient(dy: Tensor, logits: Tensor, axes: Sequence[int]) -> Gradients:
    dy = at_least_fp32(dy)
    return {"logits": dy - ops.SoftmaxV2(at_least_fp32(logits), axes=axes) * sum_along(dy, axes)}


@LogSoftmaxV2.sharding
def _log_softmax_sharding(node: Node, y: TensorType, axes: Sequence[int]) -> Iterable[Label]:
    return passing_through(node, dims_except(y, *axes))
