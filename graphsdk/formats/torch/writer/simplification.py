"""Dropping the statements that nothing needs, and joining those of one line of the user's."""

import collections
import dataclasses
from collections.abc import Collection, Sequence

from graphsdk.formats.torch.writer.statements import HOLE, Fragment, Local, Number, Statement, Stored, joined, placed

# The widths at which atoms are counted. Their true widths would make layers and ranks differ in their statements.
_ATOM_WIDTHS = {Number: 2, Stored: 24}
_OTHER_ATOM_WIDTH = 8
_WIDEST_JOINED_EXPRESSION = 96


def simplified(statements: Sequence[Statement], results: Collection[Local] = ()) -> list[Statement]:
    """Return fewer statements with the same effects, which still set the results."""
    return _inlined(_without_unused(statements, results), results)


def _without_unused(statements: Sequence[Statement], results: Collection[Local]) -> list[Statement]:
    needed = set(results)
    kept = []
    for statement in reversed(statements):
        if statement.has_effect or not needed.isdisjoint(statement.targets):
            needed.update(statement.reads)
            kept.append(statement)
    return kept[::-1]


def _inlined(statements: Sequence[Statement], results: Collection[Local]) -> list[Statement]:
    """Write an expression into the next statement, if that is its only reader. The order of effects cannot change."""
    read_counts = collections.Counter(local for statement in statements for local in statement.reads)
    done: list[Statement] = []
    for statement in statements:
        while done and _can_inline(done[-1], statement):
            (target,) = done[-1].targets
            if read_counts[target] != 1 or target in results:
                break
            code = _substituted(statement.code, target, done[-1].code)
            if _width(code) > _WIDEST_JOINED_EXPRESSION:
                break
            statement = dataclasses.replace(statement, code=code)
            done.pop()
        done.append(statement)
    return done


def _can_inline(first: Statement, second: Statement) -> bool:
    if first.has_effect or first.is_block or second.is_block or len(first.targets) != 1:
        return False
    (target,) = first.targets
    if first.source != second.source or target.given_name is not None or target not in second.code.atoms:
        return False
    # A line in a loop runs again with the next layer's weights, and the layers must stay apart.
    return _weight_patterns(first).isdisjoint(_weight_patterns(second))


def _weight_patterns(statement: Statement) -> set[str]:
    return {atom.pattern for atom in statement.code.atoms if isinstance(atom, Stored)}


def with_direct_return(statements: Sequence[Statement]) -> list[Statement]:
    """Return the statements of a function, with a last `y = f(x)` and `return y` joined."""
    if len(statements) >= 2:
        *earlier, last, ending = statements
        if not last.is_block and len(last.targets) == 1 and ending.code == Fragment(f"return {HOLE}", last.targets):
            return [*earlier, dataclasses.replace(last, code=joined(["return ", last.code]), targets=())]
    return list(statements)


def _substituted(code: Fragment, variable: Local, expression: Fragment) -> Fragment:
    position = code.atoms.index(variable)
    pieces = code.template.split(HOLE)
    template = placed(HOLE.join(pieces[: position + 1]), expression.template, HOLE.join(pieces[position + 1 :]))
    return Fragment(template, (*code.atoms[:position], *expression.atoms, *code.atoms[position + 1 :]))


def _width(code: Fragment) -> int:
    return len(code.template) + sum(_ATOM_WIDTHS.get(type(atom), _OTHER_ATOM_WIDTH) - 1 for atom in code.atoms)
