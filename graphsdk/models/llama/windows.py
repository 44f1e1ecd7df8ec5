"""Reading which layers attend only to a sliding window of tokens."""

from collections.abc import Container
from typing import NamedTuple

from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.settings import Settings

# In transformers, the other families' masks ignore sliding_window while their caches obey it.
WINDOWED_FAMILIES = ("mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
_WITH_LAYER_TYPES = ("mistral", "qwen2", "qwen3")
_FULL = "full_attention"
_SLIDING = "sliding_attention"


class SlidingWindows(NamedTuple):
    """The window of a model, and the layers that have it."""

    size: int | None  # how many tokens a token sees, counting itself
    layers: Container[int] = ()

    def of_layer(self, index: int) -> int | None:
        return self.size if index in self.layers else None


def read_windows(checkpoint: Checkpoint) -> SlidingWindows:
    """Read and check the settings of sliding windows."""
    config = checkpoint.settings
    family = checkpoint.config["model_type"]
    layer_count = config.get("num_hidden_layers", int)
    size = _window_size(config, family)
    kinds = config.get("layer_types", list, None)
    if size is None:
        if any(kind != _FULL for kind in kinds or ()):
            raise config.unsupported("layer_types", kinds, f"only {_FULL} in a model with no sliding window in use")
        return SlidingWindows(None)
    if kinds is None:
        first = config.count("max_window_layers") if family in ("qwen2", "qwen3") else 0
        return SlidingWindows(size, range(first, layer_count))

    allowed = (_FULL, _SLIDING) if family in _WITH_LAYER_TYPES else (_SLIDING,)
    if any(kind not in allowed for kind in kinds):
        raise config.unsupported("layer_types", kinds, f"only {' and '.join(allowed)} in a {family} with a window")
    if len(kinds) != layer_count:
        raise config.invalid("layer_types", f"a list with an entry for each of the {layer_count} layers")
    return SlidingWindows(size, {index for index, kind in enumerate(kinds) if kind == _SLIDING})


def _window_size(config: Settings, family: str) -> int | None:
    if family not in WINDOWED_FAMILIES:
        config.refuse(use_sliding_window=False)
        return None
    if family.startswith("qwen") and not config.get("use_sliding_window", bool, False):
        for key in ("sliding_window", "max_window_layers"):
            config.raw(key)  # Mark it as read. It is turned off, so it needs no warning.
        return None
    size: int | None = config.get("sliding_window", int, None)
    return size
