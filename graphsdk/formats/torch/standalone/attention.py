"""The masks and the gradients of attention. Queries, keys and values are [batch, heads, length, size].

It uses few subscripts, because a build of torch without CUDA refuses those on fake GPU tensors.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphsdk.errors import require


def _for_each_batch(lengths: Tensor, like: Tensor) -> Tensor:
    return lengths.reshape(-1, 1, 1, 1).narrow(0, 0, min(lengths.numel(), like.shape[0]))


def used_part(cache: Tensor, lengths: Tensor) -> Tensor:
    """Return keys or values without what lies past their lengths, which may be anything: 0 times NaN is NaN.

    On the CPU, the cache is cut off. A card is not made to wait for the lengths, so there the rest is set to zero.
    """
    lengths = _for_each_batch(lengths, cache)
    if cache.device.type == "cpu" and lengths.numel() and not torch.compiler.is_compiling():
        shortest, longest = map(int, torch.aminmax(lengths))
        require(0 <= shortest <= longest <= cache.shape[2], f"a key length is outside the range 0 to {cache.shape[2]}")
        cache = cache.narrow(2, 0, longest)
        if shortest == longest:
            return cache
    positions = torch.arange(cache.shape[2], device=cache.device)
    return cache.masked_fill(positions.unsqueeze(1) >= lengths, 0)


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
    query_places = torch.arange(query_count, device=query.device).unsqueeze(1)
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
        visible = visible & _fitted(hidden, visible).logical_not()
    return visible


def _fitted(mask: Tensor, like: Tensor) -> Tensor:
    """Return the part of a mask or a bias that covers the queries and the keys. With 3 dimensions, it has no heads."""
    query_count, key_count = like.shape[-2:]
    return (mask.unsqueeze(1) if mask.dim() == 3 else mask).narrow(-2, 0, query_count).narrow(-1, 0, key_count)


def with_bias(visible: Tensor, bias: Tensor) -> Tensor:
    """Return a mask that is added to the scores: the bias where a key is visible, and -inf elsewhere."""
    return torch.where(visible, _fitted(bias, visible), -math.inf)


def with_soft_mask(mask: Tensor, soft: Tensor, weight: float, dtype: torch.dtype) -> Tensor:
    """Return a mask that is added to the scores, which also adds `weight` times `soft` to them.

    A query sees nothing if `soft` is at least 1 for all its visible keys.
    """
    soft = _fitted(soft, mask)
    lowering = soft.to(dtype) * weight
    bias = torch.where(mask, lowering, -math.inf) if mask.dtype is torch.bool else mask + lowering
    return torch.where((_is_visible(mask) & (soft < 1)).any(-1, keepdim=True), bias, -math.inf)


def _is_visible(mask: Tensor) -> Tensor:
    return mask if mask.dtype is torch.bool else mask != -math.inf


def zero_if_nothing_visible(attended: Tensor, mask: Tensor) -> Tensor:
    """Set the rows of queries that see no key to zero, as torch does on the CPU, but not in every kernel of a card."""
    if attended.device.type == "cpu":
        return attended
    return attended.masked_fill(_is_visible(mask).any(-1, keepdim=True).logical_not(), 0)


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
