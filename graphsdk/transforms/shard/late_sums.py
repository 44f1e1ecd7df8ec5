"""Joining the ranks' parts of a product later, where fewer elements have to be sent.

A layer of experts gives a row for each token and each of its experts, and then adds up each token's rows. Those steps
are linear, so each rank can take them on its own part, and only a row for each token needs the all-reduce.
"""

from collections.abc import Iterator

from graphsdk.analysis.linearity import is_product, is_zeros, linear_inputs
from graphsdk.ir import Graph, Node, Value, dtypes
from graphsdk.transforms.shard.planner import element_count
from graphsdk.transforms.shard.splits import AxisPlan


def node_to_sum_after(graph: Graph, product: Node, plan: AxisPlan) -> Node:
    """Return the node whose output the all-reduce of a partial product should get. It may be the product itself."""
    # A matrix product has no such steps after it, and in fixed point they would change where it is rounded.
    if not product.traits.weight_ports or product.traits.addends or len(product.types) != 1:
        return product
    if product.type.dtype is dtypes.FP16:  # A part can overflow, so it is in fp32 until it is joined.
        return product
    # The steps are followed to their end. Two partial sums that meet in a Mul then either name the same node, and the
    # caller delays only one of them, or one is joined before the Mul. The product of two parts would be wrong.
    steps = _linear_steps(graph, product.outputs[0], plan)
    return min([product, *steps], key=lambda node: element_count(node.outputs[0]))


def _linear_steps(graph: Graph, partial: Value, plan: AxisPlan) -> Iterator[Node]:
    """Yield the nodes that can work on a partial sum in turn. Each is the only reader of the one before."""
    while partial not in plan.hinted:
        readers = [node for node in graph.users[partial] if node is None or not node.traits.reads_only_shape]
        node = readers[0] if len(readers) == 1 else None
        if node is None or node in plan.node_splits or not _is_linear_in(node, partial):
            return
        if node.type.dtype.itemsize < partial.type.dtype.itemsize:  # A part can overflow where the whole does not.
            return
        partial = node.outputs[0]
        yield node


def _is_linear_in(node: Node, value: Value) -> bool:
    if len(node.types) != 1 or node.type.dtype not in dtypes.FLOATS or node.type.shape is None:
        return False
    if is_product(node):  # In fixed point, that would change where a product is rounded.
        return False
    for indexes in linear_inputs(node.outputs[0]):
        others = [other for index in indexes if (other := node.inputs[index]) and other != value]
        if len(others) == len(indexes) - 1 and all(map(is_zeros, others)):
            return True
    return False
