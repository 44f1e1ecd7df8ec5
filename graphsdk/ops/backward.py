"""Operators that only `grad` makes. They are not public, but graph files hold them."""

from typing import Any, Literal

from graphsdk.ir import Effect, TensorType, dtypes
from graphsdk.ops import dropout, hcom, indexing, rules
from graphsdk.ops.define import Auxiliary, Operand, Static, Tensor, emit, emit_all, operator


def _gelu_grad(dy: TensorType, x: TensorType, **_: Any) -> TensorType:
    rules.check_dtype(dtypes.FLOATS, x=x)
    rules.check_dtype(frozenset({x.dtype}), dy=dy)
    rules.check_shape(x.shape, dy=dy)
    return x


@operator(_gelu_grad)
def GeluGrad(dy: Operand, x: Operand, *, approximate: Literal["none", "tanh"]) -> Tensor:
    """dy times the slope of GeluV2 at x."""
    return emit(GeluGrad, locals())


def _sum_to_shape(x: TensorType, shape: TensorType) -> TensorType:
    rules.check_dtype(dtypes.FLOATS | {dtypes.INT64}, x=x)
    result = x.with_shape(rules.sizes("shape", shape))
    rules.check_broadcasts_to(x.shape, shape=result)
    return result


@operator(_sum_to_shape)
def SumToShape(x: Operand, shape: Static) -> Tensor:
    """The sum over what broadcasting from `shape` repeated, for when only the feeds tell what that is."""
    return emit(SumToShape, locals())


def _strided_slice_grad(dy: TensorType, *bounds: TensorType, **masks: Any) -> TensorType:
    result = dy.with_shape(rules.sizes("shape", bounds[-1]))
    rules.check_shape(indexing.strided_slice_type(result, *bounds[:-1], **masks).shape, dy=dy)
    return result


@operator(_strided_slice_grad)
def StridedSliceGrad(
    dy: Operand,
    begin: Static,
    end: Static,
    strides: Static,
    shape: Static,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """Zeros of this shape, with dy where the StridedSlice reads."""
    return emit(StridedSliceGrad, locals())


def _attention_grad(*operands: Any, **attrs: Any) -> list[TensorType]:
    result = dropout.attention_type(*operands[:-1], **attrs)
    rules.check_dtype(frozenset({result.dtype}), dy=operands[-1])
    rules.check_shape(result.shape, dy=operands[-1])
    return list(operands[:3])


@operator(_attention_grad)
def AttentionGrad(
    query: Operand,
    key: Operand,
    value: Operand,
    keep: Auxiliary | None,
    atten_mask: Auxiliary | None,
    dy: Operand,
    *,
    p: float,
    num_heads: int,
    scale_value: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: dropout.Layout,
    num_key_value_heads: int,
    sparse_mode: dropout.SparseMode,
) -> list[Tensor]:
    """The gradients of query, key and value. It computes the weights again, a block at a time."""
    return emit_all(AttentionGrad, locals())


@operator(hcom.sent_type, Effect.COMMUNICATION)
def HcomCheckLoss(x: Operand, group: str) -> Tensor:
    """Fails the run unless all ranks of the group have the same x, as the backward pass takes for granted."""
    return emit(HcomCheckLoss, locals())
