"""Nodes, and the values that flow between them."""

import functools
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from graphsdk.errors import GraphError, RuleError, SourceLocation
from graphsdk.ir.dtypes import BLOCKS, INDICES
from graphsdk.ir.opdef import Effect, OpDef
from graphsdk.ir.placement import Placement
from graphsdk.ir.provenance import FROM_USER, Provenance
from graphsdk.ir.rule import DeclarationError
from graphsdk.ir.traits import Traits
from graphsdk.ir.types import MAX_RANK, TensorType

if TYPE_CHECKING:
    from graphsdk.ir.graph import Graph

NO_ANNOTATIONS: Mapping[str, Any] = MappingProxyType({})
WORLD_GROUP = "hccl_world_group"
_MAX_INPUTS_SHOWN = 12

# One name can stand for several disjoint sets of ranks, as "tp" does on a TP x DP mesh.
RankSets = tuple[tuple[int, ...], ...]


class Value(NamedTuple):
    """One output of a node."""

    node: "Node"
    index: int  # type: ignore[assignment]
    type: TensorType

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.index}"

    def __repr__(self) -> str:
        return f"<{self.name} {self.type}>"


# Passes make a Value for each output that they look at, and this takes half the time of calling the class.
_new_value: Callable[[tuple["Node", int, TensorType]], Value] = functools.partial(tuple.__new__, Value)

InputTypes = tuple[TensorType | None, ...]


class Node:
    """One use of an operator. Making it runs the type rule, so an ill-typed node cannot exist.

    Attributes:
        inputs: One entry for each port, or for each tensor of a dynamic port. An absent input is None.
        input_types: The type of each of those.
        operands: The inputs that are connected. They have no positions, which an absent input would shift.
        attrs: The value of each of the operator's attributes.
        types: The type of each output.
        controls: The nodes that must run before this one, though it reads none of their outputs.
        annotations: What the user attached with `attr_scope`. They change no result.
        source: The user's line that made the node.
        provenance: What a transform recorded about the node.
        placement: For a weight that is split over ranks, the part that this node holds.
    """

    __slots__ = (
        "annotations",
        "attrs",
        "controls",
        "input_types",
        "inputs",
        "name",
        "op",
        "operands",
        "placement",
        "provenance",
        "source",
        "traits",
        "types",
    )

    def __init__(
        self,
        op: OpDef,
        name: str,
        inputs: tuple[Value | None, ...],
        attrs: Mapping[str, Any],
        *,
        controls: tuple["Node", ...] = (),
        annotations: Mapping[str, Any] = NO_ANNOTATIONS,
        source: SourceLocation | None = None,
        provenance: Provenance = FROM_USER,
        placement: Placement | None = None,
        original: "Node | None" = None,
    ) -> None:
        """`original` is the node that this one copies. Its types are reused if the type rule would see no change."""
        self.op = op
        self.traits: Traits = op.traits
        self.name = name
        self.connect(inputs)
        self.attrs = attrs
        self.controls = controls
        self.annotations = annotations
        self.source = source
        self.provenance = provenance
        self.placement = placement
        self.types: tuple[TensorType, ...]
        input_types = self.input_types
        if original and op is original.op and attrs is original.attrs and input_types == original.input_types:
            self.types = original.types
            return
        try:
            for type in input_types:
                if type is not None and type.dtype in BLOCKS:
                    self._check_block_formats()
            if op.holds_data:
                self.types = _infer_types(op, input_types, attrs)
            else:
                self.types = _cached_types(op, input_types, tuple(attrs.items()))
        except RuleError as error:
            raise GraphError(self.explain(error)) from None

    def connect(self, inputs: tuple[Value | None, ...]) -> None:
        """Set the inputs of a node that no graph has yet, with what every pass asks of them. Its types stay."""
        self.inputs = inputs
        self.input_types: InputTypes = tuple([value and value.type for value in inputs])
        self.operands: Collection[Value] = tuple(filter(None, inputs))

    def _check_block_formats(self) -> None:
        for port, value in zip(self.op.port_of_each(len(self.inputs)), self.inputs, strict=True):
            if value is not None and value.type.dtype in BLOCKS and port.name != self.op.traits.packed_port:
                raise RuleError(
                    f"it cannot read {value.type.dtype} there; Cast {value.node.name} to a float type first"
                )

    def __repr__(self) -> str:
        return f"<{self.op.name} node {self.name!r}>"

    @property
    def outputs(self) -> list[Value]:
        """The outputs. They are made on demand: if stored, they would form cycles that keep weights alive."""
        if len(self.types) == 1:  # This is the usual case, and passes ask it of every node.
            return [_new_value((self, 0, self.types[0]))]
        return [_new_value((self, index, type)) for index, type in enumerate(self.types)]

    def output(self, index: int) -> Value:
        """Return one output, without making the others."""
        return _new_value((self, index, self.types[index]))

    @property
    def type(self) -> TensorType:
        """The type of the first output."""
        return self.types[0]

    def input(self, port: str) -> Value:
        """Return the input at a port that is connected."""
        value = self.optional_input(port)
        if value is None:
            raise DeclarationError(f"the input {port} of {self.label} is absent; read it with optional_input")
        return value

    def optional_input(self, port: str) -> Value | None:
        """Return the input at a port, or None if it is absent."""
        value = self.op.by_port(self.inputs)[self.op.port_number(port)]
        if isinstance(value, list):
            raise DeclarationError(f"the input {port} of {self.label} is a list; read it with input_list")
        return value

    def input_list(self, port: str) -> list[Value]:
        """Return the connected inputs at a port of any kind."""
        return [value for index in self.input_indexes(port) if (value := self.inputs[index])]

    def input_indexes(self, port: str) -> list[int]:
        """Return the positions in `inputs` of the connected inputs at a port."""
        number = self.op.port_number(port)
        if not self.op.has_lists:
            return [] if self.inputs[number] is None else [number]
        wanted = self.op.ports[number]
        ports = self.op.port_of_each(len(self.inputs))
        return [index for index, own in enumerate(ports) if own is wanted and self.inputs[index] is not None]

    def static_ints(self, port: str) -> tuple[int, ...]:
        """Return the elements of a shape or a list of axes. They are known by the time that a kernel is made."""
        ints = self.input(port).type.ints
        if ints is None:
            raise DeclarationError(f"the elements of the input {port} of {self.label} are not known yet")
        return ints

    @property
    def is_input(self) -> bool:
        return self.op.is_input

    @property
    def is_constant(self) -> bool:
        return self.op.is_constant

    @property
    def is_variable(self) -> bool:
        return self.op.is_variable

    @property
    def has_missing_weight(self) -> bool:
        """Whether the node is a constant or a variable whose value cannot be read."""
        return (self.op.is_constant or self.op.is_variable) and self.attrs["value"].is_missing

    @property
    def is_assign(self) -> bool:
        return self.op.is_assign

    @property
    def is_if(self) -> bool:
        return self.op.is_if

    @property
    def direction(self) -> str | None:
        """The side of a point-to-point transfer, "send" or "receive", and None for any other node."""
        collective = self.op.traits.collective
        return collective.direction if collective else None

    @property
    def gathers_x1(self) -> bool:
        """Whether it is a matrix product that first gathers x1 from the ranks."""
        collective = self.op.traits.collective
        return collective is not None and collective.gathers_x1

    @property
    def subgraphs(self) -> dict[str, "Graph"]:
        """The branches of an If by attribute name, as they were declared."""
        return {name: self.attrs[name] for name in self.op.subgraph_attributes}

    @property
    def effect(self) -> Effect:
        effect = self.op.effect
        for name in self.op.subgraph_attributes:
            effect |= self.attrs[name].effect
        return effect

    @property
    def label(self) -> str:
        """The node as messages name it, with the user's file and line."""
        kind = "" if self.name.startswith(self.op.name) else f"{self.op.name} "
        place = f" ({self.source})" if self.source else ""
        return f"{kind}{self.name}{place}"

    def explain(self, problem: object) -> str:
        """Return a message about a problem at this node, with the types of its inputs."""
        ports = self.op.port_of_each(len(self.inputs))
        shown = [f"{port.name}: {value.type}" for port, value in zip(ports, self.inputs, strict=True) if value]
        if not shown:
            return f"{self.label}: {problem}"
        if len(shown) > _MAX_INPUTS_SHOWN:
            shown[_MAX_INPUTS_SHOWN:] = ["..."]
        return f"{self.label}: {problem}\n  in {self.op.name}({', '.join(shown)})"


def _infer_types(op: OpDef, input_types: InputTypes, attrs: Mapping[str, Any]) -> tuple[TensorType, ...]:
    """Run the type rule, and then the rule for known values.

    A node whose elements are known is never run. So only the second rule can make them known: a type rule that
    returns its input's type does not hand on the input's elements.
    """
    rules = op.rules
    by_port = op.by_port(input_types)
    inferred = rules.type(by_port, attrs)
    types = []
    for type in inferred if isinstance(inferred, list) else [inferred]:
        if type.shape is not None and len(type.shape) > MAX_RANK:
            raise RuleError(f"a tensor has at most {MAX_RANK} dimensions")
        types.append(type if type.known is None else type.with_shape(type.shape))
    if rules.known_values and types[0].dtype in INDICES and types[0].shape is not None:
        types[0] = types[0].with_known(rules.known_values(by_port, attrs, y=types[0]))
    return tuple(types)


@functools.lru_cache(maxsize=4096)  # Every layer of a model asks the same questions.
def _cached_types(op: OpDef, input_types: InputTypes, attrs: tuple[tuple[str, Any], ...]) -> tuple[TensorType, ...]:
    return _infer_types(op, input_types, dict(attrs))


def variable_of(node: Node) -> Node:
    """Return the node at the start of a chain of Assigns."""
    while node.is_assign:
        node = node.input("ref").node
    return node
