"""What all decoders share: inputs, weights, attention over a KV cache, and logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.builder import GraphBuilder, TensorHolder
from graphsdk.ir import ArrayWeight, MissingWeight, Weight, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.models import stored_scores
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.precision import Precision
from graphsdk.models.settings import Settings
from graphsdk.ops.rules.attention_types import CAUSAL_MASK_SIZE, causal_mask_weight
from graphsdk.ops.rules.tensors import as_dtype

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
    kv_cache: bool  # Without a cache, each run takes whole texts, in a batch of any size.
    precision: Precision
    training: bool  # whether the graph has dropout, and its parameters are variables
    stores_scores: bool  # whether attention is spelled out, so that a backward pass keeps its scores


class Decoder:
    """A decoder's graph while it is being built.

    With a batch size of 1, the inputs are `tokens` [1, length] and the scalar `position`. The compiler fuses this
    form's cache update and attention into one operator.

    With a larger batch, `tokens` is [batch, length], with short rows padded at the end, and `position` is [batch].
    With `last_only` there is also `last_index` [batch], the index in `tokens` of each row's last real token.

    With no KV cache, the input is `tokens` [batch, length]. For training there is also the scalar `seed`.
    """

    def __init__(self, checkpoint: Checkpoint, name: str, options: DecoderOptions) -> None:
        self.checkpoint = checkpoint
        self.options = options
        self.dtype = options.precision.floats
        self.is_batched = options.batch_size > 1
        self.builder = GraphBuilder(name)
        self.tokens = self._input(0, "tokens", [options.batch_size if options.kv_cache else "batch", "length"])
        if options.kv_cache:
            self.position = self._input(1, "position", [options.batch_size] if self.is_batched else [])
        self._seed = self._input(1, "seed", []) if options.training else None
        offsets = ops.Slice(self._offsets(), [0], ["length"])
        # The position of each token: [batch, length] in a batch with a cache, and otherwise [length].
        self.positions = offsets
        self._key_count = None
        if options.kv_cache:
            self.positions = offsets + (self.position[:, None] if self.is_batched else self.position)
            self._key_count = self.position + ops.Shape(self.tokens)[1]
        self._causal_mask = None if options.stores_scores else self._triangle()
        self._additive_masks: dict[int | None, Tensor] = {}  # by the window

    def weight(self, name: str, *shape: int) -> Tensor:
        """Return the checkpoint's tensor of this name as a parameter. It must have this shape."""
        return self.parameter(name, self.checkpoint.tensor(name, shape))

    def parameter(self, name: str, weight: Weight) -> Tensor:
        """Add a weight that training changes. It is a variable in a graph for training, and otherwise a constant."""
        if not self.options.training:
            return self.constant(name, weight)
        # `inline(trainable=True)` would make an fp32 variable of a constant, but it leaves a variable's type alone.
        return self.builder.create_variable(self.options.precision.convert(weight, name), name=name)

    def constant(self, name: str, weight: Weight) -> Tensor:
        """Add a weight as a constant of the graph's precision."""
        return self.builder.create_const(self.options.precision.convert(weight, name), name=name)

    def look_up(self, table: Tensor, indices: Tensor) -> Tensor:
        """Return rows of an embedding in the type of the activations, although those of a block format come as fp32."""
        return as_dtype(ops.GatherV2(table, indices, 0), self.dtype)

    def dropout_rate(self, key: str, default: float) -> float:
        """Return the rate that a setting gives, or 0 if the graph is not for training."""
        return self.checkpoint.settings.rate(key, default) if self.options.training else 0.0

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return x if self._seed is None else ops.Dropout(x, self._seed, p=rate)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, *, dropout: float, window: int | None = None
    ) -> Tensor:
        """Add the keys and values to a new KV cache, if the graph has caches, and attend to all the keys so far.

        The operands are [batch, heads, length, size], and the result is [batch, length, heads * size]. The value's
        size may differ from the others', and is that of the result. With a `window`, a token sees only that many keys,
        the last of which is its own. `dropout` is the share of the attention's weights that training drops.
        """
        assert query.shape and value.shape
        if window is not None and window >= self.options.capacity:
            window = None
        if self.options.stores_scores:
            drop = functools.partial(self.dropout, rate=dropout)
            attended = stored_scores.attend(query, key, value, scale=scale, mask=self._additive_mask(window), drop=drop)
        else:
            attended = self._fused_attention(query, key, value, scale, dropout, window)
        return ops.Reshape(attended, [query.shape[0], -1, int(query.shape[1]) * int(value.shape[3])])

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

    def _offsets(self) -> Tensor:
        """Add the numbers from 0 up to the capacity."""
        capacity = self.options.capacity
        offsets = np.arange(capacity) if self.checkpoint.has_weights else MissingWeight(dtypes.INT64, (capacity,))
        return self.builder.create_const(offsets, name="offsets")

    def _triangle(self) -> Tensor:
        """Add the mask that the attention operators take. A graph without weights saves none of its 4 MB."""
        missing = MissingWeight(dtypes.BOOL, (CAUSAL_MASK_SIZE,) * 2)
        mask = causal_mask_weight() if self.checkpoint.has_weights else missing
        return self.builder.create_const(mask, name="causal_mask")

    def _additive_mask(self, window: int | None) -> Tensor:
        if window not in self._additive_masks:
            self._additive_masks[window] = stored_scores.additive_mask(self.builder, self.positions, window, self.dtype)
        return self._additive_masks[window]

    def _fused_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float, window: int | None
    ) -> Tensor:
        """Attend with one operator, and return [batch, length, heads, size]."""
        assert query.shape and key.shape
        # Both modes are causal, with the queries at the end of the keys. Only mode 3 is fused with the cache update.
        visible = {"sparse_mode": 3} if window is None else {"sparse_mode": 4, "pre_tokens": window - 1}
        settings: dict[str, Any] = {
            "atten_mask": self._causal_mask,
            "num_heads": int(query.shape[1]),
            "num_key_value_heads": int(key.shape[1]),
            "scale_value": scale,
            "input_layout": "BNSD_BSND",
            **visible,
        }
        if self._seed is not None:
            return ops.DropoutAttention(query, key, value, self._seed, p=dropout, **settings)
        if self.options.kv_cache:
            key, value = self._cached(key), self._cached(value)
        return ops.PromptFlashAttention(query, key, value, actual_seq_lengths_kv=self._key_count, **settings)

    def _cached(self, new: Tensor) -> Tensor:
        """Make a cache for keys or values, and return it with the new ones written at `position`."""
        assert new.shape
        shape = (self.options.batch_size, int(new.shape[1]), self.options.capacity, int(new.shape[3]))
        zeros: Weight = MissingWeight(self.dtype, shape)  # A saved graph would hold all of the real zeros.
        if self.checkpoint.has_weights:  # They take no memory until a rank needs them.
            zeros = ArrayWeight(np.broadcast_to(np.zeros((), self.dtype.numpy), shape))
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
