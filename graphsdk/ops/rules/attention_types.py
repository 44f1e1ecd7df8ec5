"""The checks that the attention operators' type rules share, and the meaning of their layouts and masks.

A layout names an operand's dimensions: B is the batch, S the sequence, N the heads, D the size of a head, and H is N
and D together. "BNSD_BSND" gives the layout of the inputs and then that of the output.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from graphsdk.errors import require
from graphsdk.ir import ArrayWeight, TensorType, Weight, dims, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.work import Work

AttentionLayout = Literal["BSH", "BSND", "BNSD", "BNSD_BSND"]
SparseMode = Literal[0, 1, 2, 3, 4]
Attributes = Mapping[str, Any]

CAUSAL_MASK_SIZE = 2048
WHOLE_PAST = 214748647  # GE's default for pre_tokens, which has nine digits
SOFT_MASK_WEIGHT = -10000.0
MAX_HEADS = 256
MAX_HEAD_SIZE = 512
MAX_HEADS_PER_KV_HEAD = 64
HARD_MASK_DTYPES = frozenset({dtypes.BOOL, dtypes.INT8, dtypes.UINT8})


@functools.cache
def causal_mask() -> dtypes.Array:
    """Return the one mask that sparse modes 2 to 4 take. Nobody may write to it."""
    return causal_mask_weight().read()


@functools.cache
def causal_mask_weight() -> Weight:
    """Return that mask as a weight. Its rows are windows onto one vector, so it takes no memory until it is read."""
    vector = np.arange(2 * CAUSAL_MASK_SIZE - 1) >= CAUSAL_MASK_SIZE
    return ArrayWeight(np.lib.stride_tricks.sliding_window_view(vector, CAUSAL_MASK_SIZE)[::-1])


def is_causal_mask(mask: Weight) -> bool:
    """Whether a weight holds that mask."""
    if mask is causal_mask_weight():
        return True
    expected = causal_mask()
    return mask.nbytes == expected.size and np.array_equal(mask.read().reshape(expected.shape), expected)


def window(sparse_mode: int, attrs: Attributes) -> tuple[float, float]:
    """Return how far back and how far ahead a query sees, from its own place among the keys."""
    if sparse_mode == 1:
        return math.inf, math.inf
    if sparse_mode in (2, 3):
        return math.inf, 0
    return attrs["pre_tokens"], attrs["next_tokens"]


def is_present(mask: TensorType | None) -> bool:
    """Whether there is a mask. An empty one counts as absent."""
    return mask is not None and 0 not in (mask.shape or ())


def kv_head_count(attrs: Attributes) -> int:
    """Return the number of key and value heads. The attribute's default, 0, stands for as many as query heads."""
    return int(attrs["num_key_value_heads"] or attrs["num_heads"])


def input_layout_of(layout: str) -> str:
    return layout.partition("_")[0]


def output_layout_of(layout: str) -> str:
    return layout.rpartition("_")[2]


def head_dimension(layout: str) -> int:
    """Return the dimension that has the heads, in the layout of the inputs or of the output."""
    return 1 if layout == "BNSD" else 2


class AttentionSizes(NamedTuple):
    """The sizes of an attention, whatever its layout."""

    batch: Dim
    queries: Dim
    keys: Dim
    head_size: Dim  # of the query and the key
    value_head_size: Dim  # of the value and the output


def _batch_length_and_head_size(name: str, operand: TensorType, layout: str, head_count: int) -> tuple[Dim, Dim, Dim]:
    if layout == "BSH":
        batch, length, hidden = checks.shape_with_rank(f"in layout BSH, {name}", operand, 3)
        return batch, length, dims.divide(hidden, head_count, f"with {head_count} heads, {name}'s last dimension")
    batch, second, third, head_size = checks.shape_with_rank(f"in layout {layout}, {name}", operand, 4)
    length, heads = (second, third) if layout == "BSND" else (third, second)
    dims.merge(heads, head_count, f"in layout {layout}, {name}'s head dimension and its number of heads")
    return batch, length, head_size


def _may_reach(size: Dim, needed: Dim) -> bool:
    """Whether a size is at least the needed one, or may turn out to be."""
    return not (dims.is_static(size) and dims.is_static(needed)) or int(size) >= int(needed)


def _may_be_one_or(size: Dim, other: Dim) -> bool:
    return not dims.differ(size, 1) or not dims.differ(size, other)


def check_operands(query: TensorType, key: TensorType, value: TensorType, attrs: Attributes) -> AttentionSizes:
    layout, heads, kv_heads = attrs["input_layout"], attrs["num_heads"], kv_head_count(attrs)
    require(query.dtype is not dtypes.INT8, "an int8 query is not implemented; use a float type")
    checks.check_dtype(dtypes.FLOATS, query=query)
    checks.check_same_dtype(query, key=key, value=value)
    require(1 <= heads <= MAX_HEADS, f"num_heads must be from 1 to {MAX_HEADS}; got {heads}")
    require(
        kv_heads > 0 and heads % kv_heads == 0 and heads // kv_heads <= MAX_HEADS_PER_KV_HEAD,
        f"num_key_value_heads ({kv_heads}) must divide num_heads ({heads}), at most {MAX_HEADS_PER_KV_HEAD} times",
    )
    checks.check_shape(key.shape and (*key.shape[:-1], dims.UNKNOWN), value=value)
    query_batch, queries, query_head_size = _batch_length_and_head_size("query", query, layout, heads)
    key_batch, keys, key_head_size = _batch_length_and_head_size("key", key, layout, kv_heads)
    head_size = dims.merge(query_head_size, key_head_size, "the head sizes of query and key")
    _, _, value_head_size = _batch_length_and_head_size("value", value, layout, kv_heads)
    for size in (head_size, value_head_size):
        require(_may_reach(MAX_HEAD_SIZE, size), f"a head has at most {MAX_HEAD_SIZE} elements, not {size}")
    batch = dims.merge(query_batch, key_batch, "the batch sizes of query and key")
    return AttentionSizes(batch, queries, keys, head_size, value_head_size)


def check_mask_shape(mask: TensorType, sizes: AttentionSizes, sparse_mode: int) -> None:
    if mask.shape is None:
        return
    require(2 <= len(mask.shape) <= 4, "atten_mask must have 2, 3 or 4 dimensions")
    *leading, rows, columns = mask.shape
    if sparse_mode >= 2:
        expected = (1,) * len(leading) + (CAUSAL_MASK_SIZE, CAUSAL_MASK_SIZE)
        checks.check_shape(expected, **{f"in sparse_mode {sparse_mode}, whatever the length, atten_mask": mask})
        return
    if leading:
        require(_may_be_one_or(leading[0], sizes.batch), f"atten_mask's first dimension must be 1 or {sizes.batch}")
    if len(leading) == 2:
        require(not dims.differ(leading[1], 1), "all heads share atten_mask, so its dimension 1 must have size 1")
    require(
        _may_reach(rows, sizes.queries) and _may_reach(columns, sizes.keys),
        f"atten_mask must cover {sizes.queries} queries by {sizes.keys} keys",
    )


def check_mask(mask: TensorType | None, query: TensorType, sizes: AttentionSizes, attrs: Attributes) -> None:
    """Check the mask and the window of an attention that has a sparse mode."""
    sparse_mode = attrs["sparse_mode"]
    if mask is None or not is_present(mask):
        require(sparse_mode == 0, f"sparse_mode {sparse_mode} needs an atten_mask")
        return
    checks.check_dtype(HARD_MASK_DTYPES | {dtypes.FP16}, atten_mask=mask)
    if mask.dtype is dtypes.FP16:
        is_precise = query.dtype is not dtypes.FP16 or attrs.get("inner_precise", 1) == 1
        require(
            sparse_mode < 2 and query.dtype is not dtypes.BF16 and is_precise,
            "a float16 atten_mask needs sparse_mode 0 or 1, a query that is not bfloat16, and for a float16 "
            "query inner_precise=1; use a bool mask",
        )
    check_mask_shape(mask, sizes, sparse_mode)
    back, ahead = attrs["pre_tokens"], attrs["next_tokens"]
    if sparse_mode in (0, 4):
        require(back + ahead >= 0, "pre_tokens + next_tokens cannot be negative: the window would be empty")
    if sparse_mode == 0:
        require(ahead >= 0 or _may_reach(sizes.queries, 1 - ahead), "-next_tokens must be below the query length")
        require(back >= 0 or _may_reach(sizes.keys, 1 - back), "-pre_tokens must be below the key length")


def check_shift(shift: TensorType | None, query: TensorType, sizes: AttentionSizes, num_heads: int) -> None:
    if shift is None:
        return
    allowed = {query.dtype} if query.dtype in dtypes.HALVES else {query.dtype, dtypes.FP16}
    checks.check_dtype(frozenset(allowed), pse_shift=shift)
    batch, heads, rows, columns = checks.shape_with_rank("pse_shift", shift, 4)
    covers_the_scores = _may_reach(rows, sizes.queries) and _may_reach(columns, sizes.keys)
    require(
        _may_be_one_or(batch, sizes.batch) and _may_be_one_or(heads, num_heads) and covers_the_scores,
        f"pse_shift must be [1 or {sizes.batch}, 1 or {num_heads}, at least {sizes.queries}, at least {sizes.keys}]",
    )


def check_lengths(name: str, lengths: TensorType | None, batch: Dim, limit: Dim) -> None:
    if lengths is None:
        return
    checks.check_dtype(dtypes.INDICES, **{name: lengths})
    checks.check_flat(**{name: lengths})
    count = lengths.shape[0] if lengths.shape else 1
    require(count == 1 or _may_reach(count, batch), f"{name} must hold one length, or one for each of {batch} batches")
    used_count = int(batch) if dims.is_static(batch) else 1
    for length in (lengths.ints or ())[:used_count]:
        require(length >= 0 and _may_reach(limit, length), f"{name} holds {length}; lengths run from 0 to {limit}")


def output_type(query: TensorType, sizes: AttentionSizes, attrs: Attributes) -> TensorType:
    """Return the type of an attention's output, before any quantization."""
    layout = attrs["input_layout"]
    if layout == "BNSD_BSND":
        return query.with_shape((sizes.batch, sizes.queries, attrs["num_heads"], sizes.value_head_size))
    *leading, _ = checks.shape_with_rank("query", query, 3 if layout == "BSH" else 4)
    heads_in_last_dimension = attrs["num_heads"] if layout == "BSH" else 1
    return query.with_shape((*leading, dims.product((heads_in_last_dimension, sizes.value_head_size))))


def quantized_type(
    output: TensorType, scale: TensorType | None, offset: TensorType | None, channels: Dim
) -> TensorType:
    """Return the type of the output under quant_scale2 and quant_offset2."""
    if scale is None:
        checks.check_absent("needs quant_scale2", quant_offset2=offset)
        return output
    checks.check_dtype(frozenset({dtypes.FP32, output.dtype}), quant_scale2=scale)
    checks.check_same_dtype(scale, quant_offset2=offset)
    checks.check_shape(scale.shape, quant_offset2=offset)
    count = dims.UNKNOWN if scale.shape is None else dims.product(scale.shape)
    require(_may_be_one_or(count, channels), f"quant_scale2 must hold 1 or {channels} elements, not {count}")
    return output.with_dtype(dtypes.INT8)


def forward_work(query: TensorType, key: TensorType, value: TensorType, attrs: Attributes) -> Work:
    return _work(check_operands(query, key, value, attrs), attrs, key_products=1, value_products=1)


def backward_work(query: TensorType, key: TensorType, value: TensorType, attrs: Attributes) -> Work:
    """The backward pass finds the scores again, and then takes two products for each of the forward pass."""
    return _work(check_operands(query, key, value, attrs), attrs, key_products=3, value_products=2)


def _work(sizes: AttentionSizes, attrs: Attributes, *, key_products: int, value_products: int) -> Work:
    batch, queries, keys, head_size, value_head_size = map(int, sizes)
    for_each_pair = key_products * head_size + value_products * value_head_size
    back, ahead = window(attrs["sparse_mode"], attrs) if attrs.get("sparse_mode") else (math.inf, math.inf)
    places = np.arange(keys - queries, keys)  # The queries are taken to be the last of the keys.
    visible = np.clip(places + ahead + 1, 0, keys) - np.clip(places - back, 0, keys)
    visible_share = float(visible.sum()) / max(queries * keys, 1)
    return Work(batch * attrs["num_heads"] * queries * keys * for_each_pair, visible_share)
