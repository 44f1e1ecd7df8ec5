"""The Llama family: Llama, SmolLM2 and Qwen2."""

import math
from typing import NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.errors import ModelError
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.graph import Graph
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Decoder, Tensor, activation, head_size, split_heads
from graphsdk.models.settings import Settings

ROPE_FACTORS = "rope_freqs.weight"  # GGUF has this tensor in place of llama3's settings.
_LARGEST_HEAD = 1 << 16


def build(checkpoint: Checkpoint, capacity: int, last_only: bool) -> Graph:
    checkpoint.refuse(rope_interleaved=False, use_sliding_window=False, partial_rotary_factor=1)
    if any(kind != "full_attention" for kind in checkpoint.setting("layer_types", list, [])):
        raise checkpoint.unsupported("layer_types", checkpoint.config["layer_types"], "only full_attention")
    setting, family = checkpoint.setting, checkpoint.config["model_type"]
    width, hidden, heads = (
        setting("hidden_size", int),
        setting("intermediate_size", int),
        setting("num_attention_heads", int),
    )
    kv_heads, size = setting("num_key_value_heads", int, heads), _rotated_head_size(checkpoint)
    if heads % kv_heads:
        raise checkpoint.settings.invalid("num_key_value_heads", f"a divisor of num_attention_heads, which is {heads}")
    epsilon, activate = norm_epsilon(checkpoint), activation(checkpoint, "hidden_act", "silu")
    attention_bias, mlp_bias = (
        family == "llama" and setting(key, bool, False) for key in ("attention_bias", "mlp_bias")
    )
    qkv_bias = attention_bias or family == "qwen2"
    theta, slowed = rotation(checkpoint, size)
    frequencies = np.asarray(_plain_frequencies(theta, size) / slowed, np.float32)
    has_bare_names = checkpoint.find("norm.weight") and not checkpoint.find("model.norm.weight")
    root = "" if has_bare_names else "model."
    model = Decoder(checkpoint, family, capacity, last_only)

    def linear(x: Tensor, name: str, outputs: int, inputs: int, has_bias: bool) -> Tensor:
        bias = model.weight(f"{name}.bias", outputs) if has_bias else None
        return ops.BatchMatMulV2(x, model.weight(f"{name}.weight", outputs, inputs), bias, adj_x2=True)

    def norm(x: Tensor, name: str) -> Tensor:
        return ops.RmsNorm(x, model.weight(f"{name}.weight", width), epsilon=epsilon).y

    angles = ops.Cast(model.positions, dst_type=DataType.DT_FLOAT)[:, None] * frequencies
    cos, sin = (ops.ConcatV2([half, half], -1) for half in (ops.Cos(angles), ops.Sin(angles)))
    embedding = model.weight(f"{root}embed_tokens.weight", setting("vocab_size", int), width)
    x = ops.GatherV2(embedding, model.tokens, 0)
    for index in range(setting("num_hidden_layers", int)):
        layer = f"{root}layers.{index}"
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
    return model.finish(norm(x, f"{root}norm"), embedding)


def _rotated_head_size(checkpoint: Checkpoint) -> int:
    size = checkpoint.setting("head_dim", int, None) or head_size(checkpoint, "hidden_size", "num_attention_heads")
    if size % 2 or size > _LARGEST_HEAD:
        raise ModelError(
            f"{checkpoint.name}: {checkpoint.settings.place} gives heads of size {size} (head_dim, or hidden_size over "
            f"num_attention_heads); rotary positions need an even size of at most {_LARGEST_HEAD}"
        )
    return int(size)


class Rotation(NamedTuple):
    theta: float
    slowed: float | Array  # how many times each frequency is, or all of them


def norm_epsilon(checkpoint: Checkpoint) -> float:
    return float(checkpoint.setting("rms_norm_eps", float, 1e-6))


def rotation(checkpoint: Checkpoint, size: int) -> Rotation:
    config = checkpoint.settings
    # As in transformers, the older key replaces the newer one whole.
    key = "rope_scaling" if config.raw("rope_scaling") else "rope_parameters"
    if config.values.get("rope_parameters") == config.values.get(key):
        config.raw("rope_parameters")  # It says nothing else, so it needs no warning.
    rope = config.section(key)
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    is_by_layer_type = any(isinstance(value, dict) for value in rope.values.values())
    if kind not in ("default", "linear", "llama3") or is_by_layer_type:
        raise config.unsupported(key, rope.values, "the kinds default, linear and llama3, alike in all layers")
    rope.refuse(partial_rotary_factor=1)
    theta = rope.get("rope_theta", float, config.get("rope_theta", float, 10000))
    if theta < 1:
        raise (rope if "rope_theta" in rope.values else config).invalid("rope_theta", "at least 1")
    slowed = 1 if kind == "default" else rope.get("factor", float)
    if kind == "llama3":
        kept = _unscaled_share(config, rope, _plain_frequencies(theta, size))
        slowed = 1 / (kept + (1 - kept) / slowed)
    elif checkpoint.find(ROPE_FACTORS):
        slowed = slowed * checkpoint.tensor(ROPE_FACTORS, (size // 2,)).read()
    rope.warn_of_unread({"original_max_position_embeddings"})
    return Rotation(theta, slowed)


def _unscaled_share(config: Settings, rope: Settings, frequencies: Array) -> Array:
    """llama3 scaling leaves fast frequencies alone (1), slows the slow ones (0), and blends those between."""
    low, high = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
    key = "original_max_position_embeddings"
    trained_length = config.get(key, float, None) or rope.get(key, float, config.get("max_position_embeddings", int))
    turns: Array = float(trained_length) * frequencies / (2 * math.pi)
    if high <= low:
        return np.where(turns >= low, 1.0, 0.0)
    return np.asarray(np.clip((turns - low) / (high - low), 0, 1))


def _plain_frequencies(theta: float, size: int) -> Array:
    return 1 / float(theta) ** (np.arange(0, size, 2) / size)
