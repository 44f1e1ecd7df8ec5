"""Rewriting graphs so that the checks can see inside their nodes. No collective is added or removed."""

from collections.abc import Sequence

from graphsdk import ops
from graphsdk.builder import Replay, node_of, rewrite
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
    """Replace each MatmulAllReduce of floats by a product and an all-reduce, which have layout rules."""
    return map_graphs(lambda graph: rewrite(graph, set(filter(_is_fused, graph.nodes)), _unfuse), list(graphs))


def _is_fused(node: Node) -> bool:
    is_product = node.traits.collective is not None and node.traits.transpose_flags is not None
    return is_product and node.input("x1").type.dtype in dtypes.FLOATS and len(node.input("x1").type.shape or ()) > 1


def _unfuse(replay: Replay, node: Node) -> None:
    """The all-reduce keeps the node's name, and the others get names below it, as in a decomposition."""
    draft = replay.draft
    node_count = len(draft.nodes)
    x1, x2 = (replay.tensor_for(node.input(port)) for port in ("x1", "x2"))
    transposes_x1, transposes_x2 = linalg.transposes(node)
    partial = ops.BatchMatMul(x1, x2, adj_x1=transposes_x1, adj_x2=transposes_x2)
    for term in (value for port in node.traits.addends[0] for value in node.input_list(port)):
        partial = partial + replay.tensor_for(term)
    partial = as_dtype(partial, node.type.dtype)
    for added in draft.nodes[node_count:]:
        draft.rename(added, draft.fresh_name(f"{node.name}/{added.op.name}"))
    total = ops.HcomAllReduce(partial, "sum", node.attrs["group"])
    draft.rename(node_of(total), node.name)
    replay.replace(node, [total])
