"""A graph's communication as a flat list of plain data, which ranks can send each other."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphsdk.ir import Effect, Node, dims
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import WORLD_GROUP, RankSets
from graphsdk.ops.control import branches

SEND, RECEIVE = "HcomSend", "HcomReceive"
# Above this an all-reduce costs its bytes rather than its latency, and packing would only add a copy.
MAX_FUSED_TENSOR_BYTES = 256 << 10
MAX_FUSED_BATCH_BYTES = 4 << 20


class Event(NamedTuple):
    """One communicating node."""

    name: str
    label: str
    op: str
    group: str
    dtypes: tuple[str, ...]
    shapes: tuple[dims.Shape | None, ...]
    reduction: str | None
    root: int | None
    rank_size: int | None
    peer: int | None
    tag: int | None
    send_counts: tuple[int, ...] | None
    recv_counts: tuple[int, ...] | None
    is_static: bool  # All of the above is known before the run.
    tied: str | None = None  # the variable whose gradient it sums over the stages of a pipeline
    branch: str = ""  # The way through If nodes that leads here.
    batch: str = ""  # All-reduces with the same text here can share a message.
    joins: bool = False  # It can travel with the event before it, as far as this rank is concerned.

    @property
    def payload(self) -> str:
        return ", ".join(f"{dtype}{dims.show(shape)}" for dtype, shape in zip(self.dtypes, self.shapes, strict=True))


class Stream(NamedTuple):
    """Events that their ranks reach in one order: a group's collectives, or the sends from one rank to another."""

    group: str
    ranks: Sequence[int]
    is_collective: bool


class Trace(NamedTuple):
    events: tuple[Event, ...]
    groups: Mapping[str, RankSets]

    def members(self, group: str, rank: int, world_size: int) -> Sequence[int] | None:
        """The ranks that `group` stands for on this rank, if it is one of them."""
        if group == WORLD_GROUP:
            return range(world_size)
        return next((ranks for ranks in self.groups.get(group, ()) if rank in ranks), None)

    def stream(self, event: Event, rank: int, world_size: int) -> Stream:
        """Where a valid event of this rank belongs."""
        members = self.members(event.group, rank, world_size) or ()
        if event.peer is None:
            return Stream(event.group, members, True)
        peer = members[event.peer]
        return Stream(event.group, (rank, peer) if event.op == SEND else (peer, rank), False)

    def to_json(self) -> str:
        return json.dumps([self.events, dict(self.groups)])

    @classmethod
    def from_json(cls, text: str) -> "Trace":
        events, groups = json.loads(text)
        return cls(tuple(map(event_from_json, events)), {name: _frozen(sets) for name, sets in groups.items()})


def event_from_json(fields: list[Any]) -> Event:
    return Event(*_frozen(fields))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def communicates(node: Node) -> bool:
    return Effect.COMMUNICATION in node.effect


def event_of(node: Node) -> Event:
    attrs, collective = node.attrs, node.traits.collective
    assert collective is not None
    payload = [value.type for value in (node.outputs if collective.payload == "outputs" else node.operands)]
    counts: list[tuple[int, ...] | None] = [None, None]
    is_static = all(type.is_static for type in payload)
    shapes = tuple(type.shape for type in payload)
    if collective.count_ports:  # Its buffers may differ in size; the counts are what has to fit.
        counts = [node.input(port).type.ints for port in collective.count_ports]
        payload, shapes = payload[:1], (None,)
        is_static = None not in counts
    return Event(
        node.name,
        node.label,
        node.op.name,
        attrs["group"],
        tuple(str(type.dtype) for type in payload),
        shapes,
        attrs.get("reduction"),
        attrs.get("root_rank"),
        attrs.get("rank_size"),
        attrs.get("dest_rank", attrs.get("src_rank")),
        attrs.get("sr_tag"),
        counts[0],
        counts[1],
        is_static,
        node.provenance.tied_variable,
    )


def trace_of(graph: Graph) -> Trace:
    """The events in order. An If gives those of both its branches, one after the other."""
    if Effect.COMMUNICATION not in graph.effect:
        return Trace((), graph.groups)
    groups = {name: sets for node in graph.walk() for g in node.subgraphs.values() for name, sets in g.groups.items()}
    return Trace(tuple(_top_level_events(graph)), groups | dict(graph.groups))


def branch_events(graph: Graph, path: str) -> Iterator[Event]:
    for node in filter(communicates, graph.nodes):
        yield from _events_of(node, path)


def _events_of(node: Node, path: str) -> Iterator[Event]:
    if not node.subgraphs:
        yield event_of(node)._replace(branch=path)
    for name, branch in branches(node).items():
        yield from branch_events(branch, f"{path}/{name}" if path else name)


def _top_level_events(graph: Graph) -> Iterator[Event]:
    waiting: set[Node] = set()  # the batch so far, and every node that needs its results
    group, size = None, 0
    for node in graph.nodes:
        needs_batch = bool(waiting) and depends_on(node, waiting)
        if not communicates(node):
            if needs_batch:
                waiting.add(node)
        elif batch := _batch_key(node):
            size += node.type.nbytes
            joins = bool(waiting) and not needs_batch and group == node.attrs["group"] and size <= MAX_FUSED_BATCH_BYTES
            if not joins:
                waiting, group, size = set(), node.attrs["group"], node.type.nbytes
            waiting.add(node)
            yield event_of(node)._replace(batch=batch, joins=joins)
        else:
            waiting = set()
            yield from _events_of(node, "")


def depends_on(node: Node, nodes: set[Node]) -> bool:
    return any(value.node in nodes for value in node.operands) or not nodes.isdisjoint(node.controls)


def _batch_key(node: Node) -> str:
    attrs = node.attrs
    if (
        not (node.traits.collective and node.traits.collective.can_batch)
        or not attrs["fusion"]
        or not node.type.is_static
    ):
        return ""
    if (attrs["fusion"] == 2 and attrs["fusion_id"] < 0) or node.type.nbytes > MAX_FUSED_TENSOR_BYTES:
        return ""
    return f"{node.type.dtype} {attrs['reduction']} {attrs['fusion_id'] if attrs['fusion'] == 2 else 'automatic'}"
