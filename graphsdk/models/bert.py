"""BERT."""

from graphsdk import ops
from graphsdk.builder import GraphBuilder
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Tensor, activation, head_size
from graphsdk.models.pooling import sentence_embeddings


def norm_epsilon(checkpoint: Checkpoint) -> float:
    return float(checkpoint.setting("layer_norm_eps", float, 1e-12))


def token_types(checkpoint: Checkpoint) -> int:
    return int(checkpoint.setting("type_vocab_size", int, 2))


def build(checkpoint: Checkpoint) -> Graph:
    checkpoint.refuse(
        position_embedding_type="absolute", is_decoder=False, add_cross_attention=False, pruned_heads=None
    )
    setting, b = checkpoint.setting, GraphBuilder("bert")
    width, hidden, heads = (setting(key, int) for key in ("hidden_size", "intermediate_size", "num_attention_heads"))
    epsilon, activate = norm_epsilon(checkpoint), activation(checkpoint, "hidden_act", "gelu")
    size = head_size(checkpoint, "hidden_size", "num_attention_heads")
    root = "" if checkpoint.find("embeddings.word_embeddings.weight") else "bert."
    tokens, mask = (
        b.create_input(at, name=name, data_type=DataType.DT_INT64, shape=["batch", "length"])
        for at, name in enumerate(("tokens", "mask"))
    )

    def embedded(name: str, rows: int, picks: Tensor) -> Tensor:
        return ops.GatherV2(checkpoint.constant(b, f"{root}embeddings.{name}_embeddings.weight", rows, width), picks, 0)

    def linear(x: Tensor, name: str, outputs: int, inputs: int) -> Tensor:
        weight = checkpoint.constant(b, f"{root}{name}.weight", outputs, inputs)
        return ops.BatchMatMulV2(x, weight, checkpoint.constant(b, f"{root}{name}.bias", outputs), adj_x2=True)

    def norm(x: Tensor, name: str) -> Tensor:
        parts = ("weight", "bias") if checkpoint.find(f"{root}{name}.LayerNorm.weight") else ("gamma", "beta")
        gamma, beta = (checkpoint.constant(b, f"{root}{name}.LayerNorm.{part}", width) for part in parts)
        return ops.LayerNorm(x, gamma, beta, begin_norm_axis=-1, begin_params_axis=-1, epsilon=epsilon).y

    x = embedded("word", setting("vocab_size", int), tokens)
    x += embedded("token_type", token_types(checkpoint), b.create_const(0))
    x += embedded("position", setting("max_position_embeddings", int), ops.Range(b.create_const(0), "length", 1))
    x, is_padding = norm(x, "embeddings"), ops.Equal(mask, 0)
    hidden_keys = ops.BroadcastTo(is_padding[:, None], ["batch", "length", "length"])
    for index in range(setting("num_hidden_layers", int)):
        layer = f"encoder.layer.{index}"
        q, k, v = (linear(x, f"{layer}.attention.self.{name}", width, width) for name in ("query", "key", "value"))
        h = ops.PromptFlashAttention(
            q, k, v, atten_mask=hidden_keys, num_heads=heads, scale_value=size**-0.5, sparse_mode=1
        )
        x = norm(x + linear(h, f"{layer}.attention.output.dense", width, width), f"{layer}.attention.output")
        h = activate(linear(x, f"{layer}.intermediate.dense", hidden, width))
        x = norm(x + linear(h, f"{layer}.output.dense", width, hidden), f"{layer}.output")
    b.set_graph_output(sentence_embeddings(checkpoint, b, x, is_padding), 0, name="embeddings")
    b.set_graph_output(x, 1, name="hidden")
    return b.build_and_reset()
