"""The passes that remove work: dead nodes, repeats, needless casts and transposes, and constants."""

from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from graphsdk import ops
from graphsdk.builder import Replay, remove_dead_nodes, rewrite, value_of
from graphsdk.ir import ArrayWeight, Node, Value, dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.graph import Graph
from graphsdk.ops.state import Const

# Computes one node. It is an argument because the kernels lie above this layer.
Evaluator = Callable[[Node, Sequence[Array | None]], Sequence[Array]]

# Folding Fill or BroadcastTo would trade a little time for memory that is held for good.
_ALWAYS_FOLDED_BYTES = 1 << 20
_MAX_FOLDED_GROWTH = 4
_MAX_COMPARED_BYTES = 256


def widen_matmuls(graph: Graph, slow: Collection[DataType]) -> Graph:
    """Spell out that products in these dtypes are done in fp32, so that the casts of weights can be folded.

    So is an fp32 product with a half-precision weight, as `shard` makes for the parts of an fp16 sum.
    """

    def is_widened(node: Node) -> bool:
        if node.type.dtype is not dtypes.FP32:
            return node.type.dtype in slow
        return node.operands[1].type.dtype is dtypes.FP16 and node.operands[0].node.provenance.only_moves

    def widen(replay: Replay, node: Node) -> None:
        wide = [v and value_of(ops.Cast(replay.tensor(v), dst_type=dtypes.FP32)) for v in replay.inputs(node)]
        product = replay.tensor(replay.copy(node, inputs=wide).outputs[0])
        replay.replace(node, [value_of(ops.Cast(product, dst_type=node.type.dtype))])

    products = (node for node in graph.nodes if node.traits.matmul and not reads_blocks(node))
    return rewrite(graph, set(filter(is_widened, products)), widen)


def reads_blocks(node: Node) -> bool:
    return node.traits.packed_port is not None and any(value.type.dtype in dtypes.BLOCKS for value in node.operands)


def merge_common_subexpressions(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}
    twins: dict[Node, Node] = {}
    for node in graph.nodes:
        if not (node.is_input or node.is_variable) and not (node.effect or node.controls):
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
        for index, flag in enumerate(node.traits.transpose_flags or ()):
            if swaps_last_two(node.operands[index]):
                inputs[index], attrs[flag] = replay.values[node.operands[index].node.operands[0]], not attrs[flag]
        replay.copy(node, inputs=inputs, attrs=attrs)

    products = (node for node in graph.nodes if node.traits.matmul)
    return rewrite(graph, {node for node in products if any(map(swaps_last_two, node.operands[:2]))}, absorb)


def fold_constants(graph: Graph, evaluate: Evaluator) -> Graph:
    constant: set[Node] = set()
    for node in graph.nodes:
        if node.is_constant or _is_foldable(node, constant):
            constant.add(node)
    if all(node.is_constant for node in constant):
        return graph
    wanted = {v for node in graph.nodes if node not in constant for v in node.operands} | set(graph.outputs)
    last_user = {v: node for node in graph.nodes if node in constant for v in node.operands}
    arrays: dict[Value, Array] = {}

    def read(value: Value) -> Array:
        return value.node.attrs["value"].read() if value.node.is_constant else arrays[value]

    replay = Replay(graph)
    for node in graph.nodes:
        if node not in constant or node.is_constant:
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
                replay.copy(node, op=Const, inputs=(), attrs={"value": ArrayWeight(array)})
            elif value in wanted:
                with replay.at(node):
                    replay.values[value] = value_of(replay.draft.constant(ArrayWeight(array)))
    return remove_dead_nodes(replay.finish())


def _is_known(node: Node) -> bool:
    return len(node.outputs) == 1 and node.type.ints is not None


def _is_foldable(node: Node, constant: set[Node]) -> bool:
    if not node.inputs or node.effect or node.controls or node.subgraphs or node.traits.saturates:
        return False
    if _is_known(node):
        return True
    if reads_blocks(node):  # They are to stay packed.
        return False
    if not all(value.node in constant for value in node.operands) or not all(v.type.is_static for v in node.outputs):
        return False
    limit = max(_ALWAYS_FOLDED_BYTES, _MAX_FOLDED_GROWTH * sum(value.type.nbytes for value in node.operands))
    return sum(value.type.nbytes for value in node.outputs) <= limit
