"""Between text and tokens."""

import datetime
from collections.abc import Sequence
from typing import NoReturn

from graphsdk.errors import ModelError
from graphsdk.models.checkpoint import Checkpoint
from graphsdk.optional import optional_module


def check_unicode(text: str, what: str) -> None:
    if text != text.encode(errors="replace").decode():
        raise ModelError(f"{what} is not valid UTF-8; check the terminal's encoding")


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = checkpoint.tokenizer()

    def encode(self, text: str, chat: bool) -> list[int]:
        if not text:
            raise ModelError("the prompt is empty; give some text to continue")
        check_unicode(text, "the prompt")
        return list(self._tokenizer.encode(self._as_chat(text) if chat else text, add_special_tokens=not chat).ids)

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

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        # The template comes with the model, so it gets no more than a sandbox.
        sandbox = optional_module("jinja2.sandbox").ImmutableSandboxedEnvironment
        environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        names = self._checkpoint.special_tokens()
        names |= {"raise_exception": refuse, "strftime_now": lambda pattern: datetime.datetime.now().strftime(pattern)}
        try:
            messages = [{"role": "user", "content": text}]
            return str(environment.from_string(template).render(names, messages=messages, add_generation_prompt=True))
        except Exception as error:  # A template can raise anything.
            raise ModelError(f"the chat template of {self._checkpoint.name} failed: {error!r}") from None
