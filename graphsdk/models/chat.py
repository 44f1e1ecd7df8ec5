"""Rendering a chat template, with the names, filters and tags that transformers gives it."""

import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from graphsdk.support.optional import optional_module


def render_chat(template: str, text: str, special_tokens: Mapping[str, Any]) -> str:
    """Render a conversation of one message from the user, up to the start of the answer.

    The template comes with the model and is not trusted, so it runs in a sandbox. It can raise any exception.
    """
    environment = optional_module("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _generation_tag()]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    rendered = environment.from_string(template).render(
        special_tokens,
        messages=[{"role": "user", "content": text}],
        tools=None,
        documents=None,
        add_generation_prompt=True,
    )
    return str(rendered)


def _generation_tag() -> type:
    """Return the Jinja extension for {% generation %}. The tag matters only in training, so it renders its body."""
    jinja_extension: Any = optional_module("jinja2.ext").Extension

    class GenerationTag(jinja_extension):  # type: ignore[misc]
        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            parser.stream.skip()
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return optional_module("jinja2.nodes").Scope(body)

    return GenerationTag


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Write plain JSON. Jinja's own filter is meant for HTML: it escapes < and ', and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _strftime_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)
