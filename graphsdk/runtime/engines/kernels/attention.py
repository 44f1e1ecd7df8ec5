"""The kernels of attention. They read a node's layouts, masks and lengths, and `attention_flash` computes.

Unless a function says otherwise, tensors here are in the layout BNSD: batch, heads, sequence and head size.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node
from graphsdk.ops.attention import CachedAttention
from graphsdk.ops.rules.attention_types import causal_mask, is_present, kv_head_count, window
from graphsdk.runtime.engines.kernels.attention_flash import (
    ALL_KEYS,
    Window,
    attend,
    flash_attention,
    zeros_like_output,
)
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, in_place_kernel, kernel
from graphsdk.runtime.engines.nodes import NOT_THE_CAUSAL_MASK, check_fits, check_length
from graphsdk.runtime.engines.tensors import TORCH


def as_bnsd(x: Tensor, layout: str, heads: int) -> Tensor:
    """Return a view in BNSD of a tensor in another layout."""
    if layout == "BSH":
        x = x.unflatten(2, (heads, x.shape[2] // heads))
    return x if layout.startswith("BNSD") else x.transpose(1, 2)


def window_of(sparse_mode: int, attrs: Mapping[str, Any], query_count: int, key_count: int) -> Window:
    """Return the window of a sparse mode. Modes 3 and 4 align the last query with the last key."""
    before, after = window(sparse_mode, attrs)
    offset = key_count - query_count if sparse_mode >= 3 else 0
    return before - offset, after + offset


def _check_is_causal_mask(mask: Tensor) -> None:
    # The 4 MB are compared as 64-bit words, which is eight times faster but needs them aligned.
    aligned = mask.reshape(-1).clone() if mask.storage_offset() % 8 else mask.reshape(-1).contiguous()
    require(
        torch.equal(aligned.view(torch.int64), torch.from_numpy(causal_mask()).view(-1).view(torch.int64)),
        NOT_THE_CAUSAL_MASK,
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
        check_length(port, number, limit)
    return numbers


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
        return attend(q, k, v, attrs["scale_value"], visible, shift=shift, mask=mask)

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
    if node.attrs["input_layout"] == "BNSD":  # torch's result lies in memory as BSND, which a model turns it into next.
        return out.to(TORCH[node.type.dtype])
    return (
        out.transpose(1, 2).to(TORCH[node.type.dtype], memory_format=torch.contiguous_format).reshape(node.type.sizes)
    )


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
        if query_lengths is None and key_lengths is None:
            visible = window_of(sparse_mode, node.attrs, q.shape[2], k.shape[2])
            out = attend(q, k, v, node.attrs["scale_value"], visible, shift=shift, mask=mask)
            return to_output(node, out, quant_scale, quant_offset)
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
            out[index] = attend(q[index][None], k, v, scale, ALL_KEYS, shift=own_shift, mask=own_mask)[0]
        return to_output(node, out, quant_scale, quant_offset)

    return run


@in_place_kernel(CachedAttention)
def cached_attention_in_place(node: Node) -> Kernel:
    batch, token_count, heads, value_head_size = node.type.sizes
    _, kv_heads, capacity, head_size = node.input("key_cache").type.sizes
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
            out = flash_attention(q.reshape(batch, kv_heads, heads // kv_heads, head_size), k, v, scale)
            out = out.reshape(batch, 1, heads, value_head_size)
        else:
            out = attend(q, k, v, scale, visible=(math.inf, start)).transpose(1, 2)
        if is_half:
            out = out.to(result_dtype)
        return out, key_cache, value_cache

    return run


@kernel(CachedAttention)
def cached_attention(node: Node) -> Kernel:
    run = cached_attention_in_place(node)
    return lambda q, k, v, keys, values, position: run(q, k, v, keys.clone(), values.clone(), position)
