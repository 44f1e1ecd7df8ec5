"""The passes that remove work: dead nodes, repeats, needless casts and transposes, and constants."""

from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from graphsdk import ops
from graphsdk.builder import Replay
from graphsdk.ir import REGISTRY, ArrayWeight, Node, Value, dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.graph import Graph
from graphsdk.ir.marks import MOVE_MARK
from graphsdk.ops.fixed import SATURATING
from graphsdk.ops.linalg import MATMULS, transpose_flags

# Computes one node. It is an argument because the kernels lie above this layer.
Evaluator = Callable[[Node, Sequence[Array | None]], Sequence[Array]]

# Folding Fill or BroadcastTo would trade a little time for memory that is held for good.
_ALWAYS_FOLDED_BYTES = 1 << 20
_MAX_FOLDED_GROWTH = 4
_MAX_COMPARED_BYTES = 256


def remove_dead_nodes(graph: Graph) -> Graph:
    live = {value.node for value in graph.outputs} | set(graph.inputs)
    for node in reversed(graph.nodes):
        if node in live or node.effect:
            live.add(node)
            live.update(node.controls, (value.node for value in node.operands))
    if len(live) == len(graph.nodes):
        return graph
    kept = [node for node in graph.nodes if node in live]
    return Graph(graph.name, kept, graph.outputs, graph.output_names, graph.groups)


def widen_matmuls(graph: Graph, slow: Collection[DataType]) -> Graph:
    """Spell out that products in these dtypes are done in fp32, so that the casts of weights can be folded.

    So is an fp32 product with a half-precision weight, as `shard` makes for the parts of an fp16 sum.
    """

    def is_widened(node: Node) -> bool:
        if node.type.dtype is not dtypes.FP32:
            return node.type.dtype in slow
        return node.operands[1].type.dtype is dtypes.FP16 and MOVE_MARK in node.operands[0].node.annotations

    def widen(replay: Replay, node: Node) -> None:
        wide = [v and ops.Cast(replay.tensor(v), dst_type=dtypes.FP32)._value for v in replay.inputs(node)]
        product = replay.tensor(replay.copy(node, inputs=wide).outputs[0])
        replay.replace(node, [ops.Cast(product, dst_type=node.type.dtype)._value])

    products = (node for node in graph.nodes if node.op.name in MATMULS and not reads_blocks(node))
    return rewrite(graph, set(filter(is_widened, products)), widen)


def reads_blocks(node: Node) -> bool:
    return node.op.packed is not None and any(value.type.dtype in dtypes.BLOCKS for value in node.operands)


def rewrite(graph: Graph, chosen: Collection[Node], change: Callable[[Replay, Node], object]) -> Graph:
    """Copy the graph, with `change` adding what stands for each chosen node."""
    if not chosen:
        return graph
    replay = Replay(graph)
    for node in graph.nodes:
        if node in chosen:
            with replay.at(node):
                change(replay, node)
        else:
            replay.copy(node)
    return remove_dead_nodes(replay.finish())


def merge_common_subexpressions(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}
    twins: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op.name not in ("Data", "Variable") and not (node.effect or node.controls):
            inputs = tuple([value and (twins.get(value.node, value.node), value.index) for value in node.inputs])
            if (
                twin := first.setdefault((node.op, inputs, *map(_attribute_key, node.attrs.values())), node)
            ) is not node:
                twins[node] = twin
    return rewrite(
        graph, twins, lambda replay, node: replay.replace(node, [replay.values[v] for v in twins[node].outputs])
    )


def _attribute_key(value: object) -> Hashable:
    if isinstance(value, ArrayWeight) and value.nbytes <= _MAX_COMPARED_BYTES:
        return value.dtype, value.shape, value.read().tobytes()
    return repr(value) if isinstance(value, float) else value  # 0.0 == -0.0


def simplify_casts(graph: Graph) -> Graph:
    """Skip every cast that changes no value: to the same dtype, or to a wider one on the way to another cast."""

    def source(node: Node) -> Value:
        value = node.operands[0]
        while (
            value.node.op.name == "Cast"
            and not value.node.controls
            and _holds(value.type.dtype, value.node.operands[0].type.dtype)
        ):
            value = value.node.operands[0]
        return value

    def recast(replay: Replay, node: Node) -> None:
        if (value := replay.values[sources[node]]).type.dtype is node.type.dtype:
            replay.replace(node, [value])
        else:
            replay.copy(node, inputs=[value])

    sources = {node: source(node) for node in graph.nodes if node.op.name == "Cast" and not node.controls}
    return rewrite(graph, {n for n, v in sources.items() if v != n.operands[0] or v.type.dtype is n.type.dtype}, recast)


def _holds(wide: DataType, narrow: DataType) -> bool:
    if {wide, narrow} <= dtypes.FLOATS:
        return dtypes.promote(wide, narrow) is wide
    return narrow is dtypes.BOOL or ({wide, narrow} <= dtypes.INTEGERS and np.can_cast(narrow.numpy, wide.numpy))


def fold_transposes(graph: Graph) -> Graph:
    """Let a product read its operand transposed. A tied weight then stays one weight."""

    def swaps_last_two(value: Value) -> bool:
        perm = (
            value.node.operands[1].type.ints if value.node.op.name == "Transpose" and not value.node.controls else None
        )
        count = len(perm or ())
        return count >= 2 and [axis % count for axis in perm or ()] == [*range(count - 2), count - 1, count - 2]

    def absorb(replay: Replay, node: Node) -> None:
        inputs, attrs = list(replay.inputs(node)), dict(node.attrs)
        for index, flag in enumerate(transpose_flags(attrs)):
            if swaps_last_two(node.operands[index]):
                inputs[index], attrs[flag] = replay.values[node.operands[index].node.operands[0]], not attrs[flag]
        replay.copy(node, inputs=inputs, attrs=attrs)

    products = (node for node in graph.nodes if node.op.name in MATMULS)
    return rewrite(graph, {node for node in products if any(map(swaps_last_two, node.operands[:2]))}, absorb)


def fold_constants(graph: Graph, evaluate: Evaluator) -> Graph:
    constant: set[Node] = set()
    for node in graph.nodes:
        if node.op.name == "Const" or _is_foldable(node, constant):
            constant.add(node)
    if all(node.op.name == "Const" for node in constant):
        return graph
    wanted = {v for node in graph.nodes if node not in constant for v in node.operands} | set(graph.outputs)
    last_user = {v: node for node in graph.nodes if node in constant for v in node.operands}
    arrays: dict[Value, Array] = {}

    def read(value: Value) -> Array:
        return value.node.attrs["value"].read() if value.node.op.name == "Const" else arrays[value]

    replay = Replay(graph)
    for node in graph.nodes:
        if node not in constant or node.op.name == "Const":
            replay.copy(node)
            continue
        if _is_known(node):
            results: Sequence[Array] = [np.array(node.type.ints, node.type.dtype.numpy).reshape(node.type.sizes)]
        else:
            results = evaluate(node, [None if value is None else read(value) for value in node.inputs])
        arrays.update((value, array) for value, array in zip(node.outputs, results, strict=True) if value in last_user)
        for value in node.operands:
            if last_user[value] is node:
                arrays.pop(value, None)
        for value, array in zip(node.outputs, results, strict=True):
            if value in wanted and len(node.outputs) == 1:
                replay.copy(node, op=REGISTRY["Const"], inputs=(), attrs={"value": ArrayWeight(array)})
            elif value in wanted:
                with replay.at(node):
                    replay.values[value] = replay.builder.create_const(ArrayWeight(array))._value
    return remove_dead_nodes(replay.finish())


def _is_known(node: Node) -> bool:
    return len(node.outputs) == 1 and node.type.ints is not None


def _is_foldable(node: Node, constant: set[Node]) -> bool:
    if not node.inputs or node.effect or node.controls or node.subgraphs or node.op.name in SATURATING:
        return False
    if _is_known(node):
        return True
    if reads_blocks(node):  # They are to stay packed.
        return False
    if not all(value.node in constant for value in node.operands) or not all(v.type.is_static for v in node.outputs):
        return False
    limit = max(_ALWAYS_FOLDED_BYTES, _MAX_FOLDED_GROWTH * sum(value.type.nbytes for value in node.operands))
    return sum(value.type.nbytes for value in node.outputs) <= limit
