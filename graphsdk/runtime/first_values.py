"""The first values of the variables that an Executor's rank receives, which it keeps only until they are used."""

from graphsdk.builder import Replay
from graphsdk.ir import FileWeight, MissingWeight, Node, Weight
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph

_MIN_BYTES = 4 << 10  # Smaller ones stay, since a type may hold the values of a short list of integers.


class ReleasableWeight(Weight):
    """A weight that can let go of its data, and is a missing weight from then on."""

    def __init__(self, source: Weight) -> None:
        super().__init__(source.dtype, source.shape)
        self._source = source

    @property
    def is_missing(self) -> bool:
        return self._source.is_missing

    def read(self) -> Array:
        return self._source.read()

    def part(self, dim: int, start: int, stop: int) -> Weight:
        return self._source.part(dim, start, stop)

    def release(self) -> None:
        if not self.is_missing:
            self._source = MissingWeight(self.dtype, self.shape)


def with_releasable_first_values(graph: Graph) -> Graph:
    """Return a graph that will not hold a second copy of its variables. It must run on only one rank."""
    if not any(map(_is_worth_releasing, graph.nodes)):
        return graph
    replay = Replay(graph)  # `rewrite` would drop the dead nodes, which a run may fetch.
    for node in graph.nodes:
        if _is_worth_releasing(node):
            replay.copy(node, attrs={**node.attrs, "value": ReleasableWeight(node.attrs["value"])})
        else:
            replay.copy(node)
    return replay.finish()


def _is_worth_releasing(node: Node) -> bool:
    return node.is_variable and node.type.nbytes >= _MIN_BYTES and not isinstance(node.attrs["value"], FileWeight)
