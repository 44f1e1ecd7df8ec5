"""The masks and the gradients of attention. Queries, keys and values are [batch, heads, length, size]."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphsdk.errors import require


def _for_each_batch(lengths: Tensor, like: Tensor) -> Tensor:
    return lengths.reshape(-1)[: len(like)].reshape(-1, 1, 1, 1)


def used_part(cache: Tensor, lengths: Tensor) -> Tensor:
    """Return keys or values without what lies past their lengths, which may be anything: 0 times NaN is NaN.

    On the CPU, the cache is cut off. A card is not made to wait for the lengths, so there the rest is set to zero.
    """
    lengths = _for_each_batch(lengths, cache)
    if cache.device.type == "cpu" and lengths.numel() and not torch.compiler.is_compiling():
        shortest, longest = map(int, torch.aminmax(lengths))
        require(0 <= shortest <= longest <= cache.shape[2], f"a key length is outside the range 0 to {cache.shape[2]}")
        cache = cache[:, :, :longest]
        if shortest == longest:
            return cache
    positions = torch.arange(cache.shape[2], device=cache.device)
    return cache.masked_fill(positions[:, None] >= lengths, 0)


def visible_keys(
    query: Tensor,
    key: Tensor,
    *,
    hidden: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    back: int | None = None,
    ahead: int | None = None,
    from_end: bool = False,
) -> Tensor:
    """Return a mask that is true where a query sees a key.

    Args:
        query: The queries. Only their shape counts.
        key: The keys. Only their shape counts.
        hidden: It is not zero where a key is hidden. All heads share it, and it may be larger than needed.
        query_lengths: The number of queries in each row of the batch.
        key_lengths: The number of keys in each row.
        back: How many keys before its own place a query sees. The default is all.
        ahead: How many keys after it.
        from_end: Whether the last query has the place of the last key. Otherwise the first ones line up.
    """
    query_count, key_count = query.shape[2], key.shape[2]
    query_places = torch.arange(query_count, device=query.device)[:, None]
    key_places = torch.arange(key_count, device=query.device)
    used_queries = query_count if query_lengths is None else _for_each_batch(query_lengths, query)
    used_keys = key_count if key_lengths is None else _for_each_batch(key_lengths, query)
    visible = (query_places < used_queries) & (key_places < used_keys)

    distance = key_places - query_places
    if from_end:
        distance = distance - used_keys + used_queries
    if back is not None:
        visible = visible & (distance >= -back)
    if ahead is not None:
        visible = visible & (distance <= ahead)
    if hidden is not None:
        hidden = hidden[:, None] if hidden.dim() == 3 else hidden
        visible = visible & ~hidden[..., :query_count, :key_count].bool()
    return visible


def with_bias(visible: Tensor, bias: Tensor) -> Tensor:
    """Return a mask that is added to the scores: the bias where a key is visible, and -inf elsewhere."""
    query_count, key_count = visible.shape[-2:]
    return torch.where(visible, bias[..., :query_count, :key_count], -math.inf)


def zero_if_nothing_visible(attended: Tensor, mask: Tensor) -> Tensor:
    """Set the rows of queries that see no key to zero. torch's kernels differ in what they give there."""
    visible = mask if mask.dtype is torch.bool else mask != -math.inf
    return attended.masked_fill(~visible.any(-1, keepdim=True), 0)


def gradients(
    query: Tensor, key: Tensor, value: Tensor, output_grad: Tensor, attn_mask: Tensor | None = None, **settings: Any
) -> tuple[Tensor, ...]:
    """Attend again, and return the gradients of query, key and value. The settings are those of torch's function."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if attn_mask is None:
            return F.scaled_dot_product_attention(query, key, value, **settings)
        sees_nothing = ~attn_mask.any(-1, keepdim=True)  # Such a row could give NaN, which would spread to all keys.
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask | sees_nothing, **settings)
        return attended.masked_fill(sees_nothing, 0)

    backward = torch.func.vjp(attend, query, key, value)[1]
    return tuple(backward(output_grad))
