"""Query heads that meet the keys or values of other heads than on one device."""

from collections.abc import Iterator
from typing import NamedTuple

from graphsdk.analysis.labels import NodeLabel, labels_of
from graphsdk.comparison.causes import RootCause
from graphsdk.comparison.matches import Matches
from graphsdk.ir import Node, Value

_HEAD_DIM_OF_PRODUCT = 1  # in [batch, heads, queries, keys]


class _HeadLabels(NamedTuple):
    queries: NodeLabel
    keys: NodeLabel  # It has the values too.


def wrong_kv_head(value: Value, matches: Matches) -> RootCause | None:
    """Return the cause if attention, or one of its two products, pairs heads that do not belong together."""
    node = value.node
    if not _may_be_attention(node, matches):
        return None
    references = [own for own in matches.reference.nodes if own.op is node.op and len(own.inputs) == len(node.inputs)]
    for reference in references:
        for labels in _head_labels(reference):
            for rank in matches.nodes(node):
                if mismatch := _mismatch(node, reference, labels, rank, matches):
                    remedy = "give each rank the KV heads of its own query heads; consecutive query heads share one"
                    return RootCause("wrong-kv-head", node, f"on rank {rank}, {mismatch}", remedy)
    return None


def _may_be_attention(node: Node, matches: Matches) -> bool:
    if node.traits.matmul:
        return all(node.input(port).node in matches.from_feeds for port in ("x1", "x2"))
    return any(label.follows is not None for label in labels_of(node))


def _head_labels(node: Node) -> Iterator[_HeadLabels]:
    """In a plain product, one batch dimension of both operands stands for the two labels."""
    labels = labels_of(node)
    is_product_by_heads = node.traits.matmul and len(node.type.shape or ()) > 3
    for label in labels:
        if label.follows is not None:
            yield _HeadLabels(labels[label.follows], label)
        elif is_product_by_heads and label.outputs.get(0) == _HEAD_DIM_OF_PRODUCT and label.inputs.keys() >= {0, 1}:
            yield _HeadLabels(label, label._replace(inputs={1: label.inputs[1]}))


def _mismatch(node: Node, reference: Node, labels: _HeadLabels, rank: int, matches: Matches) -> str | None:
    """Describe the first of a rank's query heads that meets a wrong head, going by where the reference has each."""

    def heads_at(index: int, label: NodeLabel) -> list[list[int]]:
        part, whole = node.inputs[index], reference.inputs[index]
        if part is None or whole is None or rank not in matches.nodes(part.node):
            return []
        expected, dim = matches.expected[whole], label.inputs[index]
        head_width = expected.exact.shape[dim] // int(label.units)
        return expected.locate(matches.arrays(part)[rank], dim, matches.tolerance, width=head_width)

    query_heads = heads_at(0, labels.queries)
    for index in labels.keys.inputs if query_heads else ():
        kv_heads = heads_at(index, labels.keys)
        for place, query_head in enumerate(query_heads if kv_heads else ()):
            met = kv_heads[place * len(kv_heads) // len(query_heads)]
            wanted = [head * int(labels.keys.units) // int(labels.queries.units) for head in query_head]
            if set(wanted).isdisjoint(met):
                port = node.op.port_of_each(len(node.inputs))[index].name
                return f"query head {query_head[0]} meets head {met[0]} of the reference's {port}, and not {wanted[0]}"
    return None
