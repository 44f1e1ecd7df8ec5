"""Inputs, constants and state."""

from collections.abc import Sequence
from typing import Any

from graphsdk.builder import GraphBuilder
from graphsdk.errors import require
from graphsdk.ir import Effect, TensorType, Weight, dims
from graphsdk.ir.dtypes import BLOCKS, DataType
from graphsdk.ops import rules
from graphsdk.ops.define import Operand, Tensor, emit, operator


def _data(*, index: int, dtype: DataType, shape: dims.Shape | None, **_: Any) -> TensorType:
    require(index >= 0, "index cannot be negative")
    return TensorType(dtype, shape)


@operator(_data)
def Data(
    builder: GraphBuilder,
    *,
    index: int,
    dtype: DataType,
    shape: Sequence[dims.Dim] | None = None,
    replicated: bool = False,
    replicated_in: Sequence[str] | None = None,
) -> Tensor:
    """A graph input. Make it with `GraphBuilder.create_input`."""
    return emit(Data, locals())


@operator(lambda value: value.type)
def Const(builder: GraphBuilder, *, value: Weight) -> Tensor:
    """A constant. Make it with `GraphBuilder.create_const`."""
    return emit(Const, locals())


def _variable(*, value: Weight, **_: Any) -> TensorType:
    require(value.dtype not in BLOCKS, f"a variable cannot be {value.dtype}: block formats are for create_const only")
    return TensorType(value.dtype, value.shape)


@operator(_variable)
def Variable(
    builder: GraphBuilder,
    *,
    value: Weight,
    shared_name: str = "",
    replicated: bool = False,
    replicated_in: Sequence[str] | None = None,
) -> Tensor:
    """State, with its first value. Make it with `GraphBuilder.create_variable`."""
    return emit(Variable, locals())


def _assign(ref: TensorType, value: TensorType, *, validate_shape: bool, **_: Any) -> TensorType:
    require(validate_shape, "validate_shape=False is not implemented; a variable keeps its shape")
    rules.check_dtype(frozenset({ref.dtype}), value=value)
    rules.check_shape(ref.shape, value=value)
    return ref


@operator(_assign, Effect.STATE)
def Assign(ref: Operand, value: Operand, *, validate_shape: bool = True, use_locking: bool = False) -> Tensor:
    """Gives the new value, which the variable holds once the run has succeeded.

    Within the run, `ref` still reads as the old value, except behind a control edge from this node.
    """
    return emit(Assign, locals())
