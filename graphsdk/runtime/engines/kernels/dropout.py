"""The kernels that draw a dropout mask and apply it."""

import torch

from graphsdk.formats.torch.standalone.dropout import keep_mask, keep_mask_rows
from graphsdk.ir import Node
from graphsdk.ops.dropout import ApplyDropout, DropoutMask, DropoutMaskRows
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel


@kernel(DropoutMask)
def dropout_mask(node: Node) -> Kernel:
    sizes = node.type.sizes
    return lambda seed: keep_mask(sizes, seed, **node.attrs)


@kernel(DropoutMaskRows)
def dropout_mask_rows(node: Node) -> Kernel:
    whole_sizes = node.static_ints("shape")
    return lambda rows, seed: keep_mask_rows(rows, whole_sizes, seed, **node.attrs)


def dropout_factors(keep: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    """Return 1 / (1 - p) for each element that is kept, and 0 for the others."""
    return keep.view(torch.uint8).to(dtype).mul_(1 / (1 - p))  # torch converts bytes several times faster than bools.


@kernel(ApplyDropout)
def apply_dropout(node: Node) -> Kernel:
    p = node.attrs["p"]
    compute_dtype = working_dtype(node.type.dtype)
    return lambda x, keep: dropout_factors(keep, p, compute_dtype).mul_(x).to(x.dtype)
