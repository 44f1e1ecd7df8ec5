"""Rotary positions: their settings, their frequencies, and the tables of cosines and sines."""

import math
from typing import NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Decoder, Tensor
from graphsdk.models.llama import yarn
from graphsdk.models.settings import Settings
from graphsdk.ops.rules.tensors import as_dtype

ROPE_FACTORS = "rope_freqs.weight"  # GGUF has this tensor in place of llama3's settings.
LARGEST_HEAD = 1 << 16
_KINDS = ("default", "linear", "llama3", "yarn")
_TRAINED_LENGTH = "original_max_position_embeddings"


class Rotation(NamedTuple):
    """The settings of rotary positions."""

    kind: str
    size: int  # how many elements of a head are rotated
    theta: float  # the base of the frequencies
    slowed: float | Array  # what the frequencies are divided by: one number for all, or one for each
    table_scale: float  # what the cosines and sines are multiplied by
    score_scale: float  # what the scores of attention are multiplied by, which only DeepSeek does


def read_rotation(checkpoint: Checkpoint, size: int) -> Rotation:
    """Read and check the settings of rotary positions, for heads of this size."""
    config = checkpoint.settings
    family = checkpoint.config["model_type"]
    kind, rope = _kind_and_settings(config)
    theta = rope.get("rope_theta", float, config.get("rope_theta", float, 1e6 if family == "mixtral" else 10000))
    if theta < 1 or (theta == 1 and kind == "yarn"):
        settings_with_theta = rope if "rope_theta" in rope.values else config
        raise settings_with_theta.invalid("rope_theta", "above 1" if kind == "yarn" else "at least 1")

    factor = _factor(config, rope, kind)
    slowed: float | Array = factor
    if kind == "llama3":
        kept = _unscaled_share(rope, _trained_length(config, rope), _plain_frequencies(theta, size))
        slowed = 1 / (kept + (1 - kept) / factor)
    elif kind == "yarn":
        kept = yarn.unscaled_share(rope, _trained_length(config, rope), theta, size)
        slowed = 1 / (kept + (1 - kept) / factor)
    elif checkpoint.find(ROPE_FACTORS):
        slowed = factor * checkpoint.tensor(ROPE_FACTORS, (size // 2,)).read()
    table_scale = yarn.table_scale(rope, factor) if kind == "yarn" else 1.0
    score_scale = yarn.score_scale(rope, factor) if family == "deepseek_v3" else 1.0
    rope.warn_of_unread({_TRAINED_LENGTH})
    return Rotation(kind, size, theta, slowed, table_scale, score_scale)


def rotary_tables(model: Decoder, rotation: Rotation) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines for the tokens' positions. They broadcast to [batch, heads, length, size]."""
    frequencies = np.asarray(_plain_frequencies(rotation.theta, rotation.size) / rotation.slowed, np.float32)
    positions = ops.Cast(model.positions, dst_type=DataType.DT_FLOAT)
    column = positions[:, None, :, None] if model.is_batched else positions[:, None]
    angles = column * frequencies
    cos, sin = ops.Cos(angles), ops.Sin(angles)
    if rotation.table_scale != 1:
        cos, sin = cos * rotation.table_scale, sin * rotation.table_scale
    # The angles need fp32, but tables of that type would promote the queries and the keys.
    cos, sin = as_dtype(cos, model.dtype), as_dtype(sin, model.dtype)
    return ops.ConcatV2([cos, cos], -1), ops.ConcatV2([sin, sin], -1)


def _kind_and_settings(config: Settings) -> tuple[str, Settings]:
    # As in transformers, the older key replaces the newer one whole.
    key = "rope_scaling" if config.raw("rope_scaling") else "rope_parameters"
    if config.values.get("rope_parameters") == config.values.get(key):
        config.raw("rope_parameters")  # Mark it as read. It adds nothing, so it needs no warning.
    rope = config.section(key)
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    is_by_layer_type = any(isinstance(value, dict) for value in rope.values.values())
    if kind not in _KINDS or is_by_layer_type:
        raise config.unsupported(key, rope.values, f"the kinds {', '.join(_KINDS)}, alike in all layers")
    rope.refuse(partial_rotary_factor=1)
    return kind, rope


def _factor(config: Settings, rope: Settings, kind: str) -> float:
    """Return how many times the scaling stretches the positions."""
    if kind == "default":
        return 1
    if kind == "yarn" and rope.raw("factor") is None:
        return float(config.get("max_position_embeddings", int) / _trained_length(config, rope))
    return float(rope.get("factor", float))


def _trained_length(config: Settings, rope: Settings) -> float:
    """Return the context length from before the scaling."""
    limit = config.get("max_position_embeddings", int)
    return float(config.get(_TRAINED_LENGTH, float, None) or rope.get(_TRAINED_LENGTH, float, limit))


def _unscaled_share(rope: Settings, trained_length: float, frequencies: Array) -> Array:
    """Return the share of each frequency that llama3's scaling keeps: 1 if high, 0 if low, and a blend between."""
    low = rope.get("low_freq_factor", float)
    high = rope.get("high_freq_factor", float)
    turns: Array = trained_length * frequencies / (2 * math.pi)
    if high <= low:
        return np.where(turns >= low, 1.0, 0.0)
    return np.asarray(np.clip((turns - low) / (high - low), 0, 1))


def _plain_frequencies(theta: float, size: int) -> Array:
    return 1 / float(theta) ** (np.arange(0, size, 2) / size)
