"""Splitting a cross-entropy by its classes, so that the logits are never gathered.

No sharding rule can say this, because the ranks have to talk in the middle of the node. So only the planner gets the
label. The checker, which reads the rules, still warns of a hand-written loss on a part of the classes.
"""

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


def splits_classes(node: Node, label: NodeLabel) -> bool:
    return node.traits.cross_entropy and label.outputs.keys() == {_BACKPROP}
