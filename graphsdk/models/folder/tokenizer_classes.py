"""The tokenizer classes whose steps transformers rebuilds, instead of reading them from tokenizer.json.

For these classes it takes only the vocabulary, the merges and the template of special tokens from that file. The
normalizer, the pre-tokenizer and the decoder follow from the class and from tokenizer_config.json. graphsdk does the
same, so that it gets the same tokens.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from graphsdk.models.checkpoint import tokenizers_module
from graphsdk.models.settings import Settings

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_END_OF_TEXT = "<|endoftext|>"
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerClass(NamedTuple):
    """What graphsdk knows of one tokenizer class of transformers."""

    model: str  # the kind of model in tokenizer.json that it is made for
    is_byte_level: bool
    special_tokens: Mapping[str, str]  # the defaults, for keys that the files do not have
    set_steps: Callable[[Any, Settings], None]  # It sets a tokenizer's normalizer, pre-tokenizer and decoder.


def _set_llama_steps(tokenizer: Any, settings: Settings) -> None:
    library = tokenizers_module()
    _reset_bpe(tokenizer, byte_fallback=True)
    adds_space = settings.get("add_prefix_space", bool, True)
    is_legacy = settings.get("legacy", bool, False)
    if not adds_space:
        prepend_scheme = "never"
    elif is_legacy:
        prepend_scheme = "always"  # This adds a space after each special token too.
    else:
        prepend_scheme = "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = library.pre_tokenizers.Metaspace(_SPACE, prepend_scheme, split=False)
    decoders = library.decoders
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        steps.append(decoders.Strip(" ", 1))
    tokenizer.decoder = decoders.Sequence(steps)


def _set_gpt2_steps(tokenizer: Any, settings: Settings) -> None:
    library = tokenizers_module()
    _reset_bpe(tokenizer, byte_fallback=False)
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(settings.get("add_prefix_space", bool, False))
    tokenizer.decoder = library.decoders.ByteLevel()


def _set_qwen2_steps(tokenizer: Any, settings: Settings) -> None:
    library = tokenizers_module()
    _reset_bpe(tokenizer, byte_fallback=False)
    splitters = library.pre_tokenizers
    words = splitters.Split(library.Regex(_QWEN2_WORDS), "isolated")
    to_bytes = splitters.ByteLevel(settings.get("add_prefix_space", bool, False), use_regex=False)
    tokenizer.normalizer = library.normalizers.NFC()
    tokenizer.pre_tokenizer = splitters.Sequence([words, to_bytes])
    tokenizer.decoder = library.decoders.ByteLevel()


def _set_bert_steps(tokenizer: Any, settings: Settings) -> None:
    library = tokenizers_module()
    tokenizer.model.continuing_subword_prefix = "##"
    tokenizer.model.max_input_chars_per_word = 100
    tokenizer.normalizer = library.normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", bool, True),
        strip_accents=settings.get("strip_accents", bool, None),
        lowercase=settings.get("do_lower_case", bool, True),
    )
    tokenizer.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = library.decoders.WordPiece()


def _reset_bpe(tokenizer: Any, *, byte_fallback: bool) -> None:
    tokenizer.model.byte_fallback = byte_fallback
    tokenizer.model.dropout = None
    tokenizer.model.ignore_merges = False


BERT = TokenizerClass(
    model="WordPiece",
    is_byte_level=False,
    special_tokens={f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
    set_steps=_set_bert_steps,
)
LLAMA = TokenizerClass(
    model="BPE",
    is_byte_level=False,
    special_tokens={"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    set_steps=_set_llama_steps,
)
_GPT2 = TokenizerClass(
    model="BPE",
    is_byte_level=True,
    special_tokens=dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    set_steps=_set_gpt2_steps,
)
_QWEN2 = TokenizerClass(
    model="BPE",
    is_byte_level=True,
    special_tokens=dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
    set_steps=_set_qwen2_steps,
)
REBUILT_CLASSES = {"BertTokenizer": BERT, "GPT2Tokenizer": _GPT2, "LlamaTokenizer": LLAMA, "Qwen2Tokenizer": _QWEN2}
