"""Causal attention in plain operators, whose backward pass keeps the scores of all pairs of tokens."""

import math
from collections.abc import Callable

from graphsdk import ops
from graphsdk.builder import GraphBuilder, TensorHolder
from graphsdk.ir.dtypes import DataType


def additive_mask(builder: GraphBuilder, positions: TensorHolder, window: int | None, dtype: DataType) -> TensorHolder:
    """Return [length, length], with 0 where a query sees a key and -inf elsewhere. `positions` is [length]."""
    distance = positions[:, None] - positions
    is_hidden = distance < 0
    if window is not None:
        is_hidden = ops.LogicalOr(is_hidden, distance >= window)
    hidden = builder.create_const(-math.inf, data_type=dtype)
    return ops.SelectV2(is_hidden, hidden, builder.create_const(0.0, data_type=dtype))


def attend(
    query: TensorHolder,
    key: TensorHolder,
    value: TensorHolder,
    *,
    scale: float,
    mask: TensorHolder,
    drop: Callable[[TensorHolder], TensorHolder],
) -> TensorHolder:
    """Attend with operands of [batch, heads, length, size], and return [batch, length, heads, size]."""
    assert query.shape
    heads = int(query.shape[1])
    # The query is far smaller than the scores, and scaling it first also keeps them within fp16's range.
    scores = ops.BatchMatMul(query * scale, _for_each_head(key, heads), adj_x2=True)
    weights = drop(ops.SoftmaxV2(scores + mask))
    return ops.Transpose(ops.BatchMatMul(weights, _for_each_head(value, heads)), [0, 2, 1, 3])


def _for_each_head(x: TensorHolder, heads: int) -> TensorHolder:
    """Repeat each key or value head for the query heads that share it."""
    assert x.shape
    batch_size, kv_heads, length, size = x.shape
    if kv_heads == heads:
        return x
    repeated = ops.BroadcastTo(ops.Unsqueeze(x, axes=[2]), [batch_size, kv_heads, heads // int(kv_heads), length, size])
    return ops.Reshape(repeated, [batch_size, heads, -1, size])
