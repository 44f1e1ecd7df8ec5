"""The stack of layers that all these families share."""

from graphsdk.ir.graph import Graph
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.decoder import Decoder, DecoderOptions, activation
from graphsdk.models.llama.attention import GroupedAttention
from graphsdk.models.llama.latent_attention import LatentAttention
from graphsdk.models.llama.layers import Layers, norm_epsilon
from graphsdk.models.llama.mixtures import read_mixture

FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3")


def build(checkpoint: Checkpoint, options: DecoderOptions) -> Graph:
    """Build the graph from the checkpoint's settings and tensors."""
    checkpoint.refuse(rope_interleaved=False, partial_rotary_factor=1)
    setting = checkpoint.setting
    family = checkpoint.config["model_type"]
    width = setting("hidden_size", int)
    layer_count = setting("num_hidden_layers", int)
    mlp_width = setting("intermediate_size", int)
    mlp_bias = _has_mlp_bias(checkpoint)
    epsilon = norm_epsilon(checkpoint)
    activate = activation(checkpoint, "hidden_act", "silu")
    mixture = read_mixture(checkpoint)
    attention = LatentAttention(checkpoint) if family == "deepseek_v3" else GroupedAttention(checkpoint)
    has_bare_names = checkpoint.find("norm.weight") and not checkpoint.find("model.norm.weight")
    prefix = "" if has_bare_names else "model."

    model = Decoder(checkpoint, family, options)
    layers = Layers(model, attention.rotation, epsilon, activate)
    embedding = model.weight(f"{prefix}embed_tokens.weight", setting("vocab_size", int), width)
    x = model.look_up(embedding, model.tokens)
    for index in range(layer_count):
        layer = f"{prefix}layers.{index}"
        normed = layers.norm(x, f"{layer}.input_layernorm")
        x = x + attention.apply(layers, normed, f"{layer}.self_attn", index)
        normed = layers.norm(x, f"{layer}.post_attention_layernorm")
        if mixture is not None and mixture.is_in_layer(index):
            x = x + mixture.apply(layers, normed, layer)
        else:
            x = x + layers.gated_mlp(normed, f"{layer}.mlp", mlp_width, has_bias=mlp_bias)
    if family == "deepseek_v3":
        _skip_prediction_layers(checkpoint, prefix, layer_count)
    return model.finish(layers.norm(x, f"{prefix}norm"), embedding)


def _has_mlp_bias(checkpoint: Checkpoint) -> bool:
    family = checkpoint.config["model_type"]
    if family not in ("llama", "qwen2"):
        checkpoint.refuse(mlp_bias=False)
    return family == "llama" and bool(checkpoint.setting("mlp_bias", bool, False))


def _skip_prediction_layers(checkpoint: Checkpoint, prefix: str, layer_count: int) -> None:
    """Pass over the layers after the last one that guess further tokens. The logits do not depend on them."""
    index = layer_count
    while checkpoint.find(f"{prefix}layers.{index}.eh_proj.weight"):  # An ordinary layer has no such matrix.
        checkpoint.skip(f"{prefix}layers.{index}.")
        index += 1
