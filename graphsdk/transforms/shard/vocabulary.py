"""Splitting a cross-entropy by its classes, and an embedding's gradient by its rows, so that no rank has all of them.

No sharding rule can say this, because a rank's part is more than the same node on slices. So only the planner gets the
labels. The checker, which reads the rules, still warns of a hand-written loss on a part of the classes.
"""

from graphsdk import ops
from graphsdk.analysis.labels import NodeLabel, resolved, shape
from graphsdk.ir import Node, dims
from graphsdk.ops.rules.labels import Label

_BACKPROP = 1  # the output that has the classes; the loss is whole on every rank


def labels_of_classes(node: Node) -> list[NodeLabel]:
    """Return the label along the classes, if the node is a cross-entropy with a known number of them."""
    if not node.traits.cross_entropy or node.input("labels").type.shape is None:
        return []
    sizes = shape(node.input("features"))
    if not sizes or not dims.is_static(sizes[-1]):
        return []
    dim = len(sizes) - 1
    return [resolved(node, Label({"features": dim}, {_BACKPROP: dim}, sizes[dim]))]


def labels_of_segments(node: Node) -> list[NodeLabel]:
    """Return the label along the rows of a table's gradient, if the node adds that up and their number is known."""
    is_gradient = node.op is ops.UnsortedSegmentSum and node.provenance.gradient_of is not None
    if not is_gradient or not node.type.is_static or node.input("segment_ids").type.shape is None:
        return []
    return [resolved(node, Label({}, {0: 0}, node.type.sizes[0]))]


def splits_classes(node: Node, label: NodeLabel) -> bool:
    return node.traits.cross_entropy and label.outputs.keys() == {_BACKPROP}
