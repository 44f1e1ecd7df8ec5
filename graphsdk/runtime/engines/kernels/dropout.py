import math

import numpy as np
import torch

from graphsdk.ir import Node
from graphsdk.ops.dropout import ApplyDropout, DropoutMask
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel, working_dtype

_LEVELS = 1 << 16  # Each element takes 16 random bits.


@kernel(DropoutMask)
def dropout_mask(node: Node) -> Kernel:
    sizes, stream = node.type.sizes, node.attrs["stream"]
    count, threshold = math.prod(sizes), min(round(node.attrs["p"] * _LEVELS), _LEVELS - 1)

    def run(seed: Tensor) -> Tensor:
        # numpy promises that a bit generator's raw stream never changes, and no number of threads affects it.
        words = np.array([stream, seed.numel(), *seed.reshape(-1).tolist()], "<i8").view("<u4")
        bits = np.random.PCG64(words).random_raw(-(-count // 4)).view("<u2")
        return torch.from_numpy(bits[:count] >= threshold).view(sizes)

    return run


def factors(keep: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    """0 or 1 / (1 - p) for each element. torch converts bytes several times faster than bools."""
    return keep.view(torch.uint8).to(dtype).mul_(1 / (1 - p))


@kernel(ApplyDropout)
def apply_dropout(node: Node) -> Kernel:
    p, wide = node.attrs["p"], working_dtype(node.type.dtype)
    return lambda x, keep: factors(keep, p, wide).mul_(x).to(x.dtype)
