"""Replacing repeated layers by a class and a loop over its instances."""

import dataclasses
import statistics
from collections.abc import Sequence

from graphsdk.formats.torch.writer import columns, names
from graphsdk.formats.torch.writer.classes import ClassWriter
from graphsdk.formats.torch.writer.repeats import Repeat, Slot, find_repeats
from graphsdk.formats.torch.writer.statements import (
    HOLE,
    Atom,
    Fragment,
    LayerList,
    Local,
    Member,
    Number,
    RecordField,
    Statement,
    Stored,
    Verbatim,
    indented,
    joined,
    last_reads,
)


def with_loops(statements: Sequence[Statement], lines: names.SourceLines) -> list[Statement]:
    """Return the statements with a loop in place of each run of layers."""
    replacements = _Replacements(statements)
    result: list[Statement] = []
    position = 0
    for repeat in find_repeats(statements):
        result += map(replacements.applied_to, statements[position : repeat.start])
        result += _LoopWriter(statements, repeat, replacements).statements(lines)
        position = repeat.stop
    return result + list(map(replacements.applied_to, statements[position:]))


class _Replacements:
    """Knows where a value is to be found once the statement that set it has moved into a loop."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self._last_reads = last_reads(statements)
        self._new: dict[Atom, Atom] = {}

    def is_read_from(self, local: Local, position: int) -> bool:
        """Whether a statement at this position or a later one reads the variable."""
        return self._last_reads.get(local, -1) >= position

    def add(self, old: Local, new: Local | RecordField) -> None:
        self._new[old] = new
        holder = new.records if isinstance(new, RecordField) else new
        self._last_reads[holder] = max(self._last_reads.get(holder, -1), self._last_reads.get(old, -1))

    def current(self, atom: Atom) -> Atom:
        while atom in self._new:
            atom = self._new[atom]
        return atom

    def applied_to(self, statement: Statement) -> Statement:
        atoms = tuple(map(self.current, statement.code.atoms))
        return dataclasses.replace(statement, code=statement.code._replace(atoms=atoms))


class _LoopWriter:
    """Writes one loop, and the class of its layers.

    A layer gets three kinds of parameters: values that the layer before it returned, values that all layers share, and
    values of its own from outside. What later statements read of each layer is kept in a list of records.
    """

    def __init__(self, statements: Sequence[Statement], repeat: Repeat, replacements: _Replacements) -> None:
        self._statements = statements
        self._repeat = repeat
        self._replacements = replacements
        self._origins = repeat.origins(statements)
        self._outer: dict[Slot, list[Local]] = {}  # the variable of each layer
        for local, (_, slot) in self._origins.items():
            assert isinstance(local, Local)
            self._outer.setdefault(slot, []).append(local)
        self._inner = {slot: Local(_common_hint(locals)) for slot, locals in self._outer.items()}

        all_columns = (column for offset in range(repeat.period) for column in repeat.columns(statements, offset))
        weight_names = (_names(column) for column in all_columns if isinstance(column[0], Stored))
        self._indices = columns.layer_indices(weight_names, repeat.times)
        # The parameters of each kind, by what the loop passes for them.
        self._carried: dict[tuple[Slot, Atom], Local] = {}
        self._shared: dict[Atom, Local] = {}
        self._own_values: dict[tuple[Atom, ...], Local] = {}
        self._own_records: dict[tuple[Local, tuple[int, ...]], Local] = {}

    def statements(self, lines: names.SourceLines) -> list[Statement]:
        """Return the loop with what must come before it, and record where its results are."""
        body = [self._in_layer(offset) for offset in range(self._repeat.period)]
        carried = {key: Local(parameter.hint) for key, parameter in self._carried.items()}
        before = [Statement(joined([first]), (variable,)) for (_, first), variable in carried.items()]
        records = Local("saved", length=self._repeat.times)
        last_results, fields = self._hand_on_results(carried, records)

        returned: list[Fragment | Atom] = [
            self._inner[slot] for slot in [*(slot for slot, _ in carried), *last_results]
        ]
        targets = [*carried.values(), *last_results.values()]
        record = Local("record")
        if fields:
            keywords = (joined([f"{field}=", local]) for field, local in fields.items())
            returned.append(joined(["SimpleNamespace(", joined(keywords, ", "), ")"]))
            targets.append(record)
            before.append(Statement(Fragment("[]"), (records,)))
        if returned:
            body.append(Statement(joined(["return ", joined(returned, ", ")]), has_effect=True))

        parameters = [*self._carried.values(), *self._shared.values()]
        parameters += [*self._own_records.values(), *self._own_values.values()]
        phase = body[self._repeat.period // 2].phase
        layers = LayerList(ClassWriter(lines).body(parameters, body, is_layer=True), phase, self._indices)

        layer = Local("layer")
        own_arguments, iterables = self._own_arguments()
        iterables = {layer: joined([layers]), **iterables}
        arguments = joined([*carried.values(), *self._shared, *own_arguments], ", ")
        steps = [Statement(joined([layer, "(", arguments, ")"]), tuple(targets)).whole]
        steps += [joined([records, ".append(", record, ")"])] if fields else []
        loop = Statement(
            joined([_for_line(iterables), *map(indented, steps)], "\n"),
            (*iterables, *last_results.values(), *([record] if fields else [])),
            has_effect=True,
            is_block=True,
        )
        return [*before, loop]

    def _in_layer(self, offset: int) -> Statement:
        """Return one statement as it stands in the layers' class."""
        first = self._statements[self._repeat.start + offset]
        pieces = first.code.template.split(HOLE)
        template = pieces[0]
        atoms: list[Atom] = []
        for column, after in zip(self._repeat.columns(self._statements, offset), pieces[1:], strict=True):
            filling = self._filling(column)
            template += filling.template + after
            atoms += filling.atoms
        targets = tuple(self._inner[offset, number] for number in range(len(first.targets)))
        unread = frozenset(self._inner[self._origins[local][1]] for local in first.unread)
        return dataclasses.replace(first, code=Fragment(template, tuple(atoms)), targets=targets, unread=unread)

    def _filling(self, column: Sequence[Atom]) -> Fragment:
        """Return what stands in a hole of the class, given its atom in each layer."""
        column = tuple(map(self._replacements.current, column))
        first, last = column[0], column[-1]
        if first in self._origins:
            return joined([self._inner[self._origins[first][1]]])
        if last in self._origins:
            slot = self._origins[last][1]
            return joined([self._carried.setdefault((slot, first), Local(self._inner[slot].hint))])
        if len(set(column)) == 1:
            is_value = isinstance(first, Local | RecordField)
            return joined([self._shared.setdefault(first, Local(_hint(first))) if is_value else first])
        if isinstance(first, Stored):
            name = columns.name_expression(_names(column), self._indices)
            return joined([Member(columns.common_name(_names(column), "weight"), f"tensors[{name}]")])
        if isinstance(first, Number):
            texts = _names(column)
            formula = columns.formula(texts, self._indices, "self.index")
            if formula is None:
                return joined([Verbatim(columns.lookup(texts, self._indices, "self.index"))])
            return Fragment(f"({formula})" if " " in formula else formula)
        return self._own_value(column)

    def _own_value(self, column: tuple[Atom, ...]) -> Fragment:
        fields = [atom for atom in column if isinstance(atom, RecordField)]
        if len(fields) == len(column) and len({(atom.records, atom.field) for atom in fields}) == 1:
            key = (fields[0].records, tuple(atom.index for atom in fields))
            return joined([self._own_records.setdefault(key, Local("saved")), f".{fields[0].field}"])
        return joined([self._own_values.setdefault(column, Local(_hint(column[1])))])

    def _hand_on_results(
        self, carried: dict[tuple[Slot, Atom], Local], records: Local
    ) -> tuple[dict[Slot, Local], dict[str, Local]]:
        """Decide how later statements get at the layers' values.

        Returns:
            The variables for the values that are needed of the last layer only, and the fields of the records.
        """
        replacements, stop = self._replacements, self._repeat.stop
        last_results: dict[Slot, Local] = {}
        fields: dict[str, Local] = {}
        carried_keys = {key[0]: key for key in carried}
        for slot, variables in self._outer.items():
            *earlier, last = variables
            key = carried_keys.get(slot)
            if key is not None:
                replacements.add(last, carried[key])
            if any(replacements.is_read_from(local, stop) for local in earlier):
                field = names.free_name(self._inner[slot].hint, names.RESERVED_LOCALS, fields.keys())
                # A carried value is kept by the layer that gets it, as a backward pass needs it.
                fields[field] = self._inner[slot] if key is None else self._carried[key]
                for index, local in enumerate(variables if key is None else [key[1], *earlier]):
                    if isinstance(local, Local):
                        replacements.add(local, RecordField(records, index, field))
            elif key is None and replacements.is_read_from(last, stop):
                last_results[slot] = Local(last.hint)
                replacements.add(last, last_results[slot])
        return last_results, fields

    def _own_arguments(self) -> tuple[list[Fragment | Local], dict[Local, Fragment]]:
        """Return what the loop passes to each layer alone, and the iterable of each loop variable among that."""
        arguments: list[Fragment | Local] = []
        iterables = {}
        lists = [records for records, _ in self._own_records]
        fields = [atom for column in (*self._own_values, tuple(self._shared)) for atom in column]
        lists += [atom.records for atom in fields if isinstance(atom, RecordField)]
        for records, indices in self._own_records:
            is_last_use = lists.count(records) == 1 and not self._replacements.is_read_from(records, self._repeat.stop)
            if is_last_use and indices[::-1] == tuple(range(records.length or 0)):
                arguments.append(joined([records, ".pop()"]))  # A backward pass frees each layer's values as it goes.
            else:
                arguments.append(variable := Local("kept"))
                iterables[variable] = columns.records_in_order(records, indices)
        for column, parameter in self._own_values.items():
            arguments.append(variable := Local(parameter.hint))
            iterables[variable] = columns.list_of(column)
        return arguments, iterables


def _for_line(iterables: dict[Local, Fragment]) -> Fragment:
    iterable = joined(iterables.values(), ", ")
    if len(iterables) > 1:
        iterable = joined(["zip(", iterable, ", strict=True)"])
    return joined(["for ", joined(iterables, ", "), " in ", iterable, ":"])


def _names(column: Sequence[Atom]) -> list[str]:
    """Return the text of each weight's name or number."""
    return [
        atom.name if isinstance(atom, Stored) else atom.text for atom in column if isinstance(atom, Stored | Number)
    ]


def _hint(atom: Atom) -> str:
    assert isinstance(atom, Local | RecordField)
    return atom.hint if isinstance(atom, Local) else atom.field


def _common_hint(variables: Sequence[Local]) -> str:
    """Return a name for one variable of all layers."""
    given = [local.given_name for local in variables if local.given_name]
    if len(given) == len(variables):
        return columns.common_name(given, "value")
    hints = [local.hint for local in variables]
    return columns.common_name(hints, "value") if len(set(hints)) == len(hints) > 2 else statistics.mode(hints)
