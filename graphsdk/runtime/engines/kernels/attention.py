"""Attention on torch's flash kernel. That takes only dense masks, so they are made for a block of queries at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node
from graphsdk.ops.attention import CachedAttention
from graphsdk.ops.rules.attention_types import SOFT_MASK_WEIGHT, causal_mask, is_present, window
from graphsdk.runtime.engines.kernels.indexing import check_fits
from graphsdk.runtime.engines.kernels.registry import IN_PLACE_KERNELS, Kernel, Tensor, kernel, working_dtype
from graphsdk.runtime.engines.tensors import TORCH

_MASK_ELEMENTS = 1 << 21  # of one block's mask: 8 MB in fp32
_MIN_FLASH_KEYS = 16  # With fewer keys than fill a vector, and no mask, torch's kernel turns a row of NaN into zeros.


def heads_first(x: Tensor, layout: str, heads: int) -> Tensor:
    """A view in BNSD."""
    if layout == "BSH":
        x = x.unflatten(2, (heads, x.shape[2] // heads))
    return x if layout.startswith("BNSD") else x.transpose(1, 2)


def _with_all_scores(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    grouped: Tensor = q.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = (grouped @ k.unsqueeze(2).mT).mul_(scale)
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu_(1), -math.inf)
    return (scores.softmax(-1) @ v.unsqueeze(2)).flatten(1, 2)


def flash(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None = None, causal: bool = False) -> Tensor:
    if bias is None and k.shape[2] < _MIN_FLASH_KEYS:
        return _with_all_scores(q, k, v, scale, causal)
    if scale <= 0:  # torch scales after it has hidden the future, which would turn -inf around.
        q, scale = q * scale, 1.0
    # With any other stride torch falls back to a kernel that holds all the scores at once.
    q, k, v = (x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    return F.scaled_dot_product_attention(
        q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def _check_triangle(mask: Tensor) -> None:
    # As words, the 4 MB compare eight times faster.
    words = mask.reshape(-1).clone() if mask.storage_offset() % 8 else mask.reshape(-1).contiguous()
    require(
        torch.equal(words.view(torch.int64), torch.from_numpy(causal_mask()).view(-1).view(torch.int64)),
        "in sparse_mode 2, 3 and 4, atten_mask must be 1 strictly above the diagonal and 0 elsewhere; "
        "for any other mask use sparse_mode 1",
    )


def read_mask(node: Node) -> tuple[int, Callable[[Tensor], Tensor | None]]:
    """The sparse mode in effect, and a function from atten_mask to the 4-d mask that applies beside the window."""
    value = node.inputs[4]
    if value is None or not is_present(value.type):
        return 1, lambda _: None  # With no mask there is no window either.
    if (mode := node.attrs["sparse_mode"]) < 2:
        return mode, lambda mask: mask[None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask
    is_constant, needs_check = value.node.is_constant, True

    def check(mask: Tensor) -> None:
        nonlocal needs_check
        if needs_check:
            _check_triangle(mask)
            needs_check = not is_constant

    return mode, check


def lengths_of(name: str, lengths: Tensor | None, batch: int, limit: int) -> list[int]:
    numbers = [limit] if lengths is None else lengths.reshape(-1).tolist()
    numbers = numbers * batch if len(numbers) == 1 else numbers[:batch]
    for number in numbers:
        require(0 <= number <= limit, f"{name} holds {number}; lengths run from 0 to {limit}")
    return numbers


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, shift: Tensor | None, mask: Tensor | None, back: float, ahead: float
) -> Tensor:
    """Query i sees the keys from i - back to i + ahead that the mask leaves. Everything is 4-d, in BNSD."""
    queries, keys = q.shape[2], k.shape[2]
    if not (q.numel() and keys):
        return torch.zeros_like(q)
    if shift is None and mask is None and back >= queries - 1 and (ahead >= keys - 1 or ahead == 0):
        return flash(q, k, v, scale, causal=ahead < keys - 1)
    planes = q.shape[0] * q.shape[1] if shift is not None else 1 if mask is None else mask.shape[0]
    step = max(16, _MASK_ELEMENTS // (planes * keys))
    out = torch.zeros_like(q) if step < queries else None
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        first, last = int(max(0, start - back)), int(min(keys, stop + ahead))
        if first >= last:
            continue
        bias = score_bias(q.dtype, shift, mask, slice(start, stop), slice(first, last), back, ahead)
        block = flash(q[:, :, start:stop], k[:, :, first:last], v[:, :, first:last], scale, bias)
        if out is None:
            return block
        out[:, :, start:stop] = block
    return torch.zeros_like(q) if out is None else out


def score_bias(
    dtype: torch.dtype,
    shift: Tensor | None,
    mask: Tensor | None,
    rows: slice,
    columns: slice,
    back: float,
    ahead: float,
) -> Tensor:
    """What to add to one block of scores. torch gives 0 for a row that is -inf throughout."""
    height, width = rows.stop - rows.start, columns.stop - columns.start
    diagonal = rows.start - columns.start
    hidden = torch.zeros((1, 1, height, width), dtype=torch.bool)
    if diagonal + ahead < width - 1:
        hidden |= torch.ones_like(hidden).triu_(int(diagonal + ahead + 1))
    if diagonal - back > 1 - height:
        hidden |= torch.ones_like(hidden).tril_(int(diagonal - back - 1))
    bias = torch.zeros((), dtype=dtype) if shift is None else shift[:, :, rows, columns].to(dtype)
    if mask is not None and mask.is_floating_point():
        soft = mask[:, :, rows, columns].to(dtype)
        bias = torch.add(bias, soft, alpha=SOFT_MASK_WEIGHT)
        hidden = hidden | (hidden | (soft >= 1)).all(-1, keepdim=True)
    elif mask is not None:
        hidden = hidden | mask[:, :, rows, columns].bool()
    return torch.where(hidden, -math.inf, bias)


def attend_within_lengths(
    node: Node, operands: list[Tensor | None], lengths: list[tuple[int, int]], mode: int
) -> Tensor:
    """`operands` are q, k, v, shift and mask; `lengths` are each batch's number of queries and keys."""
    attrs = node.attrs

    def part(batch: slice, queries: int, keys: int) -> Tensor:
        q, k, v, shift, mask = (x if x is None or x.shape[0] == 1 else x[batch] for x in operands)
        assert q is not None and k is not None and v is not None
        offset = keys - queries if mode >= 3 else 0
        back, ahead = window(mode, attrs)
        q, k, v = q[:, :, :queries], k[:, :, :keys], v[:, :, :keys]
        return attend(q, k, v, attrs["scale_value"], shift, mask, back - offset, ahead + offset)

    query = operands[0]
    assert query is not None
    is_even = len(set(lengths)) == 1
    if is_even and lengths[0][0] == query.shape[2]:
        return part(slice(None), *lengths[0])
    out = torch.zeros_like(query)
    for at, (queries, keys) in enumerate(lengths[:1] if is_even else lengths):
        batch = slice(None) if is_even else slice(at, at + 1)
        out[batch, :, :queries] = part(batch, queries, keys)
    return out


def finish(node: Node, out: Tensor, scale: Tensor | None, offset: Tensor | None) -> Tensor:
    """From BNSD in the working dtype to the node's output."""
    if scale is not None:
        channels = (out.shape[1], 1, out.shape[3]) if scale.numel() > 1 else ()
        out = out * scale.reshape(channels).to(out.dtype)
        out = out if offset is None else out.add_(offset.reshape(channels).to(out.dtype))
        out = out.round_().clamp_(-128, 127)
    out = out if node.attrs["input_layout"] == "BNSD" else out.transpose(1, 2)
    return out.to(TORCH[node.type.dtype], memory_format=torch.contiguous_format).reshape(node.type.sizes)


@kernel(ops.PromptFlashAttention)
def prompt_attention(node: Node) -> Kernel:
    layout, heads = node.attrs["input_layout"], node.attrs["num_heads"]
    counts = (heads, *[node.attrs["num_key_value_heads"] or heads] * 2)
    wide = working_dtype(node.operands[0].type.dtype)
    mode, dense_mask = read_mask(node)

    def run(
        query: Tensor, key: Tensor, value: Tensor, shift: Tensor | None, mask: Tensor, *rest: Tensor | None
    ) -> Tensor:
        query_lengths, key_lengths, _, _, _, scale, offset = rest
        dense = dense_mask(mask)
        q, k, v = (heads_first(x.to(wide), layout, n) for x, n in zip((query, key, value), counts, strict=True))
        lengths = zip(
            lengths_of("actual_seq_lengths", query_lengths, q.shape[0], q.shape[2]),
            lengths_of("actual_seq_lengths_kv", key_lengths, q.shape[0], k.shape[2]),
            strict=True,
        )
        return finish(node, attend_within_lengths(node, [q, k, v, shift, dense], list(lengths), mode), scale, offset)

    return run


@kernel(ops.IncreFlashAttention)
def incremental_attention(node: Node) -> Kernel:
    layout, heads, scale = node.attrs["input_layout"], node.attrs["num_heads"], node.attrs["scale_value"]
    kv_heads, wide = node.attrs["num_key_value_heads"] or heads, working_dtype(node.operands[0].type.dtype)

    def run(*inputs: Tensor | None) -> Tensor:
        ports: Any = node.op.by_port(inputs)
        query, keys, values, shift, mask, lengths, _, _, _, quant_scale, quant_offset, *_ = ports
        q = heads_first(query.to(wide), layout, heads)
        keys, values = ([row for x in xs for row in heads_first(x, layout, kv_heads).split(1)] for xs in (keys, values))
        mask = (
            None
            if mask is None or not mask.numel()
            else mask.flatten(0, -2)[:: mask.shape[-2] if mask.dim() > 2 else 1]
        )
        out = torch.zeros_like(q)
        for at in range(len(q)):
            limit = keys[at].shape[2]
            own_length = None if lengths is None else lengths.reshape(-1)[at % lengths.numel()]
            (length,) = lengths_of("actual_seq_lengths", own_length, 1, limit)
            k, v = (x[at][:, :, :length].to(wide) for x in (keys, values))
            own_shift = None if shift is None else shift[at % len(shift)][None]
            own_mask = None if mask is None else mask[at % len(mask)][None, None, None]
            out[at] = attend(q[at][None], k, v, scale, own_shift, own_mask, math.inf, math.inf)[0]
        return finish(node, out, quant_scale, quant_offset)

    return run


@IN_PLACE_KERNELS.register(CachedAttention)
def cached_attention_in_place(node: Node) -> Kernel:
    (batch, count, heads, size), (_, kv_heads, capacity, _) = node.type.sizes, node.types[1].sizes
    scale, result, wide = node.attrs["scale_value"], TORCH[node.type.dtype], working_dtype(node.type.dtype)

    def run(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> tuple[Tensor, ...]:
        check_fits(start := int(position), count, capacity)
        keys.narrow(2, start, count).copy_(k)
        values.narrow(2, start, count).copy_(v)
        k, v = keys.narrow(2, 0, start + count), values.narrow(2, 0, start + count)
        if wide is not result:
            q, k, v = q.to(wide), k.to(wide), v.to(wide)
        if count == 1 and q.numel():  # The heads of a group become rows of one, so that each key is read once.
            out = flash(q.reshape(batch, kv_heads, heads // kv_heads, size), k, v, scale)
            out = out.reshape(batch, 1, heads, size)
        else:
            out = attend(q, k, v, scale, None, None, math.inf, start).transpose(1, 2)
        return out if wide is result else out.to(result), keys, values

    return run


@kernel(CachedAttention)
def cached_attention(node: Node) -> Kernel:
    run = cached_attention_in_place(node)
    return lambda q, k, v, keys, values, position: run(q, k, v, keys.clone(), values.clone(), position)
