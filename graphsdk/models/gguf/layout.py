"""Converting tensors between Hugging Face's layout and llama.cpp's: their names, and the order of their rows."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphsdk.errors import ModelError
from graphsdk.ir import ArrayWeight, Weight
from graphsdk.ir.weights.derived import Interleaved
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.llama.rotary import ROPE_FACTORS, read_rotation
from graphsdk.support.optional import optional_module

EMBEDDING = "token_embd.weight"
TOKEN_TYPES = "token_types.weight"
HEAD = "output.weight"
LINEAR_BIAS = re.compile(r"blk\.\d+\.(?P<group>attn|ffn)_(q|k|v|output|gate|up|down)\.bias")
_LAYER_NUMBER = re.compile(r"\.\d+\.")


def head_size(config: Mapping[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


@functools.cache
def _name_map(family: str) -> Any:
    """Return gguf's map of tensor names for one layer only, since a damaged file may claim any number of layers."""
    gguf = optional_module("gguf")
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 1)


def tensor_name(config: Mapping[str, Any], name: str) -> str | None:
    """Return llama.cpp's name for the tensor that Hugging Face calls `name`, or None if it has none."""
    plain = name.removeprefix("bert.").replace("LayerNorm.gamma", "LayerNorm.weight").replace(".beta", ".bias")
    if plain.startswith(("embed_tokens.", "layers.", "norm.")):  # A decoder that is saved without its head has these.
        plain = f"model.{plain}"
    # Look the name up as if it were in layer 0, and then put its real layer number back.
    layer = _LAYER_NUMBER.search(plain)
    in_layer_0 = _LAYER_NUMBER.sub(".0.", plain)
    found = _name_map(config["model_type"]).get_name(in_layer_0, try_suffixes=(".weight", ".bias"))
    if found is None:
        return None
    return _LAYER_NUMBER.sub(layer[0], found) if layer else str(found)


def reordered(config: Mapping[str, Any], name: str, weight: Weight, *, to_file: bool) -> Weight:
    """Return a weight with its rows in the order of the file, or in that of Hugging Face if not `to_file`.

    Only the query and key of the llama architecture differ. There, llama.cpp's rotary embedding pairs neighbouring
    rows, while Hugging Face's pairs each row of a head's first half with one of its second half.
    """
    size = head_size(config)
    is_query_or_key = ".attn_q." in name or ".attn_k." in name
    if config["model_type"] != "llama" or not is_query_or_key or size < 2:
        return weight
    return Interleaved(weight, size, ways=2 if to_file else size // 2)


def tensors_of(checkpoint: Checkpoint) -> dict[str, Weight]:
    """Return the tensors to write, by llama.cpp's names. The checkpoint's graph must have been built."""
    config = checkpoint.config
    tensors = {}
    for name, weight in checkpoint.used.items():
        stored_name = tensor_name(config, name)
        if stored_name is None:
            raise ModelError(f"{checkpoint.name} has the tensor {name}, which GGUF cannot hold; use the model as it is")
        tensors[stored_name] = reordered(config, stored_name, weight, to_file=True)
    if config["model_type"] != "bert":
        slowed = read_rotation(checkpoint, head_size(config)).slowed
        if isinstance(slowed, np.ndarray):
            tensors[ROPE_FACTORS] = ArrayWeight(slowed.astype(np.float32))
    return tensors
