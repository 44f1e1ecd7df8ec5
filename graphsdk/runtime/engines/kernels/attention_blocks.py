"""Computing attention's weights one block at a time, for the kernels in `attention_training`.

Dropout and gradients need the weights themselves, which torch's flash attention does not return.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from graphsdk.ir import Node
from graphsdk.ops.rules.attention_types import kv_head_count
from graphsdk.runtime.engines.kernels.attention import as_bnsd, mask_reader, window_of
from graphsdk.runtime.engines.kernels.attention_flash import score_bias
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.dropout import dropout_factors
from graphsdk.runtime.engines.kernels.registry import Tensor

_BLOCK_ELEMENTS = 1 << 18  # so that a block's few tensors stay in the cache
_BLOCK_ROWS = 64  # Fewer rows skip more of a causal mask's hidden half, but multiply more slowly.


class WeightBlock(NamedTuple):
    """The attention weights of some queries for the keys that they can see."""

    queries: tuple[slice, slice, slice]  # an index into a tensor in BNSD
    keys: tuple[slice, slice, slice]
    weights: Tensor
    dropout: Tensor | None  # the factor of each weight, or None without dropout


class BlockedAttention:
    """The settings of one attention node, and the steps that its forward and backward kernels share."""

    def __init__(self, node: Node) -> None:
        self.layout: str = node.attrs["input_layout"]
        self.heads: int = node.attrs["num_heads"]
        self.kv_heads = kv_head_count(node.attrs)
        self.scale: float = node.attrs["scale_value"]
        self.compute_dtype = working_dtype(node.type.dtype)
        self._attrs = node.attrs
        self._sparse_mode, self._read_mask = mask_reader(node)

    def prepare(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the operands contiguous in BNSD, with the query scaled, and a key and a value for each head."""
        dtype = self.compute_dtype
        q = as_bnsd(query, self.layout, self.heads)
        k = as_bnsd(key, self.layout, self.kv_heads).to(dtype)
        v = as_bnsd(value, self.layout, self.kv_heads).to(dtype)
        if self.kv_heads < self.heads:
            k = k.repeat_interleave(self.heads // self.kv_heads, 1)
            v = v.repeat_interleave(self.heads // self.kv_heads, 1)
        scaled = torch.mul(q.to(dtype), self.scale, out=torch.empty(q.shape, dtype=dtype))
        return scaled, k.contiguous(), v.contiguous()

    def blocks(self, q: Tensor, k: Tensor, atten_mask: Tensor, keep: Tensor | None) -> Iterator[WeightBlock]:
        """Yield the weights block by block. A block whose window holds no key is left out."""
        batch, heads, query_count, _ = q.shape
        key_count = k.shape[2]
        mask = self._read_mask(atten_mask)
        visible = window_of(self._sparse_mode, self._attrs, query_count, key_count)
        before, after = visible
        for start in range(0, query_count, _BLOCK_ROWS):
            rows = slice(start, min(start + _BLOCK_ROWS, query_count))
            columns = slice(int(max(0, start - before)), int(min(key_count, rows.stop + after)))
            if columns.start >= columns.stop:
                continue
            bias = score_bias(self.compute_dtype, rows, columns, visible, shift=None, mask=mask)
            bias = bias.expand(batch, -1, rows.stop - rows.start, columns.stop - columns.start)
            distinct_bias = bias[:1] if mask is None else bias  # Without a mask, all sequences have the same bias.
            is_fully_masked_row = distinct_bias.eq(-math.inf).all(-1, keepdim=True)
            has_fully_masked_rows = bool(is_fully_masked_row.any())
            sequences_per_block = max(1, _BLOCK_ELEMENTS // (heads * bias.shape[2] * bias.shape[3]))
            for first in range(0, batch, sequences_per_block):
                sequences = slice(first, first + sequences_per_block)
                queries = (sequences, slice(None), rows)
                keys = (sequences, slice(None), columns)
                weights = torch.softmax((q[queries] @ k[keys].mT).add_(bias[sequences]), -1)
                if has_fully_masked_rows:  # Their softmax is NaN.
                    weights.masked_fill_(is_fully_masked_row.expand(batch, -1, -1, -1)[sequences], 0)
                dropout = None
                if keep is not None:
                    dropout = dropout_factors(keep[sequences, :, rows, columns], self._attrs["p"], self.compute_dtype)
                yield WeightBlock(queries, keys, weights, dropout)

    def gradient_for(self, operand: Tensor, gradient: Tensor, heads: int) -> Tensor:
        """Convert a gradient in BNSD to the layout, dtype and number of heads of its operand."""
        if heads < self.heads:
            gradient = gradient.unflatten(1, (heads, -1)).sum(2)
        result = torch.empty(operand.shape, dtype=operand.dtype)
        as_bnsd(result, self.layout, heads).copy_(gradient)
        return result
