"""The operators that are more than one call in torch. None of them writes to an input, unless its name ends in `_`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsdk.errors import require

# fp32 holds every integer up to 2^24, and so every sum of this many products of int8.
_EXACT_INT8_TERMS = 1024


def in_fp32_or_better(x: Tensor) -> Tensor:
    """Return a half type as fp32, and any other type as it is."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def integer_product(x1: Tensor, x2: Tensor) -> Tensor:
    """Return the matrix product of integers. Cards have none, so it is found in floats for int8, or else on the CPU."""
    if x1.dtype is not torch.int8 or x2.dtype is not torch.int8:
        return (x1.cpu() @ x2.cpu()).to(x1.device)
    parts = zip(torch.split(x1, _EXACT_INT8_TERMS, -1), torch.split(x2, _EXACT_INT8_TERMS, -2), strict=True)
    return functools.reduce(torch.add, ((left.float() @ right.float()).int() for left, right in parts))


def divide_integers(x1: Tensor, x2: Tensor, rounding_mode: str) -> Tensor:
    """Return x1 / x2. A processor traps on the lowest integer divided by -1, so that case is kept from it."""
    if not x2.is_signed():
        return torch.div(x1, x2, rounding_mode=rounding_mode)
    is_minus_one = x2 == -1
    return torch.where(is_minus_one, -x1, torch.div(x1, x2.masked_fill(is_minus_one, 1), rounding_mode=rounding_mode))


def round_to(x: Tensor, decimals: int) -> Tensor:
    """Round to a number of decimals other than 0, which must be negative for integers. Ties go to even."""
    if x.is_floating_point():
        rounded = torch.round(x.double(), decimals=decimals)
        # A number that overflows when it is scaled has no digits to round away.
        return torch.where(rounded.isinf(), x, rounded.to(x.dtype))
    unit = 10**-decimals
    quotient = torch.div(x.long(), unit, rounding_mode="floor")
    remainder = x.long() % unit
    rounds_up = 2 * remainder + quotient % 2 > unit
    return torch.add(quotient, rounds_up).mul_(unit).to(x.dtype)


def softmax(x: Tensor, axes: Sequence[int], *, log: bool = False) -> Tensor:
    """Return the softmax over several dimensions together, or its logarithm."""
    last_axes = tuple(range(-len(axes), 0))
    moved = x.movedim(tuple(axes), last_axes)
    rows = moved.flatten(last_axes[0])
    weights = rows.log_softmax(-1) if log else rows.softmax(-1)
    return weights.reshape(moved.shape).movedim(last_axes, tuple(axes))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary positions, in which element i of the last dimension is paired with element i of its second half."""
    exact = in_fp32_or_better(x)
    first_half, second_half = exact.chunk(2, -1)
    turned = torch.cat([-second_half, first_half], -1)
    return (exact * cos + turned * sin).to(x.dtype)


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss of each row, and its gradient with respect to the logits."""
    log_probabilities = logits.log_softmax(-1)
    index = labels.long().unsqueeze(-1)
    of_label = log_probabilities.gather(-1, index)
    return -of_label.squeeze(-1), log_probabilities.exp().scatter_(-1, index, of_label.expm1())


def reduce(function: Callable[..., Tensor], x: Tensor, axes: Sequence[int], *, keepdim: bool) -> Tensor:
    """Apply a reduction of torch that takes one dimension at a time. With no axes, the result equals x."""
    result = x.clone()
    for axis in sorted((axis % x.dim() for axis in axes), reverse=True):
        result = function(result, axis, keepdim=keepdim)
    return result.to(x.dtype)


def shifted_by(x: Tensor, distance: int, axis: int, filling: int) -> Tensor:
    """Return x with each element this many places later along the axis, and the filling in the first places."""
    distance = min(distance, x.shape[axis])
    first_places = torch.full_like(x.narrow(axis, 0, distance), filling)
    return torch.cat([first_places, x.narrow(axis, 0, x.shape[axis] - distance)], axis)


def linear_recurrence(factors: Tensor, terms: Tensor, *, axis: int, reverse: bool) -> Tensor:
    """Return y with y[0] = 0 and y[i + 1] = factors[i] y[i] + terms[i], or the same from the end.

    Each round joins every step with the one before it, so the steps that one covers double.
    """
    dtype = terms.dtype
    length = terms.shape[axis]
    factors, terms = (x.double().flip(axis) if reverse else x.double() for x in (factors, terms))
    distance = 1
    while distance < length:
        count = length - distance
        carried = factors.narrow(axis, distance, count) * terms.narrow(axis, 0, count)
        terms = terms.clone()
        terms.narrow(axis, distance, count).add_(carried)
        factors = factors * shifted_by(factors, distance, axis, 1)
        distance *= 2
    results = shifted_by(terms, 1, axis, 0).to(dtype)
    return results.flip(axis) if reverse else results


def top_k(x: Tensor, k: int, dim: int, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Return the top k values and their indices. Unlike torch.topk, it keeps equal values in their order."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


def from_start(indices: Tensor, size: int) -> Tensor:
    """Return int64 indices into a dimension of this size, in which a negative index counts from the end."""
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


def gather(x: Tensor, indices: Tensor, axis: int, *, batch_dims: int = 0, from_end: bool = False) -> Tensor:
    """Pick entries of x along an axis. The first `batch_dims` dimensions of x and of the indices go together."""
    axis %= x.dim()
    if batch_dims < 0:
        batch_dims += indices.dim()
    shape = (*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :])
    indices = from_start(indices, x.shape[axis]) if from_end else indices.long()
    if not batch_dims:
        return x.index_select(axis, indices.reshape(-1)).reshape(shape)
    batch = math.prod(x.shape[:batch_dims])
    before_axis = math.prod(x.shape[batch_dims:axis])
    after_axis = math.prod(x.shape[axis + 1 :])
    indices = indices.reshape(batch, 1, math.prod(indices.shape[batch_dims:]), 1)
    entries = x.reshape(batch, before_axis, x.shape[axis], after_axis)
    return entries.gather(2, indices.expand(-1, before_axis, -1, after_axis)).reshape(shape)


def ravel_indices(indices: Tensor, sizes: Sequence[int], *, from_end: bool) -> Tensor:
    """Turn indices into several dimensions into indices into one.

    An index that is out of range gives a position that is, so that the lookup which follows fails.
    """
    positions = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    is_outside = torch.zeros_like(positions, dtype=torch.bool)
    for dim, size in enumerate(sizes):
        own = from_start(indices[..., dim], size) if from_end else indices[..., dim].long()
        is_outside = is_outside | (own < 0) | (own >= size)
        positions = positions * size + own
    return positions.masked_fill(is_outside, math.prod(sizes))


def segment_sum(x: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
    """Add up the rows of x that have the same segment id."""
    row_shape = x.shape[segment_ids.dim() :]
    rows = in_fp32_or_better(x).reshape(segment_ids.numel(), *row_shape)
    sums = rows.new_zeros((segment_count, *row_shape))
    return sums.index_add_(0, segment_ids.reshape(-1).long(), rows).to(x.dtype)


def write_at_(cache: Tensor, starts: Tensor, updates: Tensor, axis: int) -> None:
    """Write the updates into the cache along an axis, from one start for all rows of the batch or one for each."""
    axis %= cache.dim()
    positions = starts.reshape(-1, 1) + torch.arange(updates.shape[axis], device=cache.device)
    if len(positions) == 1:
        cache.index_copy_(axis, positions.squeeze(0), updates)
        return
    shape = [1] * cache.dim()
    shape[0], shape[axis] = positions.shape
    cache.scatter_(axis, positions.reshape(shape).expand(updates.shape), updates)


def split(x: Tensor, sizes: Sequence[int], dim: int) -> tuple[Tensor, ...]:
    """Cut x into parts of these sizes. One size may be -1, which stands for the rest."""
    rest = x.shape[dim] - sum(size for size in sizes if size != -1)
    return tuple(torch.split(x, [rest if size == -1 else size for size in sizes], dim))


def block(x: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Return the block of x at these offsets. A size of -1 reaches the end."""
    for dim, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        require(offset >= 0, "the offset of a slice cannot be negative")
        x = x.narrow(dim, offset, x.shape[dim] - offset if size == -1 else size)
    return x


def with_positive_steps(key: Sequence[Any], shape: Sequence[int]) -> tuple[tuple[Any, ...], list[int]]:
    """Return an index that picks the same elements forwards, and the dimensions of the result to flip then."""
    items = list(key) if ... in key else [*key, ...]
    gap = items.index(...)
    indexed_count = sum(item is not None and item is not ... for item in items)
    items[gap : gap + 1] = [slice(None)] * (len(shape) - indexed_count)
    remaining_sizes = iter(shape)
    flipped_dims = []
    for position, item in enumerate(items):
        if item is None:  # a new dimension
            continue
        size = next(remaining_sizes)
        if not isinstance(item, slice):
            continue
        picked = range(size)[item]
        if picked.step < 0:
            picked = picked[::-1]
            flipped_dims.append(sum(not isinstance(earlier, int) for earlier in items[:position]))
        items[position] = slice(picked[0], picked[-1] + 1, min(picked.step, size)) if picked else slice(0, 0)
    return tuple(items), flipped_dims


def index(x: Tensor, key: Sequence[Any]) -> Tensor:
    """Return x[key] as numpy gives it. torch itself takes no negative step."""
    forwards, flipped_dims = with_positive_steps(key, x.shape)
    return x[forwards].flip(flipped_dims) if flipped_dims else x[forwards]


def placed_in_zeros(part: Tensor, shape: Sequence[int], key: Sequence[Any]) -> Tensor:
    """Return zeros of this shape, with the part where numpy's index `key` reads."""
    forwards, flipped_dims = with_positive_steps(key, shape)
    whole = part.new_zeros(tuple(shape))
    whole[forwards] = part.flip(flipped_dims) if flipped_dims else part
    return whole
