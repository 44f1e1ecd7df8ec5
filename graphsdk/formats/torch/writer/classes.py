"""Giving statements their names, and writing them as the body of an nn.Module."""

import dataclasses
from collections.abc import Iterator, Sequence

from graphsdk.formats.torch.writer import names
from graphsdk.formats.torch.writer.simplification import with_direct_return
from graphsdk.formats.torch.writer.statements import (
    HOLE,
    INDENT,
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
    joined,
    last_reads,
)

_CLASS_NAMES = {"forward": "Layer", "backward": "LayerBackward", "update": "LayerUpdate"}
_LIST_NAMES = {"forward": "layers", "backward": "backward_layers", "update": "update_layers"}


def with_comments(statements: Sequence[Statement], lines: names.SourceLines) -> Fragment | None:
    """Return the statements one below the other, with a comment wherever the user's line changes."""
    parts: list[Fragment | Atom] = []
    source = None
    for statement in statements:
        if statement.source not in (None, source):
            assert statement.source is not None
            parts.append(Verbatim(lines.comment(statement.source)))
        source = statement.source
        parts.append(statement.whole)
    return joined(parts, "\n") if parts else None


class ClassWriter:
    """Writes the methods of one class.

    Attributes:
        layer_classes: The name of each class of layers that it uses, by that class's body.
    """

    def __init__(self, lines: names.SourceLines) -> None:
        self._lines = lines
        self._locals: dict[Local, str] = {}
        self._attributes: dict[Stored | Member | LayerList, str] = {}
        self._attribute_names: set[str] = set()
        self.layer_classes: dict[str, str] = {}

    def body(self, parameters: Sequence[Local], statements: Sequence[Statement], *, is_layer: bool) -> str:
        """Return `__init__` and `forward`, indented as in a class."""
        named = list(self._named(parameters, with_direct_return(statements)))
        forward = self._text(with_comments(named, self._lines) or Fragment("pass"))
        settings = ["self.index = index"] if is_layer else []
        settings += [f"self.{name} = {self._first_value(atom)}" for atom, name in self._attributes.items()]
        lines = [
            f"def __init__(self, tensors, world{', index' * is_layer}):",
            *(INDENT + line for line in ["super().__init__()", "self.rank = world.rank", *settings]),
            "",
            f"def forward({', '.join(['self', *(self._locals[parameter] for parameter in parameters)])}):",
            *(INDENT + line for line in forward.split("\n")),
        ]
        return "\n".join(line and INDENT + line for line in lines)

    def _named(self, parameters: Sequence[Local], statements: Sequence[Statement]) -> Iterator[Statement]:
        """Name the variables, and yield the statements that remain.

        A name is used again once its value is dead. That reads naturally, and lets Python free the tensor.
        """
        last_read = last_reads(statements)
        taken: set[str] = set()

        def give_name(local: Local) -> None:
            self._locals[local] = names.free_name(local.hint, names.RESERVED_LOCALS, taken)
            taken.add(self._locals[local])

        for parameter in parameters:
            give_name(parameter)
        for position, statement in enumerate(statements):
            dead = [local for local in dict.fromkeys(statement.reads) if last_read[local] == position]
            holds_tensors = [local for local in dead if local.length is not None]
            is_freed_late = statement.is_block or bool(holds_tensors)  # A block reads after it has assigned.
            if not is_freed_late:
                taken.difference_update(self._locals[local] for local in dead)
            for target in statement.targets:
                if target in last_read:
                    give_name(target)
                else:
                    self._locals[target] = "_"
            if is_freed_late:
                taken.difference_update(self._locals[local] for local in dead)

            if not statement.is_block and last_read.keys().isdisjoint(statement.targets):
                yield dataclasses.replace(statement, targets=())
            elif not self._changes_nothing(statement):
                yield statement
            if holds_tensors and position < len(statements) - 1:
                yield Statement(joined(["del ", joined(holds_tensors, ", ")]), source=statement.source)

    def _changes_nothing(self, statement: Statement) -> bool:
        """Whether it has become `x = x`."""
        if statement.code.template != HOLE or len(statement.targets) != 1:
            return False
        (atom,) = statement.code.atoms
        return isinstance(atom, Local) and self._locals[atom] == self._locals[statement.targets[0]]

    def _text(self, fragment: Fragment) -> str:
        first, *pieces = fragment.template.split(HOLE)
        return first + "".join(self._atom(atom) + piece for atom, piece in zip(fragment.atoms, pieces, strict=True))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Local):
            return self._locals[atom]
        if isinstance(atom, RecordField):
            return f"{self._locals[atom.records]}[{atom.index}].{atom.field}"
        if isinstance(atom, Number | Verbatim):
            return atom.text
        if atom not in self._attributes:
            name = names.free_name(_attribute_hint(atom), names.RESERVED_ATTRIBUTES, self._attribute_names)
            self._attributes[atom] = name
            self._attribute_names.add(name)
        return f"self.{self._attributes[atom]}"

    def _first_value(self, atom: Stored | Member | LayerList) -> str:
        if isinstance(atom, Stored):
            return f"tensors[{names.string_literal(atom.name)}]"
        if isinstance(atom, Member):
            return atom.expression
        if atom.body not in self.layer_classes:
            name = _CLASS_NAMES[atom.phase]
            earlier = sum(own.partition("Kind")[0] == name for own in self.layer_classes.values())
            self.layer_classes[atom.body] = f"{name}Kind{earlier + 1}" if earlier else name
        indices = f"range({len(atom.indices)})" if atom.indices == range(len(atom.indices)) else atom.indices
        return f"nn.ModuleList([{self.layer_classes[atom.body]}(tensors, world, index) for index in {indices}])"


def _attribute_hint(atom: Stored | Member | LayerList) -> str:
    if isinstance(atom, Stored):
        return names.identifier(atom.name, "weight")
    return atom.hint if isinstance(atom, Member) else _LIST_NAMES[atom.phase]
