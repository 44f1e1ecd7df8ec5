"""`quantize`: a graph's weights in a block format."""

from typing import TypeVar

from graphsdk.builder import Replay, rewrite, value_of
from graphsdk.errors import GraphError
from graphsdk.ir import Node, Value, dtypes
from graphsdk.ir.dtypes import BLOCK_SIZE, DataType
from graphsdk.ir.graph import Graph, Program
from graphsdk.ir.weights.blocks import short_name, storage_type
from graphsdk.ir.weights.derived import Quantized, Transposed
from graphsdk.ops import linalg
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.transforms.decompose import decompose, is_composite
from graphsdk.transforms.optimize.basic import fold_transposes

G = TypeVar("G", Graph, Program)


def quantize(graph: G, type: str | DataType) -> G:
    """The graph with its weights in q4_0, q4_1, q5_0, q5_1 or q8_0, or rounded to f16. They convert when first read.

    A weight is a 2-d float Const that is only multiplied from the right, or has its rows gathered. Blocks run along
    the contracted dimension or the rows; where that is no multiple of 32, the weight stays as it is.
    """
    dtype = storage_type(type)
    if isinstance(graph, Program):
        return graph._transformed([quantize(own, dtype) for own in graph.graphs], f"quantized to {short_name(dtype)}")
    if not isinstance(graph, Graph):
        raise GraphError(f"quantize takes a Graph or a Program; got {graph!r:.60}")
    return graph if dtype is dtypes.FP32 else _quantized(graph, dtype)


def _quantized(graph: Graph, dtype: DataType) -> Graph:
    graph = fold_transposes(decompose(graph, _may_multiply_by_weight, where_possible=True))
    flips = {node: flip for node in graph.nodes if (flip := _needs_flip(graph, node, dtype)) is not None}

    def change(replay: Replay, node: Node) -> None:
        if node in flips:
            weight = Transposed(node.attrs["value"]) if flips[node] else node.attrs["value"]
            replay.copy(node, attrs={"value": Quantized(weight, dtype, node.label)})
        elif node.subgraphs:
            replay.copy(node, attrs={name: quantize(branch, dtype) for name, branch in node.attrs.items()})
        else:
            inputs, attrs = list(replay.inputs(node)), dict(node.attrs)
            if node.traits.matmul and flips[node.operands[1].node]:
                assert node.traits.transpose_flags is not None
                _, flag = node.traits.transpose_flags
                attrs[flag] = not attrs[flag]
            result = replay.tensor(replay.copy(node, inputs=inputs, attrs=attrs).outputs[0])
            replay.replace(node, [value_of(as_dtype(result, node.type.dtype))])

    users = {user for node in flips for user in graph.users[node.outputs[0]] if user}
    return rewrite(graph, {*flips, *users, *(node for node in graph.nodes if node.subgraphs)}, change)


def _may_multiply_by_weight(node: Node) -> bool:
    """Whether only the node's decomposition can tell what it does with a constant matrix."""
    reads_matrix = any(value.node.is_constant and len(value.type.sizes) == 2 for value in node.operands)
    return reads_matrix and is_composite(node) and not node.traits.elementwise


def _needs_flip(graph: Graph, node: Node, dtype: DataType) -> bool | None:
    """Whether the weight must be stored transposed; None if the node is no weight that can be quantized."""
    if not node.is_constant or node.type.dtype not in dtypes.FLOATS or len(node.type.sizes) != 2:
        return None
    value = node.outputs[0]
    along = {_block_dimension(user, value) for user in graph.users[value]}
    if along not in ({0}, {1}, {0, 1}) or 0 in node.type.sizes:
        return None
    flip = along == {0} and dtype in dtypes.BLOCKS
    return flip if dtype not in dtypes.BLOCKS or node.type.sizes[not flip] % BLOCK_SIZE == 0 else None


def _block_dimension(user: Node | None, weight: Value) -> int | None:
    if user is None or user.inputs.count(weight) > 1:
        return None
    if user.traits.matmul and user.inputs[1] == weight and user.operands[0].type.dtype in dtypes.FLOATS:
        return int(linalg.transposes(user)[1])
    return 1 if user.op.name == "GatherV2" and user.operands[2].type.ints in ((0,), (-2,)) else None
