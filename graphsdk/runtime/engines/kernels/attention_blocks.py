"""Attention where its weights are needed, for dropout and for gradients. They exist for one block at a time."""

import math
from collections.abc import Iterator

import torch

from graphsdk.ir import Node
from graphsdk.ops.attention_training import AttentionGrad, AttentionWithDropout
from graphsdk.ops.rules.attention_types import window
from graphsdk.runtime.engines import torch_internals
from graphsdk.runtime.engines.kernels.attention import finish, heads_first, read_mask, score_bias
from graphsdk.runtime.engines.kernels.dropout import factors
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel, working_dtype

_BLOCK_ELEMENTS = 1 << 18  # so that a block's few tensors stay in the cache
_BLOCK_ROWS = 64  # Fewer leave out more of a causal mask's hidden half, but multiply more slowly.

Part = tuple[slice, slice, slice]  # of a BNSD tensor


class _Blocks:
    def __init__(self, node: Node) -> None:
        self.attrs, self.layout, self.heads = node.attrs, node.attrs["input_layout"], node.attrs["num_heads"]
        self.kv_heads = node.attrs["num_key_value_heads"] or self.heads
        self.wide = working_dtype(node.type.dtype)
        self._mode, self._dense_mask = read_mask(node)

    def operands(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """In BNSD, with the scale in the query, and a key and a value for each of its heads."""
        q = heads_first(query, self.layout, self.heads)
        shared = [heads_first(x, self.layout, self.kv_heads).to(self.wide) for x in (key, value)]
        if self.kv_heads < self.heads:
            shared = [x.repeat_interleave(self.heads // self.kv_heads, 1) for x in shared]
        scaled = torch.mul(q.to(self.wide), self.attrs["scale_value"], out=torch.empty(q.shape, dtype=self.wide))
        return [scaled, *(x.contiguous() for x in shared)]

    def weights(
        self, q: Tensor, k: Tensor, atten_mask: Tensor, keep: Tensor | None
    ) -> Iterator[tuple[Part, Part, Tensor, Tensor | None]]:
        """Each block's queries, keys, softmax and dropout factors. Blocks that see nothing are left out."""
        (batch, heads, queries, _), keys, mask = q.shape, k.shape[2], self._dense_mask(atten_mask)
        offset = keys - queries if self._mode >= 3 else 0
        back, ahead = window(self._mode, self.attrs)
        back, ahead = back - offset, ahead + offset
        for start in range(0, queries, _BLOCK_ROWS):
            rows = slice(start, min(start + _BLOCK_ROWS, queries))
            columns = slice(int(max(0, start - back)), int(min(keys, rows.stop + ahead)))
            if columns.start >= columns.stop:
                continue
            bias = score_bias(self.wide, None, mask, rows, columns, back, ahead).expand(batch, -1, -1, -1)
            is_blind = (bias[:1] if mask is None else bias).eq(-math.inf).all(-1, keepdim=True)
            has_blind_rows = bool(is_blind.any())
            step = max(1, _BLOCK_ELEMENTS // (heads * bias.shape[2] * bias.shape[3]))
            for first in range(0, batch, step):
                some = slice(first, first + step)
                own, seen = (some, slice(None), rows), (some, slice(None), columns)
                weights = torch.softmax((q[own] @ k[seen].mT).add_(bias[some]), -1)
                if has_blind_rows:
                    weights.masked_fill_(is_blind.expand(batch, -1, -1, -1)[some], 0)
                kept = None if keep is None else factors(keep[some, :, rows, columns], self.attrs["p"], self.wide)
                yield own, seen, weights, kept

    def like(self, gradient: Tensor, operand: Tensor, heads: int) -> Tensor:
        """A gradient in BNSD, back in its operand's layout and dtype."""
        if heads < self.heads:
            gradient = gradient.unflatten(1, (heads, -1)).sum(2)
        result = torch.empty(operand.shape, dtype=operand.dtype)
        heads_first(result, self.layout, heads).copy_(gradient)
        return result


@kernel(AttentionWithDropout)
def attention_with_dropout(node: Node) -> Kernel:
    blocks = _Blocks(node)

    def run(query: Tensor, key: Tensor, value: Tensor, keep: Tensor, mask: Tensor) -> Tensor:
        q, k, v = blocks.operands(query, key, value)
        out = torch.zeros_like(q)
        for own, seen, weights, kept in blocks.weights(q, k, mask, keep):
            assert kept is not None
            out[own] = weights.mul_(kept) @ v[seen]
        return finish(node, out, None, None)

    return run


@kernel(AttentionGrad)
def attention_grad(node: Node) -> Kernel:
    blocks = _Blocks(node)

    def run(query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, mask: Tensor, dy: Tensor) -> list[Tensor]:
        q, k, v = blocks.operands(query, key, value)
        dy = heads_first(dy, blocks.layout[-4:], blocks.heads).to(blocks.wide).contiguous()
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for own, seen, weights, kept in blocks.weights(q, k, mask, keep):
            dweights = dy[own] @ v[seen].mT
            if kept is not None:
                dweights.mul_(kept)
            dv[seen].add_((weights if kept is None else kept.mul_(weights)).mT @ dy[own])
            dscores = torch_internals.softmax_backward(dweights, weights)
            dq[own] = dscores @ k[seen]
            dk[seen].add_(dscores.mT @ q[own])
        del q, k, v, dy
        return [
            blocks.like(dq.mul_(node.attrs["scale_value"]), query, blocks.heads),
            blocks.like(dk, key, blocks.kv_heads),
            blocks.like(dv, value, blocks.kv_heads),
        ]

    return run
