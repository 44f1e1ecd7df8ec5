"""Making one graph from another. Types are inferred again where they may change, and names and source lines survive."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from graphsdk.builder import scopes
from graphsdk.builder.draft import GraphDraft
from graphsdk.builder.literals import size_vector
from graphsdk.builder.tensor import TensorHolder, value_of
from graphsdk.errors import SourceLocation
from graphsdk.ir import Graph, Node, OpDef, Placement, Provenance, TensorType, Value, dtypes
from graphsdk.ir.dims import Dim

_UNKNOWN_SOURCE = SourceLocation("<unknown>", 0)


class Replay:
    """Builds a new graph from an old one. The caller visits the old nodes in order, and copies, replaces or skips each.

    Attributes:
        graph: The old graph.
        draft: The new one.
        values: For each old value that has been visited, the new value that stands for it.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.draft = GraphDraft(graph.name, graph.node_names)
        self.draft.groups.update(graph.groups)
        self.values: dict[Value, Value] = {}
        self._new_nodes: dict[Node, tuple[Node, ...]] = {}
        self._size_vectors: dict[tuple[Dim, ...], TensorHolder] = {}

    def inputs(self, node: Node) -> tuple[Value | None, ...]:
        """Return the new values that stand for an old node's inputs."""
        values = self.values
        return tuple([value and values[value] for value in node.inputs])

    def tensor(self, new: Value) -> TensorHolder:
        """Return the handle of a new value, which operators can be called on."""
        return self.draft.tensor(new)

    def tensor_for(self, old: Value) -> TensorHolder:
        """Return the handle of the new value that stands for an old one."""
        return self.draft.tensor(self.values[old])

    def sizes(self, shape: Sequence[Dim]) -> TensorHolder:
        """Return a vector of sizes, which may be expressions in names. A run checks that their divisions are exact."""
        if not any(isinstance(size, str) for size in shape):
            return self.draft.constant(list(shape), dtypes.INT64)
        key = tuple(shape)
        if key not in self._size_vectors:  # It takes some twenty nodes, so all layers of a model share it.
            with scopes.without_controls():
                self._size_vectors[key] = size_vector(self.draft, shape, is_exact=True)
        return self._size_vectors[key]

    def copy(self, node: Node, **changes: Any) -> Node:
        """Add the node under its own name, to stand for the old one. `changes` are the keywords of `add_like`."""
        new = self.add_like(node, name=node.name, **changes)
        self._record(node, new)
        return new

    def keep(self, node: Node) -> None:
        """Add the node with no change. If it reads only nodes that both graphs share, they share it too."""
        inputs = self.inputs(node)
        if inputs == node.inputs and self._controls(node) == node.controls:
            new = self.draft.append(node)
        else:
            new = self.add_like(node, name=node.name, inputs=inputs)
        self._record(node, new)

    def _record(self, old: Node, new: Node) -> None:
        if len(old.types) == len(new.types) == 1:
            self.values[old.output(0)] = new.output(0)
        else:
            self.values.update(zip(old.outputs, new.outputs, strict=False))
        self._new_nodes[old] = (new,)

    def add_like(
        self,
        node: Node,
        *,
        name: str | None = None,
        op: OpDef | None = None,
        inputs: Sequence[Value | None] | None = None,
        attrs: Mapping[str, Any] | None = None,
        provenance: Provenance | None = None,
        placement: Placement | None = None,
        controls: Sequence[Node] | None = None,
    ) -> Node:
        """Add a node that is like an old one, except for what is given here. `inputs` and `controls` are new."""
        new = Node(
            op or node.op,
            name or self.draft.fresh_name((op or node.op).name),
            self.inputs(node) if inputs is None else tuple(inputs),
            node.attrs if attrs is None else attrs,
            controls=self._controls(node) if controls is None else tuple(controls),
            annotations=node.annotations if op is None else scopes.without_clashes(node.annotations, op.attributes),
            source=node.source,
            provenance=provenance or node.provenance,
            placement=placement or node.placement,
            original=node,
        )
        return self.draft.append(new)

    def replace(self, node: Node, outputs: Sequence[Value | TensorHolder]) -> None:
        """Let new values stand for an old node's outputs."""
        values = [value_of(output) if isinstance(output, TensorHolder) else output for output in outputs]
        self.values.update(zip(node.outputs, values, strict=False))
        self._new_nodes[node] = tuple(value.node for value in values)

    def at(self, node: Node) -> contextlib.AbstractContextManager[None]:
        """Give an old node's line, annotations, provenance and control edges to the nodes made in the `with` block."""
        controls = tuple([TensorHolder(self.draft, control) for control in self._controls(node)])
        self.draft.source = node.source or _UNKNOWN_SOURCE
        return scopes.entered(scopes.Scope(node.annotations, controls, node.provenance.handed_on()))

    def finish(self) -> Graph:
        """Return the new graph, whose outputs stand for the old graph's."""
        return self.draft.to_graph([self.values[value] for value in self.graph.outputs], self.graph.output_names)

    def _controls(self, node: Node) -> tuple[Node, ...]:
        if not node.controls:
            return ()
        return tuple(dict.fromkeys(new for control in node.controls for new in self._new_nodes.get(control, ())))


def rewrite(graph: Graph, chosen: Collection[Node], change: Callable[[Replay, Node], object]) -> Graph:
    """Copy the graph, with `change` adding what stands for each chosen node, and drop the nodes that are then dead.

    If no node is chosen, the result is the very graph that was given.
    """
    if not chosen:
        return graph
    replay = Replay(graph)
    for node in graph.nodes:
        if node in chosen:
            with replay.at(node):
                change(replay, node)
        else:
            replay.keep(node)
    return remove_dead_nodes(replay.finish())


def remove_dead_nodes(graph: Graph) -> Graph:
    """Return the graph without the nodes that no output and no effect needs. Its inputs all stay."""
    live = {value.node for value in graph.outputs} | set(graph.inputs)
    for node in reversed(graph.nodes):
        if node in live or node.effect:
            live.add(node)
            live.update(node.controls)
            for value in node.operands:
                live.add(value.node)
    if len(live) == len(graph.nodes):
        return graph
    kept = [node for node in graph.nodes if node in live]
    return Graph(graph.name, kept, graph.outputs, graph.output_names, graph.groups)


def specialize(graph: Graph, types: Sequence[TensorType]) -> Graph:
    """Return the graph with these shapes for its inputs, so that every type rule is checked with what they imply."""
    if all(node.type.shape == type.shape for node, type in zip(graph.inputs, types, strict=True)):
        return graph
    replay = Replay(graph)
    for node in graph.nodes:
        if node.is_input:
            replay.copy(node, attrs={**node.attrs, "shape": types[node.attrs["index"]].shape})
        else:
            replay.copy(node)
    return replay.finish()
