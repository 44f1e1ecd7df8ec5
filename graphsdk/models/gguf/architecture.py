"""Converting between GGUF's architecture keys, such as llama.block_count, and the settings of config.json."""

import math
from collections.abc import Mapping
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.formats.gguf.files import ARCHITECTURE, GgufFile
from graphsdk.models import bert, value_rules
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.gguf import layout
from graphsdk.models.llama.layers import norm_epsilon
from graphsdk.models.llama.rotary import read_rotation
from graphsdk.models.llama.windows import read_windows
from graphsdk.models.settings import Settings
from graphsdk.support.gguf_internals import is_architecture_key

# The activations that each architecture may have. llama.cpp fixes them, and a file cannot name another.
_ACTIVATIONS = {"llama": ("silu", "swish"), "qwen2": ("silu", "swish"), "bert": ("gelu",)}
# GGUF's keys, without the architecture's name, and the keys of config.json that they stand for.
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_BERT_EPSILON = "attention.layer_norm_epsilon"
_LLAMA_EPSILON = "attention.layer_norm_rms_epsilon"
_MAX_HEAD_SIZE = 1 << 16

# The keys that are followed, or that change nothing.
_RULES = dict.fromkeys(_SIZES, value_rules.SIZE) | {
    "attention.head_count_kv": value_rules.SIZE,
    "attention.key_length": value_rules.whole_number(1, _MAX_HEAD_SIZE),
    "attention.sliding_window": value_rules.whole_number(0, 2**32 - 1),
    "attention.scale": value_rules.NOT_NEGATIVE,
    _BERT_EPSILON: value_rules.POSITIVE,
    _LLAMA_EPSILON: value_rules.POSITIVE,
    "vocab_size": value_rules.SIZE,
    "pooling_type": value_rules.whole_number(0, 2**32 - 1),  # A decoder's logits do not depend on it.
    "rope.freq_base": value_rules.POSITIVE,
    "rope.scaling.type": value_rules.TEXT,
    "rope.scaling.factor": value_rules.NOT_NEGATIVE,
    "rope.scale_linear": value_rules.NOT_NEGATIVE,
    "rope.scaling.original_context_length": value_rules.HARMLESS,  # Only the kinds of scaling that are refused use it.
    "rope.scaling.finetuned": value_rules.HARMLESS,
    "classifier.output_labels": value_rules.HARMLESS,
}
# Features that graphsdk lacks, each with the values that turn it off.
_TURNED_OFF: dict[str, tuple[Any, ...]] = {
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "nextn_predict_layers": (0,),
    "use_parallel_residual": (False,),
    "tensor_data_layout": ("Meta AI original pth", "reference"),
    "embedding_scale": (1, 0),
    "residual_scale": (1, 0),
    "logit_scale": (1, 0),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "rope.scaling.attn_factor": (1,),
}


def check_family(model: str, family: Any) -> None:
    """Raise an error unless graphsdk can read and write this architecture in GGUF."""
    if not isinstance(family, str) or family not in _ACTIVATIONS:
        raise ModelError(
            f"{model} has the architecture {family!r:.40}; in GGUF, graphsdk supports {', '.join(_ACTIVATIONS)}"
        )


def read_config(metadata: Settings, file: GgufFile) -> tuple[dict[str, Any], list[str]]:
    """Return the settings as config.json would have them, and the architecture's keys whose meaning is unknown."""
    model = metadata.model
    if file.fields.get("general.type", "model") != "model":
        raise metadata.unsupported("general.type", file.fields["general.type"], "only whole models")
    family = file.fields.get(ARCHITECTURE)
    check_family(model, family)
    prefix = f"{family}."
    epsilon = _BERT_EPSILON if family == "bert" else _LLAMA_EPSILON
    section = metadata.check(_RULES, prefix=prefix, required=(*_SIZES, epsilon))

    config = {"model_type": family} | {name: section[key] for key, name in _SIZES.items()}
    config["vocab_size"] = section.get("vocab_size") or _rows(file, layout.EMBEDDING)
    if family == "bert":
        config |= {"layer_norm_eps": section[epsilon], "type_vocab_size": _rows(file, layout.TOKEN_TYPES)}
    else:
        config |= _decoder_config(metadata, prefix, section, file)
    if not 1 <= layout.head_size(config) <= _MAX_HEAD_SIZE:
        raise ModelError(
            f"{model}: {prefix}embedding_length = {section['embedding_length']} does not fit "
            f"{prefix}attention.head_count = {section['attention.head_count']}; get the file again"
        )
    _check_attention(metadata, prefix, section, config)
    return config, _unknown_keys(metadata, prefix, section, config)


def _rows(file: GgufFile, tensor: str) -> int:
    """Return a tensor's number of rows. A missing tensor gives 1, and is reported when the graph asks for it."""
    return file.tensors[tensor].shape[0] if tensor in file.tensors else 1


def _decoder_config(metadata: Settings, prefix: str, section: Mapping[str, Any], file: GgufFile) -> dict[str, Any]:
    """Return the settings that only a Llama or Qwen2 model has."""
    config = {"rms_norm_eps": section[_LLAMA_EPSILON], "tie_word_embeddings": layout.HEAD not in file.tensors}
    optional = {
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "rope.freq_base": "rope_theta",
    }
    config |= {name: section[key] for key, name in optional.items() if key in section}

    scaling = section.get("rope.scaling.type", "linear")
    if scaling not in ("none", "linear"):
        raise metadata.unsupported(f"{prefix}rope.scaling.type", scaling, "none and linear")
    factor = section.get("rope.scaling.factor", section.get("rope.scale_linear"))
    if scaling == "linear" and factor:
        config["rope_scaling"] = {"rope_type": "linear", "factor": factor}

    if prefix == "llama.":
        matches = [layout.LINEAR_BIAS.fullmatch(name) for name in file.tensors]
        biased = {match["group"] for match in matches if match}
        config |= {"attention_bias": "attn" in biased, "mlp_bias": "ffn" in biased}
        if 0 < section.get("attention.sliding_window", 0) < section["context_length"]:
            config["sliding_window"] = section["attention.sliding_window"]  # Longer texts are refused.
    return config


def _check_attention(metadata: Settings, prefix: str, section: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Refuse a sliding window or a scale of attention that the graph would not apply."""
    window = section.get("attention.sliding_window", 0)
    if 0 < window < section["context_length"] and "sliding_window" not in config:
        raise metadata.unsupported(f"{prefix}attention.sliding_window", window, "only full attention")
    scale = section.get("attention.scale")
    usual_scale = layout.head_size(config) ** -0.5
    if scale and not math.isclose(scale, usual_scale, rel_tol=1e-6):
        raise metadata.unsupported(f"{prefix}attention.scale", scale, f"only {usual_scale:.6g}")


def _unknown_keys(metadata: Settings, prefix: str, section: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """Refuse the keys that ask for what graphsdk lacks, and return those whose meaning it cannot know."""
    head_size = layout.head_size(config)
    is_bert = config["model_type"] == "bert"
    supported = _TURNED_OFF | {
        "attention.causal": (not is_bert,),
        "attention.key_length": (head_size,),
        "attention.value_length": (head_size,),
        "rope.dimension_count": (head_size,),
        "embedding_length_out": (config["hidden_size"],),
    }
    if is_bert:
        supported["attention.head_count_kv"] = (config["num_attention_heads"],)
    unknown = []
    for key, value in section.items():
        if key in supported:
            if value not in supported[key]:
                raise metadata.unsupported(prefix + key, value, f"only {supported[key][0]!r}")
        elif key not in _RULES:
            if is_architecture_key(key):  # All keys that GGUF defines here affect how the model computes.
                raise metadata.unsupported(prefix + key, value, "no such setting")
            unknown.append(prefix + key)
    return unknown


def _refuse_windows(checkpoint: Checkpoint) -> None:
    """Refuse a Qwen2 model with a window that hides tokens, because llama.cpp's qwen2 has none."""
    config = checkpoint.config
    windows = read_windows(checkpoint)
    sizes = map(windows.of_layer, range(config["num_hidden_layers"]))
    if any(size is not None and size < config["max_position_embeddings"] for size in sizes):
        raise checkpoint.unsupported("use_sliding_window", True, "in GGUF only full attention")


def fields_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the keys to write for a checkpoint. Its graph must have been built, since that checks its settings."""
    config = checkpoint.config
    family = config["model_type"]
    activation = config.get("hidden_act") or _ACTIVATIONS[family][0]
    if activation not in _ACTIVATIONS[family]:
        raise checkpoint.unsupported("hidden_act", activation, f"in GGUF only {_ACTIVATIONS[family][0]}")
    section = {key: config[name] for key, name in _SIZES.items()}
    if family == "bert":
        section |= {_BERT_EPSILON: bert.norm_epsilon(checkpoint), "attention.causal": False}
    else:
        head_size = layout.head_size(config)
        rotation = read_rotation(checkpoint, head_size)
        if rotation.kind == "yarn":
            raise checkpoint.unsupported("rope_type", rotation.kind, "in GGUF only default, linear and llama3")
        _refuse_windows(checkpoint)
        section |= {
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "rope.dimension_count": head_size,
            "attention.head_count_kv": checkpoint.setting("num_key_value_heads", int, config["num_attention_heads"]),
            "rope.freq_base": float(rotation.theta),
            _LLAMA_EPSILON: norm_epsilon(checkpoint),
            "vocab_size": config["vocab_size"],
        }
        if family == "llama":
            section["attention.sliding_window"] = checkpoint.setting("sliding_window", int, None)
        if isinstance(rotation.slowed, int | float) and rotation.slowed != 1:
            section |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rotation.slowed)}
    return {ARCHITECTURE: family} | {f"{family}.{key}": value for key, value in section.items()}
