"""Reading and writing the keys that say how a BERT model's hidden states become one vector for each text."""

import dataclasses
import warnings
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models.checkpoint import Checkpoint, Pooling, SentenceSettings
from graphsdk.models.gguf import extensions
from graphsdk.models.settings import Settings

_POOLING_KEY = "bert.pooling_type"
_NO_POOLING = 0
_MEAN_POOLING = 1
_POOLINGS: dict[int, Pooling] = {_MEAN_POOLING: "mean", 2: "cls", 3: "lasttoken"}


def read_settings(metadata: Settings) -> SentenceSettings:
    """Return the file's sentence settings. Its architecture keys and extensions must have been checked."""
    pooling_type = metadata.values.get(_POOLING_KEY, _MEAN_POOLING)
    if pooling_type == _NO_POOLING:
        warnings.warn(
            f"{metadata.model} has {_POOLING_KEY} = 0, for no pooling; its embeddings are the means of its tokens",
            stacklevel=2,
        )
        pooling_type = _MEAN_POOLING
    if pooling_type not in _POOLINGS:
        supported = "1 (mean), 2 (CLS) and 3 (last token), but not rerankers, which have 4 (rank)"
        raise metadata.unsupported(_POOLING_KEY, pooling_type, supported)
    return SentenceSettings(pooling=(_POOLINGS[pooling_type],), **metadata.with_prefix(extensions.SENTENCE))


def fields_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the keys for a checkpoint's sentence settings, and refuse the settings that GGUF cannot hold."""
    settings = checkpoint.sentence_settings()
    if settings.dense:
        raise ModelError(
            f"{checkpoint.name} has the Dense module {settings.dense[0].name}, which a BERT model in GGUF cannot hold; "
            "embed with the model as it is"
        )
    pooling_types: dict[tuple[Pooling, ...], int] = {(mode,): number for number, mode in _POOLINGS.items()}
    if settings.pooling not in pooling_types:
        raise ModelError(
            f"{checkpoint.name} has the pooling {' and '.join(settings.pooling)}, and GGUF can hold only one of "
            f"{', '.join(_POOLINGS.values())}; embed with the model as it is"
        )
    # The pooling has llama.cpp's key, so it is reset here to keep it out of graphsdk's own keys.
    others = dataclasses.replace(settings, pooling=SentenceSettings().pooling)
    return {_POOLING_KEY: pooling_types[settings.pooling]} | extensions.changed_settings(extensions.SENTENCE, others)
