"""The pre-tokenizers that split a text into words for byte-level BPE, under their names in tokenizer.ggml.pre."""

from typing import NamedTuple


class Splitter(NamedTuple):
    """One way to split a text into words, and the tokenizer settings that llama.cpp ties to it."""

    pattern: str | None = None  # the regular expression of a word; None stands for GPT-2's
    isolates_digits: bool = False  # whether each digit is a word of its own
    ignores_merges: bool = False  # whether a word that is in the vocabulary is taken whole
    adds_bos: bool = False  # the default of the key add_bos_token
    uses_nfc: bool = False  # the default of the key normalizer.nfc


_LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_THREE_DIGITS = "|".join([_LETTERS, r"\p{N}{1,3}", _PUNCTUATION, _SPACES])
_ONE_DIGIT = "|".join([_LETTERS, r"\p{N}", _PUNCTUATION, _SPACES])

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = "|".join(
    [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES]
)

# llama.cpp has many names for each splitter. `quantize` writes the first one.
_NAMES = {
    Splitter(): (
        "gpt-2 phi-2 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe gigachat a.x-4.0 "
        "mellum modern-bert exaone4 mpt olmo jais trillion granite-docling"
    ),
    Splitter(isolates_digits=True): "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
    Splitter(_THREE_DIGITS, ignores_merges=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano"
    ),
    Splitter(_THREE_DIGITS): "dbrx smaug-bpe chatglm-bpe",
    # Qwen's own tokenizer composes accents first, though llama.cpp does not.
    Splitter(_ONE_DIGIT, uses_nfc=True): "qwen2 deepseek-r1-qwen",
    Splitter(_ONE_DIGIT): "stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2",
    Splitter(_BY_CASE, ignores_merges=True, adds_bos=True): "tekken pixtral",
}
SPLITTERS = {name: splitter for splitter, names in _NAMES.items() for name in names.split()}
MAIN_NAMES = [names.split()[0] for names in _NAMES.values()]
