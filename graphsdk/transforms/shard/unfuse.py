"""Taking fused projections apart.

Each rank needs its heads of each of Q, K and V, which no single cut of a fused weight gives. So where a product
with a weight is only ever sliced, each slice becomes a product of its own.
"""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from graphsdk import ops
from graphsdk.builder import Replay, TensorHolder
from graphsdk.ir import Node, Value, dims
from graphsdk.ir.graph import Graph
from graphsdk.ops.indexing import slice_key
from graphsdk.ops.linalg import MATMULS
from graphsdk.transforms.optimize.basic import rewrite
from graphsdk.transforms.shard.labels import Label, labels_of, shape, whole_dimensions
from graphsdk.transforms.shard.local import Span, localize, slice_of

_MAX_DISTANCE = 8  # nodes between the product and its slices


def unfuse(graph: Graph, constant: set[Node], pinned: set[Value]) -> Graph:
    users: dict[Value, list[Node | None]] = {value: [None] for value in (*graph.outputs, *pinned)}
    for node in graph.nodes:
        for value in node.operands if node.op.name != "Shape" else ():
            users.setdefault(value, []).append(node)
    chosen: dict[Node, tuple[Value, int, list[Span]]] = {}
    for value, nodes in users.items():
        slicings = {node: slicing for node in nodes if node and (slicing := _slicing(node, value))}
        cut = {dim for dim, _ in slicings.values()}
        spans = [span for _, own in slicings.values() for span in own]
        is_only_sliced = len(slicings) == len(nodes) and len(cut) == 1 and len(spans) > 1
        if is_only_sliced and _reaches_weight(value, cut.pop(), spans, users, constant, pinned):
            chosen |= {node: (value, *slicing) for node, slicing in slicings.items()}

    def take_apart(replay: Replay, node: Node) -> None:
        value, dim, spans = chosen[node]
        pieces = [_piece(replay, value, dim, span, _MAX_DISTANCE) for span in spans]
        if len(shape(node.outputs[0])) < len(shape(value)):
            pieces = [ops.Squeeze(pieces[0], axis=[dim])]
        # In fixed point, a sum takes a Mul's products unrounded, but not a slice of them.
        pieces = [ops.Identity(piece) if piece._node.op.name in ("Mul", "Pow") else piece for piece in pieces]
        replay.replace(node, [piece._value for piece in pieces])

    return rewrite(graph, chosen, take_apart)


def _slicing(node: Node, value: Value) -> tuple[int, list[Span]] | None:
    """The dimension and the parts, if the node does nothing but take fixed runs of one dimension."""
    source, op = shape(value), node.op.name
    if op not in ("Split", "SplitV", "Slice", "StridedSlice") or value != node.inputs[op == "Split"] or not source:
        return None
    if not all(other.type.ints is not None for other in node.operands if other != value):
        return None
    if op in ("Split", "SplitV"):
        cut = [(node.operands[0 if op == "Split" else 2].type.ints or (0,))[0] % len(source)]
    else:
        cut = [dim for dim in range(len(source)) if dim not in whole_dimensions(node)]
    if len(cut) != 1 or not dims.is_static(source[cut[0]]) or not source[cut[0]]:
        return None
    runs = list(_runs(node, cut[0], int(source[cut[0]])))
    if not runs or not all(len(run) and run.step == 1 for run in runs):
        return None
    return cut[0], [
        Span(Fraction(run.start, int(source[cut[0]])), Fraction(run.stop, int(source[cut[0]]))) for run in runs
    ]


def _runs(node: Node, dim: int, size: int) -> Iterator[range]:
    numbers = [value.type.ints or () for value in node.operands[1:]]
    if node.op.name == "StridedSlice":
        key = slice_key(len(shape(node.inputs[0])), *numbers, **node.attrs)
        if None not in key:
            item: Any = key[dim]
            yield range(size)[item] if isinstance(item, slice) else range(item % size, item % size + 1)
        return
    start = numbers[0][dim] if node.op.name == "Slice" else 0
    for type in node.types:
        yield range(start, start := start + type.sizes[dim])


def _label(value: Value, dim: int, spans: list[Span]) -> Label | None:
    """The producer's label through this dimension, if these spans cut none of its units."""
    for label in labels_of(value.node) if len(value.node.types) == 1 and not value.node.effect else ():
        fits = dims.is_static(label.units) and all(
            (end * int(label.units)).denominator == 1 for s in spans for end in s
        )
        if label.outputs.get(0) == dim and fits and "num_heads" not in value.node.attrs:
            return label
    return None


def _reaches_weight(
    value: Value,
    dim: int,
    spans: list[Span],
    users: Mapping[Value, list[Node | None]],
    constant: set[Node],
    pinned: set[Value],
) -> bool:
    for _ in range(_MAX_DISTANCE):
        if (label := _label(value, dim, spans)) is None:
            return False
        inputs = {value.node.inputs[index]: at for index, at in label.inputs.items()}
        varying = [other for other in inputs if other and other.node not in constant]
        if value.node.op.name in MATMULS:
            return not varying and pinned.isdisjoint(inputs)
        if len(varying) != 1 or len(users[varying[0]]) != 1:
            return False
        value, dim = varying[0], inputs[varying[0]]
    return False


def _piece(replay: Replay, value: Value, dim: int, span: Span, reach: int) -> TensorHolder:
    node, builder = value.node, replay.builder
    if node.op.name == "Const":
        start, stop = span.bounds(shape(value)[dim])
        name = builder._fresh_name(f"{node.name}[{start}:{stop}]")
        return builder.create_const(node.attrs["value"].part(dim, start, stop), name=name)
    if not reach or not node.inputs or (label := _label(value, dim, [span])) is None:
        return slice_of(replay.tensor(replay.values[value]), dim, span)
    inputs = list(replay.inputs(node))
    for index, at in label.inputs.items():
        operand = node.inputs[index]
        assert operand is not None
        inputs[index] = _piece(replay, operand, at, span, reach - (node.op.name not in MATMULS))._value
    return localize(replay, replay.add_like, node, inputs, [(label, span)])[0]
