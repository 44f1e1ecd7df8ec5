"""graphsdk's own keys, for what a folder can say and llama.cpp's keys cannot. Other tools pass over them."""

from collections.abc import Mapping
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models.gguf import keys

PREFIX = "graphsdk."
VERSION_KEY = f"{PREFIX}format_version"
VERSION = 2  # A file of version 1 has none of these keys.
END_TOKENS = f"{PREFIX}end_token_ids"
SPECIAL_TOKENS = f"{PREFIX}special_tokens."  # before a name that chat templates use, such as cls_token
SENTENCE = f"{PREFIX}sentence."  # before the name of a field of SentenceSettings
GENERATION = f"{PREFIX}generation."  # before the name of a field of TokenRules

_RULES = {
    VERSION_KEY: keys.SIZE,
    END_TOKENS: keys.TOKEN_IDS,
    f"{SENTENCE}max_length": keys.SIZE,
    f"{SENTENCE}normalize": keys.FLAG,
    f"{SENTENCE}lower_case": keys.FLAG,
    f"{SENTENCE}prompt": keys.TEXT,
    f"{SENTENCE}include_prompt": keys.FLAG,
    f"{SENTENCE}truncate_left": keys.FLAG,
    f"{SENTENCE}truncate_dim": keys.SIZE,
    f"{GENERATION}no_repeat_ngram_size": keys.SIZE,
    f"{GENERATION}banned_sequences": keys.list_of(
        "token ids with spaces between", keys.matching(r"\d{1,9}( \d{1,9})*")
    ),
    f"{GENERATION}banned_at_start": keys.TOKEN_IDS,
    f"{GENERATION}min_length": keys.SIZE,
    f"{GENERATION}min_new_tokens": keys.SIZE,
}


def check_extensions(model: str, fields: Mapping[str, Any]) -> None:
    rules = _RULES | {key: keys.TEXT for key in fields if key.startswith(SPECIAL_TOKENS)}
    keys.checked_section(model, fields, "", rules)
    for key, value in fields.items():
        if key.startswith(PREFIX) and (key not in rules or (key == VERSION_KEY and value > VERSION)):
            raise ModelError(f"{model} has {key:.80} = {value!r:.60}, from a newer graphsdk; upgrade graphsdk")


def changed_settings(prefix: str, settings: Any) -> dict[str, Any]:
    """The keys for those fields of a dataclass that do not have their default values."""
    defaults = vars(type(settings)())
    return {prefix + name: value for name, value in vars(settings).items() if value != defaults[name]}
