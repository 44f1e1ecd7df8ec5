"""Estimates of sizes and work, for the choices that `shard` makes before it knows the named sizes."""

import math

from graphsdk.analysis.labels import NodeLabel, shape
from graphsdk.ir import Node, Value, dims

_NOMINAL_SIZE = 16  # stands for a named dimension


def element_count(value: Value) -> int:
    """Return the number of elements that costs are reckoned with."""
    return math.prod(map(_size_for_costs, shape(value)))


def multiply_adds(product: Node, labels: list[NodeLabel], weight_port: str) -> int:
    """Estimate the work of a product: each output element uses the weights of one output channel."""
    if product.traits.matmul:
        (index,) = product.input_indexes("x2")
        depth = _size_for_costs(shape(product.input("x2"))[labels[-1].inputs[index]])
    else:
        index = product.input_indexes(weight_port)[0]
        channel_dims = {label.inputs[index] for label in labels if index in label.inputs and label.outputs}
        sizes = shape(product.inputs[index])
        depth = math.prod(_size_for_costs(size) for dim, size in enumerate(sizes) if dim not in channel_dims)
    return element_count(product.outputs[0]) * depth


def _size_for_costs(size: dims.Dim) -> int:
    if isinstance(size, int):
        return _NOMINAL_SIZE if size == dims.UNKNOWN else size
    return max(1, int(sum(factor * _NOMINAL_SIZE ** len(names) for names, factor in dims.terms(size).items())))
