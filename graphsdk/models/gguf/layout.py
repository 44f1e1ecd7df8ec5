"""Between Hugging Face's settings and tensors and llama.cpp's."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphsdk.errors import ModelError
from graphsdk.io.gguf import ARCHITECTURE, GgufFile
from graphsdk.ir import ArrayWeight, Weight
from graphsdk.ir.derived import Interleaved
from graphsdk.models import bert, llama
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.optional import optional_module

# llama.cpp knows each architecture's activation; a file cannot name another.
ACTIVATIONS = {"llama": ("silu", "swish"), "qwen2": ("silu", "swish"), "bert": ("gelu",)}
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_OPTIONAL = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "rope.freq_base": "rope_theta",
}
_MEAN_POOLING = 1
_MAX_LAYERS = 4096


def check_family(name: str, family: Any) -> None:
    if not isinstance(family, str) or family not in ACTIVATIONS:
        raise ModelError(f"{name} has the architecture {family!r:.40}; in GGUF, graphsdk has {', '.join(ACTIVATIONS)}")


def head_size(config: Mapping[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


@functools.cache
def _name_map(family: str, layers: int) -> Any:
    gguf = optional_module("gguf")
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], min(layers, _MAX_LAYERS))


def tensor_name(config: Mapping[str, Any], name: str) -> str | None:
    plain = name.removeprefix("bert.").replace("LayerNorm.gamma", "LayerNorm.weight").replace(".beta", ".bias")
    found = _name_map(config["model_type"], config["num_hidden_layers"]).get_name(plain, (".weight", ".bias"))
    return str(found) if found else None


def reordered(config: Mapping[str, Any], name: str, weight: Weight, *, to_file: bool) -> Weight:
    """In its llama architecture, llama.cpp rotates neighbours where Hugging Face rotates the halves of a head."""
    size = head_size(config)
    if config["model_type"] != "llama" or not (".attn_q." in name or ".attn_k." in name) or size < 2:
        return weight
    return Interleaved(weight, size, 2 if to_file else size // 2)


def fields_and_tensors(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Weight]]:
    """For a checkpoint whose graph has been built, so that its settings are checked and its tensors listed."""
    config, setting = checkpoint.config, checkpoint.setting
    family, heads, size = config["model_type"], config["num_attention_heads"], head_size(config)
    if (activation := config.get("hidden_act") or ACTIVATIONS[family][0]) not in ACTIVATIONS[family]:
        raise checkpoint.unsupported("hidden_act", activation, f"in GGUF only {ACTIVATIONS[family][0]}")
    names = {name: str(tensor_name(config, name)) for name in checkpoint.used}
    tensors = {
        names[name]: reordered(config, names[name], weight, to_file=True) for name, weight in checkpoint.used.items()
    }
    own = {key: config[name] for key, name in _SIZES.items()}
    if family == "bert":
        own["attention.layer_norm_epsilon"] = bert.norm_epsilon(checkpoint)
        own |= {"attention.causal": False, "pooling_type": _MEAN_POOLING}
    else:
        theta, slowed = llama.rotation(checkpoint, size)
        own |= dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), size)
        own |= {"attention.head_count_kv": setting("num_key_value_heads", int, heads), "rope.freq_base": float(theta)}
        own["attention.layer_norm_rms_epsilon"] = llama.norm_epsilon(checkpoint)
        own["vocab_size"] = config["vocab_size"]
        if isinstance(slowed, np.ndarray):
            tensors[llama.ROPE_FACTORS] = ArrayWeight(slowed.astype(np.float32))
        elif slowed != 1:
            own |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(slowed)}
    return {ARCHITECTURE: family} | {f"{family}.{key}": value for key, value in own.items()}, tensors


def config_of(name: str, file: GgufFile) -> dict[str, Any]:
    family = file.fields.get(ARCHITECTURE)
    check_family(name, family)
    own = {key.removeprefix(f"{family}."): value for key, value in file.fields.items()}
    for key in (*_SIZES, *own.keys() & {"attention.key_length"}):
        if type(own.get(key)) is not int or own[key] < 1:
            raise ModelError(f"{name}: {family}.{key} must be a whole number above 0; it is {own.get(key)!r:.40}")
    config = {"model_type": family} | {name: own[key] for key, name in (_SIZES | _OPTIONAL).items() if key in own}
    size = head_size(config)
    usual = {
        "rope.dimension_count": size,
        "attention.value_length": size,
        "expert_count": 0,
        "rope.scaling.attn_factor": 1,
    }
    for key, value in usual.items():
        if own.get(key, value) != value:
            raise ModelError(f"{name}: {family}.{key} = {own[key]!r:.40} is not implemented; graphsdk has only {value}")
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    if factor and (kind := own.get("rope.scaling.type", "linear")) != "none":
        config["rope_scaling"] = {"rope_type": kind, "factor": factor}
    for key, tensor in (("vocab_size", "token_embd.weight"), ("type_vocab_size", "token_types.weight")):
        config[key] = (*file.tensors[tensor].shape, 1)[0] if tensor in file.tensors else 1
    config["attention_bias"], config["mlp_bias"] = (
        f"blk.0.{part}.bias" in file.tensors for part in ("attn_q", "ffn_up")
    )
    return config | {"tie_word_embeddings": "output.weight" not in file.tensors}
