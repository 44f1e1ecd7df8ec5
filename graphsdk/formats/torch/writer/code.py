"""What rules write their Python with.

A rule builds an f-string. An operand or an atom stands in it as a marker, which `Code` later takes out again.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphsdk.errors import SourceLocation
from graphsdk.formats.torch.writer.names import identifier, string_literal
from graphsdk.formats.torch.writer.statements import (
    HOLE,
    Atom,
    Fragment,
    Local,
    Member,
    Number,
    Phase,
    Statement,
    Verbatim,
    needs_parentheses,
)
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.node import WORLD_GROUP

_MARKER = r"\x01(\d+)\x02"
_MARKER_OR_NUMBER = re.compile(rf"{_MARKER}|(?<![\w.])\d+(?:\.\d+)?(?:e-?\d+)?")
_INNERMOST_GROUP = re.compile("\x03([^\x03\x04]*)\x04")
_ROUNDS_BEYOND_FP32 = 3.4e38  # From here on, the shortest digits of an fp32 number may be more than fp32 holds.


def grouped(expression: str) -> str:
    """Return an expression that can be used inside another. It gets parentheses only where it needs them."""
    return f"\x03{expression}\x04"


def dtype_text(dtype: DataType) -> str:
    return f"torch.{dtype}"


def converted(expression: str, source: DataType, target: DataType) -> str:
    """Return the expression of a tensor in another dtype."""
    if source is target:
        return expression
    method = {dtypes.FP32: "float()", dtypes.INT64: "long()", dtypes.INT32: "int()"}.get(target)
    return f"{grouped(expression)}.{method or f'to({dtype_text(target)})'}"


def number_text(value: Any, dtype: DataType | None = None) -> str:
    """Return a bool, an int or a float as Python, with the fewest digits that mean the same in the dtype."""
    if dtype in dtypes.FLOATS:
        is_short = dtype is dtypes.FP32 and abs(value) < _ROUNDS_BEYOND_FP32
        value = float(str(np.float32(value))) if is_short else float(value)
    if isinstance(value, float) and math.isnan(value):
        return "math.nan"
    text = repr(value).replace("inf", "math.inf").replace("e+", "e")
    return grouped(text) if text.startswith("-") else text


def tuple_text(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def call(function: str, *arguments: object, **keywords: object) -> str:
    """Return a call. Keywords that are None are left out."""
    named = [f"{name}={value}" for name, value in keywords.items() if value is not None]
    return f"{function}({', '.join([*map(str, arguments), *named])})"


class Code:
    """Collects the statements of a function.

    Attributes:
        statements: Those of the block that is being written.
        preamble: Those at the top of the function, which depend only on the inputs' sizes.
        may_hoist: Whether such statements go there, each once. The layers that follow are then all alike.
        source: The user's line that new statements come from.
        phase: The part of a training step that they belong to.
        device: The device that the module computes on.
    """

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.preamble: list[Statement] = []
        self.may_hoist = False
        self.source: SourceLocation | None = None
        self.phase: Phase = "forward"
        self.device = ""
        self._atoms: list[Atom] = []
        self._hoisted: set[Atom] = set()
        self._shared: dict[Fragment, list[str]] = {}

    def marker(self, atom: Atom) -> str:
        self._atoms.append(atom)
        return f"\x01{len(self._atoms) - 1}\x02"

    def atom_of(self, expression: str) -> Atom | None:
        """Return the atom that an expression consists of, or None if it is more than a marker."""
        match = re.fullmatch(_MARKER, expression)
        return self._atoms[int(match[1])] if match else None

    def string(self, text: str) -> str:
        """Return a string literal."""
        return self.marker(Verbatim(string_literal(text)))

    def group(self, name: str) -> str:
        """Return the RankGroup of this name."""
        hint = "all_ranks" if name == WORLD_GROUP else identifier(name, "group")
        return self.marker(Member(hint, f"world.group({string_literal(name)})"))

    def full(self, shape: str, value: str, dtype: DataType) -> str:
        """Return a new tensor that is full of a Python number."""
        return call("torch.full", shape, value, dtype=dtype_text(dtype), device=self.device)

    def let(self, hint: str, expression: object, *, has_effect: bool = False) -> str:
        """Assign an expression to a new variable, and return that."""
        (variable,) = self.assign([Local(hint)], str(expression), has_effect=has_effect)
        return variable

    def let_each(self, hints: Sequence[str], expression: str) -> list[str]:
        """Assign the elements of a tuple to new variables, and return those."""
        return self.assign(list(map(Local, hints)), expression)

    def let_once(self, hint: str, expression: str) -> str:
        """Return a variable that holds the expression, which all callers share. Not for use in a branch."""
        code = self.fragment(expression)
        if code not in self._shared:
            self._shared[code] = [self.let(hint, expression)]
        return self._shared[code][0]

    def assign(self, targets: Sequence[Local], expression: str, *, has_effect: bool = False) -> list[str]:
        """Assign an expression to these variables, and return them, or others that already hold its value."""
        code = self.fragment(expression)
        statement = Statement(code, tuple(targets), has_effect, source=self.source, phase=self.phase)
        variables = list(map(self.marker, targets))
        if self.may_hoist and all(isinstance(atom, Number | Verbatim) or atom in self._hoisted for atom in code.atoms):
            if code in self._shared:
                return self._shared[code]
            self._shared[code] = variables
            self._hoisted.update(targets)
            self.preamble.append(statement)
        else:
            self.statements.append(statement)
        return variables

    def end_of_inputs(self) -> None:
        """Make the statements so far, which read the inputs' sizes and device, the start of the preamble."""
        self.preamble, self.statements = self.statements, []
        self._hoisted.update(target for statement in self.preamble for target in statement.targets)

    def do(self, expression: str) -> None:
        """Add a statement that has an effect and no result."""
        self.assign([], expression, has_effect=True)

    def require(self, condition: str, message: str) -> None:
        """Make the run fail with a message unless the condition holds."""
        self.do(f"require({condition}, {self.string(message)})")

    def fragment(self, expression: str) -> Fragment:
        """Take the markers and the numbers out of an expression."""
        while group := _INNERMOST_GROUP.search(expression):
            before, after = expression[: group.start()], expression[group.end() :]
            # Directly inside another group, the expression is delimited as if by parentheses.
            is_enclosed = needs_parentheses(before.replace("\x03", "("), group[1], after.replace("\x04", ")"))
            expression = before + (f"({group[1]})" if is_enclosed else group[1]) + after
        matches = _MARKER_OR_NUMBER.finditer(expression)
        atoms = tuple(self._atoms[int(match[1])] if match[1] else Number(match[0]) for match in matches)
        return Fragment(_MARKER_OR_NUMBER.sub(HOLE, expression), atoms)
