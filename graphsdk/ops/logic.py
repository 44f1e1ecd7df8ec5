"""Comparisons, logic on bools, and choosing by a condition. They are element-wise, and broadcast as numpy does."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from graphsdk import ops
from graphsdk.builder import node_of
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, operator
from graphsdk.ops.rules.checks import ONLY_BOOL, broadcast_of_inputs, check_dtype, same_as_input
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.tensors import as_dtype

_comparison_type = broadcast_of_inputs(dtypes.ANY, lambda left, right: dtypes.BOOL)
_COMPARISON: Mapping[str, Any] = {"elementwise": True, "stops_gradient": True, "same_in_fixed_point": True}


@operator(_comparison_type, **_COMPARISON)
def Equal(x1: Operand, x2: Operand) -> Tensor:
    """Gives x1 == x2, as bool."""
    return emit(Equal, locals())


@operator(_comparison_type, **_COMPARISON)
def NotEqual(x1: Operand, x2: Operand) -> Tensor:
    """Gives x1 != x2, as bool."""
    return emit(NotEqual, locals())


@operator(_comparison_type, **_COMPARISON)
def Less(x1: Operand, x2: Operand) -> Tensor:
    """Gives x1 < x2, as bool."""
    return emit(Less, locals())


@operator(_comparison_type, **_COMPARISON)
def LessEqual(x1: Operand, x2: Operand) -> Tensor:
    """Gives x1 <= x2, as bool."""
    return emit(LessEqual, locals())


@operator(_comparison_type, **_COMPARISON)
def Greater(x1: Operand, x2: Operand) -> Tensor:
    """Gives x1 > x2, as bool."""
    return emit(Greater, locals())


@operator(_comparison_type, **_COMPARISON)
def GreaterEqual(x1: Operand, x2: Operand) -> Tensor:
    """Gives x1 >= x2, as bool."""
    return emit(GreaterEqual, locals())


def _test_type(x: TensorType) -> TensorType:
    check_dtype(dtypes.ANY, x=x)
    return x.with_dtype(dtypes.BOOL)


@operator(_test_type, **_COMPARISON)
def IsNan(x: Operand) -> Tensor:
    """Gives true where x is NaN."""
    return emit(IsNan, locals())


@IsNan.decomposition
def _is_nan_decomposition(x: Tensor) -> Tensor:
    return NotEqual(x, x)


@operator(_test_type, **_COMPARISON)
def IsInf(x: Operand) -> Tensor:
    """Gives true where x is infinite, with either sign."""
    return emit(IsInf, locals())


@IsInf.decomposition
def _is_inf_decomposition(x: Tensor) -> Tensor:
    if x.data_type not in dtypes.FLOATS:
        return ops.ZerosLike(as_dtype(x, dtypes.BOOL))
    return Equal(ops.Abs(x), math.inf)


@operator(broadcast_of_inputs(ONLY_BOOL), elementwise=True, stops_gradient=True)
def LogicalAnd(x1: Operand, x2: Operand) -> Tensor:
    """Gives true where both x1 and x2 are true."""
    return emit(LogicalAnd, locals())


@operator(broadcast_of_inputs(ONLY_BOOL), elementwise=True, stops_gradient=True)
def LogicalOr(x1: Operand, x2: Operand) -> Tensor:
    """Gives true where x1 or x2 is true."""
    return emit(LogicalOr, locals())


@operator(same_as_input(ONLY_BOOL), elementwise=True, stops_gradient=True)
def LogicalNot(x: Operand) -> Tensor:
    """Gives true where x is false."""
    return emit(LogicalNot, locals())


def _select_type(condition: TensorType, if_true: TensorType, if_false: TensorType, /) -> TensorType:
    check_dtype(ONLY_BOOL, condition=condition)
    shape = dims.broadcast(condition.shape, dims.broadcast(if_true.shape, if_false.shape))
    return TensorType(dtypes.promote(if_true.dtype, if_false.dtype), shape)


@operator(_select_type, elementwise=True, same_in_fixed_point=True, linear_ports=linear_in(("then", "else_")))
def SelectV2(condition: Auxiliary, then: Operand, else_: Operand) -> Tensor:
    """Gives `then` where the condition is true, and `else_` elsewhere. All three broadcast."""
    return emit(SelectV2, locals())


@SelectV2.gradient
def _select_v2_gradient(dy: Tensor, condition: Tensor) -> Gradients:
    return {"then": SelectV2(condition, dy, 0), "else_": SelectV2(condition, 0, dy)}


@operator(_select_type, elementwise=True, same_in_fixed_point=True, linear_ports=linear_in(("x1", "x2")))
def Select(condition: Auxiliary, x1: Operand, x2: Operand) -> Tensor:
    """Gives x1 where the condition is true, and x2 elsewhere.

    Here it is the same as SelectV2, but not on a card: see [the differences from GE](#differences-from-ge). It warns
    if the condition has fewer dimensions than the result, since a card would then pick other elements.
    """
    result = emit(Select, locals())
    if problem := select_alignment_problem(node_of(result)):
        message = f"{node_of(result).label}: {problem}; use SelectV2, which means the same on both"
        warnings.warn(message, stacklevel=3)
    return result


@Select.gradient
def _select_gradient(dy: Tensor, condition: Tensor) -> Gradients:
    return {"x1": SelectV2(condition, dy, 0), "x2": SelectV2(condition, 0, dy)}


def select_alignment_problem(node: Node) -> str | None:
    """Say how a card would read the node differently, if it is a Select that a card would."""
    if node.op is not Select:
        return None
    condition, result = node.input("condition").type.shape, node.type.shape
    if condition is None or result is None or len(condition) == len(result) or set(condition) <= {1}:
        return None
    return (
        f"graphsdk lines the condition {dims.show(condition)} up with the last dimensions of {dims.show(result)}, "
        "but a card lines it up with the first"
    )


def _masked_fill_type(x: TensorType, mask: TensorType, value: TensorType) -> TensorType:
    check_dtype(dtypes.FLOATS | dtypes.INDICES | {dtypes.INT8, dtypes.BOOL}, x=x)
    check_dtype(ONLY_BOOL, mask=mask)
    return x.with_shape(dims.broadcast(x.shape, dims.broadcast(mask.shape, value.shape)))


@operator(_masked_fill_type, elementwise=True, linear_ports=linear_in(("x", "value")))
def MaskedFill(x: Operand, mask: Auxiliary, value: Operand) -> Tensor:
    """Gives `value`, in x's dtype, where the mask is true, and x elsewhere."""
    return emit(MaskedFill, locals())


@MaskedFill.gradient
def _masked_fill_gradient(dy: Tensor, mask: Tensor) -> Gradients:
    return {"x": SelectV2(mask, 0, dy), "value": SelectV2(mask, dy, 0)}
