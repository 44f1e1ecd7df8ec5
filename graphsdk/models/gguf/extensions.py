"""graphsdk's own keys, for what a folder can say and llama.cpp's keys cannot. Other tools pass over them."""

from collections.abc import Mapping
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models.gguf import keys

PREFIX = "graphsdk."
VERSION_KEY = "format_version"
VERSION = 2  # A file of version 1 has none of these keys.
END_TOKENS = "end_token_ids"
# Under the names of the fields of SentenceSettings.
SENTENCE_RULES = {
    "max_length": keys.SIZE,
    "normalize": keys.FLAG,
    "lower_case": keys.FLAG,
    "prompt": keys.TEXT,
    "include_prompt": keys.FLAG,
}
SENTENCE_PREFIX = "sentence."
_RULES = {VERSION_KEY: keys.SIZE, END_TOKENS: keys.list_of("token ids", keys.TOKEN_ID)}
_RULES |= {SENTENCE_PREFIX + name: rule for name, rule in SENTENCE_RULES.items()}


def read_extensions(model: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The keys without their prefix."""
    section = keys.checked_section(model, fields, PREFIX, _RULES)
    for key, value in section.items():
        if key not in _RULES or (key == VERSION_KEY and value > VERSION):
            raise ModelError(f"{model} has {PREFIX}{key:.80} = {value!r:.60}, from a newer graphsdk; upgrade graphsdk")
    return section
