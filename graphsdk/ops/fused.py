"""Operators that only passes make. They are not public, but dumps of compiled graphs hold them."""

import math
from typing import Any, Literal

from graphsdk.ir import Node, TensorType, dtypes
from graphsdk.ops import rules
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, emit_all, operator
from graphsdk.ops.linalg import batch_matmul_type
from graphsdk.ops.nn import layer_norm_type

# The tanh form of GELU equals x sigmoid(GELU_LINEAR x + GELU_CUBIC x^3), in which nothing cancels for negative x.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
GELU_FLAT_BEYOND = 40  # From this far out the slope of either form is exactly 0 or 1, even in double.


def activation_of(node: Node) -> str:
    """What FusedMatMul calls a Relu, Gelu or GeluV2."""
    return "relu" if node.op.name == "Relu" else "gelu" if node.attrs.get("approximate") == "none" else "gelu_tanh"


@operator(batch_matmul_type, packed="x2")
def FusedMatMul(
    x1: Operand,
    x2: Operand,
    bias: Operand | None = None,
    *,
    adj_x1: bool,
    adj_x2: bool,
    activation: Literal["relu", "squared_relu", "gelu", "gelu_tanh"],
) -> Tensor:
    """activation(x1 x2 + bias)."""
    return emit(FusedMatMul, locals())


@operator(lambda x: x.with_shape(()))
def SumOfSquares(x: Operand) -> Tensor:
    """The sum of x * x, with no tensor of squares."""
    return emit(SumOfSquares, locals())


def _add_layer_norm(
    x1: TensorType, x2: TensorType, gamma: TensorType, beta: TensorType, **attrs: Any
) -> list[TensorType]:
    rules.check_broadcasts_to(x1.shape, x2=x2)
    return [layer_norm_type(x1, gamma, beta, begin_norm_axis=-1, begin_params_axis=-1, **attrs)[0], x1]


@operator(_add_layer_norm)
def AddLayerNorm(x1: Operand, x2: Operand, gamma: Operand, beta: Operand, *, epsilon: float) -> list[Tensor]:
    """The LayerNorm of x1 + x2 over the last dimension, and that sum."""
    return emit_all(AddLayerNorm, locals())


def _cached_attention(query: TensorType, *operands: TensorType, **_: Any) -> list[TensorType]:
    key, value, key_cache, value_cache, position = operands
    rules.check_dtype(dtypes.INDICES, position=position)
    rules.check_scalar(position=position)
    batch, heads, length, size = rules.shape_of("query", query, 4)
    rules.check_shape((batch, rules.shape_of("key_cache", key_cache, 4)[1], length, size), key=key, value=value)
    return [query.with_shape((batch, length, heads, size)), key_cache, value_cache]


@operator(_cached_attention)
def CachedAttention(
    query: Operand,
    key: Operand,
    value: Operand,
    key_cache: Operand,
    value_cache: Operand,
    position: Auxiliary,
    *,
    scale_value: float,
) -> list[Tensor]:
    """Writes key and value into the caches at `position`, and attends causally. BNSD in; BSND and the caches out."""
    return emit_all(CachedAttention, locals())
