"""YaRN, which stretches only the slow rotary frequencies, and sharpens attention to make up for the longer text."""

import math

import numpy as np

from graphsdk.ir.dtypes import Array
from graphsdk.models.settings import Settings

_NARROWEST_BLEND = 0.001


def unscaled_share(rope: Settings, trained_length: float, theta: float, size: int) -> Array:
    """Return the share of each frequency that is kept.

    It is 1 for those that make over beta_fast turns in the trained length, and 0 for those that make under beta_slow.
    Between them it falls evenly with the frequency's index.
    """

    def index_that_makes(turns: float) -> float:
        frequency = 2 * math.pi * turns / trained_length
        return -math.log(frequency, theta) * size / 2

    start = index_that_makes(_unless_zero(rope, "beta_fast") or 32)
    stop = index_that_makes(_unless_zero(rope, "beta_slow") or 1)
    if rope.get("truncate", bool, "truncate" not in rope.values):  # transformers takes a null for false.
        start, stop = math.floor(start), math.ceil(stop)
    start = max(start, 0)
    stop = min(stop, size - 1)
    progress = (np.arange(size // 2) - float(start)) / (float(stop - start) or _NARROWEST_BLEND)
    return np.asarray(1 - np.clip(progress, 0, 1))


def table_scale(rope: Settings, factor: float) -> float:
    """Return what the cosines and sines are multiplied by."""
    strength = _unless_zero(rope, "mscale")
    strength_in_scores = _unless_zero(rope, "mscale_all_dim")
    if strength and strength_in_scores:
        default = _sharpening(factor, strength) / _sharpening(factor, strength_in_scores)
    else:
        default = _sharpening(factor, 1)
    return float(rope.get("attention_factor", float, default))


def score_scale(rope: Settings, factor: float) -> float:
    """Return what DeepSeek multiplies the scores by. It is a square, because it stands for both query and key."""
    return _sharpening(factor, _unless_zero(rope, "mscale_all_dim") or 0) ** 2


def _sharpening(factor: float, strength: float) -> float:
    return 1 + strength * math.log(max(factor, 1)) / 10


def _unless_zero(rope: Settings, key: str) -> float | None:
    """Return a number above 0, or None if the key is absent. For these keys, 0 means the same as absent."""
    value = rope.raw(key)
    if value is None or (type(value) in (int, float) and value == 0):
        return None
    return float(rope.get(key, float))
