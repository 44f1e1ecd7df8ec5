"""The graph of BERT."""

from graphsdk import ops
from graphsdk.builder import GraphBuilder
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Tensor, activation, head_size
from graphsdk.models.pooling import sentence_embeddings
from graphsdk.models.precision import Precision
from graphsdk.ops.rules.tensors import as_dtype


def norm_epsilon(checkpoint: Checkpoint) -> float:
    """Return the epsilon of the model's layer norms."""
    return float(checkpoint.setting("layer_norm_eps", float, 1e-12))


def token_types(checkpoint: Checkpoint) -> int:
    """Return the number of token types, which tell the texts of a pair apart. The graph uses only the first."""
    return int(checkpoint.setting("type_vocab_size", int, 2))


def build(checkpoint: Checkpoint, precision: Precision) -> Graph:
    """Build the graph from the checkpoint's settings and tensors."""
    checkpoint.refuse(
        position_embedding_type="absolute", is_decoder=False, add_cross_attention=False, pruned_heads=None
    )
    setting = checkpoint.setting
    width = setting("hidden_size", int)
    mlp_width = setting("intermediate_size", int)
    heads = setting("num_attention_heads", int)
    epsilon = norm_epsilon(checkpoint)
    activate = activation(checkpoint, "hidden_act", "gelu")
    size = head_size(checkpoint, "hidden_size", "num_attention_heads")
    prefix = "" if checkpoint.find("embeddings.word_embeddings.weight") else "bert."
    builder = GraphBuilder("bert")
    tokens = builder.create_input(0, name="tokens", data_type=DataType.DT_INT64, shape=["batch", "length"])
    mask = builder.create_input(1, name="mask", data_type=DataType.DT_INT64, shape=["batch", "length"])

    def weight(name: str, *shape: int) -> Tensor:
        name = prefix + name
        return builder.create_const(precision.convert(checkpoint.tensor(name, shape), name), name=name)

    def look_up(table: str, rows: int, indices: Tensor) -> Tensor:
        found = ops.GatherV2(weight(f"embeddings.{table}_embeddings.weight", rows, width), indices, 0)
        return as_dtype(found, precision.floats)  # The rows of a block format come as fp32.

    def linear(x: Tensor, name: str, outputs: int, inputs: int) -> Tensor:
        matrix = weight(f"{name}.weight", outputs, inputs)
        return ops.BatchMatMulV2(x, matrix, weight(f"{name}.bias", outputs), adj_x2=True)

    def norm(x: Tensor, name: str) -> Tensor:
        # Older checkpoints call these two tensors gamma and beta.
        stem = f"{prefix}{name}.LayerNorm"
        is_older = checkpoint.find(f"{stem}.gamma") and not checkpoint.find(f"{stem}.weight")
        parts = ("gamma", "beta") if is_older else ("weight", "bias")
        gamma, beta = (weight(f"{name}.LayerNorm.{part}", width) for part in parts)
        return ops.LayerNorm(x, gamma, beta, begin_norm_axis=-1, begin_params_axis=-1, epsilon=epsilon).y

    x = look_up("word", setting("vocab_size", int), tokens)
    x += look_up("token_type", token_types(checkpoint), builder.create_const(0))
    positions = ops.Range(builder.create_const(0), "length", 1)
    x += look_up("position", setting("max_position_embeddings", int), positions)
    x = norm(x, "embeddings")
    is_padding = ops.Equal(mask, 0)
    attention_mask = ops.BroadcastTo(is_padding[:, None], ["batch", "length", "length"])
    for index in range(setting("num_hidden_layers", int)):
        layer = f"encoder.layer.{index}"
        query = linear(x, f"{layer}.attention.self.query", width, width)
        key = linear(x, f"{layer}.attention.self.key", width, width)
        value = linear(x, f"{layer}.attention.self.value", width, width)
        attended = ops.PromptFlashAttention(
            query, key, value, atten_mask=attention_mask, num_heads=heads, scale_value=size**-0.5, sparse_mode=1
        )
        x = norm(x + linear(attended, f"{layer}.attention.output.dense", width, width), f"{layer}.attention.output")
        activated = activate(linear(x, f"{layer}.intermediate.dense", mlp_width, width))
        x = norm(x + linear(activated, f"{layer}.output.dense", width, mlp_width), f"{layer}.output")
    builder.set_graph_output(sentence_embeddings(checkpoint, builder, x, is_padding, precision), 0, name="embeddings")
    builder.set_graph_output(x, 1, name="hidden")
    return builder.build_and_reset()
