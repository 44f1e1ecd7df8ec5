"""What gradient rules can tell of indices that come from a Sort, as those do that route rows to experts."""

from graphsdk import ops
from graphsdk.builder import value_of
from graphsdk.ir import Node, Value, dims, dtypes
from graphsdk.ops.define import Tensor


def are_distinct(indices: Tensor) -> bool:
    """Return whether the indices are those that sort a vector, so that each occurs once."""
    source = _before_rearranging(value_of(indices))
    return _is_order(source) and len(source.type.shape or ()) == 1


def are_not_negative(indices: Tensor) -> bool:
    """Return whether the indices come from a Sort, and have at most been divided by a positive number."""
    source = _before_rearranging(value_of(indices))
    if source.node.op is ops.FloorDiv and min(source.node.input("x2").type.ints or [0]) > 0:
        source = _before_rearranging(source.node.input("x1"))
    return _is_order(source)


def _is_order(value: Value) -> bool:
    return value.node.op is ops.Sort and value.index == 1


def _before_rearranging(value: Value) -> Value:
    while value.type.dtype in dtypes.INDICES and _keeps_each_element(value.node):
        value = value.node.input_list("x")[0]
    return value


def _keeps_each_element(node: Node) -> bool:
    traits = node.traits
    is_join_of_one = traits.joins_along is not None and len(node.input_list("x")) == 1
    if not traits.copies_input:
        return is_join_of_one
    counts = {dims.product(own.shape) if own.shape else dims.UNKNOWN for own in (node.input("x").type, node.type)}
    return traits.reshapes or traits.elementwise or (len(counts) == 1 and dims.UNKNOWN not in counts)
