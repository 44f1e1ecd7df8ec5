"""Writing one file for all the ranks whose classes differ only in numbers."""

from collections.abc import Mapping, Sequence

from graphsdk.errors import name_ranks
from graphsdk.formats.torch.writer.names import RUNTIME_MODULES
from graphsdk.formats.torch.writer.tokens import is_number, tokens_of
from graphsdk.formats.torch.writer.wrapping import wrapped

RUNTIME_PACKAGE = "export_runtime"

_MOST_RANKS_INLINE = 4  # With more, a table of numbers stands at the top of the file.
_SETTINGS_IF_READ = {"self.rank = world.rank": "rank", "self.index = index": "index"}


def shared_sources(classes_by_rank: Sequence[Sequence[str]], *, is_for_any_world: bool) -> dict[str, list[int]]:
    """Return the text of each file, with the ranks that run it."""
    tokens = {classes: list(map(tokens_of, classes)) for classes in map(tuple, classes_by_rank)}
    structures = {
        classes: tuple("".join("0" if is_number(token) else token for token in one) for one in all_tokens)
        for classes, all_tokens in tokens.items()
    }
    alike: dict[tuple[str, ...], dict[int, list[list[str]]]] = {}
    for rank, classes in enumerate(map(tuple, classes_by_rank)):
        alike.setdefault(structures[classes], {})[rank] = tokens[classes]
    return {
        _file(by_rank, "every rank" if is_for_any_world else name_ranks(by_rank)): list(by_rank)
        for by_rank in alike.values()
    }


def _file(tokens_by_rank: Mapping[int, Sequence[Sequence[str]]], ranks_text: str) -> str:
    ranks = list(tokens_by_rank)
    tables: dict[str, str] = {}  # the name of each table at the top, by its text
    classes = []
    for versions in zip(*tokens_by_rank.values(), strict=True):
        text = "".join(_on_each_rank(column, ranks, tables) for column in zip(*versions, strict=True))
        classes.append(_without_unread_settings(text))

    header = [f'"""The model of {ranks_text}. `tensors` holds its weights by name, and `world` is a RankWorld."""']
    header += _imports("\n".join(classes))
    if tables:
        definitions = (f"{name} = {table}" for table, name in tables.items())
        header.append("\n".join(["# The numbers that differ from rank to rank.", *definitions]))
    return wrapped("\n\n\n".join(["\n\n".join(header), *classes])) + "\n"


def _on_each_rank(column: Sequence[str], ranks: Sequence[int], tables: dict[str, str]) -> str:
    """Return the text for a token, given what each rank has there."""
    if len(set(column)) == 1:
        return column[0]
    table = "{" + ", ".join(f"{rank}: {number}" for rank, number in zip(ranks, column, strict=True)) + "}"
    if len(ranks) > _MOST_RANKS_INLINE:
        table = tables.setdefault(table, f"BY_RANK_{len(tables) + 1}")
    return f"{table}[self.rank]"


def _without_unread_settings(text: str) -> str:
    lines = text.split("\n")
    code = _code_of(text)
    unread = {setting for setting, name in _SETTINGS_IF_READ.items() if _count(code, ["self", ".", name]) == 1}
    return "\n".join(line for line in lines if line.strip() not in unread)


def _code_of(text: str) -> list[str]:
    return [token for token in tokens_of(text) if not token.isspace()]


def _count(tokens: Sequence[str], wanted: list[str]) -> int:
    starts = (position for position, token in enumerate(tokens) if token == wanted[0])
    return sum(tokens[start : start + len(wanted)] == wanted for start in starts)


def _imports(text: str) -> list[str]:
    """Return the blocks of imports that the classes need."""
    code = _code_of(text)
    triples = zip(code, code[1:], code[2:], strict=False)
    used = {name for before, name, after in triples if before != "." and after in ".("}

    def if_used(lines: Mapping[str, str]) -> list[str]:
        return [line for name, line in lines.items() if name in used]

    standard = if_used({"math": "import math", "SimpleNamespace": "from types import SimpleNamespace"})
    of_torch = [*if_used({"torch": "import torch", "F": "import torch.nn.functional as F"}), "from torch import nn"]
    modules = ", ".join(name for name in RUNTIME_MODULES if name in used)
    of_runtime = [f"from {RUNTIME_PACKAGE} import {modules}"] if modules else []
    of_runtime += if_used({"require": f"from {RUNTIME_PACKAGE}.errors import require"})
    return ["\n".join(block) for block in (standard, of_torch, of_runtime) if block]
