"""Building a tokenizer of the tokenizers library from the vocabulary in a GGUF file."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models.checkpoint import parse_tokenizer, tokenizers_module
from graphsdk.models.gguf.end_tokens import END_TEXTS
from graphsdk.models.gguf.splitters import SPLITTERS, Splitter
from graphsdk.models.gguf.vocabulary_keys import (
    BYTE_LEVEL,
    PREFIX,
    SENTENCEPIECE,
    SPACE,
    WHOLE_TOKENIZER,
    WORDPIECE,
    TokenType,
    is_bracketed,
    read_vocabulary,
)
from graphsdk.models.settings import GGUF_PLACE, Settings

# Tokens of these types are found in a text as they are, before the rest of the text is split.
_MATCHED_WHOLE = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


def tokenizer_of(model: str, fields: Mapping[str, Any]) -> Any:
    """Return the tokenizer that a file's fields describe. `model` names the file in messages."""
    metadata = Settings(dict(fields), model, GGUF_PLACE)
    vocabulary = read_vocabulary(metadata)
    if WHOLE_TOKENIZER in fields:
        return parse_tokenizer(fields[WHOLE_TOKENIZER].encode(), f"{WHOLE_TOKENIZER} in {model}")
    _check_kind(model, vocabulary)
    _warn_of_unused_settings(model, vocabulary)
    library = tokenizers_module()
    try:
        return _build_tokenizer(library, vocabulary)
    except KeyError as error:
        raise metadata.missing(PREFIX + error.args[0]) from None
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"the vocabulary in {model} is damaged: {error!s:.200}") from None


def _check_kind(model: str, vocabulary: Mapping[str, Any]) -> None:
    """Raise an error unless graphsdk can build this kind of tokenizer."""
    kind = vocabulary.get("model")
    is_known_byte_level = kind == BYTE_LEVEL and vocabulary.get("pre") in SPLITTERS
    if kind in (WORDPIECE, SENTENCEPIECE) or is_known_byte_level:
        return
    key = "pre" if kind == BYTE_LEVEL else "model"
    found = f"{PREFIX}{key} = {vocabulary[key]!r:.60}" if key in vocabulary else f"no {PREFIX}{key}"
    raise ModelError(
        f"{model} has {found}, so graphsdk cannot rebuild its tokenizer; "
        "make the file from the original model, with graphsdk quantize"
    )


def _warn_of_unused_settings(model: str, vocabulary: Mapping[str, Any]) -> None:
    """Warn of keys that converters copy from the original tokenizer, but that llama.cpp ignores for this kind."""
    unused = ["remove_extra_whitespaces", "precompiled_charsmap"]
    if vocabulary["model"] != SENTENCEPIECE:
        unused += ["add_space_prefix", "metaspace.prepend_scheme"]
    for key in unused:
        if vocabulary.get(key) and vocabulary[key] != "never":
            warnings.warn(
                f"{model} sets {PREFIX}{key}, which graphsdk does not apply to a vocabulary of the kind "
                f"{vocabulary['model']}; the original model may tokenize some texts differently",
                stacklevel=3,
            )


def _build_tokenizer(library: Any, vocabulary: Mapping[str, Any]) -> Any:
    """Build the tokenizer. `library` is the tokenizers module. A missing key raises KeyError."""
    kind = vocabulary["model"]
    tokens = vocabulary["tokens"]
    types = vocabulary.get("token_type", [TokenType.NORMAL] * len(tokens))[: len(tokens)]
    if kind == WORDPIECE:
        tokens = list(map(_as_wordpiece, tokens, types))
    # The fillers that pad a vocabulary to the size of the embedding stand for no text, so they are left out.
    ids = {token: index for index, token in enumerate(tokens) if not _is_filler(token, types[index])}
    if kind == WORDPIECE:
        tokenizer = _wordpiece(library, vocabulary, ids, tokens[vocabulary["unknown_token_id"]])
        first = vocabulary["bos_token_id"]
        last = vocabulary["seperator_token_id"]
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
    tokenizer.post_processor = _post_processor(library, first, last)
    return tokenizer


def _as_wordpiece(token: str, token_type: int) -> str:
    """Convert a token's spelling. llama.cpp marks the pieces that start a word, and WordPiece those that do not."""
    if token.startswith(SPACE):
        return token.removeprefix(SPACE)
    return token if is_bracketed(token) or token_type in _MATCHED_WHOLE else f"##{token}"


def _is_filler(token: str, token_type: int) -> bool:
    return token_type == TokenType.UNUSED and re.fullmatch(r"\[PAD\d+\]", token) is not None


def _is_matched_whole(token: str, token_type: int) -> bool:
    """Return whether a token is found in a text as it is, before the rest is split.

    End tokens count even if a file marks them as normal by mistake. The exception is </s>, which in Qwen2 is HTML.
    """
    return token_type in _MATCHED_WHOLE or (token in END_TEXTS and token != "</s>")


def _post_processor(library: Any, first: int | None, last: int | None) -> Any:
    """Return the post-processor that puts the tokens with these ids before and after a text."""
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
    """Derive BPE merges from SentencePiece's scores. It always joins the pair whose result has the best score."""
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
