"""The labels of a node: what its operator's sharding rule says, by the position of each input."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from graphsdk.ir import Node, Value, dims, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ops.rules.labels import Label, every_dimension, unless_broadcast

_CACHE_SIZE = 4096


class NodeLabel(NamedTuple):
    """A `Label` of one node, with its ports resolved to the inputs that are connected."""

    declared: Label
    inputs: Mapping[int, int]  # the dimension in each input, by its position in `node.inputs`
    units: Dim

    @property
    def outputs(self) -> Mapping[int, int]:
        return self.declared.outputs

    @property
    def reduction(self) -> str | None:
        return self.declared.reduction

    @property
    def follows(self) -> int | None:
        return self.declared.follows


# Every layer of a model has the same few kinds of node, and several passes ask for their labels.
_cache: dict[Hashable, tuple[NodeLabel, ...]] = {}


def shape(value: Value | None) -> dims.Shape:
    return (value.type.shape or ()) if value else ()


def has_sharding_rule(node: Node) -> bool:
    return node.op.rules.sharding is not None or node.traits.elementwise


def labels_of(node: Node) -> list[NodeLabel]:
    """Return the ways to split a node. One with an unknown rank, or with known elements, is never split."""
    if not has_sharding_rule(node) or node.type.known is not None:
        return []
    # This is all that a sharding rule may look at. A weight is left out, which the cache would keep alive.
    key = node.op, node.input_types, node.types, () if node.op.holds_data else tuple(node.attrs.items())
    labels = _cache.get(key)
    if labels is None:
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        labels = _cache[key] = tuple(resolved(node, label) for label in _declared_labels(node))
    return list(labels)


def _declared_labels(node: Node) -> Iterable[Label]:
    if any(value.type.shape is None for value in (*node.operands, *node.outputs)):
        return ()
    rule = node.op.rules.sharding
    if rule is None:
        return unless_broadcast(node, every_dimension(node, node.type))
    types = node.op.by_port(node.input_types)
    labels: Iterable[Label] = rule(types, node.attrs, y=node.type, node=node)
    return labels


def resolved(node: Node, label: Label) -> NodeLabel:
    """Return a label with its ports turned into the positions of the node's inputs."""
    inputs = {index: dim for port, dim in label.inputs.items() for index in node.input_indexes(port)}
    dimensions = [(node.inputs[index], dim) for index, dim in inputs.items()]
    dimensions += [(node.output(index), dim) for index, dim in label.outputs.items()]
    for value, dim in dimensions:
        if value and value.type.dtype in dtypes.BLOCKS and dim == len(shape(value)) - 1:
            return NodeLabel(label, inputs, value.type.sizes[dim] // dtypes.BLOCK_SIZE)  # A block is never split.
    return NodeLabel(label, inputs, label.units)
