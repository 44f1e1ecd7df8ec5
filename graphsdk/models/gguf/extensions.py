"""graphsdk's own GGUF keys, for settings that llama.cpp has no key for. Other tools ignore them."""

from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models import value_rules
from graphsdk.models.settings import Settings

PREFIX = "graphsdk."
VERSION_KEY = f"{PREFIX}format_version"
VERSION = 2  # A file of version 1 has none of these keys.
END_TOKENS = f"{PREFIX}end_token_ids"
SPECIAL_TOKENS = f"{PREFIX}special_tokens."  # followed by a name that chat templates use, such as cls_token
SENTENCE = f"{PREFIX}sentence."  # followed by the name of a field of SentenceSettings
GENERATION = f"{PREFIX}generation."  # followed by the name of a field of TokenRules

_RULES = {
    VERSION_KEY: value_rules.SIZE,
    END_TOKENS: value_rules.TOKEN_IDS,
    f"{SENTENCE}max_length": value_rules.SIZE,
    f"{SENTENCE}normalize": value_rules.FLAG,
    f"{SENTENCE}lower_case": value_rules.FLAG,
    f"{SENTENCE}prompt": value_rules.TEXT,
    f"{SENTENCE}include_prompt": value_rules.FLAG,
    f"{SENTENCE}truncate_left": value_rules.FLAG,
    f"{SENTENCE}truncate_dim": value_rules.SIZE,
    f"{GENERATION}no_repeat_ngram_size": value_rules.SIZE,
    f"{GENERATION}banned_sequences": value_rules.list_of(
        "token ids with spaces between", value_rules.matching(r"\d{1,9}( \d{1,9})*")
    ),
    f"{GENERATION}banned_at_start": value_rules.TOKEN_IDS,
    f"{GENERATION}min_length": value_rules.SIZE,
    f"{GENERATION}min_new_tokens": value_rules.SIZE,
}


def check_extensions(metadata: Settings) -> None:
    """Check the values of these keys, and refuse a file that a newer graphsdk has written."""
    rules = _RULES | {key: value_rules.TEXT for key in metadata.values if key.startswith(SPECIAL_TOKENS)}
    metadata.check(rules)
    for key, value in metadata.values.items():
        is_unknown = key.startswith(PREFIX) and key not in rules
        is_newer_version = key == VERSION_KEY and value > VERSION
        if is_unknown or is_newer_version:
            raise ModelError(f"{metadata.model} has {key:.80} = {value!r:.60}, from a newer graphsdk; upgrade graphsdk")


def changed_settings(prefix: str, settings: Any) -> dict[str, Any]:
    """Return a key, under `prefix`, for each field of a dataclass that differs from its default."""
    defaults = vars(type(settings)())
    return {prefix + name: value for name, value in vars(settings).items() if value != defaults[name]}
