"""Reading and checking the keys in which llama.cpp describes a vocabulary."""

import enum
from collections.abc import Mapping
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models import value_rules
from graphsdk.models.settings import Settings

PREFIX = "tokenizer.ggml."
WHOLE_TOKENIZER = "tokenizer.huggingface.json"
CHAT_TEMPLATE = "tokenizer.chat_template"
SPECIAL_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # GGUF spells it this way.
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes a space as this character.

# The kinds of vocabulary, as tokenizer.ggml.model names them.
WORDPIECE = "bert"
SENTENCEPIECE = "llama"
BYTE_LEVEL = "gpt2"
UNIGRAM = "t5"


class TokenType(enum.IntEnum):
    """The numbers in tokenizer.ggml.token_type."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_OTHER_IDS = ("eot", "eom", "cls", "fim_pad", "fim_rep", "fim_sep")
_ID_KEYS = (*SPECIAL_KEYS.values(), *(f"{name}_token_id" for name in _OTHER_IDS))
_INFILL_IDS = ("fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")
_RULES = {
    "model": value_rules.TEXT,
    "pre": value_rules.TEXT,
    "tokens": value_rules.list_of("strings", value_rules.TEXT),
    "merges": value_rules.list_of("strings", value_rules.TEXT),
    "scores": value_rules.list_of("numbers", value_rules.NUMBER),
    "token_type": value_rules.list_of("token types, from 0 to 6", value_rules.whole_number(0, max(TokenType))),
    "token_type_count": value_rules.SIZE,
    "suppress_tokens": value_rules.TOKEN_IDS,
    "precompiled_charsmap": value_rules.list_of("bytes", value_rules.whole_number(-128, 255)),
    "add_bos_token": value_rules.FLAG,
    "add_eos_token": value_rules.FLAG,
    "add_space_prefix": value_rules.FLAG,
    "remove_extra_whitespaces": value_rules.FLAG,
    "normalizer.lowercase": value_rules.FLAG,
    "normalizer.strip_accents": value_rules.FLAG,
    "normalizer.nfc": value_rules.FLAG,
    "metaspace.prepend_scheme": value_rules.one_of("always", "first", "never"),
    "add_sep_token": value_rules.HARMLESS,  # for pairs of texts
    "clean_spaces": value_rules.HARMLESS,  # llama.cpp does not apply it to generated text either.
    **dict.fromkeys(_ID_KEYS, value_rules.TOKEN_ID),
    **{f"{name}_token_id": value_rules.HARMLESS for name in _INFILL_IDS},
}
# The ids that llama.cpp assumes if a file does not give them.
_DEFAULT_IDS = {
    SENTENCEPIECE: {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    WORDPIECE: {"unknown_token_id": 100, "bos_token_id": 101, "seperator_token_id": 102},
}


def is_known_key(key: str) -> bool:
    """Return whether graphsdk knows the meaning of this tokenizer key."""
    if key.startswith(PREFIX):
        return key.removeprefix(PREFIX) in _RULES
    return key == WHOLE_TOKENIZER or key.startswith(CHAT_TEMPLATE)  # Templates with a name are for tools and the like.


def read_vocabulary(metadata: Settings) -> dict[str, Any]:
    """Check the vocabulary's keys, and return them without their prefix and with llama.cpp's default ids."""
    model = metadata.model
    metadata.check({WHOLE_TOKENIZER: value_rules.TEXT, CHAT_TEMPLATE: value_rules.TEXT})
    vocabulary = metadata.check(_RULES, prefix=PREFIX)
    if "tokens" not in vocabulary:
        return vocabulary
    count = len(vocabulary["tokens"])
    for key in ("token_type", "scores"):
        if key in vocabulary and len(vocabulary[key]) < count:
            raise ModelError(f"{model}: {PREFIX}{key} has {len(vocabulary[key])} items, for {count} tokens")
    for key in _ID_KEYS:
        if key in vocabulary and vocabulary[key] >= count:
            if key != "padding_token_id":  # Some converters write -1, as an unsigned number, for no padding.
                raise ModelError(f"{model}: {PREFIX}{key} is {vocabulary[key]}, but there are only {count} tokens")
            del vocabulary[key]
    if "cls_token_id" in vocabulary:
        vocabulary.setdefault("bos_token_id", vocabulary["cls_token_id"])
    defaults = _DEFAULT_IDS.get(vocabulary.get("model", ""), {})
    return {key: token for key, token in defaults.items() if token < count} | vocabulary


def special_tokens_of(vocabulary: Mapping[str, Any]) -> dict[str, str]:
    """Return the texts of the special tokens, under the names that chat templates use."""
    if "tokens" not in vocabulary:
        return {}
    return {name: vocabulary["tokens"][vocabulary[key]] for name, key in SPECIAL_KEYS.items() if key in vocabulary}


def is_bracketed(token: str) -> bool:
    """Return whether a token is written like BERT's special tokens, such as [CLS]."""
    return token.startswith("[") and token.endswith("]")
