"""The kernels that draw a dropout mask and apply it."""

import math

import numpy as np
import torch

from graphsdk.errors import require
from graphsdk.ir import Node
from graphsdk.ops.dropout import ApplyDropout, DropoutMask, DropoutMaskRows
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel

# Each element takes 16 random bits, so one 64-bit draw serves four elements.
_LEVELS = 1 << 16
_ELEMENTS_PER_DRAW = 4


def _draw(node: Node, seed: Tensor, start: int, count: int) -> Tensor:
    """Return `count` elements of the node's flat mask, from the element `start` on."""
    threshold = min(round(node.attrs["p"] * _LEVELS), _LEVELS - 1)
    # numpy promises that a bit generator's raw stream never changes, and no number of threads affects it.
    seed_words = np.array([node.attrs["stream"], seed.numel(), *seed.reshape(-1).tolist()], "<i8").view("<u4")
    first_draw, skipped = divmod(start, _ELEMENTS_PER_DRAW)
    draw_count = (skipped + count + _ELEMENTS_PER_DRAW - 1) // _ELEMENTS_PER_DRAW
    levels = np.random.PCG64(seed_words).advance(first_draw).random_raw(draw_count).view("<u2")
    return torch.from_numpy(levels[skipped : skipped + count] >= threshold)


@kernel(DropoutMask)
def dropout_mask(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda seed: _draw(node, seed, 0, math.prod(sizes)).view(sizes)


@kernel(DropoutMaskRows)
def dropout_mask_rows(node: Node) -> Kernel:
    sizes = node.type.sizes
    row_count, row_size = node.static_ints("shape")[0], math.prod(sizes[1:])

    def run(rows: Tensor, seed: Tensor) -> Tensor:
        numbers = rows.tolist()
        require(all(0 <= number < row_count for number in numbers), f"rows must be from 0 to {row_count - 1}")
        first, last = min(numbers, default=0), max(numbers, default=-1)
        drawn = _draw(node, seed, first * row_size, (last + 1 - first) * row_size).view(last + 1 - first, *sizes[1:])
        return drawn if numbers == list(range(first, last + 1)) else drawn[rows - first]

    return run


def dropout_factors(keep: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    """Return 1 / (1 - p) for each element that is kept, and 0 for the others."""
    return keep.view(torch.uint8).to(dtype).mul_(1 / (1 - p))  # torch converts bytes several times faster than bools.


@kernel(ApplyDropout)
def apply_dropout(node: Node) -> Kernel:
    p = node.attrs["p"]
    compute_dtype = working_dtype(node.type.dtype)
    return lambda x, keep: dropout_factors(keep, p, compute_dtype).mul_(x).to(x.dtype)
