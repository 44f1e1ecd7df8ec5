"""Computing activations again in the backward pass, so that they need not be kept until then.

A dropout mask depends only on its seed and its stream, so a copy of its node draws the same one.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence

from graphsdk.analysis.linearity import is_product
from graphsdk.builder import Replay, remove_dead_nodes
from graphsdk.ir import Graph, Node, Value
from graphsdk.transforms.shard.schemes.layers import ForwardPass
from graphsdk.transforms.shard.schemes.phases import Phases
from graphsdk.transforms.shard.schemes.settings import Recompute


def with_recomputation(
    graph: Graph, phases: Phases, forward: ForwardPass, kind: Recompute, cuts: Sequence[int]
) -> Graph:
    """Return the graph in which the backward pass reads copies. No copy reaches across one of a pipeline's `cuts`."""
    if kind == "full":
        regions = list(_layer_regions(forward, cuts))
        kept = {value for region in regions for value in _handed_on(graph, phases, region)}
    else:
        regions, kept = list(_attention_regions(graph, phases, forward)), set()
    region_of = {value: region for region in regions for node in region for value in node.outputs if value not in kept}
    positions = {node: position for position, node in enumerate(graph.nodes)}
    replay = Replay(graph)
    copies: dict[Value, Value] = {}

    def recompute(region: Collection[Node], trigger: Node) -> None:
        # The control edges keep the compiler from merging the copies with their originals.
        gradients = [value for value in trigger.operands if value.node in phases.backward]
        controls = [replay.values[value].node for value in gradients] or replay.draft.nodes[-1:]
        for node in sorted(region, key=positions.__getitem__):
            is_first = not any(value.node in region for value in node.operands)
            inputs = [value and (copies if value.node in region else replay.values)[value] for value in node.inputs]
            copy = replay.add_like(
                node,
                name=replay.draft.fresh_name(f"{node.name}/recomputed"),
                inputs=inputs,
                provenance=node.provenance._replace(gradient_of=node.name),
                controls=controls if is_first else (),
            )
            copies.update(zip(node.outputs, copy.outputs, strict=True))

    for node in graph.nodes:
        if node not in phases.backward:
            replay.keep(node)
            continue
        recomputed = [value for value in node.operands if value in region_of]
        for value in recomputed:
            if value not in copies:
                recompute(region_of[value], node)
        inputs = [value and (copies if value in recomputed else replay.values)[value] for value in node.inputs]
        replay.copy(node, inputs=inputs)
    return remove_dead_nodes(replay.finish())


def _handed_on(graph: Graph, phases: Phases, layer: Collection[Node]) -> Iterator[Value]:
    """Yield the values that later layers read. Those are kept, and their recomputation starts from them."""
    for value in (value for node in layer for value in node.outputs):
        if any(reader and phases.is_forward(reader) and reader not in layer for reader in graph.users[value]):
            yield value


def _layer_regions(forward: ForwardPass, cuts: Sequence[int]) -> Iterator[set[Node]]:
    """Yield the nodes of each layer but the last, whose backward pass follows at once."""
    for start, stop in itertools.pairwise(sorted({0, *forward.layer_starts(), *cuts})):
        nodes = {node for node in forward.nodes[start:stop] if not node.effect}
        yield nodes | _masks_read_by(nodes)


def _attention_regions(graph: Graph, phases: Phases, forward: ForwardPass) -> Iterator[set[Node]]:
    """Yield the nodes of each attention that hold a number for each pair of tokens.

    The gradient of an attention operator finds its scores again by itself, so only its dropout mask is left.
    """
    for node in forward.nodes:
        if node.traits.attention:
            yield _masks_read_by([node])
        elif phases.multiplies_activations(node):
            scores = _up_to_next_products(graph, phases, node)
            if any(own.traits.whole_ports for own in scores):  # They include a softmax.
                yield scores | _masks_read_by(scores)


def _up_to_next_products(graph: Graph, phases: Phases, product: Node) -> set[Node]:
    """Return a product and what follows from it, if that ends in products of activations. Otherwise return nothing."""
    found, unvisited = {product}, [product]
    while unvisited:
        for reader in (reader for value in unvisited.pop().outputs for reader in graph.users[value]):
            if reader is None or reader in found or not phases.is_forward(reader):
                continue
            if phases.multiplies_activations(reader):
                continue
            if is_product(reader) or reader.effect:
                return set()
            found.add(reader)
            unvisited.append(reader)
    return found


def _masks_read_by(nodes: Collection[Node]) -> set[Node]:
    return {value.node for node in nodes for value in node.operands if value.node.traits.random}
