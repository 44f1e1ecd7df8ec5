"""What a picture needs to know of a graph, in one form for graph files, ONNX models and GE's dumps."""

import collections
import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

from graphsdk.formats.pbtxt.ge.nodes import Descriptor
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS


class NodeKind(enum.Enum):
    OPERATOR = enum.auto()
    COLLECTIVE = enum.auto()
    INPUT = enum.auto()
    WEIGHT = enum.auto()  # a variable or a constant, which is drawn as a row of each node that reads it
    SIZES = enum.auto()  # a shape or a list of axes, which is not drawn


@dataclasses.dataclass(eq=False, kw_only=True)
class OutlineNode:
    """A node. Its inputs, outputs and controls are the names of edges."""

    name: str
    op: str
    kind: NodeKind
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    controls: Sequence[str] = ()
    control_edge: str = ""  # the edge by which other nodes wait for this one
    # These two are read on demand, as few of a big graph's nodes are drawn.
    attributes: Callable[[], Mapping[str, object]] = dict
    elements: Callable[[], Sequence[object] | None] = lambda: None  # of a small constant, if the file has them

    @property
    def is_stored(self) -> bool:
        return self.kind in (NodeKind.WEIGHT, NodeKind.SIZES)


class Outline:
    """The nodes of a graph, and the edges between them.

    Attributes:
        output_names: The name of each edge that is an output of the graph.
        queues: The collectives in their order. Those with the same queue are certain to run one after the other.
    """

    def __init__(
        self, name: str, nodes: Sequence[OutlineNode], types: Mapping[str, Descriptor], output_names: Mapping[str, str]
    ) -> None:
        self.name = name
        self.nodes = nodes
        self.output_names = output_names
        self.queues: dict[OutlineNode, Hashable] = {node: 0 for node in nodes if node.kind is NodeKind.COLLECTIVE}
        self.producers = {edge: node for node in nodes for edge in (*node.outputs, node.control_edge) if edge}
        self.readers: dict[str, list[OutlineNode]] = collections.defaultdict(list)
        for node in nodes:
            for edge in (*node.inputs, *node.controls):
                self.readers[edge].append(node)
        self._types = types

    def type_of(self, edge: str) -> Descriptor:
        return self._types.get(edge, Descriptor())

    def predecessors(self, node: OutlineNode) -> list[OutlineNode]:
        return [self.producers[edge] for edge in (*node.inputs, *node.controls) if edge in self.producers]

    def successors(self, node: OutlineNode) -> list[OutlineNode]:
        return [reader for edge in (*node.outputs, node.control_edge) for reader in self.readers.get(edge, ())]


def kind_of_constant(type: Descriptor) -> NodeKind:
    """Return whether a constant is a weight, or a few integers of the sort that give shapes and axes."""
    if type.dtype not in ("int32", "int64") or type.shape is None or len(type.shape) > 1:
        return NodeKind.WEIGHT
    count = math.prod(size for size in type.shape if isinstance(size, int))
    return NodeKind.SIZES if count <= MAX_KNOWN_ELEMENTS else NodeKind.WEIGHT
