"""A Llama-shaped graph of any size, with no weights. `python tests/weightless_llama.py OUT` saves a 70B rank."""

import sys

import graphsdk as gs
from graphsdk import DataType, ops, training
from graphsdk.ir import MissingWeight
from graphsdk.transforms.shard.entry import shard_for_ranks
from graphsdk.transforms.shard.schemes.settings import Scheme

TINY = {"layers": 4, "width": 32, "inner": 96, "heads": 4, "kv_heads": 2, "vocabulary": 64, "length": 8}
SEVENTY_B = {"layers": 80, "width": 8192, "inner": 28672, "heads": 64, "kv_heads": 8, "vocabulary": 128256}
SEVENTY_B |= {"length": 2048}


def llama(*, layers, width, inner, heads, kv_heads, vocabulary, length, trains=False):
    b = gs.GraphBuilder("llama")
    dtype, create = (DataType.DT_FLOAT, b.create_variable) if trains else (DataType.DT_BF16, b.create_const)
    head_size = width // heads
    cos, sin = (b.create_const(MissingWeight(dtype, (1, 1, length, head_size)), name=name) for name in ("cos", "sin"))

    def weight(name, *shape):
        return create(MissingWeight(dtype, shape), name=f"{name}.weight")

    def linear(x, name, outputs):
        return ops.BatchMatMulV2(x, weight(name, outputs, x.shape[-1]), adj_x2=True)

    def norm(x, name):
        return ops.RmsNorm(x, weight(name, width)).y

    def heads_of(x, name, count):
        projected = linear(x, name, count * head_size)
        return ops.Transpose(ops.Reshape(projected, [-1, length, count, head_size]), [0, 2, 1, 3])

    def attention(x, name):
        query = ops.RotaryMul(heads_of(x, f"{name}.q_proj", heads), cos, sin)
        key = ops.RotaryMul(heads_of(x, f"{name}.k_proj", kv_heads), cos, sin)
        value = heads_of(x, f"{name}.v_proj", kv_heads)
        attended = ops.PromptFlashAttention(
            query, key, value, num_heads=heads, num_key_value_heads=kv_heads, input_layout="BNSD"
        )
        return linear(ops.Reshape(ops.Transpose(attended, [0, 2, 1, 3]), [-1, length, width]), f"{name}.o_proj", width)

    def mlp(x, name):
        hidden = ops.Swish(linear(x, f"{name}.gate_proj", inner)) * linear(x, f"{name}.up_proj", inner)
        return linear(hidden, f"{name}.down_proj", width)

    tokens = b.create_input(0, name="tokens", data_type=DataType.DT_INT64, shape=[8, length])
    x = ops.GatherV2(weight("embed_tokens", vocabulary, width), tokens, 0)
    for layer in (f"layers.{index}" for index in range(layers)):
        x = x + attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        x = x + mlp(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    logits = linear(norm(x, "norm"), "lm_head", vocabulary)
    if not trains:
        return b.build_and_reset([logits])
    targets = b.create_input(1, name="targets", data_type=DataType.DT_INT64, shape=[8, length])
    loss = ops.CrossEntropyLoss(logits, targets)
    training.minimize(loss, training.AdamW(1e-3), clip_norm=1.0)
    return b.build_and_reset([loss])


def rank_of(graph, rank=0, **scheme):
    return shard_for_ranks(graph, Scheme(**scheme), [rank])[0]


if __name__ == "__main__":
    rank_of(llama(**SEVENTY_B), tp=8).save(sys.argv[1])
