"""Finding the nodes that take fixed ranges of a value, as those after a fused projection do."""

from fractions import Fraction
from typing import NamedTuple

from graphsdk.analysis.labels import labels_of, shape
from graphsdk.analysis.linearity import is_product
from graphsdk.ir import Graph, Node, Value
from graphsdk.ops.rules.labels import Interval

MAX_DISTANCE = 8  # nodes between a product and its slices


class Slices(NamedTuple):
    """What a node takes of a value: an interval of one dimension for each of its outputs."""

    value: Value
    dim: int
    intervals: list[Interval]


def slices_of(node: Node, value: Value) -> Slices | None:
    """Return what the node takes of the value, if it does nothing but take fixed ranges of one dimension."""
    rule = node.op.rules.slicing
    if rule is None or node.input("x") != value or not shape(value):
        return None
    if any(other.type.ints is None for other in node.operands if other != value):
        return None
    slicing = rule(node.op.by_port([own and own.type for own in node.inputs]), node.attrs, y=node.type, node=node)
    if slicing is None:
        return None
    dim, ranges = slicing
    if not all(len(part) > 0 and part.step == 1 for part in ranges):
        return None
    size = value.type.sizes[dim]
    return Slices(value, dim, [Interval(Fraction(part.start, size), Fraction(part.stop, size)) for part in ranges])


def is_fused(graph: Graph, weight: Node, dim: int) -> bool:
    """Return whether a dimension of a weight runs through a product, and is then cut into several slices."""
    reached = {(weight.outputs[0], dim, False)}  # Each has whether the product lies behind it.
    for _ in range(MAX_DISTANCE):
        following = set()
        for value, own_dim, is_after_product in reached:
            readers = [node for node in graph.users[value] if node is not None and node.provenance.is_forward]
            slices = [own for node in readers if (own := slices_of(node, value)) and own.dim == own_dim]
            if is_after_product and len({interval for own in slices for interval in own.intervals}) > 1:
                return True
            for node in readers:
                if (output_dim := _output_dim(node, value, own_dim)) is not None:
                    following.add((node.outputs[0], output_dim, is_after_product or is_product(node)))
        reached = following
    return False


def _output_dim(node: Node, value: Value, dim: int) -> int | None:
    index = node.inputs.index(value) if value in node.inputs else None
    labels = (label for label in labels_of(node) if index is not None and label.inputs.get(index) == dim)
    return next((label.outputs.get(0) for label in labels), None)
