"""Rewriting graphs so that the checks can see inside their nodes. No collective is added or removed."""

from collections.abc import Sequence

from graphsdk import ops
from graphsdk.builder import Replay, TensorHolder, node_of, rewrite
from graphsdk.ir import Node, dtypes
from graphsdk.ir.graph import Graph, map_graphs
from graphsdk.ops import linalg
from graphsdk.ops.rules.labels import never_split
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.transforms.decompose import decompose


def with_composites_decomposed(graphs: Sequence[Graph]) -> list[Graph]:
    """Decompose the operators that have no labels, so that their sums and splits are seen."""
    return map_graphs(lambda graph: decompose(graph, _has_no_labels, where_possible=True), list(graphs))


def _has_no_labels(node: Node) -> bool:
    rule = node.op.rules.sharding
    return rule is None or rule.function is never_split


def with_products_unfused(graphs: Sequence[Graph]) -> list[Graph]:
    """Take apart each product of floats that is fused with a collective, since the two parts have layout rules."""
    return map_graphs(lambda graph: rewrite(graph, set(filter(_is_fused, graph.nodes)), _unfuse), list(graphs))


def _is_fused(node: Node) -> bool:
    is_product = node.traits.collective is not None and node.traits.transpose_flags is not None
    return is_product and node.input("x1").type.dtype in dtypes.FLOATS and len(node.input("x1").type.shape or ()) > 1


def _unfuse(replay: Replay, node: Node) -> None:
    """What gives the first output keeps the node's name, and the others get names below it, as in a decomposition."""
    draft = replay.draft
    node_count = len(draft.nodes)
    outputs = _unfused_outputs(replay, node)
    for added in draft.nodes[node_count:]:
        is_result = added is node_of(outputs[0])
        draft.rename(added, node.name if is_result else draft.fresh_name(f"{node.name}/{added.op.name}"))
    replay.replace(node, outputs)


def _unfused_outputs(replay: Replay, node: Node) -> list[TensorHolder]:
    collective, group = node.traits.collective, node.attrs["group"]
    assert collective is not None
    x1 = replay.tensor_for(node.input("x1"))
    if collective.gathers_x1:
        gathered = ops.HcomAllGather(x1, node.attrs["rank_size"], group)
        gather_out = gathered if node.attrs["is_gather_out"] else replay.draft.constant([], x1.data_type)
        return [_local_product(replay, node, gathered), gather_out]
    partial = _local_product(replay, node, x1)
    if collective.scatters:
        return [ops.HcomReduceScatter(partial, "sum", group, node.attrs["rank_size"])]
    return [ops.HcomAllReduce(partial, "sum", group)]


def _local_product(replay: Replay, node: Node, x1: TensorHolder) -> TensorHolder:
    transposes_x1, transposes_x2 = linalg.transposes(node)
    product = ops.BatchMatMul(x1, replay.tensor_for(node.input("x2")), adj_x1=transposes_x1, adj_x2=transposes_x2)
    for term in (value for port in node.traits.addends[0] for value in node.input_list(port)):
        product = product + replay.tensor_for(term)
    return as_dtype(product, node.types[0].dtype)
