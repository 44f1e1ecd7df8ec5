"""Attention in which groups of query heads share a key and a value. All families but DeepSeek have it."""

from graphsdk.errors import ModelError
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Tensor, head_size, split_heads
from graphsdk.models.llama.layers import Layers, width_of
from graphsdk.models.llama.rotary import LARGEST_HEAD, read_rotation
from graphsdk.models.llama.windows import read_windows


class GroupedAttention:
    """The checked settings of a model's attention, which `apply` adds to a layer."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        family = checkpoint.config["model_type"]
        self._windows = read_windows(checkpoint)
        self._heads = checkpoint.setting("num_attention_heads", int)
        self._kv_heads = checkpoint.setting("num_key_value_heads", int, self._heads)
        self._size = _rotated_head_size(checkpoint)
        if self._heads % self._kv_heads:
            wanted = f"a divisor of num_attention_heads, which is {self._heads}"
            raise checkpoint.settings.invalid("num_key_value_heads", wanted)
        if family in ("mistral", "mixtral"):
            checkpoint.refuse(attention_bias=False)
        self._output_bias = family != "qwen2" and checkpoint.setting("attention_bias", bool, False)
        self._input_bias = self._output_bias or family == "qwen2"
        self._has_head_norms = family in ("qwen3", "qwen3_moe")
        self.rotation = read_rotation(checkpoint, self._size)

    def apply(self, layers: Layers, x: Tensor, name: str, index: int) -> Tensor:
        """Add the attention of the layer with this index. x and the result are [batch, length, width]."""
        query = self._project(layers, x, f"{name}.q_proj", self._heads)
        key = self._project(layers, x, f"{name}.k_proj", self._kv_heads)
        value = self._project(layers, x, f"{name}.v_proj", self._kv_heads)
        if self._has_head_norms:
            query = layers.norm(query, f"{name}.q_norm")
            key = layers.norm(key, f"{name}.k_norm")
        attended = layers.model.attention(
            layers.rotate(query),
            layers.rotate(key),
            value,
            self._size**-0.5,
            dropout=layers.attention_dropout,
            window=self._windows.of_layer(index),
        )
        return layers.linear(attended, f"{name}.o_proj", width_of(x), has_bias=self._output_bias)

    def _project(self, layers: Layers, x: Tensor, name: str, heads: int) -> Tensor:
        return split_heads(layers.linear(x, name, heads * self._size, has_bias=self._input_bias), heads)


def _rotated_head_size(checkpoint: Checkpoint) -> int:
    size = checkpoint.setting("head_dim", int, None) or head_size(checkpoint, "hidden_size", "num_attention_heads")
    if size % 2 or size > LARGEST_HEAD:
        raise ModelError(
            f"{checkpoint.name}: {checkpoint.settings.place} gives heads of size {size} (head_dim, or hidden_size over "
            f"num_attention_heads); rotary positions need an even size of at most {LARGEST_HEAD}"
        )
    return int(size)
