"""Trigonometric and hyperbolic functions and their inverses. They are element-wise, and take floats.

Angles are in radians, and an x outside a function's domain gives NaN. Tanh is among the activations.
"""

from graphsdk import ops
from graphsdk.ir import dtypes
from graphsdk.ops.define import Operand, Tensor, emit, operator
from graphsdk.ops.rules.checks import broadcast_of_inputs, same_as_input
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.tensors import at_least_fp32


def _one_minus_square(x: Tensor) -> Tensor:
    """Return 1 - x^2, in a form that keeps its digits near 1 and -1."""
    x = at_least_fp32(x)
    return (1 - x) * (1 + x)


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Sin(x: Operand) -> Tensor:
    """Computes the sine of x."""
    return emit(Sin, locals())


@Sin.gradient
def _sin_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": dy * Cos(x)}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Cos(x: Operand) -> Tensor:
    """Computes the cosine of x."""
    return emit(Cos, locals())


@Cos.gradient
def _cos_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": -dy * Sin(x)}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Tan(x: Operand) -> Tensor:
    """Computes the tangent of x."""
    return emit(Tan, locals())


@Tan.gradient
def _tan_gradient(dy: Tensor, x: Tensor) -> Gradients:
    cosine = Cos(at_least_fp32(x))
    return {"x": at_least_fp32(dy) / (cosine * cosine)}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Asin(x: Operand) -> Tensor:
    """Computes the inverse sine of x."""
    return emit(Asin, locals())


@Asin.gradient
def _asin_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": dy * ops.Rsqrt(_one_minus_square(x))}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Acos(x: Operand) -> Tensor:
    """Computes the inverse cosine of x."""
    return emit(Acos, locals())


@Acos.gradient
def _acos_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": -dy * ops.Rsqrt(_one_minus_square(x))}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Atan(x: Operand) -> Tensor:
    """Computes the inverse tangent of x."""
    return emit(Atan, locals())


@Atan.gradient
def _atan_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": at_least_fp32(dy) / (1 + at_least_fp32(x) * x)}


@operator(broadcast_of_inputs(dtypes.FLOATS), elementwise=True)
def Atan2(x1: Operand, x2: Operand) -> Tensor:
    """Computes the angle of the point (x2, x1), from -pi to pi, as C's atan2(x1, x2) does. The two broadcast."""
    return emit(Atan2, locals())


@Atan2.gradient
def _atan2_gradient(dy: Tensor, x1: Tensor, x2: Tensor) -> Gradients:
    """The angle has no slope at the origin. Its gradient there is 0, as in torch."""
    squared_radius = at_least_fp32(x1) * x1 + at_least_fp32(x2) * x2
    share = at_least_fp32(dy) / ops.SelectV2(ops.Equal(squared_radius, 0), 1, squared_radius)
    return {"x1": share * x2, "x2": -share * x1}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Sinh(x: Operand) -> Tensor:
    """Computes the hyperbolic sine of x."""
    return emit(Sinh, locals())


@Sinh.gradient
def _sinh_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": dy * Cosh(at_least_fp32(x))}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Cosh(x: Operand) -> Tensor:
    """Computes the hyperbolic cosine of x."""
    return emit(Cosh, locals())


@Cosh.gradient
def _cosh_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": dy * Sinh(at_least_fp32(x))}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Asinh(x: Operand) -> Tensor:
    """Computes the inverse hyperbolic sine of x."""
    return emit(Asinh, locals())


@Asinh.gradient
def _asinh_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": dy * ops.Rsqrt(at_least_fp32(x) * x + 1)}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Acosh(x: Operand) -> Tensor:
    """Computes the inverse hyperbolic cosine of x."""
    return emit(Acosh, locals())


@Acosh.gradient
def _acosh_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": dy * ops.Rsqrt(-_one_minus_square(x))}


@operator(same_as_input(dtypes.FLOATS), elementwise=True)
def Atanh(x: Operand) -> Tensor:
    """Computes the inverse hyperbolic tangent of x."""
    return emit(Atanh, locals())


@Atanh.gradient
def _atanh_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": at_least_fp32(dy) / _one_minus_square(x)}
