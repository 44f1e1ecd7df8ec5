"""The tokens at which llama.cpp stops generating. It knows some by a key, and others only by their text."""

from collections.abc import Mapping
from typing import Any

END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
END_TEXTS = frozenset(
    {
        "</s>",
        "<eos>",
        "<EOT>",
        "_<EOT>",
        "[EOS]",
        "[EOT]",
        "[e~[",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<turn|>",
        "<|call|>",
        "<|calls|>",
        "<|end|>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|eom_id|>",
        "<|eot|>",
        "<|eot_id|>",
        "<|flush|>",
        "<|ifm|im_end|>",
        "<|im_end|>",
        "<|return|>",
        "<|tool_response>",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek's, with full-width bars
    }
)
# The tokens with which code models end a file. The usual texts are looked for only if the key is missing.
_FILE_ENDS = {
    "fim_pad_token_id": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep_token_id": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep_token_id": ("<|file_sep|>",),
}
# A text is no end token if the vocabulary also has all the texts listed with it. Such models use it within an answer.
_EXCEPTIONS = [
    ("<|end|>", {"<|return|>", "<|call|>"}),
    ("<|end|>", {"<|calls|>", "<|flush|>"}),
    ("</s>", {"<|tool_response>"}),
]


def end_tokens_of(vocabulary: Mapping[str, Any]) -> list[int]:
    """Return the ids of the end tokens, for a vocabulary as `read_vocabulary` returns it."""
    ids = {text: index for index, text in enumerate(vocabulary.get("tokens", ()))}
    texts = {text for text in END_TEXTS if text in ids}
    texts -= {text for text, others in _EXCEPTIONS if others <= texts}
    for key, usual_texts in _FILE_ENDS.items():
        if key not in vocabulary:
            texts.update(text for text in usual_texts if text in ids)
    by_key = {vocabulary[key] for key in (*END_KEYS, *_FILE_ENDS) if key in vocabulary}
    return sorted(by_key | {ids[text] for text in texts})
