"""The kernel of padding."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.ops.padding import pad_pairs
from graphsdk.runtime.engines.kernels.conversions import with_unsigned
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel

Pairs = Sequence[tuple[int, int]]


@kernel(ops.PadV3)
def pad(node: Node) -> Kernel:
    pairs = pad_pairs(node.static_ints("paddings"), node.attrs["paddings_contiguous"])
    sizes = node.type.sizes
    if 0 in sizes:
        return lambda x, value: x.new_empty(sizes)
    make_kernel = _pad_with_constant if node.attrs["mode"] == "constant" else _pad_with_own_elements
    return with_unsigned(make_kernel(node, pairs), node.type.dtype)


def _kept_parts(node: Node, pairs: Pairs) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Return the index of the elements that cropping leaves: in x, and in the result."""
    in_x, in_result = [], []
    for length, (before, after) in zip(node.input("x").type.sizes, pairs, strict=True):
        kept = max(length + min(before, 0) + min(after, 0), 0)
        in_x.append(slice(max(-before, 0), max(-before, 0) + kept))
        in_result.append(slice(max(before, 0), max(before, 0) + kept))
    return tuple(in_x), tuple(in_result)


def _pad_with_constant(node: Node, pairs: Pairs) -> Kernel:
    sizes = node.type.sizes
    in_x, in_result = _kept_parts(node, pairs)

    def run(x: Tensor, value: Tensor | None) -> Tensor:
        y = x.new_zeros(sizes) if value is None else x.new_empty(sizes).fill_(value.reshape(()))
        y[in_result] = x[in_x]
        return y

    return run


def _source_indices(length: int, before: int, after: int, mode: str) -> Tensor:
    """Return the index in x of each element of a padded dimension."""
    added = max(before, 0), max(after, 0)
    cropped_before, cropped_after = max(-before, 0), max(-after, 0)
    if mode == "circular":
        return torch.from_numpy(np.pad(np.arange(cropped_before, length - cropped_after), added, "wrap"))
    indices = np.pad(np.arange(length), added, "edge" if mode == "edge" else "reflect")
    return torch.from_numpy(indices[cropped_before : len(indices) - cropped_after])


def _pad_with_own_elements(node: Node, pairs: Pairs) -> Kernel:
    lengths = node.input("x").type.sizes
    in_x, in_result = _kept_parts(node, pairs)
    padded_dims = [dim for dim, pair in enumerate(pairs) if any(pair)]

    @functools.cache  # They are made in the run, where a lack of memory is reported with the node.
    def indices_at_both_ends(dim: int) -> tuple[Tensor, Tensor]:
        indices = _source_indices(lengths[dim], *pairs[dim], node.attrs["mode"])
        return indices[: in_result[dim].start], indices[in_result[dim].stop :]

    def run(x: Tensor, value: None) -> Tensor:
        for dim in padded_dims:
            first, last = indices_at_both_ends(dim)
            kept = x[(*[slice(None)] * dim, in_x[dim])]
            x = torch.cat([x.index_select(dim, first), kept, x.index_select(dim, last)], dim)
        return x if padded_dims else x.clone()

    return run
