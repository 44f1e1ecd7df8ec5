"""A model with one layer of each kind, on which a search can try many splits quickly."""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from graphsdk.builder import Replay, remove_dead_nodes
from graphsdk.ir import Graph, Node, Value
from graphsdk.transforms.shard.mesh import reads_known_shape
from graphsdk.transforms.shard.schemes.layers import ForwardPass
from graphsdk.transforms.shard.schemes.phases import Phases


class ShortModel(NamedTuple):
    """The blocks of a model that differ: as a rule the embedding, one layer, and the head."""

    graph: Graph
    cuts: Sequence[str]  # the name of the last node of each block but the last
    repeats: Sequence[int]  # how many blocks of the whole model each stands for


def shortened(forward: Graph) -> ShortModel:
    """Leave out each layer that has the same operators and types as an earlier one, and hands on a single value."""
    blocks = ForwardPass(forward, Phases(forward)).layers()
    handed_on = [_handed_on(forward, block) for block in blocks]
    kept: list[Sequence[Node]] = []
    place_of: dict[Hashable, int] = {}
    repeats: collections.Counter[int] = collections.Counter()
    bypasses: dict[Value, Value] = {}  # the input of each layer that is left out, by its output
    left_out: set[Node] = set()
    for block, (entering, leaving) in zip(blocks, itertools.pairwise([[], *handed_on]), strict=True):
        kind = tuple((node.op, node.types) for node in block)
        if kind in place_of and len(entering) == len(leaving) == 1 and entering[0].type == leaving[0].type:
            bypasses[leaving[0]] = entering[0]
            left_out.update(block)
        else:
            place_of[kind] = len(kept)
            kept.append(block)
        repeats[place_of[kind]] += 1

    replay = Replay(forward)
    for node in forward.nodes:
        if reads_known_shape(node) and node.input("x").node in left_out:
            replay.replace(node, [replay.draft.constant(list(node.input("x").type.sizes), node.type.dtype)])
        elif node not in left_out:
            replay.copy(node)
        replay.values.update((value, replay.values[bypasses[value]]) for value in node.outputs if value in bypasses)
    cuts = [block[-1].name for block in kept[:-1]]
    return ShortModel(remove_dead_nodes(replay.finish()), cuts, [repeats[place] for place in range(len(kept))])


def _handed_on(graph: Graph, block: Sequence[Node]) -> list[Value]:
    inside = set(block)

    def needs_value(reader: Node | None) -> bool:
        return reader is None or not (reader in inside or reads_known_shape(reader))

    return [value for node in block for value in node.outputs if any(map(needs_value, graph.users[value]))]
