"""Reading llama.cpp's vocabulary keys, and making a Hugging Face tokenizer of them."""

import enum
import re
import warnings
from collections.abc import Mapping
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models.checkpoint import parse_tokenizer, tokenizers_module
from graphsdk.models.gguf import keys
from graphsdk.models.gguf.end_tokens import END_TEXTS
from graphsdk.models.gguf.splitters import SPLITTERS, Splitter

PREFIX = "tokenizer.ggml."
WHOLE_TOKENIZER = "tokenizer.huggingface.json"
CHAT_TEMPLATE = "tokenizer.chat_template"
SPECIAL_KEYS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "sep_token": "seperator_token_id",  # sic
    "pad_token": "padding_token_id",
    "mask_token": "mask_token_id",
}
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# The values of tokenizer.ggml.model
WORDPIECE, SENTENCEPIECE, BYTE_LEVEL, UNIGRAM = "bert", "llama", "gpt2", "t5"


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_MATCHED_WHOLE = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_OTHER_IDS = ("eot", "eom", "cls", "fim_pad", "fim_rep", "fim_sep")
_ID_KEYS = (*SPECIAL_KEYS.values(), *(f"{name}_token_id" for name in _OTHER_IDS))
_INFILL_IDS = ("fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")
_RULES = {
    "model": keys.TEXT,
    "pre": keys.TEXT,
    "tokens": keys.list_of("strings", keys.TEXT),
    "merges": keys.list_of("strings", keys.TEXT),
    "scores": keys.list_of("numbers", keys.NUMBER),
    "token_type": keys.list_of("token types, from 0 to 6", keys.whole_number(0, max(TokenType))),
    "token_type_count": keys.SIZE,
    "suppress_tokens": keys.TOKEN_IDS,
    "precompiled_charsmap": keys.list_of("bytes", keys.whole_number(-128, 255)),
    "add_bos_token": keys.FLAG,
    "add_eos_token": keys.FLAG,
    "add_space_prefix": keys.FLAG,
    "remove_extra_whitespaces": keys.FLAG,
    "normalizer.lowercase": keys.FLAG,
    "normalizer.strip_accents": keys.FLAG,
    "normalizer.nfc": keys.FLAG,
    "metaspace.prepend_scheme": keys.one_of("always", "first", "never"),
    "add_sep_token": keys.HARMLESS,  # for pairs of texts
    "clean_spaces": keys.HARMLESS,  # llama.cpp does not apply it to generated text either.
    **dict.fromkeys(_ID_KEYS, keys.TOKEN_ID),
    **{f"{name}_token_id": keys.HARMLESS for name in _INFILL_IDS},
}
# What llama.cpp assumes where a file is silent.
_DEFAULT_IDS = {
    SENTENCEPIECE: {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    WORDPIECE: {"unknown_token_id": 100, "bos_token_id": 101, "seperator_token_id": 102},
}


def is_known_key(key: str) -> bool:
    if key.startswith(PREFIX):
        return key.removeprefix(PREFIX) in _RULES
    return key == WHOLE_TOKENIZER or key.startswith(CHAT_TEMPLATE)  # Templates with a name are for tools and the like.


def read_vocabulary(model: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The checked keys without their prefix, and with llama.cpp's default ids."""
    keys.checked_section(model, fields, "", {WHOLE_TOKENIZER: keys.TEXT, CHAT_TEMPLATE: keys.TEXT})
    vocabulary = keys.checked_section(model, fields, PREFIX, _RULES)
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
    """Their texts, under the names that chat templates use."""
    if "tokens" not in vocabulary:
        return {}
    return {name: vocabulary["tokens"][vocabulary[key]] for name, key in SPECIAL_KEYS.items() if key in vocabulary}


def tokenizer_of(model: str, fields: Mapping[str, Any]) -> Any:
    vocabulary = read_vocabulary(model, fields)
    if WHOLE_TOKENIZER in fields:
        return parse_tokenizer(fields[WHOLE_TOKENIZER].encode(), f"{WHOLE_TOKENIZER} in {model}")
    _check_kind(model, vocabulary)
    _warn_of_unused_settings(model, vocabulary)
    library = tokenizers_module()
    try:
        return _rebuilt(library, vocabulary)
    except KeyError as error:
        raise keys.missing_key(model, PREFIX + error.args[0]) from None
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"the vocabulary in {model} is damaged: {error!s:.200}") from None


def _check_kind(model: str, vocabulary: Mapping[str, Any]) -> None:
    kind = vocabulary.get("model")
    if kind in (WORDPIECE, SENTENCEPIECE) or (kind == BYTE_LEVEL and vocabulary.get("pre") in SPLITTERS):
        return
    key = "pre" if kind == BYTE_LEVEL else "model"
    found = f"{PREFIX}{key} = {vocabulary[key]!r:.60}" if key in vocabulary else f"no {PREFIX}{key}"
    raise ModelError(
        f"{model} has {found}, so graphsdk cannot rebuild its tokenizer; "
        "make the file from the original model, with graphsdk quantize"
    )


def _warn_of_unused_settings(model: str, vocabulary: Mapping[str, Any]) -> None:
    """Converters copy these from the original tokenizer, but llama.cpp applies them only to other kinds."""
    unused = ["remove_extra_whitespaces", "precompiled_charsmap"]
    if vocabulary["model"] != SENTENCEPIECE:
        unused += ["add_space_prefix", "metaspace.prepend_scheme"]
    for key in unused:
        if vocabulary.get(key) and vocabulary[key] != "never":
            warnings.warn(
                f"{model} sets {PREFIX}{key}, which graphsdk does not apply to a vocabulary of the kind "
                f"{vocabulary['model']}; the original model may cut some texts differently",
                stacklevel=3,
            )


def _rebuilt(library: Any, vocabulary: Mapping[str, Any]) -> Any:
    kind, tokens = vocabulary["model"], vocabulary["tokens"]
    types = vocabulary.get("token_type", [TokenType.NORMAL] * len(tokens))[: len(tokens)]
    if kind == WORDPIECE:
        tokens = list(map(_as_wordpiece, tokens, types))
    # The fillers that pad a vocabulary to the size of the embedding have no text.
    ids = {token: at for at, token in enumerate(tokens) if not _is_filler(token, types[at])}
    if kind == WORDPIECE:
        tokenizer = _wordpiece(library, vocabulary, ids, tokens[vocabulary["unknown_token_id"]])
        first, last = vocabulary["bos_token_id"], vocabulary["seperator_token_id"]
    else:
        if kind == SENTENCEPIECE:
            tokenizer = _sentencepiece(library, vocabulary, ids)
            adds_bos = True
        else:
            splitter = SPLITTERS[vocabulary["pre"]]
            tokenizer = _byte_level(library, vocabulary, ids, splitter)
            adds_bos = splitter.adds_bos
        first = vocabulary["bos_token_id"] if vocabulary.get("add_bos_token", adds_bos) else None
        last = vocabulary["eos_token_id"] if vocabulary.get("add_eos_token", False) else None
    tokenizer.add_tokens(
        [
            library.AddedToken(token, special=token_type != TokenType.USER_DEFINED, normalized=False)
            for token, token_type in zip(tokens, types, strict=True)
            if _is_matched_whole(token, token_type)
        ]
    )
    tokenizer.post_processor = _framing(library, first, last)
    return tokenizer


def is_bracketed(token: str) -> bool:
    return token.startswith("[") and token.endswith("]")


def _as_wordpiece(token: str, token_type: int) -> str:
    """llama.cpp marks the pieces that start a word, and WordPiece those that do not."""
    if token.startswith(SPACE):
        return token.removeprefix(SPACE)
    return token if is_bracketed(token) or token_type in _MATCHED_WHOLE else f"##{token}"


def _is_filler(token: str, token_type: int) -> bool:
    return token_type == TokenType.UNUSED and re.fullmatch(r"\[PAD\d+\]", token) is not None


def _is_matched_whole(token: str, token_type: int) -> bool:
    """Some files mark their end tokens as normal by mistake. Only </s> can be normal text: in Qwen2 it is HTML."""
    return token_type in _MATCHED_WHOLE or (token in END_TEXTS and token != "</s>")


def _framing(library: Any, first: int | None, last: int | None) -> Any:
    """The post-processor that puts these tokens around a text."""
    before = [] if first is None else [("first", first)]
    after = [] if last is None else [("last", last)]
    template = [*(name for name, _ in before), "$A", *(name for name, _ in after)]
    return library.processors.TemplateProcessing(template, special_tokens=before + after)


def _wordpiece(library: Any, vocabulary: Mapping[str, Any], ids: dict[str, int], unknown: str) -> Any:
    tokenizer = library.Tokenizer(library.models.WordPiece(ids, unk_token=unknown))
    lowercase = vocabulary.get("normalizer.lowercase", True)
    strip_accents = vocabulary.get("normalizer.strip_accents", lowercase)
    steps = [library.normalizers.NFC()] if vocabulary.get("normalizer.nfc") else []
    steps.append(library.normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents))
    tokenizer.normalizer = library.normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = library.decoders.WordPiece()
    return tokenizer


def _sentencepiece(library: Any, vocabulary: Mapping[str, Any], ids: dict[str, int]) -> Any:
    merges = _merges_by_score(ids, vocabulary["scores"])
    unknown = vocabulary["tokens"][vocabulary["unknown_token_id"]]
    tokenizer = library.Tokenizer(library.models.BPE(ids, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True))
    scheme = vocabulary.get("metaspace.prepend_scheme")
    has_prefix = vocabulary.get("add_space_prefix", True) and scheme != "never"

    steps = _normalizers(library, vocabulary, uses_nfc=False)
    if has_prefix and scheme:
        tokenizer.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif has_prefix:
        steps.append(library.normalizers.Prepend(SPACE))
    tokenizer.normalizer = library.normalizers.Sequence([*steps, library.normalizers.Replace(" ", SPACE)])

    decoders = [library.decoders.Replace(SPACE, " "), library.decoders.ByteFallback(), library.decoders.Fuse()]
    if has_prefix:
        decoders.append(library.decoders.Strip(" ", 1))
    tokenizer.decoder = library.decoders.Sequence(decoders)
    return tokenizer


def _merges_by_score(ids: Mapping[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose result scores best."""
    lengths = sorted({len(token) for token in ids if token})
    pairs = ((token[:cut], token[cut:]) for token in ids for cut in lengths if cut < len(token))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids]
    return sorted(merges, key=lambda pair: -scores[ids[pair[0] + pair[1]]])


def _byte_level(library: Any, vocabulary: Mapping[str, Any], ids: dict[str, int], splitter: Splitter) -> Any:
    merges = [tuple(merge.split(" ")) for merge in vocabulary.get("merges", ())]
    tokenizer = library.Tokenizer(library.models.BPE(ids, merges, ignore_merges=splitter.ignores_merges))
    tokenizer.normalizer = library.normalizers.Sequence(_normalizers(library, vocabulary, uses_nfc=splitter.uses_nfc))
    steps = []
    if splitter.pattern:
        steps.append(library.pre_tokenizers.Split(library.Regex(splitter.pattern), "isolated"))
    if splitter.isolates_digits:
        steps.append(library.pre_tokenizers.Digits(individual_digits=True))
    steps.append(library.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitter.pattern))
    tokenizer.pre_tokenizer = library.pre_tokenizers.Sequence(steps)
    tokenizer.decoder = library.decoders.ByteLevel()
    return tokenizer


def _normalizers(library: Any, vocabulary: Mapping[str, Any], *, uses_nfc: bool) -> list[Any]:
    steps = []
    if vocabulary.get("normalizer.nfc", uses_nfc):
        steps.append(library.normalizers.NFC())
    if vocabulary.get("normalizer.strip_accents"):
        steps += [library.normalizers.NFD(), library.normalizers.StripAccents()]
    if vocabulary.get("normalizer.lowercase"):
        steps.append(library.normalizers.Lowercase())
    return steps
