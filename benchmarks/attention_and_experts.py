"""Attention with masks, and a grouped product, against torch's own operators, on one thread each.

graphsdk's times include a whole run of a Session, which copies the feeds and the result.
"""

import numpy as np
import torch
import torch.nn.functional as F
from common import race, report

import graphsdk as gs
from graphsdk import ops

SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]

torch.set_num_threads(1)
torch.set_grad_enabled(False)
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def compare(title, build, in_torch, **feeds):
    b = gs.GraphBuilder()
    inputs = [
        b.create_input(at, name=name, data_type=x.dtype, shape=x.shape) for at, (name, x) in enumerate(feeds.items())
    ]
    graph = b.build_and_reset([build(b, *inputs)])
    tensors = [torch.from_numpy(x) for x in feeds.values()]
    with gs.Session() as session:
        np.testing.assert_allclose(session.run(graph, feeds)[0], in_torch(*tensors), atol=1e-3)
        report(title, race({"graphsdk": lambda: session.run(graph, feeds), "torch": lambda: in_torch(*tensors)}, 2, 9))


def attention(title, batch, length, *, heads=12, key_size=64, value_size=64, mask=None, shift=None):
    """The heads are split off before it and joined after it, as in a model."""
    settings = {"num_heads": heads, "input_layout": "BNSD", "scale_value": key_size**-0.5}
    settings |= {"pse_shift": shift} if mask is None else {"atten_mask": mask, "sparse_mode": 1}
    bias = shift if mask is None else ~mask
    torch_bias = None if bias is None else torch.from_numpy(bias)

    def build(_, *operands):
        y = ops.PromptFlashAttention(*(ops.Transpose(x, SWAP_HEADS_AND_TOKENS) for x in operands), **settings)
        return ops.Reshape(ops.Transpose(y, SWAP_HEADS_AND_TOKENS), [batch, length, -1])

    def in_torch(*operands):
        y = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands), torch_bias)
        return y.transpose(1, 2).flatten(2)

    query, key, value = (normal(batch, length, heads, size) for size in (key_size, key_size, value_size))
    compare(title, build, in_torch, query=query, key=key, value=value)


def causal_mask(batch, length, padding=0):
    mask = np.tile(np.triu(np.ones((length, length), bool), 1), (batch, 1, 1, 1))
    mask[0, :, :, length - padding :] = True
    return mask


def experts(title, rows, count=8, depth=1024, columns=2048):
    weight = normal(count, columns, depth)
    torch_weight = torch.from_numpy(weight).mT
    ends = np.bincount(rng.integers(count, size=rows), minlength=count).cumsum().astype(np.int32)

    def build(b, x, ends):
        weights = [b.create_const(weight)]
        return ops.GroupedMatmul([x], weights, group_list=ends, split_item=3, group_type=0, transpose_weight=True)[0]

    def in_torch(x, ends):
        return F.grouped_mm(x, torch_weight, offs=ends)

    compare(title, build, in_torch, x=normal(rows, depth), ends=ends)


attention("attention, 197 tokens, no mask", 1, 197)
attention("attention, 4 x 256 tokens, a causal mask with padding", 4, 256, mask=causal_mask(4, 256, 9))
attention("attention, 1,024 tokens, a causal mask", 1, 1024, mask=causal_mask(1, 1024))
attention("attention, 512 tokens, a bias for each head", 1, 512, shift=normal(1, 12, 512, 512))
attention("attention, 1,024 tokens, keys of 192 and values of 128", 1, 1024, heads=4, key_size=192, value_size=128)
experts("8 experts of 1,024 x 2,048, 2 rows", 2)
experts("8 experts of 1,024 x 2,048, 512 rows", 512)
