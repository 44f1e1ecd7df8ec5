"""Rounding, and division with a remainder. These are element-wise, and two operands broadcast and are promoted.

An integer division by zero is an error.
"""

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import TensorType, dtypes
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Operand, Tensor, emit, operator
from graphsdk.ops.rules import elements
from graphsdk.ops.rules.checks import broadcast_of_inputs, check_dtype, same_as_input
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.tensors import at_least_fp32

_MAX_DECIMALS = 18


def _round_type(x: TensorType, decimals: int) -> TensorType:
    check_dtype(dtypes.FLOATS | dtypes.INDICES, x=x)
    require(
        abs(decimals) <= _MAX_DECIMALS,
        f"decimals = {decimals} is not implemented; use -{_MAX_DECIMALS} to {_MAX_DECIMALS}",
    )
    return x


@operator(_round_type, elementwise=True, zero_gradient=True)
def Round(x: Operand, *, decimals: int = 0) -> Tensor:
    """Rounds x to `decimals` places, with ties to even, and keeps its dtype."""
    return emit(Round, locals())


@operator(same_as_input(dtypes.NUMBERS), elementwise=True, zero_gradient=True)
def Floor(x: Operand) -> Tensor:
    """Rounds x down to a whole number, and keeps its dtype."""
    return emit(Floor, locals())


@operator(same_as_input(dtypes.NUMBERS), elementwise=True, zero_gradient=True)
def Ceil(x: Operand) -> Tensor:
    """Rounds x up to a whole number, and keeps its dtype."""
    return emit(Ceil, locals())


@Floor.known_values
@Ceil.known_values
def _whole_values(x: TensorType) -> Elements | None:
    return x.known


@operator(broadcast_of_inputs(dtypes.NUMBERS), elementwise=True, zero_gradient=True)
def FloorDiv(x1: Operand, x2: Operand) -> Tensor:
    """Computes Python's x1 // x2, which rounds the exact quotient down."""
    return emit(FloorDiv, locals())


@FloorDiv.known_values
def _floor_div_values(x1: TensorType, x2: TensorType) -> Elements | None:
    return elements.pairwise(elements.floor_quotient, x1, x2)


@operator(broadcast_of_inputs(dtypes.NUMBERS), elementwise=True, same_in_fixed_point=True)
def FloorMod(x1: Operand, x2: Operand) -> Tensor:
    """Computes Python's x1 % x2, the remainder that has the sign of x2."""
    return emit(FloorMod, locals())


@FloorMod.known_values
def _floor_mod_values(x1: TensorType, x2: TensorType) -> Elements | None:
    return elements.pairwise(elements.floor_remainder, x1, x2)


@FloorMod.gradient
def _floor_mod_gradient(dy: Tensor, x1: Tensor, x2: Tensor) -> Gradients:
    return {"x1": dy, "x2": -dy * FloorDiv(at_least_fp32(x1), at_least_fp32(x2))}


@operator(broadcast_of_inputs(dtypes.NUMBERS), elementwise=True, same_in_fixed_point=True)
def Mod(x1: Operand, x2: Operand) -> Tensor:
    """Computes C's fmod(x1, x2), the remainder that has the sign of x1."""
    return emit(Mod, locals())


@Mod.known_values
def _mod_values(x1: TensorType, x2: TensorType) -> Elements | None:
    return elements.pairwise(elements.truncated_remainder, x1, x2)


@Mod.gradient
def _mod_gradient(dy: Tensor, x1: Tensor, x2: Tensor) -> Gradients:
    dividend, divisor = at_least_fp32(x1), at_least_fp32(x2)
    truncated = FloorDiv(ops.Abs(dividend), ops.Abs(divisor)) * ops.Sign(dividend) * ops.Sign(divisor)
    return {"x1": dy, "x2": -dy * truncated}
