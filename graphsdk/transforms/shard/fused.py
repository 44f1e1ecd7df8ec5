"""Splitting fused variables by their segments.

A fused constant is taken apart (`unfuse`), but a variable has to stay one tensor, with its name and its optimiser's
state. So a rank holds its share of each segment, laid end to end. Most nodes do not care in which order the elements of
a dimension lie, and treat that like any other part. Only the Split after the product, and the ConcatV2 that is its
gradient, pass between the fused dimension and its segments. Each gets a label for that.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from graphsdk.analysis.labels import NodeLabel, labels_of, resolved, shape
from graphsdk.analysis.linearity import rearranges
from graphsdk.ir import Graph, Node, Value, dims, dtypes
from graphsdk.ops.rules.labels import Label

Dimension = tuple[Value, int]


class Fusion(NamedTuple):
    """A node that cuts a fused dimension into its segments, or joins them."""

    node: Node
    fused: Value
    dim: int
    pieces: list[Value]

    @property
    def sizes(self) -> list[dims.Dim]:
        return [shape(piece)[self.dim] for piece in self.pieces]

    @property
    def cuts(self) -> bool:
        return self.fused.node is not self.node

    def label(self) -> NodeLabel:
        outputs = dict.fromkeys(range(len(self.node.types)), self.dim)
        return resolved(self.node, Label({"x": self.dim}, outputs, shape(self.fused)[self.dim]))


def find_fusions(graph: Graph, kept_plain: Collection[Dimension]) -> dict[Node, Fusion]:
    """Return the nodes that cut or join the segments of fused variables, but not along a `kept_plain` dimension."""
    if not any(node.is_variable for node in graph.nodes):
        return {}
    by_dimension: dict[Dimension, list[Fusion]] = {}
    for fusion in filter(None, map(_as_fusion, graph.nodes)):
        by_dimension.setdefault((fusion.fused, fusion.dim), []).append(fusion)

    found: dict[Node, Fusion] = {}
    seen: set[Dimension] = set()
    taken: set[Dimension] = set()  # A segment cannot be fused again.
    for start, at_start in by_dimension.items():
        if start in seen or not any(fusion.cuts for fusion in at_start):
            continue
        dimensions, nodes = _split_together(graph, start)
        seen |= dimensions
        fusions = [fusion for dimension in dimensions for fusion in by_dimension.get(dimension, ())]
        if not dimensions.isdisjoint(kept_plain) or not _is_fused_variable(dimensions, nodes, fusions):
            continue
        pieces = {(piece, fusion.dim) for fusion in fusions for piece in fusion.pieces}
        if taken.isdisjoint(dimensions | pieces):
            taken |= dimensions | pieces
            found |= {fusion.node: fusion for fusion in fusions}
    return found


def _as_fusion(node: Node) -> Fusion | None:
    if port := node.traits.cuts_along:
        fused, pieces, axis = node.input("x"), node.outputs, node.input(port).type.ints
    elif port := node.traits.joins_along:
        fused, pieces, axis = node.outputs[0], list(node.input_list("x")), node.input(port).type.ints
    else:
        return None
    if axis is None or len(pieces) < 2 or not all(shape(value) for value in (fused, *pieces)):
        return None
    fusion = Fusion(node, fused, axis[0] % len(shape(fused)), pieces)
    return fusion if all(dims.is_static(size) and size != 0 for size in fusion.sizes) else None


def _dimensions_of(node: Node, label: NodeLabel) -> Iterator[Dimension]:
    yield from ((value, dim) for index, dim in label.inputs.items() if (value := node.inputs[index]))
    yield from ((node.output(index), dim) for index, dim in label.outputs.items())


def _split_together(graph: Graph, start: Dimension) -> tuple[set[Dimension], set[Node]]:
    """Return the dimensions that labels connect with this one, and the nodes that have those labels."""
    dimensions, waiting = {start}, [start]
    nodes: set[Node] = set()
    while waiting:
        value, dim = waiting.pop()
        for node in filter(None, (value.node, *graph.users[value])):
            for label in labels_of(node):
                own = set(_dimensions_of(node, label))
                if (value, dim) in own:
                    nodes.add(node)
                    waiting += own - dimensions
                    dimensions |= own
    return dimensions, nodes


def _is_fused_variable(dimensions: set[Dimension], nodes: set[Node], fusions: list[Fusion]) -> bool:
    is_projection = any(node.is_variable for node in nodes) and any(map(_multiplies, nodes))
    has_one_form = (
        len({tuple(fusion.sizes) for fusion in fusions}) == 1
        and len({shape(value)[dim] for value, dim in dimensions}) == 1  # No Reshape makes heads of it.
        and not any(value.type.dtype in dtypes.BLOCKS for value, _ in dimensions)
    )
    return is_projection and has_one_form and all(map(_ignores_order, nodes))


def _ignores_order(node: Node) -> bool:
    """Return whether a node's part is computed in the same way, whichever elements of the dimension the rank has."""
    traits = node.traits
    holds_state = node.is_constant or node.is_variable or node.is_assign or traits.optimizer_step
    return holds_state or rearranges(node) or traits.elementwise or _multiplies(node) or traits.sums_elements


def _multiplies(node: Node) -> bool:
    return node.traits.matmul or node.traits.grouped
