"""The definition of one operator: its ports, attributes, traits and rules."""

import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from graphsdk.errors import RuleError, suggestion
from graphsdk.ir.rule import DeclarationError, Rule
from graphsdk.ir.traits import Role, Traits

T = TypeVar("T")

REQUIRED: Any = object()  # the default of an attribute that has none


class Effect(enum.Flag):
    """Why a node must stay, and keep its place, even if nothing uses its outputs."""

    NONE = 0
    STATE = enum.auto()
    COMMUNICATION = enum.auto()


class PortKind(enum.Enum):
    OPERAND = enum.auto()  # a Python number here takes the dtype of the other operands
    AUXILIARY = enum.auto()  # masks, indices and scales, whose dtype is their own
    STATIC = enum.auto()  # shapes and axes: the type rule reads the elements, and the kernel never sees them


class Port(NamedTuple):
    """One input of an operator. A dynamic port takes a list of tensors."""

    name: str
    kind: PortKind
    optional: bool
    dynamic: bool


class Attribute(NamedTuple):
    convert: Callable[[Any], Any]
    default: Any
    is_subgraph: bool = False


@dataclasses.dataclass
class Rules:
    """The rules that an operator has declared. `graphsdk.ops.define.Operator` describes each."""

    type: Rule
    known_values: Rule | None = None
    decomposition: Rule | None = None
    gradient: Rule | None = None
    sharding: Rule | None = None
    local_node: Rule | None = None
    slicing: Rule | None = None
    work: Rule | None = None


class OpDef:
    """What the package knows about one operator. There is one such object for each, so they compare by identity."""

    def __init__(
        self, name: str, ports: Sequence[Port], attributes: Mapping[str, Attribute], traits: Traits, rules: Rules
    ) -> None:
        self.name = name
        self.ports = tuple(ports)
        self.attributes = attributes
        self.traits = traits
        self.rules = rules
        self.port_numbers = {port.name: number for number, port in enumerate(ports)}
        self.has_lists = any(port.dynamic for port in ports)
        self.subgraph_attributes = tuple(name for name, attribute in attributes.items() if attribute.is_subgraph)
        # These are worked out once, because every pass asks them of every node.
        self.is_input = traits.role is Role.INPUT
        self.is_constant = traits.role is Role.CONSTANT
        self.is_variable = traits.role is Role.VARIABLE
        self.is_assign = traits.role is Role.ASSIGN
        self.is_if = traits.role is Role.IF
        # The attributes of any other operator are plain numbers and strings, which a cache may keep.
        self.holds_data = self.is_constant or self.is_variable or bool(self.subgraph_attributes)
        self.effect = Effect.NONE
        if traits.collective:
            self.effect = Effect.COMMUNICATION
        elif self.is_assign:
            self.effect = Effect.STATE

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def port_of_each(self, count: int) -> Sequence[Port]:
        """Return the port of each of a node's `count` inputs. An operator's dynamic ports all have one length."""
        if count == len(self.ports):
            return self.ports
        list_count = sum(port.dynamic for port in self.ports)
        in_lists = count - (len(self.ports) - list_count)
        if not list_count or in_lists < 0 or in_lists % list_count:
            raise RuleError(f"{count} inputs do not fit its ports ({', '.join(self.port_numbers)})")
        return [port for port in self.ports for _ in range(in_lists // list_count if port.dynamic else 1)]

    def by_port(self, inputs: Sequence[T]) -> Sequence[T | list[T]]:
        """Return one entry for each port from a node's flat inputs, with those of a dynamic port in a list."""
        if not self.has_lists:
            return inputs
        pairs = list(zip(self.port_of_each(len(inputs)), inputs, strict=True))
        grouped = [[item for owner, item in pairs if owner is port] for port in self.ports]
        return [items if port.dynamic else items[0] for port, items in zip(self.ports, grouped, strict=True)]

    def port_number(self, name: str) -> int:
        if name not in self.port_numbers:
            raise DeclarationError(f"{self.name} has no port {name!r}{suggestion(name, self.port_numbers)}")
        return self.port_numbers[name]

    def convert_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check the given attributes, add the defaults, and return them in the frozen form that nodes hold."""
        for name in given:
            if name not in self.attributes:
                raise RuleError(f"there is no attribute {name!r}{suggestion(name, self.attributes)}")
        converted = {}
        for name, attribute in self.attributes.items():
            value = given.get(name, attribute.default)
            if value is REQUIRED:
                raise RuleError(f"the attribute {name} is required")
            try:
                converted[name] = attribute.convert(value)
            except RuleError as error:
                raise RuleError(f"{name} {error}") from None
        return converted


# Every operator, by name. It serves files, and the builder, which `graphsdk.ops` is built on.
REGISTRY: dict[str, OpDef] = {}


class OpTable(Mapping[OpDef, T]):
    """Something that a stage keeps for some operators, such as their kernels.

    Its keys are the operators themselves, so a typo is a NameError. A second entry for one operator is refused.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self._entries: dict[OpDef, T] = {}

    def register(self, *ops: OpDef) -> Callable[[T], T]:
        """Return a decorator that makes its function the entry of each of these operators."""

        def add(entry: T) -> T:
            for op in ops:
                if not isinstance(op, OpDef):
                    raise DeclarationError(f"a {self._what} belongs to an operator, such as ops.Add; got {op!r}")
                if op in self._entries:
                    raise DeclarationError(f"{op.name} already has a {self._what}")
                self._entries[op] = entry
            return entry

        return add

    def __getitem__(self, op: OpDef) -> T:
        return self._entries[op]

    def __contains__(self, op: object) -> bool:
        return op in self._entries

    def __iter__(self) -> Iterator[OpDef]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
