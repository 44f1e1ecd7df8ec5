"""The graph of GPT-2."""

from graphsdk import ops
from graphsdk.ir.graph import Graph
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Decoder, DecoderOptions, Tensor, activation, head_size, split_heads
from graphsdk.models.precision import transposed

_DEFAULT_DROPOUT = 0.1


def build(checkpoint: Checkpoint, options: DecoderOptions) -> Graph:
    """Build the graph from the checkpoint's settings and tensors."""
    checkpoint.refuse(add_cross_attention=False, pruned_heads=None)
    setting = checkpoint.setting
    width = setting("n_embd", int)
    heads = setting("n_head", int)
    epsilon = setting("layer_norm_epsilon", float, 1e-5)
    mlp_width = setting("n_inner", int, 4 * width)
    activate = activation(checkpoint, "activation_function", "gelu_new")
    size = head_size(checkpoint, "n_embd", "n_head")
    scale = size**-0.5 if setting("scale_attn_weights", bool, True) else 1.0
    is_scaled_by_layer = setting("scale_attn_by_inverse_layer_idx", bool, False)
    prefix = "" if checkpoint.find("wte.weight") else "transformer."
    model = Decoder(checkpoint, "gpt2", options)
    embedding_dropout = model.dropout_rate("embd_pdrop", _DEFAULT_DROPOUT)
    attention_dropout = model.dropout_rate("attn_pdrop", _DEFAULT_DROPOUT)
    residual_dropout = model.dropout_rate("resid_pdrop", _DEFAULT_DROPOUT)

    def linear(x: Tensor, name: str, inputs: int, outputs: int) -> Tensor:
        stored = checkpoint.tensor(f"{name}.weight", (inputs, outputs))
        # Blocks run along a matrix's rows, and a product needs them to run along its inputs.
        is_transposed = options.precision.blocks is not None
        weight = model.parameter(f"{name}.weight", transposed(stored) if is_transposed else stored)
        return ops.BatchMatMulV2(x, weight, model.weight(f"{name}.bias", outputs), adj_x2=is_transposed)

    def norm(x: Tensor, name: str) -> Tensor:
        gamma = model.weight(f"{name}.weight", width)
        beta = model.weight(f"{name}.bias", width)
        return ops.LayerNorm(x, gamma, beta, begin_norm_axis=-1, begin_params_axis=-1, epsilon=epsilon).y

    embedding = model.weight(f"{prefix}wte.weight", setting("vocab_size", int), width)
    position_embedding = model.weight(f"{prefix}wpe.weight", setting("n_positions", int), width)
    x = model.look_up(embedding, model.tokens) + model.look_up(position_embedding, model.positions)
    x = model.dropout(x, embedding_dropout)
    for index in range(setting("n_layer", int)):
        layer = f"{prefix}h.{index}"
        fused = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn", width, 3 * width)
        query, key, value = (split_heads(part, heads) for part in ops.Split(-1, fused, 3, num_split=3))
        layer_scale = scale / (index + 1) if is_scaled_by_layer else scale
        attended = model.attention(query, key, value, layer_scale, dropout=attention_dropout)
        x = x + model.dropout(linear(attended, f"{layer}.attn.c_proj", width, width), residual_dropout)
        activated = activate(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc", width, mlp_width))
        x = x + model.dropout(linear(activated, f"{layer}.mlp.c_proj", mlp_width, width), residual_dropout)
    return model.finish(norm(x, f"{prefix}ln_f"), embedding)
