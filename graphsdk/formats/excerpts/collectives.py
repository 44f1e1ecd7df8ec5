"""The picture of a graph's collectives: their order, and which of them needs the result of which."""

from collections.abc import Hashable, Iterator, Sequence

import onnx

from graphsdk.formats.excerpts.canvas import BoxRow, Canvas
from graphsdk.formats.excerpts.nodes import name_row, peer_rows
from graphsdk.formats.excerpts.outline import NodeKind, Outline, OutlineNode

_FEEDS = "feeds"
_THEN = "then"


def draw_collectives(outline: Outline, calls: Sequence[OutlineNode], title: str) -> onnx.ModelProto:
    """Draw these collectives, each with its number among all of the graph's."""
    canvas = Canvas(title)
    numbers = {call: number for number, call in enumerate(outline.queues, start=1)}  # as `info` counts
    needed = direct_dependencies(outline, calls)
    last_in_queue: dict[Hashable, OutlineNode] = {}
    for call in calls:
        inputs = [_edge(source, _FEEDS, numbers[source]) for source in needed[call]]
        previous = last_in_queue.get(outline.queues[call])
        if previous is not None and previous not in needed[call]:
            inputs.append(_edge(previous, _THEN, numbers[previous]))
        last_in_queue[outline.queues[call]] = call

        outputs = []
        for label in (_FEEDS, _THEN):
            outputs.append(_edge(call, label, numbers[call]))
            canvas.set_label(outputs[-1], label)
        named = name_row(outline, call)
        rows = [BoxRow(f"{numbers[call]}. {named.label}", named.type), *peer_rows(call)]
        details = {"type": named.type, **call.attributes()}
        canvas.add_box(call.op, call.name, rows=rows, inputs=inputs, outputs=outputs, details=details)
    return canvas.model


def _edge(source: OutlineNode, label: str, number: int) -> str:
    return f"{number}. {source.name} {label}"


def direct_dependencies(outline: Outline, calls: Sequence[OutlineNode]) -> dict[OutlineNode, list[OutlineNode]]:
    """Return the calls that each one depends on, without those that it also depends on through another of them.

    Through the residual stream, each all-reduce of a transformer would otherwise have an edge from every earlier one.
    """
    # A set of calls is an integer, with a bit for each.
    bits = {call: 1 << index for index, call in enumerate(calls)}
    upstream: dict[OutlineNode, int] = {}
    for node in _sources_first(outline, calls):
        upstream[node] = 0
        for source in _data_sources(outline, node):
            upstream[node] |= upstream.get(source, 0) | bits.get(source, 0)

    direct = {}
    for call in calls:
        earlier = [other for other in calls if upstream[call] & bits[other] and other is not call]
        indirect = 0
        for other in earlier:
            indirect |= upstream[other]
        direct[call] = [other for other in earlier if not indirect & bits[other]]
    return direct


def _data_sources(outline: Outline, node: OutlineNode) -> list[OutlineNode]:
    """Return a node's predecessors. One that only gives a shape needs no collective to have run."""
    return [source for source in outline.predecessors(node) if source.kind is not NodeKind.SIZES]


def _sources_first(outline: Outline, calls: Sequence[OutlineNode]) -> Iterator[OutlineNode]:
    """Yield the calls and all that they depend on, each after its sources. GE's dumps are not in such an order."""
    seen: set[OutlineNode] = set()
    stack = [(call, False) for call in reversed(calls)]
    while stack:
        node, has_sources_done = stack.pop()
        if has_sources_done:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += ((source, False) for source in _data_sources(outline, node))
