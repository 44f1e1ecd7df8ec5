"""Building a folder's tokenizer and chat template from its files, in the way that transformers does."""

import functools
import re
import warnings
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models.checkpoint import parse_tokenizer, tokenizers_module
from graphsdk.models.folder.added_tokens import AddedTokens, read_added_tokens
from graphsdk.models.folder.files import ModelFiles
from graphsdk.models.folder.tokenizer_classes import BERT, LLAMA, REBUILT_CLASSES, TokenizerClass
from graphsdk.models.settings import Settings
from graphsdk.support.files import read_bytes

_MAX_TOKENIZER_BYTES = 256 << 20
_TOKENIZER_JSON = "tokenizer.json"
# This one setting is searched for in tokenizer.json, because parsing the file would be slow.
_LEFT_TRUNCATION = rb'"truncation"\s*:\s*\{[^}]{0,200}"direction"\s*:\s*"Left"'
_PLAIN_CLASSES = ("PreTrainedTokenizer", "PythonBackend", "TokenizersBackend")  # They take tokenizer.json as it is.
_CLASS_OF_FAMILY = {
    "bert": "BertTokenizer",
    "gpt2": "GPT2Tokenizer",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
}
_FAMILIES_WITH_FIXED_CLASS = ("mistral", "mixtral", "qwen2")  # transformers does not trust the class that they declare.

# The groups of keys in tokenizer_config.json that can be ignored without a warning.
_PROVENANCE = """
    _commit_hash _from_auto backend files_loaded from_slow full_tokenizer_file init_inputs is_local local_files_only
    merges_file name_or_path processor_class revision special_tokens_map_file tokenizer_file trust_remote_code use_fast
    vocab_file vocab_size
"""
_BATCHING = """
    max_len max_length model_input_names model_max_length pad_to_multiple_of pad_token_type_id padding padding_side
    stride truncation truncation_side truncation_strategy
"""
# A class that does not read one of these ignores it in transformers too.
_OF_OTHER_CLASSES = """
    add_prefix_space do_basic_tokenize do_lower_case errors legacy never_split sp_model_kwargs
    spaces_between_special_tokens strip_accents tokenize_chinese_chars trim_offsets use_default_system_prompt
"""
_CHAT = "chat_control_tokens chat_template response_schema response_template sanitize_control_tokens"
_HARMLESS = set(f"{_PROVENANCE} {_BATCHING} {_OF_OTHER_CLASSES} {_CHAT}".split())


class FolderTokenizer:
    """The tokenizer files of one folder. `config` is the folder's config.json."""

    def __init__(self, files: ModelFiles, config: Settings) -> None:
        self._files = files
        self._config = config
        self._settings = files.settings("tokenizer_config.json")

    def build(self) -> Any:
        """Return a new Tokenizer of the tokenizers library."""
        self._settings.refuse(fast_tokenizer_files=None, fix_mistral_regex=False)
        if self._tokenizer_json is not None:
            tokenizer = parse_tokenizer(self._tokenizer_json, self._files.path(_TOKENIZER_JSON))
        else:
            tokenizer = self._from_vocabulary_files()

        applied_class = None
        if self._class is not None and self._fits(self._class, tokenizer):
            applied_class = self._class
            applied_class.set_steps(tokenizer, self._settings)
        elif self._class_name not in _PLAIN_CLASSES:
            warnings.warn(
                f"{self._files.model}: graphsdk cannot rebuild its tokenizer_class {self._class_name:.60} and takes "
                f"{_TOKENIZER_JSON} as it is, so transformers may tokenize some texts differently",
                stacklevel=2,
            )
        self._tokens.add_to(tokenizer, self._config.get("vocab_size", int, None), self._files.model)

        adds_bos = self._settings.get("add_bos_token", bool, None)
        adds_eos = self._settings.get("add_eos_token", bool, None)
        if applied_class is BERT:
            tokenizer.model.unk_token, _ = self._required_token(tokenizer, "unk_token")
            self._set_template(tokenizer, first="cls_token", last="sep_token")
        elif self._tokenizer_json is not None:
            self._warn_if_template_differs(tokenizer, {"bos": adds_bos, "eos": adds_eos})
        else:
            first = "bos_token" if adds_bos else None
            last = "eos_token" if adds_eos else None
            self._set_template(tokenizer, first=first, last=last)
        tokenizer.encode_special_tokens = self._settings.get("split_special_tokens", bool, False)
        self._warn_of_unread_keys(tokenizer)
        return tokenizer

    def special_tokens(self) -> dict[str, str]:
        return {key: token.content for key, token in self._tokens.named.items()}

    def truncates_left(self) -> bool:
        """Return whether a text that is too long loses its start, and not its end."""
        default = "left" if re.search(_LEFT_TRUNCATION, self._tokenizer_json or b"") else "right"
        side = self._settings.get("truncation_side", str, default)
        if side not in ("left", "right"):
            raise self._settings.invalid("truncation_side", "left or right")
        return bool(side == "left")

    def chat_template(self) -> str | None:
        """Return the default chat template from the first file that has one, or None."""
        self._settings.refuse(sanitize_control_tokens=False)
        for name in ("additional_chat_templates/default.jinja", "chat_template.jinja"):
            if self._files.has(name):
                return self._files.text(name)
        settings = self._settings
        if settings.raw("chat_template") is None:
            settings = self._files.settings("chat_template.json")
        template = settings.raw("chat_template")
        if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
            template = {str(entry.get("name")): entry.get("template") for entry in template}
        if isinstance(template, dict):
            template = template.get("default")
        if not isinstance(template, str | None):
            raise settings.invalid("chat_template", "a string, or a list of named templates")
        return template

    @functools.cached_property
    def _tokenizer_json(self) -> bytes | None:
        if not self._files.has(_TOKENIZER_JSON):
            return None
        return read_bytes(self._files.path(_TOKENIZER_JSON), "tokenizer", _MAX_TOKENIZER_BYTES)

    @property
    def _is_byte_level(self) -> bool:
        return self._tokenizer_json is not None and b'"ByteLevel"' in self._tokenizer_json

    @functools.cached_property
    def _class_name(self) -> str:
        """The name of the tokenizer class that transformers would use."""
        family = self._config.get("model_type", str, None)
        declared = self._settings.get("tokenizer_class", str, None) or self._config.get("tokenizer_class", str, None)
        if declared is None or family in _FAMILIES_WITH_FIXED_CLASS:
            return _CLASS_OF_FAMILY.get(family, _PLAIN_CLASSES[0])
        name = str(declared).removesuffix("Fast")
        if REBUILT_CLASSES.get(name) is LLAMA and self._is_byte_level:  # transformers corrects this common mistake.
            return _PLAIN_CLASSES[0]
        return name

    @property
    def _class(self) -> TokenizerClass | None:
        return REBUILT_CLASSES.get(self._class_name)

    @functools.cached_property
    def _tokens(self) -> AddedTokens:
        return read_added_tokens(self._files, self._settings, self._class.special_tokens if self._class else {})

    def _fits(self, kind: TokenizerClass, tokenizer: Any) -> bool:
        """Return whether the class is made for this kind of vocabulary. Its steps would garble any other kind."""
        if self._tokenizer_json is None:
            return True
        return type(tokenizer.model).__name__ == kind.model and self._is_byte_level == kind.is_byte_level

    def _from_vocabulary_files(self) -> Any:
        """Build the tokenizer from vocab.txt, or vocab.json and merges.txt, which older folders have."""
        library = tokenizers_module()
        names = ["vocab.txt"] if self._class is BERT else ["vocab.json", "merges.txt"]
        is_readable = self._class not in (None, LLAMA)
        if is_readable:
            self._files.fetch(*names)
        if not is_readable or not all(map(self._files.has, names)):
            raise ModelError(
                f"{self._files.model} has no {self._files.place(_TOKENIZER_JSON)}; "
                "load its tokenizer in transformers, and write it into the folder with save_pretrained"
            )
        model = library.models.WordPiece if self._class is BERT else library.models.BPE
        try:
            return library.Tokenizer(model.from_file(*(str(self._files.path(name)) for name in names)))
        except Exception as error:  # tokenizers raises plain Exception
            raise ModelError(f"{self._files.model}: cannot read {' and '.join(names)}: {error}") from None

    def _required_token(self, tokenizer: Any, key: str) -> tuple[str, int]:
        """Return the text and the id of a special token that must be in the vocabulary."""
        text = self.special_tokens().get(key)
        number = None if text is None else tokenizer.token_to_id(text)
        if text is None or number is None:
            raise self._settings.invalid(key, "a token of the vocabulary")
        return text, number

    def _set_template(self, tokenizer: Any, *, first: str | None, last: str | None) -> None:
        """Put the special tokens with these keys around every text."""
        tokens = []
        for key in filter(None, (first, last)):
            text, number = self._required_token(tokenizer, key)
            tokens.append({"id": key, "ids": [number], "tokens": [text]})
        template = list(filter(None, (first, "$A", last)))
        tokenizer.post_processor = tokenizers_module().processors.TemplateProcessing(template, special_tokens=tokens)

    def _warn_if_template_differs(self, tokenizer: Any, ends: dict[str, bool | None]) -> None:
        """Warn if add_bos_token or add_eos_token disagrees with tokenizer.json, whose template overrides them."""
        added_ids = tokenizer.encode("").ids
        for end, is_asked_for in ends.items():
            text = self.special_tokens().get(f"{end}_token")
            if is_asked_for is None or text is None:
                continue
            number = tokenizer.token_to_id(text)
            is_added = number in added_ids
            if is_added:
                added_ids.remove(number)  # One token may serve as both.
            if is_added != is_asked_for:
                warnings.warn(
                    f"{self._files.model}: add_{end}_token in {self._settings.place} disagrees with {_TOKENIZER_JSON}; "
                    f"like transformers, graphsdk follows {_TOKENIZER_JSON}",
                    stacklevel=2,
                )

    def _warn_of_unread_keys(self, tokenizer: Any) -> None:
        # transformers removes spaces before punctuation only in text that it decodes, and never for BPE.
        key = "clean_up_tokenization_spaces"
        is_decoded = self._config.raw("model_type") != "bert"
        would_clean_up = self._settings.values.get(key) and is_decoded and type(tokenizer.model).__name__ != "BPE"
        self._settings.warn_of_unread(_HARMLESS if would_clean_up else {*_HARMLESS, key})
