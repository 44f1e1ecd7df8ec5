"""Turning text into tokens, and tokens into text."""

from collections.abc import Sequence
from typing import Any

from graphsdk.errors import ConfigError, ModelError
from graphsdk.models.chat import render_chat
from graphsdk.models.checkpoint import Checkpoint, tokenizers_module
from graphsdk.support.text import is_unicode


def check_unicode(text: str, what: str) -> None:
    """Refuse a text that UTF-8 cannot hold. `what` names the text in the error."""
    if not is_unicode(text):
        raise ModelError(f"{what} is not valid UTF-8; check the terminal's encoding")


def _encode(checkpoint: Checkpoint, tokenizer: Any, text: str, *, add_special_tokens: bool = True) -> Any:
    """Return the tokenizer's Encoding of a text, after checking that the model has all its tokens."""
    try:
        encoding = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelError(f"the tokenizer of {checkpoint.name} cannot take {text!r:.60}: {error}") from None
    vocabulary_size = checkpoint.setting("vocab_size", int, None)
    highest = max(encoding.ids, default=0)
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
        """Return the tokens of a prompt. With `chat`, it is first wrapped in the model's chat template."""
        if not text:
            raise ModelError("the prompt is empty; give some text to continue")
        check_unicode(text, "the prompt")
        # A chat template writes the special tokens itself.
        whole = self._as_chat(text) if chat else text
        return list(_encode(self._checkpoint, self._tokenizer, whole, add_special_tokens=not chat).ids)

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """Return the text of the new tokens that follow a prompt."""
        # Some tokenizers drop a leading space, so the new tokens are decoded together with the prompt's last few.
        context = list(prompt[-4:])
        context_text: str = self._tokenizer.decode(context)
        joined_text: str = self._tokenizer.decode([*context, *new])
        if joined_text.startswith(context_text):
            return joined_text[len(context_text) :]
        return str(self._tokenizer.decode(list(new)))

    def _as_chat(self, text: str) -> str:
        template = self._checkpoint.chat_template()
        if not template:
            raise ModelError(
                f"{self._checkpoint.name} has no chat template; leave out --chat (chat=True in Python), or use an "
                "instruction-tuned model"
            )
        special_tokens = self._checkpoint.special_tokens()
        try:
            return render_chat(template, text, special_tokens)
        except ConfigError:  # jinja2 is not installed.
            raise
        except Exception as error:
            raise ModelError(f"the chat template of {self._checkpoint.name} failed: {error!r}") from None


class SentenceTokenizer:
    """An encoder's tokenizer. It applies the prompt, lower-casing and length limit that the model's files set."""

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
        """Return the tokens of the model's prompt and the text, and whether they were cut to the limit."""
        encoding = _encode(self._checkpoint, self._tokenizer, self._prompt + text)
        return encoding.ids, bool(encoding.overflowing)

    def prompt_length(self) -> int:
        """Return the number of tokens that come before a text's own, including a special token at the start."""
        is_special = _encode(self._checkpoint, self._tokenizer, self._prompt).special_tokens_mask
        has_end_token = bool(is_special and is_special[-1])
        return len(is_special) - 1 if has_end_token else len(is_special)
