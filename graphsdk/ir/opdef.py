"""What the SDK knows about one operator."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from graphsdk.errors import RuleError, suggestion
from graphsdk.ir.types import TensorType

T = TypeVar("T")
# Called with one type for each port (a list for a dynamic port) and the attributes as keywords.
TypeRule = Callable[..., TensorType | list[TensorType]]

REQUIRED: Any = object()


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
    name: str
    kind: PortKind
    optional: bool
    dynamic: bool


class Attribute(NamedTuple):
    convert: Callable[[Any], Any]
    default: Any


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OpDef:
    name: str
    ports: tuple[Port, ...]
    attributes: Mapping[str, Attribute]
    infer: TypeRule
    effect: Effect = Effect.NONE
    packed: str | None = None  # the port that takes a constant in a block format
    subgraph_attributes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    @property
    def has_lists(self) -> bool:
        return any(port.dynamic for port in self.ports)

    def port_of_each(self, count: int) -> Sequence[Port]:
        """The port of each of a node's inputs. An operator's dynamic ports all have one length."""
        if count == len(self.ports):
            return self.ports
        lists = sum(port.dynamic for port in self.ports)
        length, rest = divmod(count - len(self.ports) + lists, lists or 1)
        if not lists or rest or length < 0:
            raise RuleError(f"{count} inputs do not fit its ports ({', '.join(p.name for p in self.ports)})")
        return [port for port in self.ports for _ in range(length if port.dynamic else 1)]

    def by_port(self, inputs: Sequence[T]) -> Sequence[T | list[T]]:
        """Flat inputs with those of each dynamic port gathered in a list."""
        if not self.has_lists:
            return inputs
        pairs = list(zip(self.port_of_each(len(inputs)), inputs, strict=True))
        grouped = [[item for owner, item in pairs if owner is port] for port in self.ports]
        return [items if port.dynamic else items[0] for port, items in zip(self.ports, grouped, strict=True)]

    def convert_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        for name in given:
            if name not in self.attributes:
                raise RuleError(f"there is no attribute {name!r}{suggestion(name, self.attributes)}")
        converted = {}
        for name, (convert, default) in self.attributes.items():
            value = given.get(name, default)
            if value is REQUIRED:
                raise RuleError(f"the attribute {name} is required")
            try:
                converted[name] = convert(value)
            except RuleError as error:
                raise RuleError(f"{name} {error}") from None
        return converted


REGISTRY: dict[str, OpDef] = {}
