"""Reading a tokenizer's special and added tokens, which up to three files besides tokenizer.json describe."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from graphsdk.models.checkpoint import tokenizers_module
from graphsdk.models.folder.files import ModelFiles
from graphsdk.models.settings import Settings
from graphsdk.support.text import is_unicode

# transformers adds the tokens that a vocabulary lacks in this order, which decides their numbers.
_STANDARD_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class AddedTokens(NamedTuple):
    """The tokens that a model's files add to its vocabulary. Each is an AddedToken of the tokenizers library."""

    named: dict[str, Any]  # the special tokens that have a key, such as eos_token
    unnamed: list[Any]  # the other special tokens
    numbered: dict[int, Any]  # the tokens whose id the files give

    def add_to(self, tokenizer: Any, vocabulary_size: int | None, model: str) -> None:
        """Add the tokens to a tokenizer, in the order that transformers uses.

        A new token for which the model has no embedding is left out, so its text is tokenized like any other text.
        """
        named_texts = {token.content for token in self.named.values()}

        def is_vocabulary_full() -> bool:
            return vocabulary_size is not None and tokenizer.get_vocab_size() >= vocabulary_size

        def add(token: Any) -> None:
            is_new = tokenizer.token_to_id(token.content) is None
            if is_new and is_vocabulary_full():
                return
            if token.content in named_texts:
                token.special = True
            tokenizer.add_tokens([token])

        numbered = tokenizer.get_added_tokens_decoder() | self.numbered
        for number, token in sorted(numbered.items()):
            add(token)
            actual = tokenizer.token_to_id(token.content)
            if actual is not None and actual != number:
                warnings.warn(
                    f"{model}: its files give the added token {token.content!r:.60} the number {number}, but it gets "
                    f"{actual}, as in transformers; the tokenizer's files may not belong together",
                    stacklevel=2,
                )
        added_texts = {token.content for token in numbered.values()}
        for token in (*self.named.values(), *self.unnamed):
            if token.content not in added_texts:
                added_texts.add(token.content)
                add(token)


def read_added_tokens(files: ModelFiles, config: Settings, defaults: Mapping[str, str]) -> AddedTokens:
    """Read the tokens. `config` is tokenizer_config.json, and `defaults` are the named tokens of its class."""
    named: dict[str, Any] = dict.fromkeys(_STANDARD_KEYS)
    named |= {key: _token(text, config, key) for key, text in defaults.items()}
    named |= _named_tokens(config)
    unnamed = _unnamed_tokens(config)
    # With this key, tokenizer_config.json is complete, and transformers does not read the two older files.
    is_complete = config.raw("added_tokens_decoder") is not None
    if not is_complete:
        older = files.settings("special_tokens_map.json")
        named |= _named_tokens(older)
        unnamed += _unnamed_tokens(older)
        older.warn_of_unread()
    named = {key: token for key, token in named.items() if token is not None}
    if is_complete:
        return AddedTokens(named, unnamed, _read_decoder(config))
    special_texts = {token.content for token in (*named.values(), *unnamed)}
    return AddedTokens(named, unnamed, _read_added_tokens_file(files, special_texts))


def _named_tokens(settings: Settings) -> dict[str, Any]:
    """Return the special tokens by key. A null is kept as None, because it removes a default token."""
    tokens = {}
    for key, value in settings.values.items():
        is_custom_token = key.endswith("_token") and isinstance(value, str | dict)
        if key in _STANDARD_KEYS or is_custom_token:
            tokens[key] = None if settings.raw(key) in (None, "") else _token(value, settings, key)
    extra = settings.raw("extra_special_tokens")
    if isinstance(extra, dict):
        tokens |= {key: _token(value, settings, "extra_special_tokens") for key, value in extra.items()}
    return tokens


def _unnamed_tokens(settings: Settings) -> list[Any]:
    keys = ["additional_special_tokens"]
    if not isinstance(settings.raw("extra_special_tokens"), dict):
        keys.append("extra_special_tokens")
    return [_token(value, settings, key) for key in keys for value in settings.get(key, list, [])]


def _read_decoder(config: Settings) -> dict[int, Any]:
    """Return the tokens of added_tokens_decoder, by id."""
    key = "added_tokens_decoder"
    entries = config.get(key, dict)
    if not all(number.isdecimal() and len(number) < 10 for number in entries):
        raise config.invalid(key, "a map from numbers to tokens")
    return {int(number): _token(value, config, key, special=False) for number, value in entries.items()}


def _read_added_tokens_file(files: ModelFiles, special_texts: set[str]) -> dict[int, Any]:
    """Return the tokens of added_tokens.json, by id."""
    settings = files.settings("added_tokens.json")
    tokens = {}
    for text, number in settings.values.items():
        if type(number) is not int or number < 0:
            raise settings.invalid(text, "a token's number")
        tokens[number] = _token(text, settings, text, special=text in special_texts)
    return tokens


def _token(value: Any, settings: Settings, key: str, *, special: bool = True) -> Any:
    """Make an AddedToken from a string, or from an object with the string under "content". `key` is for errors."""
    fields = value if isinstance(value, dict) else {"content": value}
    text = fields.get("content")
    flags = {"special": special} | {flag: fields[flag] for flag in _FLAGS if fields.get(flag) is not None}
    has_valid_text = isinstance(text, str) and is_unicode(text)
    has_valid_flags = all(type(flag) is bool for flag in flags.values())
    if not (has_valid_text and has_valid_flags):
        raise settings.invalid(key, "made of tokens: each a string, or an object with content and true or false flags")
    flags.setdefault("normalized", not flags["special"])
    return tokenizers_module().AddedToken(text, **flags)
