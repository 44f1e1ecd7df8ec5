"""Element-wise arithmetic. Operators with two operands broadcast them as numpy does, and promote mixed dtypes."""

from collections.abc import Mapping
from typing import Any

from graphsdk import ops
from graphsdk.builder import node_of, value_of
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Operand, Tensor, emit, operator
from graphsdk.ops.rules import elements
from graphsdk.ops.rules.checks import broadcast_of_inputs, check_dtype, same_as_input
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import every_dimension
from graphsdk.ops.rules.tensors import as_dtype

_IN_PLACE: Mapping[str, Any] = {"elementwise": True, "fresh_output": True, "can_overwrite_input": True}


@operator(broadcast_of_inputs(dtypes.ANY), addends={0: ("x1", "x2")}, **_IN_PLACE)
def Add(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 + x2. On bools it is a logical or."""
    return emit(Add, locals())


@Add.known_values
def _add_values(x1: TensorType, x2: TensorType) -> Elements | None:
    return elements.pairwise(dims.plus, x1, x2)


@Add.gradient
def _add_gradient(dy: Tensor) -> Gradients:
    return {"x1": dy, "x2": dy}


@operator(broadcast_of_inputs(dtypes.ANY), addends={0: ("x1", "x2")}, **_IN_PLACE)
def Sub(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 - x2. On two bools it is an exclusive or."""
    return emit(Sub, locals())


@Sub.known_values
def _sub_values(x1: TensorType, x2: TensorType) -> Elements | None:
    return elements.pairwise(elements.minus, x1, x2)


@Sub.gradient
def _sub_gradient(dy: Tensor) -> Gradients:
    return {"x1": dy, "x2": -dy}


@operator(broadcast_of_inputs(dtypes.ANY), linear_ports=linear_in("x1", "x2"), **_IN_PLACE)
def Mul(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 * x2. On bools it is a logical and."""
    return emit(Mul, locals())


@Mul.known_values
def _mul_values(x1: TensorType, x2: TensorType) -> Elements | None:
    return elements.pairwise(dims.times, x1, x2)


@Mul.gradient
def _mul_gradient(dy: Tensor, x1: Tensor, x2: Tensor) -> Gradients:
    dx1 = dy * x2
    is_square = value_of(x1) == value_of(x2)
    return {"x1": dx1, "x2": dx1 if is_square else dy * x1}


_division_type = broadcast_of_inputs(dtypes.NUMBERS, lambda dividend, divisor: dividend)


@operator(_division_type, linear_ports=linear_in("x1"), **_IN_PLACE)
def Div(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 / x2 in x1's dtype. Integers round toward zero, and an integer division by zero is an error."""
    return emit(Div, locals())


@operator(_division_type, elementwise=True, linear_ports=linear_in("x1"))
def RealDiv(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 / x2, exactly as Div does."""
    return emit(RealDiv, locals())


@Div.known_values
@RealDiv.known_values
def _division_values(x1: TensorType, x2: TensorType) -> Elements | None:
    return elements.pairwise(dims.quotient, x1, x2)


@Div.gradient
@RealDiv.gradient
def _division_gradient(dy: Tensor, y: Tensor, x2: Tensor) -> Gradients:
    dx1 = dy / x2
    return {"x1": dx1, "x2": -(dx1 * y)}


@operator(broadcast_of_inputs(dtypes.NUMBERS), elementwise=True)
def Pow(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 to the power x2. With two integers, a negative power is an error."""
    return emit(Pow, locals())


@Pow.gradient
def _pow_gradient(dy: Tensor, y: Tensor, x1: Tensor, x2: Tensor) -> Gradients:
    base, exponent = as_dtype(x1, dy.data_type), as_dtype(x2, dy.data_type)
    dexponent = dy * y * ops.Log(ops.SelectV2(ops.Equal(base, 0), 1, base))
    if _is_scalar_two(node_of(x2)):
        return {"x1": dy * base * 2, "x2": dexponent}
    # The slope of x^0 is 0 even at x = 0, where 0 x^-1 would be NaN.
    is_zero_to_zero = ops.LogicalAnd(ops.Equal(exponent, 0), ops.Equal(base, 0))
    return {"x1": dy * exponent * base ** ops.SelectV2(is_zero_to_zero, 1, exponent - 1), "x2": dexponent}


def _is_scalar_two(node: Node) -> bool:
    is_scalar = node.is_constant and node.type.shape == () and not node.has_missing_weight
    return is_scalar and node.attrs["value"].read().item() == 2


def is_square(node: Node) -> bool:
    """Whether the node is x * x, or x ** 2 in x's dtype."""
    if node.op is Mul:
        return node.input("x1") == node.input("x2")
    if node.op is Pow:
        base, exponent = node.input("x1"), node.input("x2")
        return exponent.type.dtype is base.type.dtype and _is_scalar_two(exponent.node)
    return False


@operator(broadcast_of_inputs(dtypes.NUMBERS), elementwise=True, same_in_fixed_point=True)
def Maximum(x1: Operand, x2: Operand) -> Tensor:
    """Gives the larger of x1 and x2, or NaN if either is NaN."""
    return emit(Maximum, locals())


@Maximum.known_values
def _maximum_values(x1: TensorType, x2: TensorType) -> Elements | None:
    return elements.pairwise(elements.larger, x1, x2)


@Maximum.gradient
def _maximum_gradient(dy: Tensor, x1: Tensor, x2: Tensor) -> Gradients:
    share = _halved_on_ties(dy, x1, x2)
    return {"x1": ops.SelectV2(x1 < x2, 0, share), "x2": ops.SelectV2(x1 > x2, 0, share)}


@operator(broadcast_of_inputs(dtypes.NUMBERS), elementwise=True, same_in_fixed_point=True)
def Minimum(x1: Operand, x2: Operand) -> Tensor:
    """Gives the smaller of x1 and x2, or NaN if either is NaN."""
    return emit(Minimum, locals())


@Minimum.known_values
def _minimum_values(x1: TensorType, x2: TensorType) -> Elements | None:
    return elements.pairwise(elements.smaller, x1, x2)


@Minimum.gradient
def _minimum_gradient(dy: Tensor, x1: Tensor, x2: Tensor) -> Gradients:
    share = _halved_on_ties(dy, x1, x2)
    return {"x1": ops.SelectV2(x1 > x2, 0, share), "x2": ops.SelectV2(x1 < x2, 0, share)}


def _halved_on_ties(dy: Tensor, x1: Tensor, x2: Tensor) -> Tensor:
    return ops.SelectV2(ops.Equal(x1, x2), dy * 0.5, dy)


def _clip_type(x: TensorType, clip_value_min: TensorType, clip_value_max: TensorType) -> TensorType:
    check_dtype(dtypes.NUMBERS, x=x, clip_value_min=clip_value_min, clip_value_max=clip_value_max)
    dtype = dtypes.promote(dtypes.promote(x.dtype, clip_value_min.dtype), clip_value_max.dtype)
    return TensorType(dtype, dims.broadcast(x.shape, dims.broadcast(clip_value_min.shape, clip_value_max.shape)))


@operator(_clip_type, elementwise=True, same_in_fixed_point=True)
def ClipByValue(x: Operand, clip_value_min: Operand, clip_value_max: Operand) -> Tensor:
    """Gives min(max(x, clip_value_min), clip_value_max), or NaN if any of the three is NaN.

    Where x equals a bound, the gradient goes to x, as in torch.
    """
    return emit(ClipByValue, locals())


@ClipByValue.known_values
def _clip_values(
    x: TensorType, clip_value_min: TensorType, clip_value_max: TensorType, y: TensorType
) -> Elements | None:
    raised = y._replace(known=elements.pairwise(elements.larger, x, clip_value_min))
    return elements.pairwise(elements.smaller, raised, clip_value_max)


@ClipByValue.gradient
def _clip_gradient(dy: Tensor, x: Tensor, clip_value_min: Tensor, clip_value_max: Tensor) -> Gradients:
    is_too_low = x < clip_value_min
    is_too_high = ops.LogicalOr(x > clip_value_max, clip_value_min > clip_value_max)
    draised = ops.SelectV2(is_too_high, 0, dy)
    return {
        "x": ops.SelectV2(is_too_low, 0, draised),
        "clip_value_min": ops.SelectV2(is_too_low, draised, 0),
        "clip_value_max": ops.SelectV2(is_too_high, dy, 0),
    }


@operator(same_as_input(dtypes.FLOATS | dtypes.SIGNED), linear=True, same_in_fixed_point=True, **_IN_PLACE)
def Neg(x: Operand) -> Tensor:
    """Computes -x."""
    return emit(Neg, locals())


@Neg.known_values
def _neg_values(x: TensorType) -> Elements | None:
    return elements.each(elements.negated, x)


@Neg.gradient
def _neg_gradient(dy: Tensor) -> Gradients:
    return {"x": -dy}


@operator(same_as_input(dtypes.NUMBERS), elementwise=True, same_in_fixed_point=True)
def Abs(x: Operand) -> Tensor:
    """Computes the magnitude of x."""
    return emit(Abs, locals())


@Abs.known_values
def _abs_values(x: TensorType) -> Elements | None:
    return elements.each(elements.magnitude, x)


@Abs.gradient
def _abs_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": ops.SelectV2(x > 0, dy, ops.SelectV2(x < 0, -dy, 0))}


@operator(same_as_input(dtypes.NUMBERS), elementwise=True, zero_gradient=True)
def Sign(x: Operand) -> Tensor:
    """Gives -1, 0 or 1, by the sign of x. NaN stays NaN."""
    return emit(Sign, locals())


Sign.sharding(every_dimension)


@Sign.decomposition
def _sign_decomposition(x: Tensor) -> Tensor:
    signs = as_dtype(x > 0, x.data_type) - as_dtype(x < 0, x.data_type)
    return signs + ClipByValue(x, 0, 1) * 0 if x.data_type in dtypes.FLOATS else signs  # NaN stays NaN.
