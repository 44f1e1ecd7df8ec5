"""Giving each sum over ranks its own collective again, where `shard` let several share one.

On one device, the gradients from Q, K and V are each rounded before they are added. For the bits to be the same, each
must be joined and rounded alone here too.
"""

import functools
import operator

from graphsdk.builder import Replay, remove_dead_nodes
from graphsdk.ir import Graph, Node, Value


def with_separate_sums(graph: Graph) -> Graph:
    """Return the graph with the steps from each Add of parts to its collective repeated for each term of that Add."""
    if not any(node.provenance.adds_parts for node in graph.nodes):
        return graph
    replay = Replay(graph)
    terms: dict[Value, list[Value]] = {}  # the new values whose sum an old one is, while they are not joined
    for node in graph.nodes:
        counts = [len(terms[value]) for value in node.operands if value in terms]
        if node.provenance.adds_parts and node.traits.addends:
            terms[node.outputs[0]] = [
                term for value in node.operands for term in terms.get(value, [replay.values[value]])
            ]
            replay.copy(node)
        elif counts and not node.traits.reads_only_shape:
            _repeat_for_each_term(replay, node, terms, counts[0])
        else:
            replay.copy(node)
    return remove_dead_nodes(replay.finish())


def _repeat_for_each_term(replay: Replay, node: Node, terms: dict[Value, list[Value]], count: int) -> None:
    copies = []
    for index in range(count):
        inputs = [terms[value][index] if value in terms else value and replay.values[value] for value in node.inputs]
        name = replay.draft.fresh_name(f"{node.name}/{node.op.name}")
        copies.append(replay.add_like(node, name=name, inputs=inputs))
    is_joined = node.traits.collective is not None and not _is_joined_again(replay.graph, node)
    sums = []
    for index, value in enumerate(node.outputs):
        own_terms = [copy.outputs[index] for copy in copies]
        if not is_joined:
            terms[value] = own_terms
        with replay.at(node):
            sums.append(functools.reduce(operator.add, map(replay.tensor, own_terms)))
    replay.replace(node, sums)


def _is_joined_again(graph: Graph, collective: Node) -> bool:
    """Whether the result is still partial along another axis of the mesh."""
    readers = graph.users[collective.outputs[0]]
    return bool(readers) and all(
        reader and reader.traits.collective and reader.attrs.get("reduction") == "sum" for reader in readers
    )
