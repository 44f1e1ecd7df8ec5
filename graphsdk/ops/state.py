"""Inputs, constants and state. The builder's `create_` methods add the first three."""

from collections.abc import Sequence

from graphsdk.builder import GraphBuilder
from graphsdk.errors import require
from graphsdk.ir import TensorType, Weight, dims
from graphsdk.ir.dtypes import BLOCKS, DataType
from graphsdk.ir.traits import Role
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Operand, Tensor, emit, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import every_dimension


def _data_type(index: int, dtype: DataType, shape: dims.Shape | None) -> TensorType:
    require(index >= 0, "index cannot be negative")
    return TensorType(dtype, shape)


@operator(_data_type, role=Role.INPUT, internal=True)
def Data(
    builder: GraphBuilder,
    *,
    index: int,
    dtype: DataType,
    shape: Sequence[dims.Dim] | None = None,
    replicated: bool = False,
    replicated_in: Sequence[str] | None = None,
) -> Tensor:
    """Gives an input of the graph. `GraphBuilder.create_input` adds it."""
    return emit(Data, locals())


@operator(lambda value: value.type, role=Role.CONSTANT, internal=True)
def Const(builder: GraphBuilder, *, value: Weight) -> Tensor:
    """Gives a constant. `GraphBuilder.create_const` adds it."""
    return emit(Const, locals())


Const.sharding(every_dimension)


@Const.known_values
def _const_values(value: Weight) -> Elements | None:
    return value.type.known


def _variable_type(value: Weight) -> TensorType:
    require(value.dtype not in BLOCKS, f"a variable cannot be {value.dtype}: block formats are for create_const only")
    return TensorType(value.dtype, value.shape)


@operator(_variable_type, role=Role.VARIABLE, internal=True)
def Variable(
    builder: GraphBuilder,
    *,
    value: Weight,
    shared_name: str = "",
    replicated: bool = False,
    replicated_in: Sequence[str] | None = None,
) -> Tensor:
    """Gives state that starts as `value`. `GraphBuilder.create_variable` adds it."""
    return emit(Variable, locals())


Variable.sharding(every_dimension)


def _assign_type(ref: TensorType, value: TensorType, validate_shape: bool) -> TensorType:
    require(validate_shape, "validate_shape=False is not implemented; a variable keeps its shape")
    checks.check_same_dtype(ref, value=value)
    checks.check_shape(ref.shape, value=value)
    return ref


@operator(_assign_type, role=Role.ASSIGN, same_in_fixed_point=True)
def Assign(ref: Operand, value: Operand, *, validate_shape: bool = True, use_locking: bool = False) -> Tensor:
    """Gives `value`, which the variable `ref` holds once the run has succeeded.

    Within the run, `ref` still reads as the old value, except behind a control edge from this node.

    Args:
        validate_shape: It must be True, because a variable keeps its shape.
        use_locking: It changes nothing, because a rank runs one node at a time.
    """
    return emit(Assign, locals())


Assign.sharding(every_dimension)


@Assign.gradient
def _assign_gradient(dy: Tensor) -> Gradients:
    return {"value": dy}
