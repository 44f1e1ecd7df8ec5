"""Reading and writing the keys that restrict the choice of tokens: a repetition penalty, and banned tokens."""

import dataclasses
from typing import Any

from graphsdk.models import value_rules
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.gguf import extensions, vocabulary_keys
from graphsdk.models.sampling import TokenRules
from graphsdk.models.settings import Settings

_PENALTY = "general.sampling.penalty_repeat"
_PENALTY_WINDOW = "general.sampling.penalty_last_n"  # how many of the last tokens the penalty applies to
_WHOLE_TEXT = -1  # These two are special values of the window.
_NO_PENALTY = 0
_BANNED_TOKENS = f"{vocabulary_keys.PREFIX}suppress_tokens"


def read_rules(metadata: Settings, context_length: int) -> TokenRules:
    """Return the file's rules for choosing tokens. Its vocabulary and extensions must have been checked."""
    window_rule = value_rules.whole_number(_WHOLE_TEXT, 2**32 - 1)
    fields = metadata.check({_PENALTY: value_rules.POSITIVE, _PENALTY_WINDOW: window_rule})
    # llama.cpp's converter copies the penalty from generation_config.json, where it applies to the whole text.
    window = fields.get(_PENALTY_WINDOW, _WHOLE_TEXT)
    penalty = 1.0 if window == _NO_PENALTY else float(fields.get(_PENALTY, 1))
    if penalty != 1 and 0 < window < context_length:
        raise metadata.unsupported(_PENALTY_WINDOW, window, "only a penalty over the whole text, which is -1")
    others = metadata.with_prefix(extensions.GENERATION)
    banned = [[int(token) for token in sequence.split()] for sequence in others.pop("banned_sequences", [])]
    banned += [[token] for token in fields.get(_BANNED_TOKENS, [])]
    return TokenRules(repetition_penalty=penalty, banned_sequences=banned, **others)


def fields_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the keys for a checkpoint's rules for choosing tokens."""
    rules = checkpoint.token_rules()
    fields: dict[str, Any] = {}
    if rules.repetition_penalty != 1:
        fields[_PENALTY] = rules.repetition_penalty
    banned_tokens = [sequence[0] for sequence in rules.banned_sequences if len(sequence) == 1]
    if banned_tokens:
        fields[_BANNED_TOKENS] = banned_tokens
    # llama.cpp reads no arrays of arrays, so each longer sequence is written as a string of ids.
    sequences = [" ".join(map(str, sequence)) for sequence in rules.banned_sequences if len(sequence) > 1]
    if sequences:
        fields[f"{extensions.GENERATION}banned_sequences"] = sequences
    others = dataclasses.replace(rules, repetition_penalty=1.0, banned_sequences=())
    return fields | extensions.changed_settings(extensions.GENERATION, others)
