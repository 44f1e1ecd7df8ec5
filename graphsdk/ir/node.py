"""A graph is a list of nodes in single-assignment form. List order is communication order."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from graphsdk.errors import GraphError, RuleError, SourceLocation
from graphsdk.ir.dtypes import BLOCKS
from graphsdk.ir.opdef import Effect, OpDef
from graphsdk.ir.types import MAX_RANK, TensorType

if TYPE_CHECKING:
    from graphsdk.ir.graph import Graph

NOTHING: Mapping[str, Any] = MappingProxyType({})
WORLD_GROUP = "hccl_world_group"
# One name can stand for several disjoint sets of ranks, as "tp" does on a TP x DP mesh.
RankSets = tuple[tuple[int, ...], ...]


class Value(NamedTuple):
    node: "Node"
    index: int  # type: ignore[assignment]
    type: TensorType

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.index}"

    def __repr__(self) -> str:
        return f"<{self.name} {self.type}>"


class Node:
    """One use of an operator. Making it runs the type rule, so an ill-typed node cannot exist."""

    __slots__ = ("annotations", "attrs", "controls", "inputs", "name", "op", "source", "types")

    def __init__(
        self,
        op: OpDef,
        name: str,
        inputs: tuple[Value | None, ...],
        attrs: Mapping[str, Any],
        controls: tuple["Node", ...] = (),
        annotations: Mapping[str, Any] = NOTHING,
        source: SourceLocation | None = None,
    ) -> None:
        self.op = op
        self.name = name
        self.inputs = inputs
        self.attrs = attrs
        self.controls = controls
        self.annotations = annotations
        self.source = source
        try:
            for at, value in enumerate(inputs):
                if (
                    value is not None
                    and value.type.dtype in BLOCKS
                    and op.port_of_each(len(inputs))[at].name != op.packed
                ):
                    raise RuleError(
                        f"it cannot read {value.type.dtype} there; Cast {value.node.name} to a float type first"
                    )
            inferred = op.infer(*op.by_port([value and value.type for value in inputs]), **attrs)
            types = inferred if isinstance(inferred, list) else [inferred]
            if any(type.shape is not None and len(type.shape) > MAX_RANK for type in types):
                raise RuleError(f"a tensor has at most {MAX_RANK} dimensions")
        except RuleError as error:
            raise GraphError(self.explain(error)) from None
        self.types = tuple(types)

    def __repr__(self) -> str:
        return f"<{self.op.name} node {self.name!r}>"

    @property
    def outputs(self) -> list[Value]:
        """Made on demand: stored, they would form cycles, and weights would wait for the garbage collector."""
        return [Value(self, index, type) for index, type in enumerate(self.types)]

    @property
    def type(self) -> TensorType:
        """The type of the first output."""
        return self.types[0]

    @property
    def operands(self) -> list[Value]:
        """The inputs that are connected."""
        return [value for value in self.inputs if value is not None]

    @property
    def subgraphs(self) -> dict[str, "Graph"]:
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
        return f"{kind}{self.name}" + (f" ({self.source})" if self.source else "")

    def explain(self, problem: object) -> str:
        ports = self.op.port_of_each(len(self.inputs))
        operands = [f"{port.name}: {value.type}" for port, value in zip(ports, self.inputs, strict=True) if value]
        shown = ", ".join(operands[:12] + ["..."] * (len(operands) > 12))
        return f"{self.label}: {problem}" + (f"\n  in {self.op.name}({shown})" if operands else "")
