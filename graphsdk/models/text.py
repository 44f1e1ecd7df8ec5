"""Between text and tokens."""

import datetime
from collections.abc import Sequence
from typing import NoReturn

from graphsdk.errors import ConfigError, ModelError
from graphsdk.files import read_bytes
from graphsdk.models.checkpoint import Checkpoint, optional_module

_MAX_TOKENIZER_BYTES = 256 << 20


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        path, tokenizers = checkpoint.folder / "tokenizer.json", optional_module("tokenizers")
        if not tokenizers.__version__.startswith("0."):
            raise ConfigError(f"tokenizers {tokenizers.__version__} is not supported; pip install 'tokenizers<1'")
        data = read_bytes(path, "tokenizer", _MAX_TOKENIZER_BYTES)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        except Exception as error:  # tokenizers raises plain Exception
            raise ModelError(f"{path} is not a tokenizer: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @property
    def end_tokens(self) -> list[int]:
        checkpoint = self._checkpoint
        ends = checkpoint.optional_json("generation_config.json").get(
            "eos_token_id", checkpoint.config.get("eos_token_id")
        )
        return [token for token in (ends if isinstance(ends, list) else [ends]) if isinstance(token, int)]

    def encode(self, text: str, chat: bool) -> list[int]:
        if not text:
            raise ModelError("the prompt is empty; give some text to continue")
        if text != text.encode(errors="replace").decode():
            raise ModelError("the prompt is not valid UTF-8; check the terminal's encoding")
        return list(self._tokenizer.encode(self._as_chat(text) if chat else text, add_special_tokens=not chat).ids)

    def continuation(self, prompt: Sequence[int], new: Sequence[int]) -> str:
        """The text of `new`. Some tokenizers drop a leading space, so it is decoded behind the prompt's end."""
        context = list(prompt[-4:])
        before, both = self._tokenizer.decode(context), self._tokenizer.decode([*context, *new])
        return str(both[len(before) :] if both.startswith(before) else self._tokenizer.decode(list(new)))

    def _as_chat(self, text: str) -> str:
        settings, file = (
            self._checkpoint.optional_json("tokenizer_config.json"),
            self._checkpoint.folder / "chat_template.jinja",
        )
        template = (
            read_bytes(file, "chat template", 1 << 20).decode(errors="replace")
            if file.exists()
            else settings.get("chat_template")
        )
        if not template:
            raise ModelError(
                f"{self._checkpoint.name} has no chat template; leave --chat out, or use an instruction-tuned model"
            )

        def refuse(message: str) -> NoReturn:
            raise ValueError(message)

        # The template comes with the model, so it gets no more than a sandbox.
        sandbox = optional_module("jinja2.sandbox").ImmutableSandboxedEnvironment
        environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        names = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token")
        }
        names |= {"raise_exception": refuse, "strftime_now": lambda pattern: datetime.datetime.now().strftime(pattern)}
        try:
            if isinstance(template, list):
                template = {entry["name"]: entry["template"] for entry in template}["default"]
            messages = [{"role": "user", "content": text}]
            return str(environment.from_string(template).render(names, messages=messages, add_generation_prompt=True))
        except Exception as error:  # A template can raise anything.
            raise ModelError(f"the chat template of {self._checkpoint.name} failed: {error!r}") from None
