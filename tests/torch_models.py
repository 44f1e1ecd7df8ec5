"""Tiny transformers models with random weights, and inputs for them, for the tests and benchmarks of importing."""

from typing import NamedTuple

import torch
import transformers

VOCABULARY = 96
LAYERS = 2
_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 48, "num_hidden_layers": LAYERS, "num_attention_heads": 6}
_ENCODER = _TEXT | {"intermediate_size": 96, "max_position_embeddings": 64}
_DECODER = _ENCODER | {"num_key_value_heads": 3, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2}


class Architecture(NamedTuple):
    class_name: str
    kind: str  # which inputs it takes
    config: dict


DENSE_DECODERS = {
    "llama": Architecture("LlamaForCausalLM", "decoder", _DECODER),
    "qwen2": Architecture("Qwen2ForCausalLM", "decoder", _DECODER | {"tie_word_embeddings": True}),
    "qwen3": Architecture("Qwen3ForCausalLM", "decoder", _DECODER),
    "mistral": Architecture("MistralForCausalLM", "decoder", _DECODER | {"sliding_window": 5}),
    "gemma2": Architecture("Gemma2ForCausalLM", "decoder", _DECODER | {"sliding_window": 5}),
    "gemma3": Architecture(
        "Gemma3ForCausalLM",
        "decoder",
        _DECODER | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi3": Architecture("Phi3ForCausalLM", "decoder", _DECODER),
    "gpt_neox": Architecture("GPTNeoXForCausalLM", "decoder", _ENCODER),
    "opt": Architecture("OPTForCausalLM", "decoder", _ENCODER | {"ffn_dim": 96, "word_embed_proj_dim": 48}),
}
ARCHITECTURES = DENSE_DECODERS | {
    "mixtral": Architecture("MixtralForCausalLM", "decoder", _EXPERTS | {"num_local_experts": 4}),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM", "decoder", _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 48}
    ),
    "deepseek_v3": Architecture(
        "DeepseekV3ForCausalLM",
        "decoder",
        _ENCODER
        | {"num_key_value_heads": 6, "q_lora_rank": 24, "kv_lora_rank": 16, "v_head_dim": 8}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 48}
        | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
    ),
    "bert": Architecture("BertModel", "encoder", _ENCODER),
    "roberta": Architecture("RobertaModel", "encoder", _ENCODER),
    "distilbert": Architecture(
        "DistilBertModel",
        "encoder",
        {"vocab_size": VOCABULARY, "dim": 48, "n_layers": 2, "n_heads": 6, "hidden_dim": 96},
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        "encoder-decoder",
        {"vocab_size": VOCABULARY, "d_model": 48, "d_kv": 8, "d_ff": 96, "num_layers": LAYERS, "num_heads": 6},
    ),
    "vit": Architecture("ViTForImageClassification", "image", _ENCODER | {"image_size": 32, "patch_size": 8}),
    "resnet": Architecture(
        "ResNetForImageClassification", "image", {"embedding_size": 12, "hidden_sizes": [24, 48], "depths": [2, 1]}
    ),
    "whisper_encoder": Architecture(
        "WhisperModel",
        "audio",
        {"d_model": 48, "encoder_layers": LAYERS, "encoder_attention_heads": 6, "encoder_ffn_dim": 96}
        | {"decoder_layers": 1, "decoder_attention_heads": 6, "num_mel_bins": 10, "max_source_positions": 12},
    ),
}


def tiny_model(architecture, **config):
    """A model in eval mode. Norms, biases and statistics are perturbed, since ones and zeros would hide mistakes."""
    torch.manual_seed(0)
    model_class = getattr(transformers, architecture.class_name)
    model = model_class(model_class.config_class(**architecture.config | config)).eval()
    statistics = [buffer for name, buffer in model.named_buffers() if "running_" in name or name.endswith("bias")]
    with torch.no_grad():
        for tensor in [*model.parameters(), *statistics]:
            if tensor.is_floating_point():
                tensor += torch.randn_like(tensor) * (0.1 if tensor.ndim == 1 else 0.05)
    return model.encoder if architecture.kind == "audio" else model


def inputs_for(architecture, batch, length, seed=0):
    """The model's tensors by name. The first row of text is padded: on the left for decoders, and else on the right."""
    generator = torch.Generator().manual_seed(seed)
    if architecture.kind == "image":
        return {"pixel_values": torch.randn(batch, 3, 32, 32, generator=generator)}
    if architecture.kind == "audio":
        return {"input_features": torch.randn(batch, 10, 24, generator=generator)}
    mask = torch.ones(batch, length, dtype=torch.int64)
    padding = length // 3
    mask[0, slice(padding) if architecture.kind == "decoder" else slice(length - padding, length)] = 0
    inputs = {"input_ids": torch.randint(VOCABULARY, (batch, length), generator=generator), "attention_mask": mask}
    if architecture.kind == "encoder-decoder":
        inputs["decoder_input_ids"] = torch.randint(VOCABULARY, (batch, length + 2), generator=generator)
    return inputs


def settings_for(architecture):
    """The arguments that are not tensors."""
    return {"use_cache": False} if "decoder" in architecture.kind else {}


def dynamic_shapes_for(inputs):
    """Names for the batch of every input, and for the length of text."""
    names = {"input_ids": ["batch", "seq"], "attention_mask": ["batch", "seq"], "decoder_input_ids": ["batch", "new"]}
    return {name: names.get(name, {0: "batch"}) for name in inputs}
