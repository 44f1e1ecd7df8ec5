"""The passes that remove work: repeated nodes, needless casts and transposes, and whatever is constant."""

from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from graphsdk import ops
from graphsdk.builder import Replay, remove_dead_nodes, rewrite, value_of
from graphsdk.ir import ArrayWeight, Node, Value, dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.graph import Graph
from graphsdk.ops.state import Const
from graphsdk.transforms.optimize.patterns import inputs_with

# Computes one node. The passes get it as an argument, because they may not import the kernels.
Evaluator = Callable[[Node, Sequence[Array | None]], Sequence[Array]]

# A large result is folded only if it is at most a few times the size of its inputs. Folding a Fill or a BroadcastTo
# would save a little time, and hold much memory for good.
_ALWAYS_FOLDED_BYTES = 1 << 20
_MAX_FOLDED_GROWTH = 4
# Constants up to this size count as equal if their elements are. Larger ones must be the same weight.
_MAX_COMPARED_BYTES = 256


def reads_blocks(node: Node) -> bool:
    """Whether one of the node's inputs is in a block format."""
    return node.traits.packed_port is not None and any(value.type.dtype in dtypes.BLOCKS for value in node.operands)


def widen_matmuls(graph: Graph, slow_dtypes: Collection[DataType]) -> Graph:
    """Compute the matrix products of these dtypes in fp32 between Casts, so that the Casts of weights can be folded.

    An fp32 product with an fp16 weight gets its Cast too, if `shard` made it for one rank's part of an fp16 sum.
    """

    def needs_casts(node: Node) -> bool:
        if not node.traits.matmul or reads_blocks(node):
            return False
        if node.type.dtype is not dtypes.FP32:
            return node.type.dtype in slow_dtypes
        return node.input("x2").type.dtype is dtypes.FP16 and node.input("x1").node.provenance.only_moves

    def add_casts(replay: Replay, node: Node) -> None:
        def cast(value: Value, dtype: DataType) -> Value:
            return value_of(ops.Cast(replay.tensor(value), dst_type=dtype))

        inputs = [None if value is None else cast(value, dtypes.FP32) for value in replay.inputs(node)]
        (product,) = replay.copy(node, inputs=inputs).outputs
        replay.replace(node, [cast(product, node.type.dtype)])

    return rewrite(graph, set(filter(needs_casts, graph.nodes)), add_casts)


def merge_common_subexpressions(graph: Graph) -> Graph:
    """Replace each node that repeats an earlier one, with the same operator, inputs and attributes, by that one."""
    first_with_key: dict[Hashable, Node] = {}
    original_of: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.is_input or node.is_variable or node.effect or node.controls:
            continue
        inputs = [
            None if value is None else (original_of.get(value.node, value.node), value.index) for value in node.inputs
        ]
        key = (node.op, tuple(inputs), *map(_attribute_key, node.attrs.values()))
        original = first_with_key.setdefault(key, node)
        if original is not node:
            original_of[node] = original

    def use_original(replay: Replay, duplicate: Node) -> None:
        replay.replace(duplicate, [replay.values[value] for value in original_of[duplicate].outputs])

    return rewrite(graph, original_of, use_original)


def _attribute_key(value: object) -> Hashable:
    """Return a key that is equal for two values of an attribute only if they give the same results."""
    if isinstance(value, ArrayWeight) and value.nbytes <= _MAX_COMPARED_BYTES:
        return value.dtype, value.shape, value.read().tobytes()
    return repr(value) if isinstance(value, float) else value  # As floats, 0.0 and -0.0 would be equal.


def simplify_casts(graph: Graph) -> Graph:
    """Skip every Cast that changes no value: one to the same dtype, or to a wider one on the way to another Cast."""
    sources: dict[Node, Value] = {}
    for node in filter(_is_skippable_cast, graph.nodes):
        source = _before_lossless_casts(node.input("x"))
        if source != node.input("x") or source.type.dtype is node.type.dtype:
            sources[node] = source

    def cast_from_source(replay: Replay, node: Node) -> None:
        source = replay.values[sources[node]]
        if source.type.dtype is node.type.dtype:
            replay.replace(node, [source])
        else:
            replay.copy(node, inputs=[source])

    return rewrite(graph, sources, cast_from_source)


def _is_skippable_cast(node: Node) -> bool:
    return node.op is ops.Cast and not node.controls


def _before_lossless_casts(value: Value) -> Value:
    while _is_skippable_cast(value.node) and _is_lossless(value.node.input("x").type.dtype, value.type.dtype):
        value = value.node.input("x")
    return value


def _is_lossless(source: DataType, target: DataType) -> bool:
    """Whether the target dtype holds every value of the source dtype."""
    if {source, target} <= dtypes.FLOATS:
        return dtypes.promote(target, source) is target
    if {source, target} <= dtypes.INTEGERS:
        return np.can_cast(source.numpy, target.numpy)
    return source is dtypes.BOOL


def fold_transposes(graph: Graph) -> Graph:
    """Fold the Transpose of an operand into its matrix product. A tied weight then stays one weight."""
    ports = ("x1", "x2")

    def has_transposed_operand(node: Node) -> bool:
        return node.traits.matmul and any(_is_transposed_matrix(node.input(port)) for port in ports)

    def fold(replay: Replay, node: Node) -> None:
        assert node.traits.transpose_flags is not None
        untransposed = {}
        attrs = dict(node.attrs)
        for port, flag in zip(ports, node.traits.transpose_flags, strict=True):
            operand = node.input(port)
            if _is_transposed_matrix(operand):
                untransposed[port] = replay.values[operand.node.input("x")]
                attrs[flag] = not attrs[flag]
        replay.copy(node, inputs=inputs_with(replay, node, untransposed), attrs=attrs)

    return rewrite(graph, set(filter(has_transposed_operand, graph.nodes)), fold)


def _is_transposed_matrix(value: Value) -> bool:
    """Whether the value comes from a Transpose that swaps the last two dimensions and no others."""
    if value.node.op is not ops.Transpose or value.node.controls:
        return False
    perm = value.node.input("perm").type.ints
    if perm is None or len(perm) < 2:
        return False
    rank = len(perm)
    return [axis % rank for axis in perm] == [*range(rank - 2), rank - 1, rank - 2]


def fold_constants(graph: Graph, evaluate: Evaluator) -> Graph:
    """Compute the nodes that depend only on constants and known shapes, and put constants in their place."""
    constant_nodes: set[Node] = set()
    for node in graph.nodes:
        if node.is_constant or _is_foldable(node, constant_nodes):
            constant_nodes.add(node)
    if all(node.is_constant for node in constant_nodes):
        return graph
    needed_at_run_time = {value for node in graph.nodes if node not in constant_nodes for value in node.operands}
    needed_at_run_time.update(graph.outputs)
    # An intermediate result is kept only until its last folded reader, since it may be as large as a weight.
    last_folded_reader = {value: node for node in graph.nodes if node in constant_nodes for value in node.operands}
    intermediates: dict[Value, Array] = {}

    def read(value: Value) -> Array:
        return value.node.attrs["value"].read() if value.node.is_constant else intermediates[value]

    def compute(node: Node) -> Sequence[Array]:
        if _is_known_from_type(node):
            return [np.array(node.type.ints, node.type.dtype.numpy).reshape(node.type.sizes)]
        return evaluate(node, [None if value is None else read(value) for value in node.inputs])

    replay = Replay(graph)
    for node in graph.nodes:
        if node.is_constant or node not in constant_nodes:
            replay.copy(node)
            continue
        for value, array in zip(node.outputs, compute(node), strict=True):
            if value in last_folded_reader:
                intermediates[value] = array
            if value in needed_at_run_time:
                _replace_by_constant(replay, value, array)
        for value in node.operands:
            if last_folded_reader[value] is node:
                intermediates.pop(value, None)
    return remove_dead_nodes(replay.finish())


def _replace_by_constant(replay: Replay, value: Value, array: Array) -> None:
    node = value.node
    if len(node.types) == 1:  # The constant can keep the node's name.
        replay.copy(node, op=Const, inputs=(), attrs={"value": ArrayWeight(array)})
    else:
        with replay.at(node):
            replay.values[value] = value_of(replay.draft.constant(ArrayWeight(array)))


def _is_known_from_type(node: Node) -> bool:
    return len(node.types) == 1 and node.type.ints is not None


def _is_foldable(node: Node, constant_nodes: set[Node]) -> bool:
    if not node.inputs or node.effect or node.controls or node.subgraphs or node.traits.saturates:
        return False
    if _is_known_from_type(node):
        return True
    if reads_blocks(node):  # Packed weights must stay packed.
        return False
    has_constant_inputs = all(value.node in constant_nodes for value in node.operands)
    if not has_constant_inputs or not all(type.is_static for type in node.types):
        return False
    input_bytes = sum(value.type.nbytes for value in node.operands)
    output_bytes = sum(type.nbytes for type in node.types)
    return output_bytes <= max(_ALWAYS_FOLDED_BYTES, _MAX_FOLDED_GROWTH * input_bytes)
