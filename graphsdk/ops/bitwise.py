"""Operators on the bits of integers. They are element-wise, and two operands broadcast and are promoted.

A shift by a negative count, or by the width of the dtype or more, shifts all the bits out.
"""

from graphsdk.ir import dtypes
from graphsdk.ops.define import Operand, Tensor, emit, operator
from graphsdk.ops.rules.checks import broadcast_of_inputs, same_as_input


@operator(broadcast_of_inputs(dtypes.INTEGERS), elementwise=True, stops_gradient=True)
def BitwiseAnd(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 & x2."""
    return emit(BitwiseAnd, locals())


@operator(broadcast_of_inputs(dtypes.INTEGERS), elementwise=True, stops_gradient=True)
def BitwiseOr(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 | x2."""
    return emit(BitwiseOr, locals())


@operator(broadcast_of_inputs(dtypes.INTEGERS), elementwise=True, stops_gradient=True)
def BitwiseXor(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 ^ x2."""
    return emit(BitwiseXor, locals())


@operator(broadcast_of_inputs(dtypes.INTEGERS), elementwise=True, stops_gradient=True)
def LeftShift(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 << x2."""
    return emit(LeftShift, locals())


@operator(broadcast_of_inputs(dtypes.INTEGERS), elementwise=True, stops_gradient=True)
def RightShift(x1: Operand, x2: Operand) -> Tensor:
    """Computes x1 >> x2, which keeps the sign of x1."""
    return emit(RightShift, locals())


@operator(same_as_input(dtypes.INTEGERS), elementwise=True, stops_gradient=True)
def Invert(x: Operand) -> Tensor:
    """Computes ~x, which flips every bit."""
    return emit(Invert, locals())
