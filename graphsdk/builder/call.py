"""A node as rules see it that add nodes of their own."""

from collections.abc import Sequence
from typing import Any

from graphsdk.builder.builder import GraphBuilder
from graphsdk.builder.tensor import TensorHolder
from graphsdk.errors import RuleError
from graphsdk.ir import Node, Value
from graphsdk.ir.dims import Shape


class Call:
    """A node's attributes, with its inputs as tensors of a builder. By default they are the node's own."""

    def __init__(self, builder: GraphBuilder, node: Node, inputs: Sequence[Value | None] | None = None) -> None:
        self.builder, self.node, self.attrs = builder, node, node.attrs
        values = node.inputs if inputs is None else inputs
        self.inputs: list[Any] = [value and TensorHolder(builder, value.node, value.index) for value in values]

    @property
    def outputs(self) -> list[TensorHolder]:
        return [TensorHolder(self.builder, self.node, index) for index in range(len(self.node.types))]

    def again(self, *inputs: Any, op: Any = None, **attrs: Any) -> list[TensorHolder]:
        """The same operator, or one with the same attributes, on other inputs."""
        op = op or self.node.op
        return self.builder._call(op, op.by_port(inputs), {**self.attrs, **attrs})


def shape_known(x: TensorHolder) -> Shape:
    if x.shape is None:
        raise RuleError(f"it needs the rank of {x.name}; give the inputs shapes, with names for sizes that vary")
    return x.shape


def ints_known(x: TensorHolder) -> tuple[int, ...]:
    if (ints := x._value.type.ints) is None:
        raise RuleError(f"it needs {x.name} to be constant")
    return ints
