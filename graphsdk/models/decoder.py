"""What all decoders share: inputs, weights, attention over a KV cache, and logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.builder import GraphBuilder, TensorHolder
from graphsdk.ir import ArrayWeight
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.settings import Settings
from graphsdk.ops.rules.attention_types import causal_mask

Tensor = TensorHolder

# By the names that transformers uses. ops.GeluV2 is exact here, and ops.Gelu is the tanh approximation.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": ops.Swish,
    "swish": ops.Swish,
    "relu": ops.Relu,
    "gelu": ops.GeluV2,
    "gelu_new": ops.Gelu,
    "gelu_pytorch_tanh": ops.Gelu,
    "gelu_fast": ops.Gelu,
}


def activation(checkpoint: Checkpoint, key: str, default: str) -> Callable[[Tensor], Tensor]:
    """Return the activation function that the setting `key` names."""
    name = checkpoint.setting(key, str, default)
    if name not in _ACTIVATIONS:
        raise checkpoint.unsupported(key, name, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def is_tied(config: Settings) -> bool:
    """Return whether the head that gives the logits shares its matrix with the embedding."""
    is_tied_by_default = config.raw("model_type") in ("gpt2", "bert")
    return bool(config.get("tie_word_embeddings", bool, is_tied_by_default))


def head_size(checkpoint: Checkpoint, width_key: str, heads_key: str) -> int:
    """Return the model's width divided by its number of heads, which these two settings give."""
    width = checkpoint.setting(width_key, int)
    heads = checkpoint.setting(heads_key, int)
    if width % heads:
        raise checkpoint.settings.invalid(heads_key, f"a divisor of {width_key}, which is {width}")
    return int(width // heads)


class DecoderOptions(NamedTuple):
    """The choices about a decoder's graph that are not in the model's files."""

    capacity: int  # how many tokens of each sequence the KV cache holds
    last_only: bool  # whether to give only the logits of each sequence's last token
    batch_size: int
    kv_cache: bool = True  # Without a cache, each run takes whole texts, in a batch of any size.


class Decoder:
    """A decoder's graph while it is being built.

    With a batch size of 1, the inputs are `tokens` [1, length] and the scalar `position`. The compiler fuses this
    form's cache update and attention into one operator.

    With a larger batch, `tokens` is [batch, length], with short rows padded at the end, and `position` is [batch].
    With `last_only` there is also `last_index` [batch], the index in `tokens` of each row's last real token.

    With no KV cache, the only input is `tokens` [batch, length].
    """

    def __init__(self, checkpoint: Checkpoint, name: str, options: DecoderOptions) -> None:
        self.checkpoint = checkpoint
        self.options = options
        self.is_batched = options.batch_size > 1
        self.builder = builder = GraphBuilder(name)
        self.tokens = self._input(0, "tokens", [options.batch_size if options.kv_cache else "batch", "length"])
        if options.kv_cache:
            self.position = self._input(1, "position", [options.batch_size] if self.is_batched else [])
        offsets = ops.Slice(builder.create_const(np.arange(options.capacity), name="offsets"), [0], ["length"])
        # The position of each token: [batch, length] in a batch with a cache, and otherwise [length].
        self.positions = offsets
        self._key_count = None
        if options.kv_cache:
            self.positions = offsets + (self.position[:, None] if self.is_batched else self.position)
            self._key_count = self.position + ops.Shape(self.tokens)[1]
        self._causal_mask = builder.create_const(causal_mask(), name="causal_mask")

    def weight(self, name: str, *shape: int) -> Tensor:
        """Return the checkpoint's tensor of this name as a constant. It must have this shape."""
        return self.checkpoint.constant(self.builder, name, *shape)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, *, window: int | None = None
    ) -> Tensor:
        """Add the keys and values to a new KV cache, if the graph has caches, and attend to all the keys so far.

        The operands are [batch, heads, length, size], and the result is [batch, length, heads * size]. The value's
        size may differ from the others', and is that of the result. With a `window`, a token sees only that many keys,
        the last of which is its own.
        """
        assert query.shape and key.shape and value.shape
        heads = int(query.shape[1])
        # Both modes are causal, with the queries at the end of the keys. Only mode 3 is fused with the cache update.
        visible: dict[str, Any] = {"sparse_mode": 3}
        if window is not None and window < self.options.capacity:
            visible = {"sparse_mode": 4, "pre_tokens": window - 1}
        attended = ops.PromptFlashAttention(
            query,
            self._cached(key) if self.options.kv_cache else key,
            self._cached(value) if self.options.kv_cache else value,
            atten_mask=self._causal_mask,
            actual_seq_lengths_kv=self._key_count,
            num_heads=heads,
            num_key_value_heads=int(key.shape[1]),
            scale_value=scale,
            input_layout="BNSD_BSND",
            **visible,
        )
        return ops.Reshape(attended, [query.shape[0], -1, heads * int(value.shape[3])])

    def finish(self, hidden: Tensor, embedding: Tensor) -> Graph:
        """Compute the logits from the last hidden states, and return the graph."""
        assert embedding.shape
        # Some checkpoints say that they are tied and still hold a head. transformers then uses the head.
        has_head = not is_tied(self.checkpoint.settings) or self.checkpoint.find("lm_head.weight") is not None
        head = self.weight("lm_head.weight", *map(int, embedding.shape)) if has_head else embedding
        if self.options.last_only:
            hidden = self._last_token(hidden)
        self.builder.set_graph_output(ops.BatchMatMul(hidden, head, adj_x2=True), 0, name="logits")
        return self.builder.build_and_reset()

    def _input(self, index: int, name: str, shape: list[int | str]) -> Tensor:
        return self.builder.create_input(index, name=name, data_type=DataType.DT_INT64, shape=shape)

    def _cached(self, new: Tensor) -> Tensor:
        """Make a cache for keys or values, and return it with the new ones written at `position`."""
        assert new.shape
        shape = (self.options.batch_size, int(new.shape[1]), self.options.capacity, int(new.shape[3]))
        zeros = ArrayWeight(np.broadcast_to(np.float32(0), shape))  # They take no memory until a rank needs them.
        cache = self.builder.create_variable(zeros)
        return ops.Assign(cache, ops.Scatter(cache, self.position, new, axis=2))

    def _last_token(self, hidden: Tensor) -> Tensor:
        """Select [batch, 1, width] from [batch, length, width]."""
        if not self.is_batched:
            return hidden[:, None, -1]
        last_index = self._input(2, "last_index", [self.options.batch_size])
        return ops.GatherV2(hidden, last_index[:, None], 1, batch_dims=1)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Rearrange [batch, length, heads * size] as [batch, heads, length, size]."""
    assert x.shape
    batch_size, width = x.shape[0], int(x.shape[2])
    return ops.Transpose(ops.Reshape(x, [batch_size, -1, heads, width // heads]), [0, 2, 1, 3])
