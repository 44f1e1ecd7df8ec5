"""Breaking the long lines of generated source at their brackets, much as a formatter would."""

from collections.abc import Iterator, Sequence

from graphsdk.formats.torch.writer.statements import INDENT
from graphsdk.formats.torch.writer.tokens import tokens_of

LINE_LENGTH = 120

_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")


def wrapped(text: str) -> str:
    """Return the text with no line above LINE_LENGTH, unless a single name or string is too long."""
    lines = []
    for line in text.split("\n"):
        code = line.lstrip(" ")
        if len(line) <= LINE_LENGTH:
            lines.append(line)
        else:
            lines += _broken(_with_formula_enclosed(_with_tuples_enclosed(tokens_of(code))), line.removesuffix(code))
    return "\n".join(line if len(line) <= LINE_LENGTH else f"{line}  # noqa: E501" for line in lines)


def _depths(tokens: Sequence[str]) -> list[int]:
    """Return how many brackets enclose each token. A line may start by closing one that an earlier line opened."""
    depths = []
    depth = 0
    for token in tokens:
        depth = max(depth - (token in _CLOSING), 0)
        depths.append(depth)
        depth += token in _OPENING
    return depths


def _outermost(tokens: Sequence[str], *wanted: str) -> list[int]:
    """Return the positions of these tokens outside all brackets."""
    return [position for position, depth in enumerate(_depths(tokens)) if depth == 0 and tokens[position] in wanted]


def _with_tuples_enclosed(tokens: list[str]) -> list[str]:
    """Put parentheses around the tuple of a `return` and a long tuple of targets, so that they can be broken."""
    if not _outermost(tokens, ","):
        return tokens
    if tokens[0] == "return":
        return [*tokens[:2], "(", *tokens[2:], ")"]
    start = 2 if tokens[0] == "for" else 0
    stop = _outermost(tokens, "=", "in")[0] - 1 if tokens[0] != "del" else 0
    if len("".join(tokens[:stop])) < LINE_LENGTH / 2:
        return tokens
    return [*tokens[:start], "(", *tokens[start:stop], ")", *tokens[stop:]]


def _operators(tokens: Sequence[str]) -> list[int]:
    """Return the positions of the outermost arithmetic operators that bind least."""
    for symbols in (("+", "-"), ("*", "/", "@")):
        found = [at for at in _outermost(tokens, *symbols) if at and tokens[at - 1] == " " and tokens[at + 1] in " /"]
        if found:
            return found
    return []


def _with_formula_enclosed(tokens: list[str]) -> list[str]:
    """Put parentheses around the right side of an assignment or a `return`, if it can be broken at its operators."""
    equals = _outermost(tokens, "=", "return")
    if not equals or not _operators(tokens):
        return tokens
    return [*tokens[: equals[0] + 2], "(", *tokens[equals[0] + 2 :], ")"]


def _broken(tokens: Sequence[str], indent: str) -> Iterator[str]:
    """Yield the lines for some tokens, with the contents of their longest pair of brackets on lines of their own."""
    line = indent + "".join(tokens)
    closings = _outermost(tokens, *_CLOSING)
    pairs = [
        (opening, next(closing for closing in closings if closing > opening))
        for opening in _outermost(tokens, *_OPENING)
        if closings and closings[-1] > opening + 1
    ]
    opening, closing = max(pairs, key=lambda pair: len("".join(tokens[pair[0] + 1 : pair[1]])), default=(0, 0))
    contents = list(tokens[opening + 1 : closing])
    if len(line) <= LINE_LENGTH or not contents:
        yield line
        return
    yield from _broken(tokens[: opening + 1], indent)
    commas = _outermost(contents, ",")
    if len(indent + INDENT + "".join(contents)) <= LINE_LENGTH:
        yield indent + INDENT + "".join(contents)
    elif not commas:
        operators = _operators(contents)
        for start, stop in zip([0, *operators], [*operators, len(contents) + 1], strict=True):
            yield from _broken(contents[start : stop - 1], indent + INDENT)
    else:
        for start, stop in zip([-2, *commas], [*commas, len(contents)], strict=True):
            if item := contents[start + 2 : stop]:  # A comma is followed by a space.
                yield from _broken([*item, ","], indent + INDENT)
    yield from _broken(tokens[closing:], indent)
