"""Describing a Hugging Face tokenizer in llama.cpp's vocabulary keys."""

import base64
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models import bert
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.models.gguf import extensions
from graphsdk.models.gguf.end_tokens import END_KEYS, end_tokens_of
from graphsdk.models.gguf.splitters import MAIN_NAMES
from graphsdk.models.gguf.vocabulary import tokenizer_of
from graphsdk.models.gguf.vocabulary_keys import (
    BYTE_LEVEL,
    CHAT_TEMPLATE,
    PREFIX,
    SENTENCEPIECE,
    SPACE,
    SPECIAL_KEYS,
    UNIGRAM,
    WHOLE_TOKENIZER,
    WORDPIECE,
    TokenType,
    is_bracketed,
    special_tokens_of,
)

# Texts on which tokenizers tend to differ.
_PROBES = [
    "Hello, World! It's 1234567 o'CLOCK\n\n",
    "  na\xefve cafe\u0301 \xc9COLE \u4f60\u597d \U0001f999\t(x_1+=2.50)\r\n unsplittable  ",
    " camelCase a/b;\n/c \ufb01ne \uff21\xb2 no\xa0break soft\xadhyphen bell\x07",
    "a" * 99 + " " + "a" * 101,
]
_SAMPLED_TOKENS = 2000


def fields_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the keys that describe a checkpoint's tokenizer.

    They are llama.cpp's keys. If those do not give the same tokenizer back, all of tokenizer.json is included too.
    """
    tokenizer = checkpoint.tokenizer()
    if tokenizer.encode_special_tokens:
        raise ModelError(
            f"{checkpoint.name} sets split_special_tokens in tokenizer_config.json, which GGUF cannot hold; "
            "run the model from its folder, or quantize a copy without that setting"
        )
    whole = tokenizer.to_str()
    tokenizer_json = json.loads(whole)
    vocabulary = _tokens(checkpoint, tokenizer, tokenizer_json)
    vocabulary |= _special_ids(checkpoint, tokenizer, tokenizer_json)
    vocabulary |= _model_keys(checkpoint, tokenizer, tokenizer_json, vocabulary)
    vocabulary |= _normalizer_keys(tokenizer_json)
    others: dict[str, Any] = {CHAT_TEMPLATE: checkpoint.chat_template()}
    if checkpoint.config["model_type"] != "bert":
        ends = [token for token in checkpoint.end_tokens() if 0 <= token < len(vocabulary["tokens"])]
        vocabulary |= _end_keys(checkpoint.name, vocabulary, ends)
        others[extensions.END_TOKENS] = ends
        described = special_tokens_of(vocabulary)
        for name, text in checkpoint.special_tokens().items():
            if described.get(name) != text:
                others[extensions.SPECIAL_TOKENS + name] = text

    # The pre-tokenizer's name cannot be read from tokenizer.json, so each one is tried until one behaves the same.
    names = MAIN_NAMES if vocabulary["model"] == BYTE_LEVEL else ["default"]
    prefixed = {PREFIX + key: value for key, value in vocabulary.items()}
    candidates = [prefixed | {f"{PREFIX}pre": name} for name in names]
    if vocabulary["model"] == UNIGRAM:  # graphsdk never rebuilds this kind.
        return candidates[0] | others | {WHOLE_TOKENIZER: whole}
    differences = []
    for fields in candidates:
        differences.append(_count_differences(checkpoint.name, tokenizer, tokenizer_json, fields))
        if differences[-1] == 0:
            return fields | others
    warnings.warn(
        f"llama.cpp's keys cannot describe the tokenizer of {checkpoint.name} exactly, so other tools may tokenize "
        "some texts differently. The file holds the whole tokenizer too, which graphsdk uses",
        stacklevel=2,
    )
    closest = candidates[differences.index(min(differences))]
    return closest | others | {WHOLE_TOKENIZER: whole}


def _count_differences(
    model: str, tokenizer: Any, tokenizer_json: Mapping[str, Any], fields: Mapping[str, Any]
) -> float:
    """Count the differences that tests find between `tokenizer` and the tokenizer that `fields` describe."""
    try:
        rebuilt = tokenizer_of(model, fields)
    except ModelError:
        return float("inf")
    added = set()
    for each in (tokenizer, rebuilt):
        added |= {token.content for token in each.get_added_tokens_decoder().values()}
    size = tokenizer.get_vocab_size()
    step = 1 + size // _SAMPLED_TOKENS
    sampled_words = " ".join(tokenizer.decode([token]) for token in range(0, size, step))
    added_in_context = [f"{token}a {token} b{token}c {token.swapcase()}" for token in sorted(added)]
    probes = [*_PROBES, sampled_words, *added_in_context]
    compares_words = tokenizer_json["model"]["type"] == "BPE" and not tokenizer_json["model"].get("byte_fallback")

    def behaviour(candidate: Any, text: str) -> tuple[Any, ...]:
        encoding = candidate.encode(text)
        word_ids = encoding.word_ids if compares_words else None
        return encoding.ids, word_ids, candidate.decode(encoding.ids)

    count = sum(behaviour(rebuilt, text) != behaviour(tokenizer, text) for text in probes)
    if not tokenizer.get_vocab().items() <= rebuilt.get_vocab().items():
        count += 1
    # This setting is compared directly, because it changes the tokens of only a few words.
    if compares_words and rebuilt.model.ignore_merges != tokenizer.model.ignore_merges:
        count += 1
    return count


def _tokens(checkpoint: Checkpoint, tokenizer: Any, tokenizer_json: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys for the tokens' texts and types. Ids that the tokenizer does not use get fillers."""
    ids = tokenizer.get_vocab()
    count = checkpoint.config["vocab_size"]
    if max(ids.values(), default=count) >= count:
        raise ModelError(f"the tokenizer of {checkpoint.name} does not fit its {count} tokens; get the model again")
    tokens = [f"[PAD{index}]" for index in range(count)]
    types = [TokenType.UNUSED] * count
    for token, index in ids.items():
        is_byte = tokenizer_json["model"].get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        tokens[index] = token
        types[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer_json["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return {"tokens": tokens, "token_type": list(map(int, types))}


def _special_ids(checkpoint: Checkpoint, tokenizer: Any, tokenizer_json: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys for the tokenizer's special tokens, which are the ones that a chat template refers to."""
    texts = dict(checkpoint.special_tokens())
    if tokenizer_json["model"].get("unk_token"):
        texts["unk_token"] = tokenizer_json["model"]["unk_token"]
    ids: dict[str, Any] = {}
    for name, key in SPECIAL_KEYS.items():
        text = texts.get(name)
        token = tokenizer.token_to_id(text) if isinstance(text, str) else None
        if token is not None:
            ids[key] = token
    # Encode a text to see what is added around it. An added token belongs to no sequence.
    framed = tokenizer.encode("a")
    for end, index in (("bos", 0), ("eos", -1)):
        is_added = bool(framed.ids) and framed.sequence_ids[index] is None
        ids[f"add_{end}_token"] = is_added
        if is_added:
            ids[f"{end}_token_id"] = framed.ids[index]
    if checkpoint.config["model_type"] == "bert":
        ids["token_type_count"] = bert.token_types(checkpoint)
        if ids["add_eos_token"]:
            ids["seperator_token_id"] = ids["eos_token_id"]
    return ids


def _end_keys(model: str, vocabulary: Mapping[str, Any], ends: list[int]) -> dict[str, int]:
    """Return keys for the end tokens at which llama.cpp would not stop otherwise, as far as there are free keys."""
    end_keys = {}
    if ends and "eos_token_id" not in vocabulary:
        end_keys["eos_token_id"] = ends[0]
    known = end_tokens_of({**vocabulary, **end_keys})
    unknown = [token for token in dict.fromkeys(ends) if token not in known]
    free_keys = END_KEYS[1:]
    if len(unknown) > len(free_keys):
        warnings.warn(
            f"llama.cpp's keys cannot hold all the end tokens of {model}, so other tools will not stop at the tokens "
            f"{unknown[len(free_keys) :]}. graphsdk does stop at them",
            stacklevel=3,
        )
    return end_keys | dict(zip(free_keys, unknown, strict=False))


def _model_keys(
    checkpoint: Checkpoint, tokenizer: Any, tokenizer_json: Mapping[str, Any], vocabulary: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the keys that depend on the kind of vocabulary: WordPiece, Unigram, byte-level BPE or SentencePiece."""
    model = tokenizer_json["model"]
    tokens = vocabulary["tokens"]
    if model["type"] == "WordPiece":
        return {"model": WORDPIECE, "tokens": list(map(_mark_word_start, tokens, vocabulary["token_type"]))}
    if model["type"] == "Unigram":
        return _unigram_keys(tokenizer_json, len(tokens))
    if model["type"] != "BPE":
        raise ModelError(f"{checkpoint.name} has a tokenizer of the kind {model['type']}, which GGUF cannot hold")
    if not model.get("byte_fallback"):
        return {"model": BYTE_LEVEL, "merges": list(map(" ".join, model["merges"]))}
    # SentencePiece has scores in place of merges. The earlier the merge that makes a token, the higher its score.
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(model["merges"]):
        ranks.setdefault(left + right, rank)
    sentencepiece = {
        "model": SENTENCEPIECE,
        "scores": [-float(ranks.get(token, len(model["merges"]))) for token in tokens],
        "add_space_prefix": "".join(tokenizer.encode("a", add_special_tokens=False).tokens).startswith(SPACE),
    }
    for step in _steps(tokenizer_json["pre_tokenizer"]):
        if step["type"] == "Metaspace":
            sentencepiece["metaspace.prepend_scheme"] = step["prepend_scheme"]
    return sentencepiece


def _mark_word_start(token: str, token_type: int) -> str:
    """Convert a WordPiece token to llama.cpp's spelling, which marks the pieces that start a word."""
    if is_bracketed(token) or token_type == TokenType.CONTROL:
        return token
    return token.removeprefix("##") if token.startswith("##") else SPACE + token


def _unigram_keys(tokenizer_json: Mapping[str, Any], count: int) -> dict[str, Any]:
    scores = [float(score) for _, score in tokenizer_json["model"]["vocab"]]
    unigram = {
        "model": UNIGRAM,
        "scores": scores + [-1e4] * (count - len(scores)),
        "unknown_token_id": tokenizer_json["model"]["unk_id"],
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
    }
    for step in _steps(tokenizer_json["normalizer"]):
        if step.get("precompiled_charsmap"):
            unigram["precompiled_charsmap"] = base64.b64decode(step["precompiled_charsmap"])
    return unigram


def _normalizer_keys(tokenizer_json: Mapping[str, Any]) -> dict[str, bool]:
    flags = {}
    if (
        tokenizer_json["model"]["type"] == "WordPiece"
    ):  # Without these keys, llama.cpp assumes that WordPiece is uncased.
        flags = {"lowercase": False, "strip_accents": False}
    for step in _steps(tokenizer_json["normalizer"]):
        if step["type"] == "BertNormalizer":
            flags["lowercase"] = step["lowercase"]
            flags["strip_accents"] = step["lowercase"] if step["strip_accents"] is None else step["strip_accents"]
        elif step["type"] == "Lowercase":
            flags["lowercase"] = True
        elif step["type"] == "StripAccents":
            flags["strip_accents"] = True
        elif step["type"] == "NFC":
            flags["nfc"] = True
    return {f"normalizer.{name}": value for name, value in flags.items()}


def _steps(stage: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    """Return the steps of a normalizer or a pre-tokenizer in tokenizer.json, with sequences flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    members = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for member in members for step in _steps(member)]
