"""Making sizes known that the type rules leave open, since a node of unknown size can seldom be split."""

from collections.abc import Collection

from graphsdk import ops
from graphsdk.builder import Replay, remove_dead_nodes
from graphsdk.ir import Graph, Node, dims
from graphsdk.ops.reduce import SumToShape
from graphsdk.ops.rules.gradients import sum_to_known_shape
from graphsdk.ops.slicing import sizes_if_long_enough

_BATCH_NAME = "batch_size"


def with_known_sizes(graph: Graph, unnamed_batches: Collection[Node]) -> Graph:
    """Return the graph with sizes such as "length-1" for `x[:, 1:]`, and one name for dimension 0 of these inputs.

    A gradient that had to allow for any broadcast now needs none.
    """
    if not any(dims.UNKNOWN in (type.shape or ()) for node in graph.nodes for type in node.types):
        return graph
    replay = Replay(graph)
    for node in graph.nodes:
        if node in unnamed_batches:
            replay.copy(node, attrs={**node.attrs, "shape": (_BATCH_NAME, *node.attrs["shape"][1:])})
            continue
        copy = replay.copy(node)
        if node.op in _REFINEMENTS and copy.type.shape is not None:
            with replay.at(node):
                _REFINEMENTS[node.op](replay, node, copy)
    return remove_dead_nodes(replay.finish())


def _state_sliced_sizes(replay: Replay, node: Node, copy: Node) -> None:
    sizes = sizes_if_long_enough(copy)
    if sizes != copy.type.shape and dims.UNKNOWN not in sizes:
        # This changes no element. It fails the run if the feed is shorter than what the slice leaves out.
        replay.replace(node, [ops.BroadcastTo(replay.tensor(copy.outputs[0]), replay.sizes(sizes))])


def _sum_known_dimensions(replay: Replay, node: Node, copy: Node) -> None:
    total = sum_to_known_shape(replay.tensor(copy.input("x")), copy.type.shape)
    if total is not None:
        replay.replace(node, [total])


_REFINEMENTS = {ops.StridedSlice: _state_sliced_sizes, SumToShape: _sum_known_dimensions}
