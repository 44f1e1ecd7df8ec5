"""The kernels of attention, built on torch's flash attention.

That takes only dense masks, so masks are made for one block of queries at a time and memory stays linear. Unless a
function says otherwise, tensors here are in the layout BNSD: batch, heads, sequence and head size.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node
from graphsdk.ops.attention import CachedAttention
from graphsdk.ops.rules.attention_types import SOFT_MASK_WEIGHT, causal_mask, is_present, kv_head_count, window
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.indexing import check_fits
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, in_place_kernel, kernel
from graphsdk.runtime.engines.tensors import TORCH

_MASK_ELEMENTS = 1 << 21  # of one block's mask: 8 MB in fp32
_MIN_BLOCK_ROWS = 16
_MIN_FLASH_KEYS = 16  # With fewer keys than fill a vector, and no mask, torch's kernel turns a row of NaN into zeros.

# How many keys before and after its own index a query sees: query i sees the keys from i - before to i + after.
Window = tuple[float, float]
_ALL_KEYS: Window = (math.inf, math.inf)


def as_bnsd(x: Tensor, layout: str, heads: int) -> Tensor:
    """Return a view in BNSD of a tensor in another layout."""
    if layout == "BSH":
        x = x.unflatten(2, (heads, x.shape[2] // heads))
    return x if layout.startswith("BNSD") else x.transpose(1, 2)


def zeros_like_output(q: Tensor, v: Tensor) -> Tensor:
    """Return zeros with a row for each query, which is as wide as a value's."""
    return torch.zeros_like(q) if q.shape[3] == v.shape[3] else q.new_zeros((*q.shape[:3], v.shape[3]))


def window_of(sparse_mode: int, attrs: Mapping[str, Any], query_count: int, key_count: int) -> Window:
    """Return the window of a sparse mode. Modes 3 and 4 align the last query with the last key."""
    before, after = window(sparse_mode, attrs)
    offset = key_count - query_count if sparse_mode >= 3 else 0
    return before - offset, after + offset


def _attend_with_all_scores(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    """Compute attention by its definition, which holds all the scores at once."""
    grouped: Tensor = q.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = (grouped @ k.unsqueeze(2).mT).mul_(scale)
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu_(1), -math.inf)
    return (scores.softmax(-1) @ v.unsqueeze(2)).flatten(1, 2)


def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Call torch's flash attention, avoiding the cases that it gets wrong."""
    if bias is None and k.shape[2] < _MIN_FLASH_KEYS:
        return _attend_with_all_scores(q, k, v, scale, causal)
    if scale <= 0:  # torch scales after it has masked, which would turn -inf into +inf or NaN.
        q = q * scale
        scale = 1.0
    # With heads of two sizes, or with any other stride, torch falls back to a kernel that holds all the scores at once.
    key_size, value_size = k.shape[3], v.shape[3]
    if value_size < key_size:
        v = F.pad(v, (0, key_size - value_size))
    elif key_size < value_size:
        q, k = (F.pad(x, (0, value_size - key_size)) for x in (q, k))
    q, k, v = (x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out[..., :value_size] if value_size < key_size else out


def _check_is_causal_mask(mask: Tensor) -> None:
    # The 4 MB are compared as 64-bit words, which is eight times faster but needs them aligned.
    aligned = mask.reshape(-1).clone() if mask.storage_offset() % 8 else mask.reshape(-1).contiguous()
    require(
        torch.equal(aligned.view(torch.int64), torch.from_numpy(causal_mask()).view(-1).view(torch.int64)),
        "in sparse_mode 2, 3 and 4, atten_mask must be 1 strictly above the diagonal and 0 elsewhere; "
        "for any other mask use sparse_mode 1",
    )


def _with_four_dims(mask: Tensor) -> Tensor:
    if mask.dim() == 2:
        return mask[None, None]
    if mask.dim() == 3:
        return mask[:, None]
    return mask


def mask_reader(node: Node) -> tuple[int, Callable[[Tensor], Tensor | None]]:
    """Return the sparse mode in effect, and a function that reads the input atten_mask.

    The function returns the 4-d mask that applies in addition to the mode's window, or None if there is none.
    """
    value = node.optional_input("atten_mask")
    if value is None or not is_present(value.type):
        return 1, lambda _: None  # With no mask there is no window either.
    sparse_mode = node.attrs["sparse_mode"]
    if sparse_mode < 2:
        return sparse_mode, _with_four_dims
    is_constant = value.node.is_constant
    needs_check = True

    def only_check(mask: Tensor) -> None:
        """In the other modes the window says everything, and the mask must merely be the causal one."""
        nonlocal needs_check
        if needs_check:
            _check_is_causal_mask(mask)
            needs_check = not is_constant

    return sparse_mode, only_check


def _checked_lengths(port: str, lengths: Tensor | None, batch: int, limit: int) -> list[int]:
    """Return a length for each sequence of the batch. One length serves them all, and the default is `limit`."""
    numbers = [limit] if lengths is None else lengths.reshape(-1).tolist()
    numbers = numbers * batch if len(numbers) == 1 else numbers[:batch]
    for number in numbers:
        require(0 <= number <= limit, f"{port} holds {number}; lengths run from 0 to {limit}")
    return numbers


def score_bias(
    dtype: torch.dtype, rows: slice, columns: slice, visible: Window, *, shift: Tensor | None, mask: Tensor | None
) -> Tensor:
    """Return what to add to one block of scores: the shift, and -inf for each key that is hidden from a query.

    torch's attention gives 0 for a row that is -inf throughout.
    """
    before, after = visible
    height = rows.stop - rows.start
    width = columns.stop - columns.start
    diagonal = rows.start - columns.start
    is_hidden = torch.zeros((1, 1, height, width), dtype=torch.bool)
    if diagonal + after < width - 1:
        is_hidden |= torch.ones_like(is_hidden).triu_(int(diagonal + after + 1))
    if diagonal - before > 1 - height:
        is_hidden |= torch.ones_like(is_hidden).tril_(int(diagonal - before - 1))
    bias = torch.zeros((), dtype=dtype) if shift is None else shift[:, :, rows, columns].to(dtype)
    if mask is not None and mask.is_floating_point():
        # A float mask only lowers scores, so a row that it masks fully must be hidden explicitly.
        soft_mask = mask[:, :, rows, columns].to(dtype)
        bias = torch.add(bias, soft_mask, alpha=SOFT_MASK_WEIGHT)
        is_fully_masked_row = (is_hidden | (soft_mask >= 1)).all(-1, keepdim=True)
        is_hidden = is_hidden | is_fully_masked_row
    elif mask is not None:
        is_hidden = is_hidden | mask[:, :, rows, columns].bool()
    return torch.where(is_hidden, -math.inf, bias)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    visible: Window,
    *,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Compute attention in which each query sees the keys in its window that the mask does not hide."""
    query_count, key_count = q.shape[2], k.shape[2]
    if not (q.numel() and key_count):
        return zeros_like_output(q, v)
    before, after = visible
    if shift is None and mask is None and before >= query_count - 1:
        sees_all_keys = after >= key_count - 1
        if sees_all_keys or after == 0:
            return _flash_attention(q, k, v, scale, causal=not sees_all_keys)

    if shift is not None:
        bias_matrices = q.shape[0] * q.shape[1]
    elif mask is not None:
        bias_matrices = mask.shape[0]
    else:
        bias_matrices = 1
    block_rows = max(_MIN_BLOCK_ROWS, _MASK_ELEMENTS // (bias_matrices * key_count))
    out = zeros_like_output(q, v) if block_rows < query_count else None  # A single block is itself the result.
    for start in range(0, query_count, block_rows):
        rows = slice(start, min(start + block_rows, query_count))
        columns = slice(int(max(0, start - before)), int(min(key_count, rows.stop + after)))
        if columns.start >= columns.stop:
            continue
        bias = score_bias(q.dtype, rows, columns, visible, shift=shift, mask=mask)
        block = _flash_attention(q[:, :, rows], k[:, :, columns], v[:, :, columns], scale, bias)
        if out is None:
            return block
        out[:, :, rows] = block
    return zeros_like_output(q, v) if out is None else out


def _attend_within_lengths(
    node: Node, tensors: Sequence[Tensor | None], lengths: list[tuple[int, int]], sparse_mode: int
) -> Tensor:
    """Compute attention over only the first queries and keys of each sequence. The other queries give 0.

    Args:
        node: The attention node.
        tensors: The query, key, value, shift and mask. The last two may be None.
        lengths: The number of queries and the number of keys of each sequence in the batch.
        sparse_mode: The mode in effect.
    """
    attrs = node.attrs

    def attend_part(batch: slice, query_count: int, key_count: int) -> Tensor:
        q, k, v, shift, mask = (x if x is None or x.shape[0] == 1 else x[batch] for x in tensors)
        assert q is not None and k is not None and v is not None
        q, k, v = q[:, :, :query_count], k[:, :, :key_count], v[:, :, :key_count]
        visible = window_of(sparse_mode, attrs, query_count, key_count)
        return _attend(q, k, v, attrs["scale_value"], visible, shift=shift, mask=mask)

    query, _, value, _, _ = tensors
    assert query is not None and value is not None
    if len(set(lengths)) == 1:  # The whole batch can be computed at once.
        query_count, key_count = lengths[0]
        if query_count == query.shape[2]:
            return attend_part(slice(None), query_count, key_count)
        parts = [(slice(None), query_count, key_count)]
    else:
        parts = [(slice(index, index + 1), *counts) for index, counts in enumerate(lengths)]
    out = zeros_like_output(query, value)
    for batch, query_count, key_count in parts:
        out[batch, :, :query_count] = attend_part(batch, query_count, key_count)
    return out


def to_output(node: Node, out: Tensor, quant_scale: Tensor | None = None, quant_offset: Tensor | None = None) -> Tensor:
    """Convert a result in BNSD to the node's layout and dtype, quantising it to int8 if there is a scale."""
    if quant_scale is not None:
        channel_sizes = (out.shape[1], 1, out.shape[3]) if quant_scale.numel() > 1 else ()
        out = out * quant_scale.reshape(channel_sizes).to(out.dtype)
        if quant_offset is not None:
            out.add_(quant_offset.reshape(channel_sizes).to(out.dtype))
        out.round_().clamp_(-128, 127)
    if node.attrs["input_layout"] != "BNSD":
        out = out.transpose(1, 2)
    return out.to(TORCH[node.type.dtype], memory_format=torch.contiguous_format).reshape(node.type.sizes)


@kernel(ops.PromptFlashAttention)
def prompt_attention(node: Node) -> Kernel:
    layout, heads = node.attrs["input_layout"], node.attrs["num_heads"]
    kv_heads = kv_head_count(node.attrs)
    compute_dtype = working_dtype(node.input("query").type.dtype)
    sparse_mode, read_mask = mask_reader(node)

    def run(
        query: Tensor, key: Tensor, value: Tensor, shift: Tensor | None, atten_mask: Tensor, *others: Tensor | None
    ) -> Tensor:
        query_lengths, key_lengths, _, _, _, quant_scale, quant_offset = others
        mask = read_mask(atten_mask)
        q = as_bnsd(query.to(compute_dtype), layout, heads)
        k = as_bnsd(key.to(compute_dtype), layout, kv_heads)
        v = as_bnsd(value.to(compute_dtype), layout, kv_heads)
        query_counts = _checked_lengths("actual_seq_lengths", query_lengths, q.shape[0], q.shape[2])
        key_counts = _checked_lengths("actual_seq_lengths_kv", key_lengths, q.shape[0], k.shape[2])
        lengths = list(zip(query_counts, key_counts, strict=True))
        out = _attend_within_lengths(node, [q, k, v, shift, mask], lengths, sparse_mode)
        return to_output(node, out, quant_scale, quant_offset)

    return run


def _first_row_of_each_sequence(mask: Tensor | None) -> Tensor | None:
    """Return the part of a mask that applies to a single query, with one row for each sequence or one for all."""
    if mask is None or not mask.numel():
        return None
    rows_per_sequence = mask.shape[-2] if mask.dim() > 2 else 1
    return mask.flatten(0, -2)[::rows_per_sequence]


@kernel(ops.IncreFlashAttention)
def incremental_attention(node: Node) -> Kernel:
    layout, heads, scale = node.attrs["input_layout"], node.attrs["num_heads"], node.attrs["scale_value"]
    kv_heads = kv_head_count(node.attrs)
    compute_dtype = working_dtype(node.input("query").type.dtype)
    value_head_size = node.type.sizes[-1] // (heads if layout == "BSH" else 1)

    def one_for_each_sequence(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [sequence for x in tensors for sequence in as_bnsd(x, layout, kv_heads).split(1)]

    def run(*inputs: Tensor | None) -> Tensor:
        by_port: Any = node.op.by_port(inputs)
        query, keys, values, shift, atten_mask, lengths, _, _, _, quant_scale, quant_offset, *_ = by_port
        q = as_bnsd(query.to(compute_dtype), layout, heads)
        keys, values = one_for_each_sequence(keys), one_for_each_sequence(values)
        mask = _first_row_of_each_sequence(atten_mask)
        out = torch.zeros((*q.shape[:3], value_head_size), dtype=compute_dtype)
        for index in range(len(q)):
            # Lengths, shifts and masks hold one entry for each sequence or one for all, which the % covers.
            own_length = None if lengths is None else lengths.reshape(-1)[index % lengths.numel()]
            own_shift = None if shift is None else shift[index % len(shift)][None]
            own_mask = None if mask is None else mask[index % len(mask)][None, None, None]
            (length,) = _checked_lengths("actual_seq_lengths", own_length, batch=1, limit=keys[index].shape[2])
            k = keys[index][:, :, :length].to(compute_dtype)
            v = values[index][:, :, :length].to(compute_dtype)
            out[index] = _attend(q[index][None], k, v, scale, _ALL_KEYS, shift=own_shift, mask=own_mask)[0]
        return to_output(node, out, quant_scale, quant_offset)

    return run


@in_place_kernel(CachedAttention)
def cached_attention_in_place(node: Node) -> Kernel:
    batch, token_count, heads, head_size = node.type.sizes
    _, kv_heads, capacity, _ = node.input("key_cache").type.sizes
    scale = node.attrs["scale_value"]
    result_dtype = TORCH[node.type.dtype]
    compute_dtype = working_dtype(node.type.dtype)
    is_half = compute_dtype is not result_dtype

    def run(
        q: Tensor, k: Tensor, v: Tensor, key_cache: Tensor, value_cache: Tensor, position: Tensor
    ) -> tuple[Tensor, ...]:
        start = int(position)
        check_fits(start, token_count, capacity)
        key_cache.narrow(2, start, token_count).copy_(k)
        value_cache.narrow(2, start, token_count).copy_(v)
        k = key_cache.narrow(2, 0, start + token_count)
        v = value_cache.narrow(2, 0, start + token_count)
        if is_half:
            q, k, v = q.to(compute_dtype), k.to(compute_dtype), v.to(compute_dtype)
        if token_count == 1 and q.numel():
            # The heads that share a key become the rows of one head, so that each key is read once.
            out = _flash_attention(q.reshape(batch, kv_heads, heads // kv_heads, head_size), k, v, scale)
            out = out.reshape(batch, 1, heads, head_size)
        else:
            out = _attend(q, k, v, scale, visible=(math.inf, start)).transpose(1, 2)
        if is_half:
            out = out.to(result_dtype)
        return out, key_cache, value_cache

    return run


@kernel(CachedAttention)
def cached_attention(node: Node) -> Kernel:
    run = cached_attention_in_place(node)
    return lambda q, k, v, keys, values, position: run(q, k, v, keys.clone(), values.clone(), position)
