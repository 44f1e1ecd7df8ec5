"""Dropout masks. They are drawn on the CPU, so that every device drops the same elements as graphsdk does."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graphsdk.errors import require

# Each element takes 16 random bits, so one 64-bit draw serves four elements.
_LEVELS = 1 << 16
_ELEMENTS_PER_DRAW = 4


def keep_mask(shape: Sequence[int], seed: Tensor, *, p: float, stream: int) -> Tensor:
    """Return true for the elements to keep, on the seed's device."""
    return _draw(seed, 0, math.prod(shape), p, stream).view(tuple(shape)).to(seed.device)


def keep_mask_rows(rows: Tensor, shape: Sequence[int], seed: Tensor, *, p: float, stream: int) -> Tensor:
    """Return these rows of the `keep_mask` of this shape, without drawing those before or after them."""
    row_count, *row_shape = shape
    row_size = math.prod(row_shape)
    numbers = rows.tolist()
    require(all(0 <= number < row_count for number in numbers), f"rows must be from 0 to {row_count - 1}")
    first, end = min(numbers, default=0), max(numbers, default=-1) + 1
    drawn = _draw(seed, first * row_size, (end - first) * row_size, p, stream)
    drawn = drawn.view(end - first, *row_shape).to(seed.device)
    return drawn if numbers == list(range(first, end)) else drawn[rows - first]


def _draw(seed: Tensor, start: int, count: int, p: float, stream: int) -> Tensor:
    """Return `count` elements of the flat mask, from the element `start` on."""
    threshold = min(round(p * _LEVELS), _LEVELS - 1)
    # numpy promises that a bit generator's raw stream never changes, and no number of threads affects it.
    seed_words = np.array([stream, seed.numel(), *seed.reshape(-1).tolist()], "<i8").view("<u4")
    first_draw, skipped = divmod(start, _ELEMENTS_PER_DRAW)
    draw_count = (skipped + count + _ELEMENTS_PER_DRAW - 1) // _ELEMENTS_PER_DRAW
    levels = np.random.PCG64(seed_words).advance(first_draw).random_raw(draw_count).view("<u2")
    return torch.from_numpy(levels[skipped : skipped + count] >= threshold)
