"""Operators that pass a tensor on, as it is or in another dtype."""

from graphsdk.ir import TensorType
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Operand, Tensor, emit, operator
from graphsdk.ops.rules.gradients import Gradients


@operator(lambda x, dst_type: x.with_dtype(dst_type), elementwise=True, copies_input=True, packed_port="x")
def Cast(x: Operand, *, dst_type: DataType) -> Tensor:
    """Converts x to `dst_type`.

    A cast to bool gives x != 0. A cast from a float to an integer rounds toward zero, and x must be in range.
    """
    return emit(Cast, locals())


@operator(lambda x: x, elementwise=True, copies_input=True, same_in_fixed_point=True)
def Identity(x: Operand) -> Tensor:
    """Gives x itself."""
    return emit(Identity, locals())


@operator(lambda x: x, elementwise=True, copies_input=True, same_in_fixed_point=True, stops_gradient=True)
def StopGradient(x: Operand) -> Tensor:
    """Gives x itself, which `gs.grad` then treats as a constant."""
    return emit(StopGradient, locals())


@Cast.known_values
@Identity.known_values
@StopGradient.known_values
def _same_values(x: TensorType) -> Elements | None:
    return x.known


@Cast.gradient
@Identity.gradient
def _same_gradient(dy: Tensor) -> Gradients:
    return {"x": dy}
