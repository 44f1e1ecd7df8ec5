"""Operators of training that torch has no decomposition for, written with other operators of torch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphsdk.formats.torch.internals import OpOverload, name_of

Tensor = torch.Tensor
_FOREACH = "_foreach_"


def formula_of(op: OpOverload) -> Callable[..., Any] | None:
    name = name_of(op)
    if name.startswith(_FOREACH):
        return functools.partial(_for_each, name.removeprefix(_FOREACH).partition(".")[0])
    return _FORMULAS.get(name)


def _for_each(name: str, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    """Apply an operator to each of a list of tensors. Any other list has an argument for each."""
    function = torch.linalg.vector_norm if name == "norm" else getattr(Tensor, name)
    results = []
    for index, tensor in enumerate(tensors):
        own = [argument[index] if isinstance(argument, list) else argument for argument in args]
        has_value = name.startswith("addc") and len(own) == 3
        results.append(function(tensor, *own[:2], value=own[2]) if has_value else function(tensor, *own, **kwargs))
    return results


def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor]:
    dtype = torch.promote_types(query.dtype, torch.float32)
    gradient, query, key, value = (own.to(dtype) for own in (gradient, query, key, value))
    batch, key_heads = key.shape[:2]
    copies = query.shape[1] // key_heads
    if copies > 1:
        key, value = (own[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for own in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ key.mT * scale
    if is_causal:
        scores = scores.masked_fill(torch.arange(key.shape[2]) > torch.arange(query.shape[2])[:, None], -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores + attn_mask
        weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    of_weights = gradient @ value.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
    of_key, of_value = of_scores.mT @ query, weights.mT @ gradient
    if copies > 1:
        of_key, of_value = (own.reshape(batch, key_heads, copies, *own.shape[2:]).sum(2) for own in (of_key, of_value))
    return [of_scores @ key, of_key, of_value]


def _copy_into_own_block(
    inputs: Sequence[Tensor], whole: Tensor, sizes: Sequence[int], size: int, rank: int
) -> list[Tensor]:
    block = whole.narrow(0, size * rank, size)
    block.copy_(torch.cat([own.reshape(-1).to(whole.dtype) for own in inputs]))
    return [block, whole]


def _split_into(x: Tensor, sizes: Sequence[int], dim: int = 0, *, out: Sequence[Tensor]) -> None:
    for target, part in zip(out, x.split(list(sizes), dim), strict=True):
        target.copy_(part)


def _join_chunks_into(tensors: Sequence[Tensor], dim: int, count: int, *, out: Tensor) -> None:
    """Give each rank a row, with its chunk of every tensor. Dimension 0 is padded to a multiple of the ranks."""
    rows = []
    for tensor in tensors:
        missing = -tensor.shape[0] % count
        padded = torch.cat([tensor, tensor.new_zeros([missing, *tensor.shape[1:]])]) if missing else tensor
        rows.append(padded.reshape(count, -1).to(out.dtype))
    out.copy_(torch.cat(rows, 1))


def contiguous_part(x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """This is as_strided where both tensors are contiguous. A slice can be followed, which a gather cannot."""
    count = math.prod(sizes)
    flat = x.view(-1)
    return (flat if count == x.numel() else flat[offset : offset + count]).view(list(sizes))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "fsdp.all_gather_copy_in": _copy_into_own_block,
    "fsdp.split_with_sizes_copy": _split_into,
    "fsdp.chunk_cat": _join_chunks_into,
}
