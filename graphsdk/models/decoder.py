"""What all decoders share: inputs, weights, attention over a KV cache, and logits."""

from collections.abc import Callable

import numpy as np

from graphsdk import ops
from graphsdk.builder import GraphBuilder, TensorHolder
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.settings import Settings
from graphsdk.ops.attention import causal_mask

Tensor = TensorHolder

_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": ops.Swish,
    "swish": ops.Swish,
    "relu": ops.Relu,
    "gelu": ops.GeluV2,
}
_ACTIVATIONS |= dict.fromkeys(_TANH_GELU, ops.Gelu)


def activation(checkpoint: Checkpoint, key: str, default: str) -> Callable[[Tensor], Tensor]:
    if (name := checkpoint.setting(key, str, default)) not in _ACTIVATIONS:
        raise checkpoint.unsupported(key, name, ", ".join(_ACTIVATIONS))
    return _ACTIVATIONS[name]


def is_tied(config: Settings) -> bool:
    """Whether the head that gives the logits shares its matrix with the embedding."""
    return bool(config.get("tie_word_embeddings", bool, config.raw("model_type") in ("gpt2", "bert")))


def head_size(checkpoint: Checkpoint, width_key: str, heads_key: str) -> int:
    width, heads = checkpoint.setting(width_key, int), checkpoint.setting(heads_key, int)
    if width % heads:
        raise checkpoint.settings.invalid(heads_key, f"a divisor of {width_key}, which is {width}")
    return int(width // heads)


class Decoder:
    def __init__(self, checkpoint: Checkpoint, name: str, capacity: int, last_only: bool) -> None:
        self.checkpoint = checkpoint
        self.capacity = capacity
        self.last_only = last_only
        self.builder = b = GraphBuilder(name)
        self.tokens = b.create_input(0, name="tokens", data_type=DataType.DT_INT64, shape=[1, "length"])
        self.position = b.create_input(1, name="position", data_type=DataType.DT_INT64, shape=[])
        self.positions = ops.Slice(b.create_const(np.arange(capacity), name="offsets"), [0], ["length"]) + self.position
        self._known_length = self.position + ops.Shape(self.tokens)[1]
        self._causal_mask = b.create_const(causal_mask(), name="causal_mask")

    def weight(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.constant(self.builder, name, *shape)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """From [1, heads, length, size] to [1, length, heads * size], with the past in a cache."""
        assert query.shape and key.shape
        heads, kv_heads, size = int(query.shape[1]), int(key.shape[1]), int(key.shape[3])
        caches = []
        for new in (key, value):
            cache = self.builder.create_variable(np.zeros((1, kv_heads, self.capacity, size), np.float32))
            caches.append(ops.Assign(cache, ops.Scatter(cache, self.position, new, axis=2)))
        attended = ops.PromptFlashAttention(
            query,
            caches[0],
            caches[1],
            atten_mask=self._causal_mask,
            actual_seq_lengths_kv=self._known_length,
            num_heads=heads,
            num_key_value_heads=kv_heads,
            scale_value=scale,
            input_layout="BNSD_BSND",
            sparse_mode=3,  # causal, with the queries at the end of the keys
        )
        return ops.Reshape(attended, [1, -1, heads * size])

    def finish(self, x: Tensor, embedding: Tensor) -> Graph:
        assert embedding.shape
        # Some checkpoints say that they are tied and hold a head all the same; transformers then uses the head.
        has_head = not is_tied(self.checkpoint.settings) or self.checkpoint.find("lm_head.weight") is not None
        head = self.weight("lm_head.weight", *map(int, embedding.shape)) if has_head else embedding
        logits = ops.BatchMatMul(x[:, None, -1] if self.last_only else x, head, adj_x2=True)
        self.builder.set_graph_output(logits, 0, name="logits")
        return self.builder.build_and_reset()


def split_heads(x: Tensor, heads: int) -> Tensor:
    assert x.shape
    return ops.Transpose(ops.Reshape(x, [1, -1, heads, int(x.shape[2]) // heads]), [0, 2, 1, 3])
