"""Between Hugging Face's tensors and llama.cpp's: their names, and the order of their rows."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphsdk.errors import ModelError
from graphsdk.ir import ArrayWeight, Weight
from graphsdk.ir.weights.derived import Interleaved
from graphsdk.models import llama
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.support.optional import optional_module

EMBEDDING, TOKEN_TYPES, HEAD = "token_embd.weight", "token_types.weight", "output.weight"
LINEAR_BIAS = re.compile(r"blk\.\d+\.(?P<group>attn|ffn)_(q|k|v|output|gate|up|down)\.bias")
_LAYER_NUMBER = re.compile(r"\.\d+\.")


def head_size(config: Mapping[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


@functools.cache
def _name_map(family: str) -> Any:
    """The names of a model with one layer. A map of all layers would be as large as a file claims."""
    gguf = optional_module("gguf")
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 1)


def tensor_name(config: Mapping[str, Any], name: str) -> str | None:
    """llama.cpp's name for the tensor that Hugging Face calls `name`."""
    plain = name.removeprefix("bert.").replace("LayerNorm.gamma", "LayerNorm.weight").replace(".beta", ".bias")
    if plain.startswith(("embed_tokens.", "layers.", "norm.")):  # as a decoder without its head is saved
        plain = f"model.{plain}"
    layer = _LAYER_NUMBER.search(plain)
    found = _name_map(config["model_type"]).get_name(_LAYER_NUMBER.sub(".0.", plain), (".weight", ".bias"))
    if found is None:
        return None
    return _LAYER_NUMBER.sub(layer[0], found) if layer else str(found)


def reordered(config: Mapping[str, Any], name: str, weight: Weight, *, to_file: bool) -> Weight:
    """In its llama architecture, llama.cpp rotates neighbours where Hugging Face rotates the halves of a head."""
    size = head_size(config)
    if config["model_type"] != "llama" or not (".attn_q." in name or ".attn_k." in name) or size < 2:
        return weight
    return Interleaved(weight, size, 2 if to_file else size // 2)


def tensors_of(checkpoint: Checkpoint) -> dict[str, Weight]:
    """The tensors to write, for a checkpoint whose graph has been built, so that `used` lists them."""
    config = checkpoint.config
    tensors = {}
    for name, weight in checkpoint.used.items():
        stored_name = tensor_name(config, name)
        if stored_name is None:
            raise ModelError(f"{checkpoint.name} has the tensor {name}, which GGUF cannot hold; use the model as it is")
        tensors[stored_name] = reordered(config, stored_name, weight, to_file=True)
    if config["model_type"] != "bert":
        slowed = llama.rotation(checkpoint, head_size(config)).slowed
        if isinstance(slowed, np.ndarray):
            tensors[llama.ROPE_FACTORS] = ArrayWeight(slowed.astype(np.float32))
    return tensors
