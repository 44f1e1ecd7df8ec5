"""Finding a node by its name, and the nodes that are a few steps before and after it."""

import itertools
from collections.abc import Callable, Iterator

from graphsdk.errors import ConfigError, suggestion
from graphsdk.formats.excerpts.nodes import needs_box
from graphsdk.formats.excerpts.outline import Outline, OutlineNode
from graphsdk.ir.plan import MICROBATCH_MARK
from graphsdk.support.text import name_some

_EXAMPLES_SHOWN = 4


def find_node(outline: Outline, name: str) -> OutlineNode:
    """Return the node with this name or this output. Of a node that micro-batches repeat, return the first copy."""
    named = (node for node in outline.nodes if node.name == name)
    edges = [name, *(edge for edge, output_name in outline.output_names.items() if output_name == name)]
    producers = (outline.producers[edge] for edge in edges if edge in outline.producers)
    copies = (node for node in outline.nodes if node.name.startswith(name + MICROBATCH_MARK))
    found = next(itertools.chain(named, producers, copies), None)
    if found is not None:
        return found
    names = dict.fromkeys(node.name.partition(MICROBATCH_MARK)[0] for node in outline.nodes)
    examples = [repr(node.name) for node in outline.nodes if needs_box(node)]
    hint = suggestion(name, names) or f"; it has {name_some(examples, at_most=_EXAMPLES_SHOWN) or 'no operators'}"
    raise ConfigError(f"the graph has no node {name!r}{hint}")


def nodes_around(outline: Outline, centre: OutlineNode, steps: int) -> list[OutlineNode]:
    """Return a node, what it depends on and what depends on it, within this many steps. The nearest come first.

    No path turns round, because one that went up to a mask or a weight would come down in every layer.
    """
    found = {centre: None}
    before = itertools.islice(_rings(centre, outline.predecessors), steps)
    after = itertools.islice(_rings(centre, outline.successors), steps)
    for earlier, later in itertools.zip_longest(before, after, fillvalue=()):
        found |= dict.fromkeys([*earlier, *later])
    return list(found)


def _rings(centre: OutlineNode, neighbours: Callable[[OutlineNode], list[OutlineNode]]) -> Iterator[list[OutlineNode]]:
    """Yield the nodes that are one step away, then those that are two steps away, and so on."""
    seen, ring = {centre}, [centre]
    while ring:
        reached = dict.fromkeys(other for node in ring for other in neighbours(node))
        ring = [node for node in reached if node not in seen and needs_box(node)]
        seen.update(ring)
        yield ring
