"""Between a Hugging Face tokenizer and llama.cpp's vocabulary keys."""

import base64
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

from graphsdk.errors import ModelError
from graphsdk.models import bert
from graphsdk.models.checkpoint import Checkpoint, parse_tokenizer, tokenizers_module

PREFIX = "tokenizer.ggml."
WHOLE_TOKENIZER = "tokenizer.huggingface.json"
CHAT_TEMPLATE = "tokenizer.chat_template"
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
SPECIAL_KEYS = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "sep": "seperator",
    "pad": "padding",
    "mask": "mask",
}  # sic
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# How byte-level BPE cuts a text into words, under llama.cpp's names. Those with no pattern have GPT-2's.
_SPLITS = {"gpt-2": None, "smollm": None, "llama-bpe": _WORDS % r"\p{N}{1,3}", "qwen2": _WORDS % r"\p{N}"}
_PROBE = "Hello, World! It's 1234567 o'CLOCK\n\n"
_PROBE += "  na\xefve cafe\u0301 \u4f60\u597d \U0001f999\t(x_1+=2.50)\r\n unsplittable  "


def tokenizer_of(name: str, fields: Mapping[str, Any]) -> Any:
    if isinstance(whole := fields.get(WHOLE_TOKENIZER), str):
        return parse_tokenizer(whole.encode(), f"{WHOLE_TOKENIZER} in {name}")
    keys = {key.removeprefix(PREFIX): value for key, value in fields.items() if key.startswith(PREFIX)}
    kind = keys.get("model"), keys.get("pre") if keys.get("model") == "gpt2" else None
    if kind not in [("bert", None), ("llama", None), *(("gpt2", split) for split in _SPLITS)]:
        raise ModelError(
            f"{name} has a vocabulary of the kind {'/'.join(str(part) for part in kind if part) or 'none'}, which "
            "graphsdk cannot rebuild; make the file from the original model, with graphsdk quantize"
        )
    library = tokenizers_module()
    try:
        return _rebuilt(library, keys)
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"the vocabulary in {name} is damaged: {error!r:.200}") from None


def _rebuilt(library: Any, keys: Mapping[str, Any]) -> Any:
    tokens, kinds, is_bert = keys["tokens"], keys.get("token_type", ()), keys["model"] == "bert"
    if is_bert:
        tokens = [t if _is_bracketed(t) else t[1:] if t.startswith(_SPACE) else f"##{t}" for t in tokens]
    numbers = {token: at for at, token in enumerate(tokens)}
    steps, splitters = library.normalizers, library.pre_tokenizers
    if is_bert:
        tokenizer = library.Tokenizer(library.models.WordPiece(numbers, unk_token=tokens[keys["unknown_token_id"]]))
        tokenizer.normalizer, tokenizer.pre_tokenizer = steps.BertNormalizer(), splitters.BertPreTokenizer()
        tokenizer.decoder = library.decoders.WordPiece()
    elif keys["model"] == "llama":
        merges = _merges_by_score(numbers, keys["scores"])
        tokenizer = library.Tokenizer(library.models.BPE(numbers, merges, byte_fallback=True, fuse_unk=True))
        has_prefix, decoders = keys.get("add_space_prefix", True), library.decoders
        tokenizer.normalizer = steps.Sequence([steps.Prepend(_SPACE)] * has_prefix + [steps.Replace(" ", _SPACE)])
        undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(undo + [decoders.Strip(" ", 1)] * has_prefix)
    else:
        merges, pattern = [tuple(merge.split(" ")) for merge in keys.get("merges", ())], _SPLITS[keys["pre"]]
        tokenizer = library.Tokenizer(library.models.BPE(numbers, merges, ignore_merges=keys["pre"] == "llama-bpe"))
        first = [splitters.Split(library.Regex(pattern), "isolated")] if pattern else []
        first += [splitters.Digits(individual_digits=True)] * (keys["pre"] == "smollm")
        tokenizer.pre_tokenizer = splitters.Sequence([*first, splitters.ByteLevel(False, use_regex=not pattern)])
        tokenizer.decoder = library.decoders.ByteLevel()
        if keys["pre"] == "qwen2":
            tokenizer.normalizer = steps.NFC()
    for token, kind in zip(tokens, kinds, strict=False):
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED):
            tokenizer.add_tokens([library.AddedToken(token, special=kind != _USER_DEFINED, normalized=False)])
    ends = {}
    if is_bert or keys.get("add_bos_token", keys["model"] == "llama" or keys["pre"] == "llama-bpe"):
        ends["first"] = keys.get("bos_token_id", keys.get("cls_token_id"))
    if is_bert or keys.get("add_eos_token"):
        ends["last"] = keys["seperator_token_id" if is_bert else "eos_token_id"]
    template = " ".join(part for part in ("first", "$A", "last") if part == "$A" or part in ends)
    tokenizer.post_processor = library.processors.TemplateProcessing(template, special_tokens=list(ends.items()))
    return tokenizer


def _is_bracketed(token: str) -> bool:
    return token.startswith("[") and token.endswith("]")


def _merges_by_score(numbers: Mapping[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose result scores best."""
    pairs = ((token[:cut], token[cut:]) for token in numbers for cut in range(1, len(token)))
    return sorted(
        (pair for pair in pairs if all(part in numbers for part in pair)), key=lambda p: -scores[numbers[p[0] + p[1]]]
    )


def fields_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """llama.cpp's keys; and the whole tokenizer too, if those do not give it back."""
    tokenizer = checkpoint.tokenizer()
    whole = tokenizer.to_str()
    keys = _keys(checkpoint, tokenizer, json.loads(whole))
    extras = {CHAT_TEMPLATE: checkpoint.chat_template()}
    candidates = [keys | {"pre": split} for split in (_SPLITS if keys["model"] == "gpt2" else ["default"])]
    named = [{PREFIX + key: value for key, value in own.items()} | extras for own in candidates]
    probes = [_PROBE, *(f"a {token} b{token}c" for token in list(checkpoint.special_tokens().values())[:8] if token)]

    def behaviour(some: Any) -> list[Any]:
        encodings = list(map(some.encode, probes))
        return [(own.ids, own.word_ids if keys["model"] == "gpt2" else (), some.decode(own.ids)) for own in encodings]

    for fields in named if keys["model"] != "t5" else ():
        rebuilt = tokenizer_of(checkpoint.name, fields)
        if behaviour(rebuilt) == behaviour(tokenizer) and tokenizer.get_vocab().items() <= rebuilt.get_vocab().items():
            return fields
    if keys["model"] != "t5":
        warnings.warn(
            f"llama.cpp's keys cannot describe the tokenizer of {checkpoint.name} exactly, so other tools may cut some "
            "texts differently. The file holds the whole tokenizer too, which graphsdk uses",
            stacklevel=2,
        )
    return named[0] | {WHOLE_TOKENIZER: whole}


def _keys(checkpoint: Checkpoint, tokenizer: Any, parsed: Mapping[str, Any]) -> dict[str, Any]:
    model, numbers, count = parsed["model"], tokenizer.get_vocab(), checkpoint.config["vocab_size"]
    if max(numbers.values(), default=count) >= count:
        raise ModelError(f"the tokenizer of {checkpoint.name} does not fit its {count} tokens; get the model again")
    tokens, kinds = [f"[PAD{at}]" for at in range(count)], [_UNUSED] * count
    for token, at in numbers.items():
        is_byte = model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        tokens[at], kinds[at] = token, _BYTE if is_byte else _NORMAL
    for added in parsed["added_tokens"]:
        kinds[added["id"]] = _CONTROL if added["special"] else _USER_DEFINED
    keys: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    texts = checkpoint.special_tokens() | ({"unk_token": model["unk_token"]} if model.get("unk_token") else {})
    keys |= {
        f"{key}_token_id": numbers[text]
        for own, key in SPECIAL_KEYS.items()
        if (text := texts.get(f"{own}_token")) in numbers
    }
    keys |= dict(zip(END_KEYS, (end for end in checkpoint.end_tokens() if 0 <= end < count), strict=False))
    framed = tokenizer.encode("a")
    for end, at in (("bos", 0), ("eos", -1)):
        keys[f"add_{end}_token"] = bool(framed.ids and framed.sequence_ids[at] is None)
        keys |= {f"{end}_token_id": framed.ids[at]} if keys[f"add_{end}_token"] else {}
    if checkpoint.config["model_type"] == "bert":
        keys |= {
            "token_type_count": bert.token_types(checkpoint),
            "seperator_token_id": framed.ids[-1],
        }
    if model["type"] == "WordPiece":
        marked = [t if _is_bracketed(t) else t[2:] if t.startswith("##") else _SPACE + t for t in tokens]
        return keys | {"model": "bert", "tokens": marked}
    if model["type"] == "Unigram":
        scores = [float(score) for _, score in model["vocab"]]
        charsmap = re.search(r'"precompiled_charsmap": "([^"]+)"', json.dumps(parsed["normalizer"]))
        keys |= {
            "precompiled_charsmap": charsmap and base64.b64decode(charsmap[1]),
            "unknown_token_id": model["unk_id"],
        }
        keys |= {"add_space_prefix": True, "remove_extra_whitespaces": True}
        return keys | {"model": "t5", "scores": scores + [-1e4] * (count - len(scores))}
    if model["type"] != "BPE":
        raise ModelError(f"{checkpoint.name} has a tokenizer of the kind {model['type']}, which GGUF cannot hold")
    if not model.get("byte_fallback"):
        return keys | {"model": "gpt2", "merges": list(map(" ".join, model["merges"]))}
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
    return keys | {
        "model": "llama",
        "scores": scores,
        "add_space_prefix": tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith(_SPACE),
    }
