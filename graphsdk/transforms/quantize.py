"""`quantize`, which stores a graph's weights in a block format."""

from graphsdk.analysis.incomplete import refuse_incomplete
from graphsdk.builder import Replay, rewrite
from graphsdk.ir import Node, Value, dtypes, layout
from graphsdk.ir.dtypes import BLOCK_SIZE, DataType
from graphsdk.ir.graph import Graph, GraphsT, graph_per_rank, map_graphs
from graphsdk.ir.weights.blocks import storage_type
from graphsdk.ir.weights.derived import Quantized, Transposed
from graphsdk.ops import linalg
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.transforms.decompose import decompose, is_composite
from graphsdk.transforms.optimize.basic import fold_transposes


def quantize(graph: GraphsT, type: str | DataType) -> GraphsT:
    """Store a graph's weights in a block format, or round them to fp16. Each is converted when it is first read.

    A weight here is a 2-d float constant that is only the right operand of products, or has its rows gathered. Blocks
    of 32 run along the contracted dimension or along the rows. If that size is no multiple of 32, the weight stays as
    it is.

    Args:
        graph: A Graph, a list with one for each rank, or a Program.
        type: One of "q4_0", "q4_1", "q5_0", "q5_1", "q8_0" and "f16", or its DataType. "f32" changes nothing.

    Returns:
        The same kind of thing as `graph`. A Program keeps its plan.

    Raises:
        ConfigError: There is no such type.
        GraphError: The weights are missing, because the graph comes from a module on the meta device.
    """
    dtype = storage_type(type)
    refuse_incomplete(graph_per_rank(graph, None), "quantize")
    return map_graphs(lambda own: _quantized(own, dtype), graph)


def _quantized(graph: Graph, dtype: DataType) -> Graph:
    if dtype is dtypes.FP32:
        return graph
    graph = fold_transposes(decompose(graph, _may_multiply_by_weight, where_possible=True))
    weights = {node for node in graph.nodes if _can_quantize(graph, node, dtype)}
    transposed = {node for node in weights if _is_stored_transposed(graph, node, dtype)}
    readers = {reader for node in weights for reader in graph.users[node.outputs[0]] if reader}

    def change(replay: Replay, node: Node) -> None:
        if node in weights:
            _copy_weight(replay, node, dtype, transpose=node in transposed)
        elif node.subgraphs:
            replay.copy(node, attrs={name: _quantized(branch, dtype) for name, branch in node.subgraphs.items()})
        else:
            attrs = dict(node.attrs)
            if node.traits.matmul and node.input("x2").node in transposed:
                assert node.traits.transpose_flags is not None
                _, flag = node.traits.transpose_flags
                attrs[flag] = not attrs[flag]
            result = replay.tensor(replay.copy(node, attrs=attrs).outputs[0])
            replay.replace(node, [as_dtype(result, node.type.dtype)])

    return rewrite(graph, weights | readers | {node for node in graph.nodes if node.subgraphs}, change)


def _copy_weight(replay: Replay, node: Node, dtype: DataType, *, transpose: bool) -> None:
    weight = node.attrs["value"]
    placement = node.placement
    declared = node.provenance.declared_layouts
    if transpose:
        weight = Transposed(weight)
        placement = placement and placement.transposed()
        declared = layout.transposed(declared)
    provenance = node.provenance._replace(declared_layouts=declared)
    replay.copy(node, attrs={"value": Quantized(weight, dtype, node.label)}, placement=placement, provenance=provenance)


def _may_multiply_by_weight(node: Node) -> bool:
    """Return whether only the node's decomposition can tell what it does with a constant matrix."""
    reads_matrix = any(value.node.is_constant and len(value.type.sizes) == 2 for value in node.operands)
    return reads_matrix and is_composite(node) and not node.traits.elementwise


def _can_quantize(graph: Graph, node: Node, dtype: DataType) -> bool:
    """Return whether the node is a weight that all its readers can take in this type."""
    if not node.is_constant or node.type.dtype not in dtypes.FLOATS or len(node.type.sizes) != 2:
        return False
    block_dims = _block_dimensions(graph, node)
    if not block_dims or None in block_dims or 0 in node.type.sizes:
        return False
    rows, columns = node.type.sizes
    stored_width = rows if _is_stored_transposed(graph, node, dtype) else columns
    return dtype not in dtypes.BLOCKS or stored_width % BLOCK_SIZE == 0


def _is_stored_transposed(graph: Graph, node: Node, dtype: DataType) -> bool:
    """Return whether a weight must be transposed, because blocks can only run along the last dimension."""
    return dtype in dtypes.BLOCKS and _block_dimensions(graph, node) == {0}


def _block_dimensions(graph: Graph, node: Node) -> set[int | None]:
    weight = node.outputs[0]
    return {_block_dimension(reader, weight) for reader in graph.users[weight]}


def _block_dimension(reader: Node | None, weight: Value) -> int | None:
    """Return the dimension along which this reader wants the blocks to run, or None if it cannot read blocks."""
    if reader is None or reader.inputs.count(weight) > 1:
        return None
    if reader.traits.matmul and reader.input("x2") == weight and reader.input("x1").type.dtype in dtypes.FLOATS:
        _, transposes_weight = linalg.transposes(reader)
        return 1 if transposes_weight else 0
    gathers_rows = reader.traits.lookup and reader.input("axis").type.ints in ((0,), (-2,))
    return 1 if gathers_rows else None
