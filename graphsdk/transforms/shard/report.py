"""The plan that a Program prints."""

from collections.abc import Sequence

from graphsdk.analysis.communication import communicates
from graphsdk.ir import Node, TensorType, dims
from graphsdk.ir.graph import Graph
from graphsdk.support.text import format_bytes, format_table
from graphsdk.transforms.shard.emit import Layout, RankWriter


def weight_bytes(graph: Graph, op: str) -> int:
    return sum(node.type.nbytes for node in graph.walk() if node.op.name == op and node.type.known is None)


def describe(graph: Graph, writers: Sequence[RankWriter]) -> str:
    first = writers[0]
    weights = [
        (node.name, node.type, _split(node, first.layouts[node.outputs[0]], first))
        for node in graph.nodes
        if (node.is_constant or node.is_variable) and node.type.known is None and node.type.shape
    ]
    collectives = [
        (node.name, node.operands[0].type, _size(node.operands[0].type), first.reasons[node.name])
        for node in filter(communicates, first.graph.nodes)
    ]
    whole = weight_bytes(graph, "Const") + weight_bytes(graph, "Variable")
    memory = []
    for rank, writer in enumerate(writers):
        constants, state = weight_bytes(writer.graph, "Const"), weight_bytes(writer.graph, "Variable")
        share = f"{(constants + state) / whole:.0%} of one device's" if whole else ""
        memory.append(
            (f"rank {rank}", f"{format_bytes(constants)} of weights", f"{format_bytes(state)} of variables", share)
        )
    unranked = [
        f"not split: what depends on the input {node.name!r}, whose rank is unknown; give it a shape"
        for node in graph.inputs
        if node.type.shape is None
    ]
    tables: dict[str, Sequence[Sequence[object]]] = {
        "weights": weights,
        "collectives, with what rank 0 brings": collectives,
        "memory": memory,
    }
    return "\n".join(
        [
            f"{graph.name} on {len(writers)} ranks",
            *(format_table(title, rows) for title, rows in tables.items()),
            *unranked,
        ]
    )


def _split(node: Node, layout: Layout, writer: RankWriter) -> str:
    parts = []
    for at, (dim, spans) in layout.items():
        ranges = ", ".join("{}:{}".format(*span.bounds(node.type.sizes[dim])) for span in spans)
        parts.append(
            f"split on dimension {dim}" + f" over {writer.axes[at].group}" * (len(writer.axes) > 1) + f": {ranges}"
        )
    return "; ".join(parts) or "replicated"


def _size(type: TensorType) -> str:
    count = dims.UNKNOWN if type.shape is None else dims.product((*type.shape, type.dtype.itemsize))
    return "? B" if count == dims.UNKNOWN else f"{count} B" if isinstance(count, str) else format_bytes(count)
