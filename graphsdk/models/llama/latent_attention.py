"""DeepSeek's attention, whose keys and values are expanded from one short vector for each token.

A query or key head has a plain part and a rotated part. All heads share the rotated part of the key. The KV cache holds
the expanded heads, so a step expands only its new tokens, and the ranks can split the cache by heads.
"""

from graphsdk import ops
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Tensor, split_heads
from graphsdk.models.llama.layers import Layers, width_of
from graphsdk.models.llama.rotary import LARGEST_HEAD, read_rotation
from graphsdk.models.llama.windows import read_windows

_LATENT_EPSILON = 1e-6  # In transformers, rms_norm_eps does not reach the norms of the short vectors.


class LatentAttention:
    """The checked settings of a model's attention, which `apply` adds to a layer."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        setting = checkpoint.setting
        self._windows = read_windows(checkpoint)
        self._heads = setting("num_attention_heads", int)
        self._query_rank = setting("q_lora_rank", int, None)
        self._kv_rank = setting("kv_lora_rank", int)
        self._plain_size = setting("qk_nope_head_dim", int)
        self._rotated_size = setting("qk_rope_head_dim", int)
        self._value_size = setting("v_head_dim", int)
        self._has_bias = setting("attention_bias", bool, False)
        self._is_interleaved = setting("rope_interleave", bool, False)
        if self._rotated_size % 2 or self._rotated_size > LARGEST_HEAD:
            raise checkpoint.settings.invalid("qk_rope_head_dim", f"an even number of at most {LARGEST_HEAD}")
        self._key_size = self._plain_size + self._rotated_size
        # These only repeat what the other settings say.
        checkpoint.refuse(num_key_value_heads=self._heads, head_dim=self._rotated_size, qk_head_dim=self._key_size)
        self.rotation = read_rotation(checkpoint, self._rotated_size)

    def apply(self, layers: Layers, x: Tensor, name: str, index: int) -> Tensor:
        """Add the attention of the layer with this index. x and the result are [batch, length, width]."""
        query = self._query(layers, x, name)
        key, value = self._key_and_value(layers, x, name)
        scale = self._key_size**-0.5 * self.rotation.score_scale
        window = self._windows.of_layer(index)
        attended = layers.model.attention(query, key, value, scale, dropout=layers.attention_dropout, window=window)
        return layers.linear(attended, f"{name}.o_proj", width_of(x), has_bias=self._has_bias)

    def _query(self, layers: Layers, x: Tensor, name: str) -> Tensor:
        outputs = self._heads * self._key_size
        if self._query_rank is None:
            projected = layers.linear(x, f"{name}.q_proj", outputs)
        else:
            latent = layers.linear(x, f"{name}.q_a_proj", self._query_rank, has_bias=self._has_bias)
            latent = layers.norm(latent, f"{name}.q_a_layernorm", epsilon=_LATENT_EPSILON)
            projected = layers.linear(latent, f"{name}.q_b_proj", outputs)
        plain, to_rotate = _cut(split_heads(projected, self._heads), self._plain_size)
        return ops.ConcatV2([plain, self._rotate(layers, to_rotate)], -1)

    def _key_and_value(self, layers: Layers, x: Tensor, name: str) -> tuple[Tensor, Tensor]:
        assert x.shape
        outputs = self._kv_rank + self._rotated_size
        compressed = layers.linear(x, f"{name}.kv_a_proj_with_mqa", outputs, has_bias=self._has_bias)
        latent, to_rotate = _cut(compressed, self._kv_rank)
        latent = layers.norm(latent, f"{name}.kv_a_layernorm", epsilon=_LATENT_EPSILON)
        expanded = layers.linear(latent, f"{name}.kv_b_proj", self._heads * (self._plain_size + self._value_size))
        plain, value = _cut(split_heads(expanded, self._heads), self._plain_size)
        shared = self._rotate(layers, split_heads(to_rotate, 1))
        batch_size, length, _ = x.shape
        rotated = ops.BroadcastTo(shared, [batch_size, self._heads, length, self._rotated_size])
        return ops.ConcatV2([plain, rotated], -1), value

    def _rotate(self, layers: Layers, x: Tensor) -> Tensor:
        return layers.rotate(_evens_then_odds(x) if self._is_interleaved else x)


def _cut(x: Tensor, first_size: int) -> list[Tensor]:
    """Cut the last dimension in two."""
    return ops.SplitV(x, [first_size, width_of(x) - first_size], -1, 2, num_split=2)


def _evens_then_odds(x: Tensor) -> Tensor:
    """Turn a head whose neighbours rotate together into one whose halves do, as RotaryMul wants.

    The order is not restored, because queries and keys get the same one, and only their product counts.
    """
    assert x.shape
    batch_size, heads, _, size = x.shape
    pairs = ops.Reshape(x, [batch_size, heads, -1, int(size) // 2, 2])
    return ops.Reshape(ops.Transpose(pairs, [0, 1, 2, 4, 3]), [batch_size, heads, -1, size])
