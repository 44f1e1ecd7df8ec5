"""The graph of the Llama family: Llama, SmolLM2 and Qwen2."""

import math
from typing import NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.errors import ModelError
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.graph import Graph
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Decoder, DecoderOptions, Tensor, activation, head_size, split_heads
from graphsdk.models.settings import Settings

ROPE_FACTORS = "rope_freqs.weight"  # GGUF has this tensor in place of llama3's settings.
_LARGEST_HEAD = 1 << 16


def build(checkpoint: Checkpoint, options: DecoderOptions) -> Graph:
    """Build the graph from the checkpoint's settings and tensors."""
    checkpoint.refuse(rope_interleaved=False, use_sliding_window=False, partial_rotary_factor=1)
    setting = checkpoint.setting
    if any(kind != "full_attention" for kind in setting("layer_types", list, [])):
        raise checkpoint.unsupported("layer_types", checkpoint.config["layer_types"], "only full_attention")
    family = checkpoint.config["model_type"]
    width = setting("hidden_size", int)
    mlp_width = setting("intermediate_size", int)
    heads = setting("num_attention_heads", int)
    kv_heads = setting("num_key_value_heads", int, heads)
    size = _rotated_head_size(checkpoint)
    if heads % kv_heads:
        raise checkpoint.settings.invalid("num_key_value_heads", f"a divisor of num_attention_heads, which is {heads}")
    epsilon = norm_epsilon(checkpoint)
    activate = activation(checkpoint, "hidden_act", "silu")
    attention_bias = family == "llama" and setting("attention_bias", bool, False)
    mlp_bias = family == "llama" and setting("mlp_bias", bool, False)
    qkv_bias = attention_bias or family == "qwen2"
    theta, divisors = rotation(checkpoint, size)
    frequencies = np.asarray(_plain_frequencies(theta, size) / divisors, np.float32)
    has_bare_names = checkpoint.find("norm.weight") and not checkpoint.find("model.norm.weight")
    prefix = "" if has_bare_names else "model."
    model = Decoder(checkpoint, family, options)

    def linear(x: Tensor, name: str, outputs: int, inputs: int, has_bias: bool) -> Tensor:
        bias = model.weight(f"{name}.bias", outputs) if has_bias else None
        return ops.BatchMatMulV2(x, model.weight(f"{name}.weight", outputs, inputs), bias, adj_x2=True)

    def project_heads(x: Tensor, name: str, count: int) -> Tensor:
        return split_heads(linear(x, name, count * size, width, qkv_bias), count)

    def norm(x: Tensor, name: str) -> Tensor:
        return ops.RmsNorm(x, model.weight(f"{name}.weight", width), epsilon=epsilon).y

    cos, sin = _rotary_tables(model, frequencies)
    embedding = model.weight(f"{prefix}embed_tokens.weight", setting("vocab_size", int), width)
    x = ops.GatherV2(embedding, model.tokens, 0)
    for index in range(setting("num_hidden_layers", int)):
        layer = f"{prefix}layers.{index}"
        normed = norm(x, f"{layer}.input_layernorm")
        query = project_heads(normed, f"{layer}.self_attn.q_proj", heads)
        key = project_heads(normed, f"{layer}.self_attn.k_proj", kv_heads)
        value = project_heads(normed, f"{layer}.self_attn.v_proj", kv_heads)
        attended = model.attention(ops.RotaryMul(query, cos, sin), ops.RotaryMul(key, cos, sin), value, size**-0.5)
        x = x + linear(attended, f"{layer}.self_attn.o_proj", width, heads * size, attention_bias)
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(normed, f"{layer}.mlp.gate_proj", mlp_width, width, mlp_bias)
        up = linear(normed, f"{layer}.mlp.up_proj", mlp_width, width, mlp_bias)
        x = x + linear(activate(gate) * up, f"{layer}.mlp.down_proj", width, mlp_width, mlp_bias)
    return model.finish(norm(x, f"{prefix}norm"), embedding)


def _rotary_tables(model: Decoder, frequencies: Array) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines for the tokens' positions. They broadcast to [batch, heads, length, size]."""
    positions = ops.Cast(model.positions, dst_type=DataType.DT_FLOAT)
    column = positions[:, None, :, None] if model.is_batched else positions[:, None]
    angles = column * frequencies
    cos, sin = ops.Cos(angles), ops.Sin(angles)
    return ops.ConcatV2([cos, cos], -1), ops.ConcatV2([sin, sin], -1)


def _rotated_head_size(checkpoint: Checkpoint) -> int:
    size = checkpoint.setting("head_dim", int, None) or head_size(checkpoint, "hidden_size", "num_attention_heads")
    if size % 2 or size > _LARGEST_HEAD:
        raise ModelError(
            f"{checkpoint.name}: {checkpoint.settings.place} gives heads of size {size} (head_dim, or hidden_size over "
            f"num_attention_heads); rotary positions need an even size of at most {_LARGEST_HEAD}"
        )
    return int(size)


class Rotation(NamedTuple):
    """The settings of rotary positions."""

    theta: float  # the base of the frequencies
    slowed: float | Array  # what the frequencies are divided by: one number for all, or one for each


def norm_epsilon(checkpoint: Checkpoint) -> float:
    """Return the epsilon of the model's RMS norms."""
    return float(checkpoint.setting("rms_norm_eps", float, 1e-6))


def rotation(checkpoint: Checkpoint, size: int) -> Rotation:
    """Read and check the settings of rotary positions, for heads of this size."""
    config = checkpoint.settings
    # As in transformers, the older key replaces the newer one whole.
    key = "rope_scaling" if config.raw("rope_scaling") else "rope_parameters"
    if config.values.get("rope_parameters") == config.values.get(key):
        config.raw("rope_parameters")  # Mark it as read. It adds nothing, so it needs no warning.
    rope = config.section(key)
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    is_by_layer_type = any(isinstance(value, dict) for value in rope.values.values())
    if kind not in ("default", "linear", "llama3") or is_by_layer_type:
        raise config.unsupported(key, rope.values, "the kinds default, linear and llama3, alike in all layers")
    rope.refuse(partial_rotary_factor=1)
    theta = rope.get("rope_theta", float, config.get("rope_theta", float, 10000))
    if theta < 1:
        settings_with_theta = rope if "rope_theta" in rope.values else config
        raise settings_with_theta.invalid("rope_theta", "at least 1")
    slowed = 1 if kind == "default" else rope.get("factor", float)
    if kind == "llama3":
        kept = _unscaled_share(config, rope, _plain_frequencies(theta, size))
        slowed = 1 / (kept + (1 - kept) / slowed)
    elif checkpoint.find(ROPE_FACTORS):
        slowed = slowed * checkpoint.tensor(ROPE_FACTORS, (size // 2,)).read()
    rope.warn_of_unread({"original_max_position_embeddings"})
    return Rotation(theta, slowed)


def _unscaled_share(config: Settings, rope: Settings, frequencies: Array) -> Array:
    """Return the share of each frequency that llama3's scaling keeps: 1 if high, 0 if low, and a blend between."""
    low = rope.get("low_freq_factor", float)
    high = rope.get("high_freq_factor", float)
    key = "original_max_position_embeddings"
    trained_length = config.get(key, float, None) or rope.get(key, float, config.get("max_position_embeddings", int))
    turns: Array = float(trained_length) * frequencies / (2 * math.pi)
    if high <= low:
        return np.where(turns >= low, 1.0, 0.0)
    return np.asarray(np.clip((turns - low) / (high - low), 0, 1))


def _plain_frequencies(theta: float, size: int) -> Array:
    return 1 / float(theta) ** (np.arange(0, size, 2) / size)
