"""Cutting the generated source into tokens. It knows only the Python that the writer produces."""

import re

_TOKEN = re.compile(r"""\#[^\n]*|f?"(?:[^"\\]|\\.)*"|\d+(?:\.\d+)?(?:e-?\d+)?|[A-Za-z_]\w*|\s+|.""")


def tokens_of(text: str) -> list[str]:
    """Return the comments, strings, numbers, names, runs of white space and single other characters of a text."""
    return _TOKEN.findall(text)


def is_number(token: str) -> bool:
    return token[0].isdigit()
