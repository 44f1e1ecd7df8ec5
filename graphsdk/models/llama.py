"""The Llama family: Llama, SmolLM2 and Qwen2."""

import math
from typing import NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.dtypes import Array, DataType
from graphsdk.graph import Graph
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Decoder, Tensor, activation, split_heads

ROPE_FACTORS = "rope_freqs.weight"  # GGUF has this tensor in place of llama3's settings.


def build(checkpoint: Checkpoint, capacity: int, last_only: bool) -> Graph:
    checkpoint.refuse(rope_interleaved=False, use_sliding_window=False, partial_rotary_factor=1)
    if set(map(str, checkpoint.config.get("layer_types") or ())) - {"full_attention"}:
        raise checkpoint.unsupported("layer_types", checkpoint.config["layer_types"], "only full_attention")
    setting, family = checkpoint.setting, checkpoint.config["model_type"]
    width, hidden, heads = (
        setting("hidden_size", int),
        setting("intermediate_size", int),
        setting("num_attention_heads", int),
    )
    kv_heads, size = setting("num_key_value_heads", int, heads), setting("head_dim", int, width // heads)
    epsilon, activate = norm_epsilon(checkpoint), activation(checkpoint, "hidden_act", "silu")
    attention_bias, mlp_bias = (
        family == "llama" and setting(key, bool, False) for key in ("attention_bias", "mlp_bias")
    )
    qkv_bias = attention_bias or family == "qwen2"
    theta, slowed = rotation(checkpoint, size)
    frequencies = np.asarray(_plain_frequencies(theta, size) / slowed, np.float32)
    model = Decoder(checkpoint, family, capacity, last_only)

    def linear(x: Tensor, name: str, outputs: int, inputs: int, has_bias: bool) -> Tensor:
        bias = model.weight(f"{name}.bias", outputs) if has_bias else None
        return ops.BatchMatMulV2(x, model.weight(f"{name}.weight", outputs, inputs), bias, adj_x2=True)

    def norm(x: Tensor, name: str) -> Tensor:
        return ops.RmsNorm(x, model.weight(f"{name}.weight", width), epsilon=epsilon).y

    angles = ops.Cast(model.positions, dst_type=DataType.DT_FLOAT)[:, None] * frequencies
    cos, sin = (ops.ConcatV2([half, half], -1) for half in (ops.Cos(angles), ops.Sin(angles)))
    embedding = model.weight("model.embed_tokens.weight", setting("vocab_size", int), width)
    x = ops.GatherV2(embedding, model.tokens, 0)
    for index in range(setting("num_hidden_layers", int)):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            split_heads(linear(h, f"{layer}.self_attn.{name}_proj", count * size, width, qkv_bias), count)
            for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        h = model.attention(ops.RotaryMul(q, cos, sin), ops.RotaryMul(k, cos, sin), v, size**-0.5)
        x = x + linear(h, f"{layer}.self_attn.o_proj", width, heads * size, attention_bias)
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(h, f"{layer}.mlp.{name}_proj", hidden, width, mlp_bias) for name in ("gate", "up"))
        x = x + linear(activate(gate) * up, f"{layer}.mlp.down_proj", width, hidden, mlp_bias)
    return model.finish(norm(x, "model.norm"), embedding, setting("tie_word_embeddings", bool, False))


class Rotation(NamedTuple):
    theta: float
    slowed: float | Array  # how many times each frequency is, or all of them


def norm_epsilon(checkpoint: Checkpoint) -> float:
    return float(checkpoint.setting("rms_norm_eps", float, 1e-6))


def rotation(checkpoint: Checkpoint, size: int) -> Rotation:
    key = "rope_scaling" if checkpoint.config.get("rope_scaling") else "rope_parameters"
    rope = checkpoint.setting(key, dict, {})
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3") or rope.get("partial_rotary_factor", 1) != 1:
        raise checkpoint.unsupported(key, rope, "the kinds default, linear and llama3, on whole heads")
    theta = checkpoint.setting("rope_theta", float, checkpoint.setting("rope_theta", float, 10000), rope)
    slowed = 1 if kind == "default" else checkpoint.setting("factor", float, within=rope)
    if kind == "llama3":
        names = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        low, high, trained = (checkpoint.setting(name, float, within=rope) for name in names)
        kept = np.clip((trained * _plain_frequencies(theta, size) / (2 * math.pi) - low) / (high - low), 0, 1)
        slowed = 1 / (kept + (1 - kept) / slowed)
    elif checkpoint.find(ROPE_FACTORS):
        slowed = slowed * checkpoint.tensor(ROPE_FACTORS, (size // 2,)).read()
    return Rotation(theta, slowed)


def _plain_frequencies(theta: float, size: int) -> Array:
    return 1 / theta ** (np.arange(0, size, 2) / size)
