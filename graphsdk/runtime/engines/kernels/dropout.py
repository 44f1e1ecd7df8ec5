"""The kernels that draw a dropout mask and apply it."""

import math

import numpy as np
import torch

from graphsdk.ir import Node
from graphsdk.ops.dropout import ApplyDropout, DropoutMask
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel

# Each element takes 16 random bits, so one 64-bit draw serves four elements.
_LEVELS = 1 << 16
_ELEMENTS_PER_DRAW = 4


@kernel(DropoutMask)
def dropout_mask(node: Node) -> Kernel:
    stream = node.attrs["stream"]
    sizes = node.type.sizes
    count = math.prod(sizes)
    draw_count = (count + _ELEMENTS_PER_DRAW - 1) // _ELEMENTS_PER_DRAW
    threshold = min(round(node.attrs["p"] * _LEVELS), _LEVELS - 1)

    def run(seed: Tensor) -> Tensor:
        # numpy promises that a bit generator's raw stream never changes, and no number of threads affects it.
        seed_words = np.array([stream, seed.numel(), *seed.reshape(-1).tolist()], "<i8").view("<u4")
        levels = np.random.PCG64(seed_words).random_raw(draw_count).view("<u2")
        return torch.from_numpy(levels[:count] >= threshold).view(sizes)

    return run


def dropout_factors(keep: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    """Return 1 / (1 - p) for each element that is kept, and 0 for the others."""
    return keep.view(torch.uint8).to(dtype).mul_(1 / (1 - p))  # torch converts bytes several times faster than bools.


@kernel(ApplyDropout)
def apply_dropout(node: Node) -> Kernel:
    p = node.attrs["p"]
    compute_dtype = working_dtype(node.type.dtype)
    return lambda x, keep: dropout_factors(keep, p, compute_dtype).mul_(x).to(x.dtype)
