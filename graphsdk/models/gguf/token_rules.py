"""What a language model's file demands of the choice of each token: a penalty on repeats, and banned tokens."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.gguf import extensions, keys, vocabulary
from graphsdk.models.sampling import TokenRules

_PENALTY, _PENALTY_WINDOW = "general.sampling.penalty_repeat", "general.sampling.penalty_last_n"
_WHOLE_TEXT, _NO_PENALTY = -1, 0  # windows
_BANNED_TOKENS = f"{vocabulary.PREFIX}suppress_tokens"


def read_rules(model: str, fields: Mapping[str, Any], context_length: int) -> TokenRules:
    """For fields whose vocabulary and extensions have been checked."""
    window_rule = keys.whole_number(_WHOLE_TEXT, 2**32 - 1)
    keys.checked_section(model, fields, "", {_PENALTY: keys.POSITIVE, _PENALTY_WINDOW: window_rule})
    # The converter copies the penalty from generation_config.json, where it applies to the whole text.
    window = fields.get(_PENALTY_WINDOW, _WHOLE_TEXT)
    penalty = 1.0 if window == _NO_PENALTY else float(fields.get(_PENALTY, 1))
    if penalty != 1 and 0 < window < context_length:
        raise keys.not_implemented(model, _PENALTY_WINDOW, window, "only a penalty over the whole text, which is -1")
    others = keys.section(fields, extensions.GENERATION)
    banned = [[int(token) for token in sequence.split()] for sequence in others.pop("banned_sequences", [])]
    banned += [[token] for token in fields.get(_BANNED_TOKENS, [])]
    return TokenRules(repetition_penalty=penalty, banned_sequences=banned, **others)


def fields_of(checkpoint: Checkpoint) -> dict[str, Any]:
    rules = checkpoint.token_rules()
    fields: dict[str, Any] = {}
    if rules.repetition_penalty != 1:
        fields[_PENALTY] = rules.repetition_penalty
    if banned_tokens := [sequence[0] for sequence in rules.banned_sequences if len(sequence) == 1]:
        fields[_BANNED_TOKENS] = banned_tokens
    # GGUF has no arrays of arrays.
    if sequences := [" ".join(map(str, sequence)) for sequence in rules.banned_sequences if len(sequence) > 1]:
        fields[f"{extensions.GENERATION}banned_sequences"] = sequences
    others = dataclasses.replace(rules, repetition_penalty=1.0, banned_sequences=())
    return fields | extensions.changed_settings(extensions.GENERATION, others)
