"""Taking fused projections apart.

Each rank needs its heads of each of Q, K and V, which no single split of a fused weight gives. So where a product with
a weight is only ever sliced, each slice becomes a product of its own. The placement of each piece says which
segment of the user's weight it is.
"""

from collections.abc import Mapping, Sequence

from graphsdk import ops
from graphsdk.analysis.labels import NodeLabel, labels_of, shape
from graphsdk.analysis.linearity import is_product
from graphsdk.analysis.slices import MAX_DISTANCE, Slices, slices_of
from graphsdk.builder import Replay, TensorHolder, node_of, rewrite, value_of
from graphsdk.ir import Graph, Node, Value, dims
from graphsdk.ir.placement import WHOLE
from graphsdk.ops.rules.labels import Interval
from graphsdk.transforms.shard.local import add_part, slice_of

Readers = Mapping[Value, list[Node | None]]  # None stands for a use that needs the value whole


def unfuse(graph: Graph, constant: set[Node], kept: set[Value]) -> Graph:
    """Return the graph with a product for each slice of a fused one.

    `constant` are the nodes that hold weights, and the values in `kept` are not taken apart.
    """
    readers: dict[Value, list[Node | None]] = {value: [None] for value in (*graph.outputs, *kept)}
    for node in graph.nodes:
        if not node.traits.reads_only_shape:
            for value in node.operands:
                readers.setdefault(value, []).append(node)

    chosen: dict[Node, Slices] = {}
    for value, nodes in readers.items():
        slices = {node: own for node in nodes if node and (own := slices_of(node, value))}
        sliced_dims = {own.dim for own in slices.values()}
        intervals = [interval for own in slices.values() for interval in own.intervals]
        is_only_sliced = len(slices) == len(nodes) and len(sliced_dims) == 1 and len(intervals) > 1
        # The pieces that replace a node with several outputs cannot keep its name, by which a hint knows them.
        has_kept_piece = any(len(node.types) > 1 and not kept.isdisjoint(node.outputs) for node in slices)
        if not is_only_sliced or has_kept_piece:
            continue
        if _comes_from_weight(value, sliced_dims.pop(), intervals, readers, constant, kept):
            chosen |= slices

    def take_apart(replay: Replay, node: Node) -> None:
        value, dim, intervals = chosen[node]
        pieces = [_compute_piece(replay, value, dim, interval, MAX_DISTANCE) for interval in intervals]
        if len(shape(node.outputs[0])) < len(shape(value)):
            pieces = [ops.Squeeze(pieces[0], axis=[dim])]
        # In fixed point, a sum takes a Mul's products unrounded, but not a slice of them. That must stay so.
        pieces = [ops.Identity(piece) if node_of(piece).op in (ops.Mul, ops.Pow) else piece for piece in pieces]
        replay.replace(node, pieces)

    return rewrite(graph, chosen, take_apart)


def _label_through(value: Value, dim: int, intervals: Sequence[Interval]) -> NodeLabel | None:
    """Return the label of the value's node through this dimension, if the intervals cut none of its units."""
    if len(value.node.types) != 1 or value.node.effect:
        return None
    for label in labels_of(value.node):
        if label.outputs.get(0) == dim and not label.declared.counts and keeps_units_whole(label, intervals):
            return label
    return None


def keeps_units_whole(label: NodeLabel, intervals: Sequence[Interval]) -> bool:
    bounds = (bound for interval in intervals for bound in interval)
    return dims.is_static(label.units) and all((bound * int(label.units)).denominator == 1 for bound in bounds)


def _comes_from_weight(
    value: Value, dim: int, intervals: Sequence[Interval], readers: Readers, constant: set[Node], kept: set[Value]
) -> bool:
    """Whether the dimension leads back, through values that nothing else reads, to the weight of a product."""
    for _ in range(MAX_DISTANCE):
        label = _label_through(value, dim, intervals)
        if label is None:
            return False
        input_dims = {value.node.inputs[index]: own for index, own in label.inputs.items()}
        activations = [other for other in input_dims if other and other.node not in constant]
        if is_product(value.node):
            return not activations and kept.isdisjoint(input_dims)
        if len(activations) != 1 or len(readers[activations[0]]) != 1:
            return False
        value = activations[0]
        dim = input_dims[value]
    return False


def _compute_piece(replay: Replay, value: Value, dim: int, interval: Interval, reach: int) -> TensorHolder:
    """Add the nodes that compute only an interval of the value, going back through at most `reach` nodes."""
    node = value.node
    if node.is_constant:
        start, stop = interval.bounds(shape(value)[dim])
        name = replay.draft.fresh_name(f"{node.name}[{start}:{stop}]")
        placement = (node.placement or WHOLE).narrowed(dim, node.type.sizes[dim], start, stop)
        return replay.draft.constant(node.attrs["value"].part(dim, start, stop), name=name, placement=placement)
    label = _label_through(value, dim, [interval]) if reach and node.inputs else None
    if label is None:
        return slice_of(replay.tensor_for(value), dim, interval)
    inputs = list(replay.inputs(node))
    remaining = reach if is_product(node) else reach - 1
    for index, input_dim in label.inputs.items():
        operand = node.inputs[index]
        assert operand is not None
        inputs[index] = value_of(_compute_piece(replay, operand, input_dim, interval, remaining))
    return add_part(replay, replay.add_like, node, inputs, [(label, interval)])[0]
