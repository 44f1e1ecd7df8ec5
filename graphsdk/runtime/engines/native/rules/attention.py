"""Attention, with and without a KV cache. Views here are BNSD: batch, heads, sequence and head size."""

import math
from typing import NamedTuple

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, Value, dtypes
from graphsdk.ops.rules import attention_types
from graphsdk.runtime.engines.native.assembler import Assembler
from graphsdk.runtime.engines.native.encoding import LIMITS
from graphsdk.runtime.engines.native.expressions import FLOAT_TYPES, Expression, constant, load
from graphsdk.runtime.engines.native.rules.registry import rule
from graphsdk.runtime.engines.native.views import Sizes, View
from graphsdk.runtime.engines.nodes import NOT_THE_CAUSAL_MASK, check_length

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_FARTHEST = 1 << 60  # stands for a window with no end
# A mask is turned into floats, once for all layers. Past this many, torch's kernel is better, as it goes by blocks.
_MAX_BIAS_ELEMENTS = 1 << 23
_MULTIPLY_ADD_NANOSECONDS = 0.03


class _Visibility(NamedTuple):
    """Which keys each query sees. These are fields of the instruction Attend."""

    before: int = _FARTHEST
    after: int = _FARTHEST
    aligns_ends: bool = False
    key_counts: View | None = None
    bias: View | None = None
    soft_mask: View | None = None


def _as_bnsd(asm: Assembler, x: View, layout: str, heads: int) -> View:
    x = asm.with_contiguous_rows(x)
    if layout == "BSH":
        x = asm.reshaped(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return x if layout == "BNSD" else x.permuted(_SWAP_HEADS_AND_TOKENS)


def _attend(asm: Assembler, node: Node, query: View, key: View, value: View, visibility: _Visibility) -> View:
    """Return the node's first output."""
    batch, heads, queries, head_size = query.shape
    _, kv_heads, keys, value_size = value.shape
    assert key.shape == (batch, kv_heads, keys, head_size) and heads % kv_heads == 0
    assert max(head_size, value_size) <= LIMITS["max_head_size"]
    result = asm.allocate(node.type.sizes)
    layout = attention_types.output_layout_of(node.attrs["input_layout"])
    asm.emit(
        "Attend",
        nanoseconds=batch * heads * queries * keys * (head_size + value_size) * _MULTIPLY_ADD_NANOSECONDS,
        batch=batch,
        heads=heads,
        kv_heads=kv_heads,
        queries=queries,
        keys=keys,
        head_size=head_size,
        value_size=value_size,
        scale=node.attrs["scale_value"],
        soft_mask_weight=attention_types.SOFT_MASK_WEIGHT,
        query=query,
        key=key,
        value=value,
        result=_as_bnsd(asm, result, layout, heads),
        **visibility._asdict(),
    )
    return result


def _operands(asm: Assembler, node: Node) -> list[View]:
    """Return the query in fp32, and the keys and values. A stored cache in a half type stays in it."""
    layout = attention_types.input_layout_of(node.attrs["input_layout"])
    views = [_as_bnsd(asm, asm.floats(node.input("query")), layout, node.attrs["num_heads"])]
    for port in ("key", "value"):
        (value,) = node.input_list(port)
        view = asm.floats(value) if asm.pending(value) else asm.view(value)
        views.append(_as_bnsd(asm, view, layout, attention_types.kv_head_count(node.attrs)))
    return views


def _key_counts(asm: Assembler, node: Node, port: str, key: View) -> View | None:
    lengths = node.optional_input(port)
    if lengths is None:
        return None
    batch, _, limit, _ = key.shape

    def check(smallest: int, largest: int) -> None:
        check_length(port, smallest, limit)
        check_length(port, largest, limit)

    counts = asm.checked_indices(lengths, lowest=0, highest=limit, check=check)
    return asm.reshaped(counts, (counts.size,)).broadcast_to((batch,))


def _has_usual_lengths(node: Node, port: str) -> bool:
    """Whether there is at most one length for each sequence. Further ones would not be checked."""
    lengths = node.optional_input(port)
    return lengths is None or math.prod(lengths.type.sizes) in (1, node.type.sizes[0])


def _by_key(asm: Assembler, value: Value, scores: Sizes) -> Expression:
    """Return a mask or a shift as [1 or batch, 1 or heads, keys, queries]."""
    view = asm.view(value)
    key = {2: (None, None), 3: (slice(None), None), 4: (slice(None), slice(None))}[len(view.shape)]
    return load(view.indexed([*key, slice(scores[2]), slice(scores[3])]).transposed())


def _stored_by_key(asm: Assembler, expression: Expression, scores: Sizes) -> View:
    """Store an expression of `_by_key` as floats, with room for whole tiles of queries."""
    batch, heads, queries, keys = scores
    shapes = [step.operand.shape for step in expression.steps if step.operand]
    leading = max(shape[0] for shape in shapes), max(shape[1] for shape in shapes)
    padded_queries = queries + -queries % LIMITS["query_tile"]
    padded = asm.allocate((*leading, keys, padded_queries))
    if padded_queries > queries:
        asm.compute(constant(0), padded)
    target = padded.narrowed(3, 0, queries)
    if queries == 1:  # A row of one element would be merged away, and leave rows that are not contiguous.
        asm.copy(asm.compute(expression, asm.allocate(target.shape)), target)
    else:
        asm.compute(expression, target)
    return padded.broadcast_to((batch, heads, keys, padded_queries))


def _biases(asm: Assembler, mask: Value | None, shift: Value | None, scores: Sizes) -> tuple[View | None, View | None]:
    """Return what to add to the scores, and the soft mask."""
    bias = shift and _by_key(asm, shift, scores)
    soft_mask = None
    if mask is not None and mask.type.dtype is dtypes.BOOL:
        bias = _by_key(asm, mask, scores).then("select", -math.inf, bias or 0)
    elif mask is not None:
        soft_mask = _stored_by_key(asm, _by_key(asm, mask, scores), scores)
    return bias and _stored_by_key(asm, bias, scores), soft_mask


def _can_attend_to_prompt(node: Node) -> bool:
    mask, shift = node.optional_input("atten_mask"), node.optional_input("pse_shift")
    if mask is not None and node.attrs["sparse_mode"] >= 2:  # The mask is checked now, and the window stands for it.
        if not mask.node.is_constant:
            return False
        mask = None
    if mask is not None and mask.type.dtype not in (dtypes.BOOL, dtypes.FP16):
        return False
    bias_elements = sum(math.prod(value.type.sizes) for value in (mask, shift) if value)
    has_query_lengths = node.optional_input("actual_seq_lengths") is not None
    has_usual_lengths = not has_query_lengths and _has_usual_lengths(node, "actual_seq_lengths_kv")
    return node.type.dtype in FLOAT_TYPES and has_usual_lengths and bias_elements <= _MAX_BIAS_ELEMENTS


@rule(ops.PromptFlashAttention, when=_can_attend_to_prompt)
def prompt_attention(asm: Assembler, node: Node) -> View:
    query, key, value = _operands(asm, node)
    mask, shift = node.optional_input("atten_mask"), node.optional_input("pse_shift")
    sparse_mode = 1 if mask is None else node.attrs["sparse_mode"]
    if mask is not None and sparse_mode >= 2:
        weight = mask.node.attrs["value"]
        require(asm.once(("is causal", mask), lambda: attention_types.is_causal_mask(weight)), NOT_THE_CAUSAL_MASK)
        mask = None
    scores = (*query.shape[:3], key.shape[2])
    bias, soft_mask = asm.once(("biases", mask, shift, scores), lambda: _biases(asm, mask, shift, scores))
    before, after = (
        int(max(-_FARTHEST, min(end, _FARTHEST))) for end in attention_types.window(sparse_mode, node.attrs)
    )
    key_counts = _key_counts(asm, node, "actual_seq_lengths_kv", key)
    return _attend(
        asm, node, query, key, value, _Visibility(before, after, sparse_mode >= 3, key_counts, bias, soft_mask)
    )


def _can_attend_incrementally(node: Node) -> bool:
    has_biases = node.optional_input("atten_mask") or node.optional_input("pse_shift")
    has_one_tensor_of_keys = len(node.input_list("key")) == 1
    is_plain = has_one_tensor_of_keys and not has_biases and _has_usual_lengths(node, "actual_seq_lengths")
    return node.type.dtype in FLOAT_TYPES and is_plain


@rule(ops.IncreFlashAttention, when=_can_attend_incrementally)
def incremental_attention(asm: Assembler, node: Node) -> View:
    query, key, value = _operands(asm, node)
    return _attend(
        asm, node, query, key, value, _Visibility(key_counts=_key_counts(asm, node, "actual_seq_lengths", key))
    )
