"""Between text and tokens."""

from collections.abc import Sequence
from typing import Any

from graphsdk.errors import ConfigError, ModelError
from graphsdk.models.chat import render_chat
from graphsdk.models.checkpoint import Checkpoint, tokenizers_module
from graphsdk.support.text import is_unicode


def check_unicode(text: str, what: str) -> None:
    if not is_unicode(text):
        raise ModelError(f"{what} is not valid UTF-8; check the terminal's encoding")


def _encode(checkpoint: Checkpoint, tokenizer: Any, text: str, *, add_special_tokens: bool = True) -> Any:
    """The tokenizer's Encoding of a text, whose tokens the model is sure to have."""
    try:
        encoding = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"the tokenizer of {checkpoint.name} cannot take {text!r:.60}: {error}") from None
    vocabulary_size, highest = checkpoint.setting("vocab_size", int, None), max(encoding.ids, default=0)
    if vocabulary_size is not None and highest >= vocabulary_size:
        raise ModelError(
            f"the tokenizer of {checkpoint.name} gives the token {tokenizer.id_to_token(highest)!r:.60}, number "
            f"{highest}, but the model has only {vocabulary_size} tokens; use the tokenizer that belongs to it"
        )
    return encoding


class Vocabulary:
    """A language model's tokenizer."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = checkpoint.tokenizer()

    def encode(self, text: str, chat: bool) -> list[int]:
        if not text:
            raise ModelError("the prompt is empty; give some text to continue")
        check_unicode(text, "the prompt")
        whole = self._as_chat(text) if chat else text
        return list(_encode(self._checkpoint, self._tokenizer, whole, add_special_tokens=not chat).ids)

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """The text of `new`. Some tokenizers drop a leading space, so it is decoded behind the prompt's end."""
        context = list(prompt[-4:])
        before, both = self._tokenizer.decode(context), self._tokenizer.decode([*context, *new])
        return str(both[len(before) :] if both.startswith(before) else self._tokenizer.decode(list(new)))

    def _as_chat(self, text: str) -> str:
        template = self._checkpoint.chat_template()
        if not template:
            raise ModelError(
                f"{self._checkpoint.name} has no chat template; leave --chat out, or use an instruction-tuned model"
            )
        special_tokens = self._checkpoint.special_tokens()
        try:
            return render_chat(template, text, special_tokens)
        except ConfigError:  # jinja2 is not installed.
            raise
        except Exception as error:
            raise ModelError(f"the chat template of {self._checkpoint.name} failed: {error!r}") from None


class SentenceTokenizer:
    """An encoder's tokenizer, with the prompt, the lower-casing and the limit of its sentence settings."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer = checkpoint.tokenizer()
        settings = checkpoint.sentence_settings()
        self._prompt = settings.prompt
        positions: int = checkpoint.setting("max_position_embeddings", int)
        self.max_length = min(settings.max_length or positions, positions)
        if self.max_length <= tokenizer.num_special_tokens_to_add(False):
            raise ModelError(
                f"{checkpoint.name} takes at most {self.max_length} tokens, which leaves no room beside its special "
                "tokens; raise its max_seq_length"
            )
        tokenizer.enable_truncation(self.max_length, direction="left" if settings.truncate_left else "right")
        if settings.lower_case:
            normalizers = tokenizers_module().normalizers
            own_steps = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own_steps])

    def encode(self, text: str) -> tuple[list[int], bool]:
        """The tokens of the prompt and the text, and whether they were cut."""
        encoding = _encode(self._checkpoint, self._tokenizer, self._prompt + text)
        return encoding.ids, bool(encoding.overflowing)

    def prompt_length(self) -> int:
        """The number of tokens before a text's own, with the special token at the start."""
        is_special = _encode(self._checkpoint, self._tokenizer, self._prompt).special_tokens_mask
        has_end_token = bool(is_special and is_special[-1])
        return len(is_special) - 1 if has_end_token else len(is_special)
