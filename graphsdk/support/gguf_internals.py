"""The two things that graphsdk needs from the gguf package and that its functions do not offer.

Both depend on details that the package does not promise to keep, so a new release needs changes in this file alone.
"""

import functools

import numpy as np

from graphsdk.errors import ConfigError
from graphsdk.support.optional import optional_module

_ARCHITECTURE_PLACEHOLDER = "{arch}."


def is_architecture_key(key: str) -> bool:
    """Return whether GGUF defines this key, such as "expert_count", for some architecture.

    Without the list of these keys, one that changes the results cannot be told from a harmless one. That is an error.
    """
    keys = _architecture_keys()
    if "block_count" not in keys:  # Every model has this key, so the list cannot be right without it.
        import importlib.metadata  # It is slow to import, and this module is part of every start.

        raise ConfigError(
            f"gguf {importlib.metadata.version('gguf')} does not list its keys as graphsdk expects, so graphsdk cannot "
            f"tell whether the model's key {key:.80} changes the results; pip install 'gguf==0.19.*'"
        )
    return key in keys


@functools.cache
def _architecture_keys() -> frozenset[str]:
    """Collect the keys from the classes nested in `gguf.Keys`, because the package has no list of them."""
    keys = set()
    for group in _attributes(getattr(optional_module("gguf"), "Keys", None)):
        for template in _attributes(group):
            if isinstance(template, str) and template.startswith(_ARCHITECTURE_PLACEHOLDER):
                keys.add(template.removeprefix(_ARCHITECTURE_PLACEHOLDER))
    return frozenset(keys)


def _attributes(holder: object) -> list[object]:
    """Return the values of a class's attributes, or nothing if `holder` is not a class."""
    return list(vars(holder).values()) if isinstance(holder, type) else []


@functools.cache
def can_decode(type_name: str) -> bool:
    """Return whether the package can decode a ggml type, such as Q6_K.

    Its table of decoders is private, so this asks the public `dequantize` to decode one block. For a type that has no
    decoder, that raises NotImplementedError today. Any other exception is taken to mean the same.
    """
    gguf = optional_module("gguf")
    ggml_type = gguf.GGMLQuantizationType[type_name]
    try:
        _, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        with np.errstate(all="ignore"):
            gguf.dequantize(np.zeros((1, block_bytes), np.uint8), ggml_type)
    except Exception:
        return False
    return True
