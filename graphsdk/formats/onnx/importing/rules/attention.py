"""Attention and rotary positions. Their rarer settings are left to the functions that ONNX defines them with."""

from graphsdk import ops
from graphsdk.errors import RuleError, require
from graphsdk.formats.onnx.importing.registry import OnnxCall, import_rule
from graphsdk.ir import dims, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import count_up_to, known_shape, size_of
from graphsdk.transforms.recognize import fused_attention

_SWAP_HEADS_AND_POSITIONS = [0, 2, 1, 3]


def _in_heads(x: Tensor, head_count: int | None) -> Tensor:
    """Return x as [batch, heads, positions, size]. It may be [batch, positions, heads * size]."""
    if len(known_shape(x)) == 4:
        return x
    if len(known_shape(x)) != 3 or not head_count:
        raise RuleError("it needs 4 dimensions, or 3 and the number of heads")
    return ops.Transpose(ops.Reshape(x, [head_count, -1], axis=2), _SWAP_HEADS_AND_POSITIONS)


def _in_layout_of(y: Tensor, x: Tensor) -> Tensor:
    """Undo `_in_heads` on the result."""
    return y if len(known_shape(x)) == 4 else ops.Reshape(ops.Transpose(y, _SWAP_HEADS_AND_POSITIONS), [-1], axis=2)


@import_rule("Attention", rounds_once=True)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    call: OnnxCall,
) -> list[Tensor] | None:
    """`qk_matmul_output_mode` is about the fourth output, which is left to the function."""
    working_dtype = dtypes.onnx_number(dtypes.promote(query.data_type, dtypes.FP32))
    has_window = (left_window_size, right_window_size) != (-1, -1)
    has_other_dtypes = softmax_precision not in (None, working_dtype) or value.data_type is not query.data_type
    if softcap or has_window or has_other_dtypes or key_counts is not None or any(call.outputs[3:]):
        return None
    require((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    queries, keys, values = _in_heads(query, q_num_heads), _in_heads(key, kv_num_heads), _in_heads(value, kv_num_heads)
    if past_key is not None and past_value is not None:
        keys, values = ops.ConcatV2([past_key, keys], 2), ops.ConcatV2([past_value, values], 2)
    key_count, head_size = known_shape(keys)[2:]
    may_need_padding = mask is not None and (key_count == dims.UNKNOWN or known_shape(mask)[-1:] != (key_count,))
    if may_need_padding or not dims.is_static(head_size):
        return None

    hidden, bias = (ops.LogicalNot(mask), None) if mask is not None and mask.data_type is dtypes.BOOL else (None, mask)
    is_triangle = bool(is_causal) and hidden is None and past_key is None
    if is_causal and not is_triangle:
        last_seen = count_up_to(query, size_of(queries, 2)) + (0 if past_key is None else size_of(past_key, 2))
        is_future = count_up_to(query, size_of(keys, 2)) > last_seen[:, None]
        hidden = is_future if hidden is None else ops.LogicalOr(hidden, is_future)
    scale = int(head_size) ** -0.5 if scale is None else scale
    y = fused_attention(queries, keys, values, scale=scale, hidden=hidden, bias=bias, is_causal=is_triangle)
    return None if y is None else [_in_layout_of(y, query), keys, values]


@import_rule("RotaryEmbedding")
def _rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int | None = None,
) -> Tensor | None:
    heads = _in_heads(x, num_heads)
    if interleaved or rotary_embedding_dim not in (0, known_shape(heads)[3]):
        return None

    def for_both_halves(table: Tensor) -> Tensor:
        rows = table if positions is None else ops.GatherV2(table, positions, 0)
        return ops.Unsqueeze(ops.ConcatV2([rows, rows], -1), axes=[-3])

    return _in_layout_of(ops.RotaryMul(heads, for_both_halves(cos), for_both_halves(sin)), x)
