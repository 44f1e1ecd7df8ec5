"""Attention in standard ONNX. Unlike the kernels, these rules hold all the scores in memory at once.

In the name of a layout, B is the batch, N the heads, S the sequence, D the size of a head, and H is N times D.
"""

import math
from typing import NamedTuple

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, Unsupported, onnx_rule, rank_of
from graphsdk.formats.onnx.rules.nn import softmax
from graphsdk.formats.onnx.rules.reduce import any_along
from graphsdk.ir import Node, Value, dims, dtypes
from graphsdk.ops.rules.attention_types import SOFT_MASK_WEIGHT, is_present, kv_head_count, window

SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)  # between BSND and BNSD

# The values of sparse_mode that matter here.
_NO_WINDOW = 1  # Only the mask hides keys.
_FIRST_WITH_IMPLIED_MASK = 2  # From this one on, the mask has a fixed form, which the window stands for.
_FIRST_ALIGNED_AT_END = 3  # From this one on, the last query is aligned with the last key.


class _Modifiers(NamedTuple):
    """The optional inputs that change the scores. Each has four dimensions, and broadcasts against the scores."""

    shift: str | None
    mask: str | None
    query_lengths: str | None
    key_lengths: str | None


@onnx_rule(ops.PromptFlashAttention)
def _prompt_attention(emitter: Emitter, node: Node) -> str:
    query = _to_bnsd(emitter, node, node.input("query"), node.attrs["num_heads"])
    key = _to_bnsd(emitter, node, node.input("key"), kv_head_count(node.attrs))
    value = _to_bnsd(emitter, node, node.input("value"), kv_head_count(node.attrs))
    mask = _mask_of(node)
    sparse_mode = node.attrs["sparse_mode"] if mask else _NO_WINDOW
    reads_mask = sparse_mode < _FIRST_WITH_IMPLIED_MASK
    modifiers = _Modifiers(
        shift=_shift(emitter, node),
        mask=_mask_in_4d(emitter, mask, axes_missing_from_2d=(0, 1)) if mask and reads_mask else None,
        query_lengths=_lengths(emitter, node.optional_input("actual_seq_lengths"), query),
        key_lengths=_lengths(emitter, node.optional_input("actual_seq_lengths_kv"), query),
    )
    result = _attend(emitter, node, (query, key, value), modifiers, sparse_mode)
    return _from_bnsd(emitter, node, _quantize(emitter, node, result))


@onnx_rule(ops.IncreFlashAttention)
def _incremental_attention(emitter: Emitter, node: Node) -> str:
    """Attend once for each key tensor. There is either one for the whole batch, or one for each entry of it."""
    query = _to_bnsd(emitter, node, node.input("query"), node.attrs["num_heads"])
    keys, values = node.input_list("key"), node.input_list("value")
    mask = _mask_of(node)
    modifiers = _Modifiers(
        shift=_shift(emitter, node),
        mask=_mask_in_4d(emitter, mask, axes_missing_from_2d=(1, 2)) if mask else None,
        query_lengths=None,
        key_lengths=_lengths(emitter, node.optional_input("actual_seq_lengths"), query),
    )

    def batch_entry(x: str, index: int) -> str:
        if len(keys) == 1:
            return x
        position = emitter.op(
            "Mod", emitter.ints(index), emitter.size(x, 0)
        )  # A batch dimension of 1 serves every entry.
        return emitter.op("Gather", x, position, axis=0)

    results = []
    for index in range(len(keys)):
        key = _to_bnsd(emitter, node, keys[index], kv_head_count(node.attrs))
        value = _to_bnsd(emitter, node, values[index], kv_head_count(node.attrs))
        own_query = batch_entry(query, index)
        own_modifiers = _Modifiers(*(None if x is None else batch_entry(x, index) for x in modifiers))
        results.append(_attend(emitter, node, (own_query, key, value), own_modifiers, _NO_WINDOW))
    result = emitter.op("Concat", *results, axis=0)
    return _from_bnsd(emitter, node, _quantize(emitter, node, result))


def _to_bnsd(emitter: Emitter, node: Node, value: Value, head_count: int) -> str:
    layout = node.attrs["input_layout"]
    x = emitter.upcast(value)
    if layout.startswith("BNSD"):
        return x
    if layout == "BSH":
        head_size = emitter.op("Div", emitter.size(x, 2), emitter.ints(head_count))
        x = emitter.reshape_to(x, emitter.concat(emitter.shape(x, end=2), emitter.ints(head_count), head_size))
    return emitter.op("Transpose", x, perm=SWAP_HEADS_AND_TOKENS)


def _from_bnsd(emitter: Emitter, node: Node, x: str) -> str:
    layout = node.attrs["input_layout"]
    if layout == "BNSD":
        return x
    x = emitter.op("Transpose", x, perm=SWAP_HEADS_AND_TOKENS)
    if layout != "BSH":
        return x
    hidden_size = emitter.op("ReduceProd", emitter.shape(x, 2))
    return emitter.reshape_to(x, emitter.concat(emitter.shape(x, end=2), hidden_size))


def _shift(emitter: Emitter, node: Node) -> str | None:
    shift = node.optional_input("pse_shift")
    return emitter.get(shift) if shift else None


def _mask_of(node: Node) -> Value | None:
    mask = node.optional_input("atten_mask")
    return mask if mask and is_present(mask.type) else None


def _mask_in_4d(emitter: Emitter, mask: Value, *, axes_missing_from_2d: tuple[int, int]) -> str:
    """Return the mask with four dimensions. The operators differ in what a mask with two means."""
    if rank_of(mask) == 4:
        return emitter.get(mask)
    missing_axes = axes_missing_from_2d if rank_of(mask) == 2 else (1,)
    return emitter.op("Unsqueeze", emitter.get(mask), emitter.ints(*missing_axes))


def _lengths(emitter: Emitter, lengths: Value | None, query: str) -> str | None:
    """Return the lengths with the shape [B, 1, 1, 1]. Any beyond the batch size are dropped."""
    if lengths is None:
        return None
    for_batch = emitter.op("Slice", emitter.int_vector(lengths), emitter.ints(0), emitter.size(query, 0))
    return emitter.reshape(for_batch, -1, 1, 1, 1)


def _attend(emitter: Emitter, node: Node, qkv: tuple[str, str, str], modifiers: _Modifiers, sparse_mode: int) -> str:
    """Return the attention of a query, a key and a value in BNSD. A query that can see no key gets zeros."""
    query, key, value = qkv
    key = _repeat_heads(emitter, node, key)
    value = _repeat_heads(emitter, node, value)
    query_count = emitter.size(query, 2)
    key_count = emitter.size(key, 2)
    query_index = emitter.reshape(emitter.arange(query_count), 1, 1, -1, 1)
    key_index = emitter.reshape(emitter.arange(key_count), 1, 1, 1, -1)
    query_lengths = modifiers.query_lengths or query_count
    key_lengths = modifiers.key_lengths or key_count

    def cropped(x: str) -> str:
        """Cut a shift or a mask, which may be larger, to the size of the scores."""
        return emitter.op("Slice", x, emitter.ints(0, 0), emitter.concat(query_count, key_count), emitter.ints(2, 3))

    products = emitter.op("MatMul", query, emitter.transpose_matrices(key, 4))
    scale = emitter.hide_from_optimizer(emitter.const(node.attrs["scale_value"], query))
    scores = emitter.op("Mul", products, scale)

    is_real_query = emitter.predicate("Less", query_index, query_lengths)
    is_real_key = emitter.predicate("Less", key_index, key_lengths)
    is_visible = emitter.op("And", is_real_query, is_real_key)
    if modifiers.shift:
        shift = emitter.cast(cropped(modifiers.shift), emitter.dtypes[query])
        scores = emitter.op("Add", scores, shift)
        is_shifted_out = emitter.predicate("Equal", shift, emitter.const(-math.inf, query))  # It may hide a whole row.
        is_visible = emitter.op("And", is_visible, emitter.op("Not", is_shifted_out))
    distance = emitter.op("Sub", key_index, query_index)
    alignment = (
        emitter.op("Sub", key_lengths, query_lengths) if sparse_mode >= _FIRST_ALIGNED_AT_END else emitter.ints(0)
    )
    is_visible = _within_window(
        emitter, is_visible, emitter.op("Sub", distance, alignment), window(sparse_mode, node.attrs)
    )

    is_unmasked = is_visible
    if modifiers.mask and emitter.dtypes[modifiers.mask] is dtypes.FP16:  # A mask of floats only lowers the scores.
        mask = emitter.cast(cropped(modifiers.mask), emitter.dtypes[query])
        scores = emitter.op("Add", scores, emitter.op("Mul", mask, emitter.const(SOFT_MASK_WEIGHT, query)))
        is_unmasked = emitter.op("And", is_visible, emitter.predicate("Less", mask, emitter.const(1, query)))
    elif modifiers.mask:
        mask = emitter.cast(cropped(modifiers.mask), dtypes.BOOL)
        is_visible = emitter.op("And", is_visible, emitter.op("Not", mask))
        is_unmasked = is_visible

    scores = emitter.where(is_visible, scores, emitter.const(-math.inf, query))
    weights = softmax(emitter, scores, shape=(dims.UNKNOWN,) * 4, axes=[3])
    if modifiers.key_lengths:  # Values past the length may hold anything, NaN included.
        is_real_value = emitter.transpose_matrices(emitter.predicate("Less", key_index, key_lengths), 4)
        value = emitter.where(is_real_value, value, emitter.const(0, value))
    sees_a_key = any_along(emitter, is_unmasked, [3])
    return emitter.where(sees_a_key, emitter.op("MatMul", weights, value), emitter.const(0, query))


def _repeat_heads(emitter: Emitter, node: Node, x: str) -> str:
    """Repeat each head of a key or a value for all the query heads that share it."""
    head_count = node.attrs["num_heads"]
    group_size = head_count // kv_head_count(node.attrs)
    if group_size == 1:
        return x
    return emitter.op("Gather", x, emitter.ints(*(head // group_size for head in range(head_count))), axis=1)


def _within_window(emitter: Emitter, is_visible: str, distance: str, limits: tuple[float, float]) -> str:
    """Hide the keys that lie too far behind or ahead of their query. `distance` is positive for those ahead."""
    behind, ahead = limits
    if behind != math.inf:
        is_visible = emitter.op(
            "And", is_visible, emitter.predicate("GreaterOrEqual", distance, emitter.ints(-int(behind)))
        )
    if ahead != math.inf:
        is_visible = emitter.op("And", is_visible, emitter.predicate("LessOrEqual", distance, emitter.ints(int(ahead))))
    return is_visible


def _quantize(emitter: Emitter, node: Node, result: str) -> str:
    """Scale, offset and round a result in BNSD to the range of int8, if the node asks for that."""
    for op_type, port in (("Mul", "quant_scale2"), ("Add", "quant_offset2")):
        operand = node.optional_input(port)
        if operand is None:
            continue
        if not operand.type.is_static:
            raise Unsupported(f"the shape of {port} must be fixed")
        head_count = node.attrs["num_heads"] if math.prod(operand.type.sizes) > 1 else 1
        by_head = emitter.reshape(emitter.get(operand, emitter.dtypes[result]), head_count, 1, -1)
        result = emitter.op(op_type, result, by_head)
    if node.optional_input("quant_scale2") is None:
        return result
    return emitter.op("Clip", emitter.op("Round", result), emitter.const(-128, result), emitter.const(127, result))
