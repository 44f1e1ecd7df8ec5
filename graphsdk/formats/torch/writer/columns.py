"""Writing what differs from layer to layer, such as a weight's name, in terms of the layer's index."""

import itertools
import re
from collections.abc import Iterable, Sequence

from graphsdk.formats.torch.writer.code import tuple_text
from graphsdk.formats.torch.writer.names import identifier, string_literal
from graphsdk.formats.torch.writer.statements import Atom, Fragment, Local, RecordField, joined

_NUMBER = re.compile(r"(0|[1-9][0-9]{0,17})")
_SHORTEST_RUN = 3  # Fewer fields of records are shorter one by one than as a comprehension.


def _varying_numbers(names: Sequence[str]) -> list[list[int]]:
    """Return the numbers at each place where the names hold different ones."""
    places = zip(*(_NUMBER.findall(name) for name in names), strict=False)
    return [list(map(int, numbers)) for numbers in places if len(set(numbers)) > 1]


def layer_indices(weight_names: Iterable[Sequence[str]], count: int) -> range:
    """Return the layers' numbers as the names of their weights have them, or else the numbers from 0."""
    for names in weight_names:
        for numbers in _varying_numbers(names):
            for step in (1, -1):
                indices = range(numbers[0], numbers[0] + step * count, step)
                if numbers == list(indices):
                    return indices
    return range(count)


def formula(texts: Sequence[str], indices: range, index: str) -> str | None:
    """Return a formula such as "3 * index + 1" that gives these whole numbers, if there is one."""
    if not all(text.isdecimal() for text in texts):
        return None
    numbers = list(map(int, texts))
    slope = (numbers[1] - numbers[0]) * indices.step
    constant = numbers[0] - slope * indices[0]
    if numbers != [slope * own + constant for own in indices]:
        return None
    term = index if abs(slope) == 1 else f"{abs(slope)} * {index}"
    if slope < 0:
        return f"{constant} - {term}"
    return f"{term} {'+' if constant > 0 else '-'} {abs(constant)}" if constant else term


def lookup(texts: Sequence[str], indices: range, index: str) -> str:
    """Return an expression that picks one of these texts by the index."""
    ascending = texts if indices.step > 0 else texts[::-1]
    first = min(indices)
    return f"{tuple_text(ascending)}[{f'{index} - {first}' if first else index}]"


def name_expression(names: Sequence[str], indices: range) -> str:
    """Return the expression of a layer's own name among these, in terms of `index`."""
    split_names = [_NUMBER.split(name) for name in names]
    pieces: list[str | None] = []
    for column in zip(*split_names, strict=False):
        if len(set(column)) == 1:
            pieces.append(string_literal(column[0])[1:-1].replace("{", "{{").replace("}", "}}"))
        else:
            expression = formula(column, indices, "index")
            pieces.append(expression and f"{{{expression}}}")
    if None in pieces or len(set(map(len, split_names))) > 1:
        return lookup(list(map(string_literal, names)), indices, "index")
    return f'f"{"".join(map(str, pieces))}"'


def common_name(names: Sequence[str], default: str) -> str:
    """Return an identifier for names that differ in a number: "mlp_up" for "layers.0.mlp.up" and "layers.1.mlp.up"."""
    columns = list(zip(*(_NUMBER.split(name) for name in names), strict=False))
    varying = [position for position, column in enumerate(columns) if len(set(column)) > 1]
    after = "".join(column[0] for column in columns[varying[0] + 1 :] if len(set(column)) == 1) if varying else ""
    if after.startswith(".") and identifier(after, ""):
        return identifier(after, default)
    return identifier("".join(column[0] for column in columns if len(set(column)) == 1), default)


def records_in_order(records: Local, indices: Sequence[int]) -> Fragment:
    """Return an iterable of these entries of a list."""
    first, last = indices[0], indices[-1]
    low, high = sorted((first, last))
    step = 1 if first <= last else -1
    if list(indices) != list(range(first, last + step, step)):
        return joined(["[", records, f"[entry] for entry in {tuple_text(indices)}]"])
    bounds = "" if (low, high + 1) == (0, records.length) else f"[{low}:{high + 1}]"
    return joined([records, bounds] if step == 1 else ["reversed(", records, bounds, ")"])


def list_of(values: Sequence[Atom]) -> Fragment:
    """Return a list of these values, in which a run of one field of several records is a comprehension."""
    items: list[Fragment | Atom] = []
    runs = itertools.groupby(values, lambda atom: (atom.records, atom.field) if isinstance(atom, RecordField) else None)
    for key, group in runs:
        run = list(group)
        if key is None or len(run) < _SHORTEST_RUN:
            items += run
        else:
            entries = records_in_order(key[0], [atom.index for atom in run if isinstance(atom, RecordField)])
            items.append(joined([f"*[entry.{key[1]} for entry in ", entries, "]"]))
    return joined(["[", joined(items, ", "), "]"])
