"""GPT-2."""

from graphsdk import ops
from graphsdk.ir.graph import Graph
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Decoder, Tensor, activation, head_size, split_heads


def build(checkpoint: Checkpoint, capacity: int, last_only: bool) -> Graph:
    checkpoint.refuse(add_cross_attention=False, pruned_heads=None)
    setting = checkpoint.setting
    width, heads, epsilon = setting("n_embd", int), setting("n_head", int), setting("layer_norm_epsilon", float, 1e-5)
    hidden, activate = setting("n_inner", int, 4 * width), activation(checkpoint, "activation_function", "gelu_new")
    size = head_size(checkpoint, "n_embd", "n_head")
    scale = size**-0.5 if setting("scale_attn_weights", bool, True) else 1.0
    is_scaled_by_layer = setting("scale_attn_by_inverse_layer_idx", bool, False)
    root = "" if checkpoint.find("wte.weight") else "transformer."
    model = Decoder(checkpoint, "gpt2", capacity, last_only)

    def linear(x: Tensor, name: str, inputs: int, outputs: int) -> Tensor:
        return ops.BatchMatMulV2(
            x, model.weight(f"{name}.weight", inputs, outputs), model.weight(f"{name}.bias", outputs)
        )

    def norm(x: Tensor, name: str) -> Tensor:
        gamma, beta = (model.weight(f"{name}.{part}", width) for part in ("weight", "bias"))
        return ops.LayerNorm(x, gamma, beta, begin_norm_axis=-1, begin_params_axis=-1, epsilon=epsilon).y

    embedding = model.weight(f"{root}wte.weight", setting("vocab_size", int), width)
    places = model.weight(f"{root}wpe.weight", setting("n_positions", int), width)
    x = ops.GatherV2(embedding, model.tokens, 0) + ops.GatherV2(places, model.positions, 0)
    for index in range(setting("n_layer", int)):
        layer = f"{root}h.{index}"
        fused = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn", width, 3 * width)
        q, k, v = (split_heads(part, heads) for part in ops.Split(-1, fused, 3, num_split=3))
        h = model.attention(q, k, v, scale / (index + 1 if is_scaled_by_layer else 1))
        x = x + linear(h, f"{layer}.attn.c_proj", width, width)
        h = activate(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc", width, hidden))
        x = x + linear(h, f"{layer}.mlp.c_proj", hidden, width)
    return model.finish(norm(x, f"{root}ln_f"), embedding)
