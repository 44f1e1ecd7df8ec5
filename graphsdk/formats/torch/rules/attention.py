"""scaled_dot_product_attention, as one PromptFlashAttention wherever that operator can take it."""

import math

from graphsdk import ops
from graphsdk.errors import RuleError, require
from graphsdk.formats.torch.rules.call import TorchCall, rank, rule
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, known_shape
from graphsdk.transforms.recognize import fused_attention

_HEADS = -3


@rule("scaled_dot_product_attention")
def _attention(
    call: TorchCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | Tensor | None,
    enable_gqa: bool,
) -> Tensor:
    require(dropout_p == 0, "torch's random numbers cannot be reproduced; call eval() on the module first")
    head_size = call.sizes_of(query)[-1]
    if scale is None:
        scale = (
            call.cast(head_size, dtypes.FP64) ** -0.5 if isinstance(head_size, Tensor) else max(head_size, 1) ** -0.5
        )
    hidden, bias = (ops.LogicalNot(mask), None) if mask is not None and mask.data_type is dtypes.BOOL else (None, mask)
    if is_causal and mask is not None:
        above = _above_diagonal(call, query, key)
        hidden, is_causal = above if hidden is None else ops.LogicalOr(hidden, above), False

    if not isinstance(scale, Tensor) and rank(query) == rank(key) == rank(value) in (3, 4):
        # Without a dimension of heads, the batch serves as one.
        operands = [x if rank(x) == 4 else x[:, None] for x in (query, key, value)]
        masks = [x if x is None or rank(query) == 4 or rank(x) < 3 else x[:, None] for x in (hidden, bias)]
        fused = fused_attention(*operands, scale=scale, hidden=masks[0], bias=masks[1], is_causal=is_causal)
        if fused is not None:
            return call.reshape(fused, call.sizes())

    if enable_gqa:
        key, value = (_with_heads_of(call, x, query) for x in (key, value))
    scores = ops.BatchMatMul(at_least_fp32(query), at_least_fp32(key), adj_x2=True)
    scores = scores * call.cast(scale, scores.data_type)
    if bias is not None:
        scores = scores + as_dtype(bias, scores.data_type)
    if is_causal:
        hidden = _above_diagonal(call, query, key)
    if hidden is not None:
        scores = ops.SelectV2(hidden, call.cast(-math.inf, scores.data_type), scores)
    sees_nothing = ops.ReduceAll(ops.Equal(scores, -math.inf), [-1], keep_dims=True)
    weights = ops.MaskedFill(ops.SoftmaxV2(ops.MaskedFill(scores, sees_nothing, 0)), sees_nothing, 0)
    return ops.BatchMatMul(weights, at_least_fp32(value))


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention_kernel(
    call: TorchCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> list[Tensor | RuleError]:
    """This is what a recording sees of attention."""
    has_fewer_keys = known_shape(key)[_HEADS] != known_shape(query)[_HEADS]
    result = _attention(call, query, key, value, mask, dropout_p, is_causal, scale, has_fewer_keys)
    return [result, RuleError("graphsdk's attention does not give the log-sum-exp")]


def _above_diagonal(call: TorchCall, query: Tensor, key: Tensor) -> Tensor:
    return call.count_up_to(call.sizes_of(key)[-2]) > call.count_up_to(call.sizes_of(query)[-2])[:, None]


def _with_heads_of(call: TorchCall, x: Tensor, query: Tensor) -> Tensor:
    """Repeat each key or value head for all the query heads that share it."""
    heads, own_heads = call.sizes_of(query)[_HEADS], call.sizes_of(x)[_HEADS]
    return ops.GatherV2(x, call.count_up_to(heads) * own_heads / heads, _HEADS)
