"""Reading config.json: its alternative spellings, its defaults, and the keys that do not affect the results."""

from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models.folder.files import ModelFiles
from graphsdk.models.folder.generation import GENERATION_KEYS
from graphsdk.models.settings import Settings

CONFIG_FILE = "config.json"

# transformers' values for absent keys. The other defaults are in the modules that build each family's graph.
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
_MISTRAL_DEFAULTS = {"max_position_embeddings": 131072, "eos_token_id": 2, "num_key_value_heads": 8}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048, "eos_token_id": 2},
    "mistral": _MISTRAL_DEFAULTS | {"sliding_window": 4096},
    "mixtral": _MISTRAL_DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2": _QWEN_DEFAULTS | {"max_window_layers": 28},
    "qwen3": _QWEN_DEFAULTS | {"max_window_layers": 28, "num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {
        **_QWEN_DEFAULTS,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    "deepseek_v3": {
        "max_position_embeddings": 4096,
        "eos_token_id": 1,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    "gpt2": {"n_positions": 1024, "eos_token_id": 50256},
    "bert": {"max_position_embeddings": 512},
}
# GPT-2 has its own names for these keys. If a file has both, transformers takes the common one.
_GPT2_SPELLINGS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}

# The groups of keys that can be ignored without a warning.
_PROVENANCE = """
    _commit_hash _name_or_path architectures is_llama_config model_name name_or_path transformers_version
    unsloth_fixed unsloth_version
"""
_TRAINING = """
    attention_dropout attention_probs_dropout_prob attn_pdrop classifier_dropout embd_pdrop gradient_checkpointing
    hidden_dropout hidden_dropout_prob initializer_range pretraining_tp resid_pdrop
"""
_OTHER_HEADS = """
    _num_labels finetuning_task id2label label2id num_labels pooler_fc_size pooler_num_attention_heads
    pooler_num_fc_layers pooler_size_per_head pooler_type problem_type sbert_ce_default_activation_function
    sentence_transformers summary_activation summary_first_dropout summary_proj_to_labels summary_type
    summary_use_proj
"""
# How transformers and other programs would run the model. In graphsdk, the caller chooses the dtype.
_EXECUTION = """
    _attn_implementation _attn_implementation_autoset attn_implementation chunk_size_feed_forward dtype output_past
    prefix reorder_and_upcast_attn return_dict task_specific_params tf_legacy_loss torch_dtype torchscript
    transformers.js_config use_bfloat16
"""
# transformers 4 could write these for every model. A family in which they have an effect refuses them itself.
_OF_OTHER_FAMILIES = "add_cross_attention is_decoder pruned_heads tie_encoder_decoder"
_READ_ELSEWHERE = "sep_token_id tie_word_embeddings tokenizer_class transformers_weights"
_GROUPS = (_PROVENANCE, _TRAINING, _OTHER_HEADS, _EXECUTION, _OF_OTHER_FAMILIES, _READ_ELSEWHERE)
_HARMLESS = {key for group in _GROUPS for key in group.split()} | GENERATION_KEYS
# How a mixture of experts is run, and how its routers are kept in balance during training.
_OF_MIXTURES = {"experts_implementation", "output_router_logits", "router_aux_loss_coef", "router_jitter_noise"}
_HARMLESS_IN_FAMILY: dict[str, set[str]] = {
    "llama": {"max_sequence_length", "original_max_position_embeddings"},
    "mistral": set(),
    "mixtral": _OF_MIXTURES,
    # layer_types overrides max_window_layers. The biases are fixed, and M-RoPE differs only for images.
    "qwen2": {"attention_bias", "max_window_layers", "mlp_bias", "use_mrope"},
    "qwen3": {"max_window_layers"},
    "qwen3_moe": _OF_MIXTURES,
    # The logits do not depend on the layers that predict further tokens.
    "deepseek_v3": _OF_MIXTURES
    | {"aux_loss_alpha", "ep_size", "num_mtp_layers", "num_nextn_predict_layers", "seq_aux"},
    "gpt2": {"n_ctx", "n_special", "predict_special_tokens"},
    "bert": {"directionality"},
}


def read_config(files: ModelFiles) -> Settings:
    """Return the settings of config.json, with its defaults filled in."""
    if files.has("adapter_config.json"):
        raise ModelError(
            f"{files.model} has an adapter ({files.place('adapter_config.json')}), which graphsdk cannot apply; "
            "merge it with PEFT's merge_and_unload, and save the result in a new folder"
        )
    return with_defaults(files.settings(CONFIG_FILE, required=True))


def with_defaults(config: Settings) -> Settings:
    """Fill in the keys that transformers has defaults or other spellings for, and return the same settings."""
    config.refuse(configuration_files=None)
    family = config.raw("model_type")
    if family == "gpt2":
        for common_key, own_key in _GPT2_SPELLINGS.items():
            size = config.get(common_key, int, None)
            if size is not None:
                config.values[own_key] = size
    for key, value in _DEFAULTS.get(str(family), {}).items():
        config.values.setdefault(key, value)
    return config


def harmless_keys(family: str) -> set[str]:
    """Return the keys of config.json that do not affect the results of this family of models."""
    return _HARMLESS | _HARMLESS_IN_FAMILY[family]
