"""Python statements whose names and numbers are still open, so that they can be compared, joined and renamed.

A statement is a template with a HOLE for each of its atoms. Users' text is only ever in an atom, never in a template.
"""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from graphsdk.errors import SourceLocation

HOLE = "\0"
INDENT = "    "

Phase = Literal["forward", "backward", "update"]


@dataclasses.dataclass(eq=False)
class Local:
    """A local variable.

    Attributes:
        hint: What to call it, if that name is free.
        given_name: The name that the user gave its node, if any.
        length: For a list of records that a loop fills, the number of those.
    """

    hint: str
    given_name: str | None = None
    length: int | None = None


@dataclasses.dataclass(frozen=True)
class RecordField:
    """A value that one iteration of a loop kept: `records[index].field`."""

    records: Local
    index: int
    field: str


@dataclasses.dataclass(frozen=True)
class Stored:
    """A constant or a variable, by its name in the weight file."""

    name: str

    @property
    def pattern(self) -> str:
        """The name without its numbers, which the same weight of all layers has in common."""
        return re.sub("[0-9]+", "0", self.name)


@dataclasses.dataclass(frozen=True)
class Member:
    """An attribute of the module, with the expression that `__init__` sets it to."""

    hint: str
    expression: str


@dataclasses.dataclass(frozen=True)
class LayerList:
    """An attribute that holds one submodule for each index. `body` is the source of their class, below its name."""

    body: str
    phase: Phase
    indices: range


@dataclasses.dataclass(frozen=True)
class Number:
    """A number without a sign. Layers and ranks that differ only in numbers share their code."""

    text: str


@dataclasses.dataclass(frozen=True)
class Verbatim:
    """Finished source text, such as a string literal or a comment."""

    text: str


Atom = Local | RecordField | Stored | Member | LayerList | Number | Verbatim


class Fragment(NamedTuple):
    """A piece of source: a template, and an atom for each of its holes."""

    template: str
    atoms: tuple[Atom, ...] = ()

    @property
    def locals(self) -> list[Local]:
        """The local variables that it mentions, once for each mention."""
        holders = (atom.records if isinstance(atom, RecordField) else atom for atom in self.atoms)
        return [atom for atom in holders if isinstance(atom, Local)]


def joined(parts: Iterable[Fragment | Atom | str], separator: str = "") -> Fragment:
    """Return the parts as one fragment. A plain string is a piece of the template."""
    templates = []
    atoms: list[Atom] = []
    for part in parts:
        if isinstance(part, str):
            templates.append(part)
        elif isinstance(part, Fragment):
            templates.append(part.template)
            atoms += part.atoms
        else:
            templates.append(HOLE)
            atoms.append(part)
    return Fragment(separator.join(templates), tuple(atoms))


def indented(fragment: Fragment) -> Fragment:
    return fragment._replace(template=INDENT + fragment.template.replace("\n", "\n" + INDENT))


@dataclasses.dataclass(frozen=True)
class Statement:
    """An assignment, a call, or a whole `if` or `for`.

    Attributes:
        code: The right side of an assignment, or else all of the statement.
        targets: The variables that it sets.
        has_effect: Whether it must stay, and keep its place, even if nothing reads its targets.
        is_block: Whether it has several lines. The assignments to its targets are then part of `code`.
        unread: The targets of a block that it does not read itself.
        source: The user's line that it comes from.
        phase: The part of a training step that it belongs to.
    """

    code: Fragment
    targets: tuple[Local, ...] = ()
    has_effect: bool = False
    is_block: bool = False
    unread: frozenset[Local] = frozenset()
    source: SourceLocation | None = None
    phase: Phase = "forward"

    @property
    def reads(self) -> list[Local]:
        return [local for local in self.code.locals if local not in self.unread]

    @property
    def whole(self) -> Fragment:
        """The statement with its targets."""
        if self.is_block or not self.targets:
            return self.code
        return joined([joined(self.targets, ", "), " = ", self.code])


def last_reads(statements: Sequence[Statement]) -> dict[Local, int]:
    """Return the position of the last statement that reads each variable."""
    return {local: position for position, statement in enumerate(statements) for local in statement.reads}


_OPENS_AN_EXPRESSION = re.compile(r"(^|[(\[:]|, |[^<>=!]= ?|return |if )$")
_ENDS_AN_EXPRESSION = re.compile(r"$|[)\],:]")
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "//": 2, "%": 2, "@": 2}
_ATOMIC = 3
_UNKNOWN = 0


def _precedence(expression: str) -> int:
    """Return how tightly an expression holds together. Every operator in it stands between spaces."""
    outside_brackets = ""
    depth = 0
    for character in expression:
        depth += character in "(["
        outside_brackets += "_" if depth else character
        depth -= character in ")]"
    return min((_PRECEDENCE.get(word, _UNKNOWN) for word in outside_brackets.split(" ")[1::2]), default=_ATOMIC)


def needs_parentheses(before: str, expression: str, after: str) -> bool:
    """Whether an expression could be read differently between these two texts."""
    is_open_before = _OPENS_AN_EXPRESSION.search(before[-8:]) is not None
    is_open_after = _ENDS_AN_EXPRESSION.match(after) is not None
    own = _precedence(expression)
    if own == _ATOMIC:
        return expression.startswith(("-", "~")) and (after.startswith((".", "[")) or before.endswith("-"))
    # An operator that is not in the table counts as binding tighter than any expression.
    left = _PRECEDENCE.get(before[-4:-1].rpartition(" ")[2], _ATOMIC) if before.endswith(" ") else _ATOMIC
    right = _PRECEDENCE.get(after[1:4].partition(" ")[0], _ATOMIC) if after.startswith(" ") else _ATOMIC
    return not ((is_open_before or left < own) and (is_open_after or right <= own))


def placed(before: str, expression: str, after: str) -> str:
    """Return the three texts in a row, with the expression in parentheses if it needs them."""
    is_enclosed = needs_parentheses(before, expression, after)
    return f"{before}({expression}){after}" if is_enclosed else before + expression + after
