"""The passes of compilation. Each returns the graph it was given when it finds nothing to do."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from graphsdk import dtypes, ops
from graphsdk.builder import Replay
from graphsdk.dtypes import Array, DataType
from graphsdk.graph import Graph
from graphsdk.ir import REGISTRY, ArrayWeight, Node, Value
from graphsdk.ops.linalg import MATMULS

# Computes one node. It is an argument because the kernels lie above this layer.
Evaluator = Callable[[Node, Sequence[Array | None]], Sequence[Array]]

# Folding Fill or BroadcastTo would trade a little time for memory that is held for good.
_ALWAYS_FOLDED_BYTES = 1 << 20
_MAX_FOLDED_GROWTH = 4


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
    """Spell out that products in these dtypes are done in fp32, so that the casts of weights can be folded."""
    chosen = {node for node in graph.nodes if node.op.name in MATMULS and node.type.dtype in slow}
    if not chosen:
        return graph
    replay = Replay(graph)
    for node in graph.nodes:
        if node not in chosen:
            replay.copy(node)
            continue
        with replay.at(node):
            wide = [v and ops.Cast(replay.tensor(v), dst_type=dtypes.FP32)._value for v in replay.inputs(node)]
            product = replay.tensor(replay.copy(node, inputs=wide).outputs[0])
            replay.replace(node, [ops.Cast(product, dst_type=node.type.dtype)._value])
    return replay.finish()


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
    if not node.inputs or node.effect or node.controls or node.subgraphs:
        return False
    if _is_known(node):
        return True
    if not all(value.node in constant for value in node.operands) or not all(v.type.is_static for v in node.outputs):
        return False
    limit = max(_ALWAYS_FOLDED_BYTES, _MAX_FOLDED_GROWTH * sum(value.type.nbytes for value in node.operands))
    return sum(value.type.nbytes for value in node.outputs) <= limit
