"""Activation functions. They are all element-wise."""

import math
from typing import Literal

from graphsdk import ops
from graphsdk.ir import TensorType, dtypes
from graphsdk.ops.define import Operand, Tensor, emit, operator
from graphsdk.ops.rules.checks import check_dtype, check_same_dtype, check_shape, same_as_input
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import every_dimension
from graphsdk.ops.rules.tensors import at_least_fp32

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


@operator(_gelu_grad_type, internal=True, fresh_output=True)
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
