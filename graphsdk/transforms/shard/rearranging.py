"""Following the segments of a dimension through Reshapes and Transposes, so that each segment can take them alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphsdk.analysis.labels import NodeLabel, labels_of
from graphsdk.analysis.linearity import first_input, rearranges
from graphsdk.builder import Replay, TensorHolder, value_of
from graphsdk.ir import Graph, Node, Value
from graphsdk.ops.rules.labels import Interval
from graphsdk.transforms.shard.local import add_part
from graphsdk.transforms.shard.unfuse import keeps_units_whole


class Rearrangement(NamedTuple):
    """A Reshape or a Transpose, with the label along which the segments lie."""

    node: Node
    label: NodeLabel

    @property
    def source(self) -> Value:
        return first_input(self.node)

    @property
    def source_dim(self) -> int:
        return self.label.inputs[0]

    @property
    def result(self) -> Value:
        return self.node.outputs[0]

    @property
    def result_dim(self) -> int:
        return self.label.outputs[0]


def element_readers(graph: Graph, value: Value) -> list[Node | None]:
    """Return the nodes that read more of a value than its shape. None stands for an output of the graph."""
    return [node for node in graph.users[value] if node is None or not node.traits.reads_only_shape]


def rearrangements_before(graph: Graph, value: Value, dim: int, segments: Sequence[Interval]) -> list[Rearrangement]:
    """Return the steps that lead to this dimension of a value, from the earliest on."""
    steps: list[Rearrangement] = []
    while step := next((own for own in _ways_through(graph, value.node, segments) if own.result_dim == dim), None):
        steps.insert(0, step)
        value, dim = step.source, step.source_dim
    return steps


def rearrangements_after(graph: Graph, value: Value, dim: int, segments: Sequence[Interval]) -> list[Rearrangement]:
    """Return the steps that this dimension of a value takes next."""
    steps: list[Rearrangement] = []
    while True:
        ways = (way for node in element_readers(graph, value) if node for way in _ways_through(graph, node, segments))
        step = next((own for own in ways if (own.source, own.source_dim) == (value, dim)), None)
        if step is None:
            return steps
        steps.append(step)
        value, dim = step.result, step.result_dim


def _ways_through(graph: Graph, node: Node, segments: Sequence[Interval]) -> Iterator[Rearrangement]:
    """There are none if another node reads the same input, which would then be needed whole anyway."""
    if rearranges(node) and not node.controls and element_readers(graph, first_input(node)) == [node]:
        yield from (Rearrangement(node, label) for label in labels_of(node) if keeps_units_whole(label, segments))


def rearranged(replay: Replay, piece: TensorHolder, segment: Interval, steps: Sequence[Rearrangement]) -> TensorHolder:
    """Add the nodes that take one segment through these steps."""
    for node, label in steps:
        inputs = [value_of(piece), *replay.inputs(node)[1:]]
        (piece,) = add_part(replay, replay.add_like, node, inputs, [(label, segment)])
    return piece
