"""The kernels of attention with dropout, and of attention's gradient. They hold one block of weights at a time."""

import torch

from graphsdk.ir import Node
from graphsdk.ops.attention_training import AttentionGrad, AttentionWithDropout
from graphsdk.runtime.engines import torch_internals
from graphsdk.runtime.engines.kernels.attention import as_bnsd, to_output
from graphsdk.runtime.engines.kernels.attention_blocks import BlockedAttention
from graphsdk.runtime.engines.kernels.attention_flash import zeros_like_output
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel


@kernel(AttentionWithDropout)
def attention_with_dropout(node: Node) -> Kernel:
    attention = BlockedAttention(node)

    def run(query: Tensor, key: Tensor, value: Tensor, keep: Tensor, atten_mask: Tensor) -> Tensor:
        q, k, v = attention.prepare(query, key, value)
        out = zeros_like_output(q, v)
        for queries, keys, weights, dropout in attention.blocks(q, k, atten_mask, keep):
            assert dropout is not None
            out[queries] = weights.mul_(dropout) @ v[keys]
        return to_output(node, out)

    return run


@kernel(AttentionGrad)
def attention_grad(node: Node) -> Kernel:
    attention = BlockedAttention(node)
    output_layout = "BSND" if attention.layout == "BNSD_BSND" else attention.layout

    def run(
        query: Tensor, key: Tensor, value: Tensor, keep: Tensor | None, atten_mask: Tensor, dy: Tensor
    ) -> list[Tensor]:
        q, k, v = attention.prepare(query, key, value)
        dy = as_bnsd(dy, output_layout, attention.heads).to(attention.compute_dtype).contiguous()
        dq, dk, dv = map(torch.zeros_like, (q, k, v))
        for queries, keys, weights, dropout in attention.blocks(q, k, atten_mask, keep):
            dweights = dy[queries] @ v[keys].mT
            kept_weights = weights
            if dropout is not None:
                dweights.mul_(dropout)
                kept_weights = dropout.mul_(weights)
            dv[keys].add_(kept_weights.mT @ dy[queries])
            dscores = torch_internals.softmax_backward(dweights, weights)
            dq[queries] = dscores @ k[keys]
            dk[keys].add_(dscores.mT @ q[queries])
        del q, k, v, dy  # This frees their memory before the results are allocated.
        return [
            attention.gradient_for(query, dq.mul_(attention.scale), attention.heads),
            attention.gradient_for(key, dk, attention.kv_heads),
            attention.gradient_for(value, dv, attention.kv_heads),
        ]

    return run
