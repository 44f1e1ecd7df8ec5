"""Making one graph from another. Type rules run again, and names and source lines survive."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graphsdk.builder import scopes
from graphsdk.builder.builder import GraphBuilder
from graphsdk.builder.tensor import TensorHolder
from graphsdk.errors import SourceLocation
from graphsdk.ir import Node, OpDef, TensorType, Value, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ir.graph import Graph
from graphsdk.ir.marks import without_clashes


class Replay:
    """The caller visits the old nodes in order, and copies, replaces or skips each."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.builder = GraphBuilder(graph.name)
        self.builder._names = {node.name for node in graph.nodes}  # New nodes must not take an old name.
        self.builder._groups = dict(graph.groups)
        self.values: dict[Value, Value] = {}
        self._nodes: dict[Node, tuple[Node, ...]] = {}

    def inputs(self, node: Node) -> tuple[Value | None, ...]:
        values = self.values
        return tuple([value and values[value] for value in node.inputs])

    def tensor(self, new: Value) -> TensorHolder:
        return TensorHolder(self.builder, new.node, new.index)

    def sizes(self, shape: Sequence[Dim]) -> Value:
        """A vector of sizes, which may be expressions in names. The run checks that their divisions are exact."""
        if any(isinstance(size, str) for size in shape):
            return self.builder._sizes(shape, is_exact=True)._value
        return self.builder.create_const(list(shape), data_type=dtypes.INT64)._value

    def copy(self, node: Node, **changes: Any) -> Node:
        """Add the node under its own name, to stand for the old one. `changes` are those of `add_like`."""
        new = self.add_like(node, name=node.name, **changes)
        self.values.update(zip(node.outputs, new.outputs, strict=False))
        self._nodes[node] = (new,)
        return new

    def add_like(
        self,
        node: Node,
        *,
        name: str | None = None,
        op: OpDef | None = None,
        inputs: Sequence[Value | None] | None = None,
        attrs: Mapping[str, Any] | None = None,
        annotations: Mapping[str, Any] | None = None,
    ) -> Node:
        """Add a node that is like an old one, but for what is given here. `inputs` are new values."""
        annotations = node.annotations if annotations is None else annotations
        new = Node(
            op or node.op,
            name or self.builder._fresh_name((op or node.op).name),
            self.inputs(node) if inputs is None else tuple(inputs),
            node.attrs if attrs is None else attrs,
            self._controls(node),
            annotations if op is None else without_clashes(annotations, op.attributes),
            node.source,
        )
        return self.builder._append(new)

    def replace(self, node: Node, outputs: Sequence[Value]) -> None:
        """Let new values stand for the node's outputs."""
        self.values.update(zip(node.outputs, outputs, strict=False))
        self._nodes[node] = tuple(value.node for value in outputs)

    @contextlib.contextmanager
    def at(self, node: Node) -> Iterator[None]:
        """Operators that are called inside get the old node's source line, annotations and control edges."""
        controls = tuple(TensorHolder(self.builder, control) for control in self._controls(node))
        self.builder._source = node.source or SourceLocation("<unknown>", 0)
        with scopes.entered(scopes.Scope(node.annotations, controls)):
            yield

    def finish(self) -> Graph:
        outputs = [self.values[value] for value in self.graph.outputs]
        return self.builder._graph(dict(enumerate(zip(outputs, self.graph.output_names, strict=True))))

    def _controls(self, node: Node) -> tuple[Node, ...]:
        if not node.controls:
            return ()
        return tuple(dict.fromkeys(new for control in node.controls for new in self._nodes.get(control, ())))


def specialize(graph: Graph, types: Sequence[TensorType]) -> Graph:
    """The graph with these shapes for its inputs, so that every rule is checked with what they imply."""
    if all(node.type.shape == type.shape for node, type in zip(graph.inputs, types, strict=True)):
        return graph
    replay = Replay(graph)
    for node in graph.nodes:
        is_input = node.op.name == "Data"
        replay.copy(node, attrs={**node.attrs, "shape": types[node.attrs["index"]].shape} if is_input else None)
    return replay.finish()
