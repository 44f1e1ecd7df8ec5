"""Attention."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ops import rules
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, operator

CAUSAL_MASK_SIZE = 2048
WHOLE_PAST = 214748647  # GE's default, which has nine digits
SOFT_MASK_WEIGHT = -10000.0
MAX_HEADS, MAX_HEAD_SIZE, MAX_GROUP = 256, 512, 64


@functools.cache
def causal_mask() -> dtypes.Array:
    """The one mask that sparse modes 2 to 4 take. Nobody may write to it."""
    return np.triu(np.ones((CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE), bool), 1)


def window(mode: int, attrs: Mapping[str, Any]) -> tuple[float, float]:
    """How far back and ahead a query sees in a sparse mode, from its own place among the keys."""
    return (
        (math.inf, math.inf)
        if mode == 1
        else (math.inf, 0)
        if mode in (2, 3)
        else (attrs["pre_tokens"], attrs["next_tokens"])
    )


class Heads(NamedTuple):
    """An operand's sizes, whatever its layout."""

    batch: Dim
    length: Dim
    size: Dim


def _heads(name: str, operand: TensorType, layout: str, count: int) -> Heads:
    if layout == "BSH":
        batch, length, hidden = rules.shape_of(f"in layout BSH, {name}", operand, 3)
        return Heads(batch, length, dims.divide(hidden, count, f"with {count} heads, {name}'s last dimension"))
    batch, second, third, size = rules.shape_of(f"in layout {layout}, {name}", operand, 4)
    length, heads = (second, third) if layout == "BSND" else (third, second)
    dims.merge(heads, count, f"in layout {layout}, {name}'s head dimension and its number of heads")
    return Heads(batch, length, size)


def _at_least(size: Dim, needed: Dim) -> bool:
    return not (dims.is_static(size) and dims.is_static(needed)) or int(size) >= int(needed)


def _one_or(size: Dim, other: Dim) -> bool:
    return not dims.differ(size, 1) or not dims.differ(size, other)


def is_present(mask: TensorType) -> bool:
    """An empty mask counts as absent."""
    return 0 not in (mask.shape or ())


def _check_operands(
    query: TensorType, key: TensorType, value: TensorType, layout: str, num_heads: int, kv_heads: int
) -> tuple[Heads, Heads]:
    require(query.dtype is not dtypes.INT8, "an int8 query is not implemented; use a float type")
    rules.check_dtype(dtypes.FLOATS, query=query)
    rules.check_dtype(frozenset({query.dtype}), key=key, value=value)
    require(1 <= num_heads <= MAX_HEADS, f"num_heads must be from 1 to {MAX_HEADS}; got {num_heads}")
    require(
        kv_heads > 0 and num_heads % kv_heads == 0 and num_heads // kv_heads <= MAX_GROUP,
        f"num_key_value_heads ({kv_heads}) must divide num_heads ({num_heads}), at most {MAX_GROUP} times",
    )
    rules.check_shape(key.shape, value=value)
    q, k = _heads("query", query, layout, num_heads), _heads("key", key, layout, kv_heads)
    size = dims.merge(q.size, k.size, "the head sizes of query and key")
    require(_at_least(MAX_HEAD_SIZE, size), f"a head has at most {MAX_HEAD_SIZE} elements, not {size}")
    return Heads(dims.merge(q.batch, k.batch, "the batch sizes of query and key"), q.length, size), k


def _check_mask(mask: TensorType, query: TensorType, q: Heads, k: Heads, mode: int, inner_precise: int) -> None:
    rules.check_dtype(frozenset({dtypes.BOOL, dtypes.INT8, dtypes.UINT8, dtypes.FP16}), atten_mask=mask)
    if mask.dtype is dtypes.FP16:
        require(
            query.dtype is not dtypes.BF16 and mode < 2 and (query.dtype is not dtypes.FP16 or inner_precise == 1),
            "a float16 atten_mask needs sparse_mode 0 or 1, a query that is not bfloat16, and for a float16 "
            "query inner_precise=1; use a bool mask",
        )
    if mask.shape is None:
        return
    require(2 <= len(mask.shape) <= 4, "atten_mask must have 2, 3 or 4 dimensions")
    if mode >= 2:
        expected = (1,) * (len(mask.shape) - 2) + (CAUSAL_MASK_SIZE,) * 2
        rules.check_shape(expected, **{f"in sparse_mode {mode}, whatever the length, atten_mask": mask})
        return
    *leading, rows, columns = mask.shape
    require(not leading or _one_or(leading[0], q.batch), f"atten_mask's first dimension must be 1 or {q.batch}")
    require(len(leading) < 2 or not dims.differ(leading[1], 1), "all heads share atten_mask; its dimension 1 is 1")
    require(
        _at_least(rows, q.length) and _at_least(columns, k.length),
        f"atten_mask must cover {q.length} queries by {k.length} keys",
    )


def _check_shift(shift: TensorType, query: TensorType, q: Heads, k: Heads, num_heads: int) -> None:
    rules.check_dtype(
        frozenset({query.dtype} if query.dtype in dtypes.HALVES else {query.dtype, dtypes.FP16}), pse_shift=shift
    )
    batch, heads, rows, columns = rules.shape_of("pse_shift", shift, 4)
    require(
        _one_or(batch, q.batch)
        and not dims.differ(heads, num_heads)
        and _at_least(rows, q.length)
        and _at_least(columns, k.length),
        f"pse_shift must be [1 or {q.batch}, {num_heads}, at least {q.length}, at least {k.length}]",
    )


def _check_lengths(name: str, lengths: TensorType | None, batch: Dim, limit: Dim) -> None:
    if lengths is None:
        return
    rules.check_dtype(dtypes.INDICES, **{name: lengths})
    require(len(lengths.shape or ()) <= 1, f"{name} must be a number or a flat list")
    count = lengths.shape[0] if lengths.shape else 1
    require(count == 1 or _at_least(count, batch), f"{name} must hold one length, or one for each of {batch} batches")
    for length in (lengths.ints or ())[: int(batch) if dims.is_static(batch) else 1]:
        require(length >= 0 and _at_least(limit, length), f"{name} holds {length}; lengths run from 0 to {limit}")


def _check_window(mode: int, pre: int, following: int, q: Heads, k: Heads) -> None:
    if mode in (0, 4):
        require(pre + following >= 0, "pre_tokens + next_tokens cannot be negative: the window would be empty")
    if mode == 0:
        require(following >= 0 or _at_least(q.length, 1 - following), "-next_tokens must be below the query length")
        require(pre >= 0 or _at_least(k.length, 1 - pre), "-pre_tokens must be below the key length")


def _output_type(result: TensorType, scale: TensorType | None, offset: TensorType | None, width: Dim) -> TensorType:
    if scale is None:
        rules.refuse("needs quant_scale2", quant_offset2=offset)
        return result
    rules.check_dtype(frozenset({dtypes.FP32, result.dtype}), quant_scale2=scale)
    rules.check_dtype(frozenset({scale.dtype}), quant_offset2=offset)
    rules.check_shape(scale.shape, quant_offset2=offset)
    count = dims.UNKNOWN if scale.shape is None else dims.product(scale.shape)
    require(_one_or(count, width), f"quant_scale2 must hold 1 or {width} elements, not {count}")
    return result.with_dtype(dtypes.INT8)


def prompt_attention_type(
    *operands: Any, num_heads: int, input_layout: str, sparse_mode: int, **attrs: Any
) -> TensorType:
    query, key, value, shift, mask, lengths, kv_lengths, deq1, quant1, deq2, scale, offset = operands
    q, k = _check_operands(query, key, value, input_layout, num_heads, attrs["num_key_value_heads"] or num_heads)
    rules.refuse("is for int8 inputs", deq_scale1=deq1, quant_scale1=quant1, deq_scale2=deq2)
    if mask is not None and is_present(mask):
        _check_mask(mask, query, q, k, sparse_mode, attrs["inner_precise"])
        _check_window(sparse_mode, attrs["pre_tokens"], attrs["next_tokens"], q, k)
    else:
        require(sparse_mode == 0, f"sparse_mode {sparse_mode} needs an atten_mask")
    if shift is not None:
        _check_shift(shift, query, q, k, num_heads)
    _check_lengths("actual_seq_lengths", lengths, q.batch, q.length)
    _check_lengths("actual_seq_lengths_kv", kv_lengths, q.batch, k.length)
    shape = rules.shape_of("query", query, 3 if input_layout == "BSH" else 4)
    if input_layout == "BNSD_BSND":
        shape = (q.batch, q.length, num_heads, q.size)
    return _output_type(query.with_shape(shape), scale, offset, dims.product((num_heads, q.size)))


@operator(prompt_attention_type)
def PromptFlashAttention(
    query: Operand,
    key: Operand,
    value: Operand,
    pse_shift: Operand | None = None,
    atten_mask: Auxiliary | None = None,
    actual_seq_lengths: Auxiliary | None = None,
    actual_seq_lengths_kv: Auxiliary | None = None,
    deq_scale1: Auxiliary | None = None,
    quant_scale1: Auxiliary | None = None,
    deq_scale2: Auxiliary | None = None,
    quant_scale2: Auxiliary | None = None,
    quant_offset2: Auxiliary | None = None,
    *,
    num_heads: int,
    scale_value: float = 1.0,
    pre_tokens: int = WHOLE_PAST,
    next_tokens: int = 0,
    input_layout: Literal["BSH", "BSND", "BNSD", "BNSD_BSND"] = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: Literal[0, 1, 2, 3, 4] = 0,
    inner_precise: Literal[0, 1, 2, 3] = 1,
) -> Tensor:
    """softmax(mask(scale_value * Q K^T + pse_shift)) V, in memory that is linear in the length.

    There is no implicit 1/sqrt(D). In a mask, true or 1 hides a key; a float16 mask adds -10000 times
    itself to the score. With i the query's position, j the key's, and d the key length less the query
    length, these keys are visible:

    | sparse_mode | atten_mask | Visible |
    |---|---|---|
    | 0 | none | all |
    | 0 | given | mask is 0, and i - pre_tokens <= j <= i + next_tokens |
    | 1 | needed | mask is 0 |
    | 2 | the triangle | j <= i |
    | 3 | the triangle | j <= i + d |
    | 4 | the triangle | i + d - pre_tokens <= j <= i + d + next_tokens |

    So a mask in mode 0 is causal unless next_tokens is raised; use mode 1 for a padding mask. The
    triangle is `np.triu(np.ones((2048, 2048), bool), 1)` for any length, and any other mask is refused.
    A row with no visible key gives 0, as do rows past the actual length. Arithmetic is fp32 or better
    for every inner_precise. With quant_scale2 the output is int8: round(out * quant_scale2 +
    quant_offset2), ties to even, saturated. int8 inputs and the TND layout are not implemented.
    """
    return emit(PromptFlashAttention, locals())


def _incremental_attention(
    query: TensorType, key: list[TensorType], value: list[TensorType], *operands: Any, num_heads: int, **attrs: Any
) -> TensorType:
    shift, mask, lengths, deq1, quant1, deq2, scale, offset, antiquant_scale, antiquant_offset, table, padding = (
        operands
    )
    rules.refuse("is for int8 inputs", dequant_scale1=deq1, quant_scale1=quant1, dequant_scale2=deq2)
    rules.refuse("is not implemented", antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset)
    rules.refuse("is not implemented", block_table=table, kv_padding_size=padding)
    require(key, "key and value must hold at least one tensor")
    layout, kv_heads = attrs["input_layout"], attrs["num_key_value_heads"] or num_heads
    shape = rules.shape_of("query", query, 3 if layout == "BSH" else 4)
    batch, one = shape[0], query
    if len(key) > 1:
        batch = dims.merge(batch, len(key), "the batch size and the number of keys")
        one = query.with_shape((1, *shape[1:]))
    for pair in zip(key, value, strict=True):
        q, k = _check_operands(one, *pair, layout, num_heads, kv_heads)
        q = q._replace(batch=batch, length=dims.merge(q.length, 1, "the query's length and 1"))
        if shift is not None:
            _check_shift(shift, query, q, k, num_heads)
        if mask is not None and is_present(mask):
            rules.check_dtype(frozenset({dtypes.BOOL, dtypes.INT8, dtypes.UINT8}), atten_mask=mask)
            by_batch = mask.with_shape(
                mask.shape and (mask.shape[0], 1, *mask.shape[1:]) if len(mask.shape or ()) == 2 else mask.shape
            )
            _check_mask(by_batch, query, q, k, 1, 1)
    _check_lengths("actual_seq_lengths", lengths, batch, k.length if len(key) == 1 else dims.UNKNOWN)
    return _output_type(query.with_shape(shape), scale, offset, dims.product((num_heads, q.size)))


@operator(_incremental_attention)
def IncreFlashAttention(
    query: Operand,
    key: Sequence[Operand],
    value: Sequence[Operand],
    pse_shift: Operand | None = None,
    atten_mask: Auxiliary | None = None,
    actual_seq_lengths: Auxiliary | None = None,
    dequant_scale1: Auxiliary | None = None,
    quant_scale1: Auxiliary | None = None,
    dequant_scale2: Auxiliary | None = None,
    quant_scale2: Auxiliary | None = None,
    quant_offset2: Auxiliary | None = None,
    antiquant_scale: Auxiliary | None = None,
    antiquant_offset: Auxiliary | None = None,
    block_table: Auxiliary | None = None,
    kv_padding_size: Auxiliary | None = None,
    *,
    num_heads: int,
    scale_value: float = 1.0,
    input_layout: Literal["BSH", "BSND", "BNSD"] = "BSH",
    num_key_value_heads: int = 0,
    block_size: Literal[0] = 0,
    inner_precise: Literal[0, 1, 2, 3] = 1,
) -> Tensor:
    """PromptFlashAttention for one query in each batch, with no window.

    key and value are lists: one tensor for the whole batch, or one for each batch, whose lengths may differ.
    actual_seq_lengths counts keys here. A mask is [B, keys], [B, 1, keys] or [B, 1, 1, keys]. Paged and int8
    caches are not implemented.
    """
    return emit(IncreFlashAttention, locals())
