"""A graph's communication as a flat list of plain data, which ranks can send to each other and compare."""

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphsdk.ir import Effect, Node, Value, dims
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import WORLD_GROUP, RankSets
from graphsdk.ops.control import branches

# Above this size, an all-reduce's time goes into its bytes rather than its latency, so batching would only add a copy.
MAX_FUSED_TENSOR_BYTES = 256 << 10
MAX_FUSED_BATCH_BYTES = 4 << 20
# Two values of HcomAllReduce's attribute `fusion`. The third, 1, lets it share a message with any other.
_NEVER_FUSE = 0
_FUSE_BY_ID = 2
UNKNOWN_DTYPE = "?"  # in the events of GE's dumps, which need not tell it


class Event(NamedTuple):
    """What the other ranks must know of one communicating node. A field that does not apply to it is None."""

    name: str
    label: str
    op: str  # the operator's name
    group: str
    dtypes: tuple[str, ...]  # of the payload
    shapes: tuple[dims.Shape | None, ...]
    is_static: bool  # The shapes and the counts are known before the run.
    reduction: str | None
    root: int | None
    rank_size: int | None
    equal_blocks: bool  # The number of elements must divide by the number of ranks.
    direction: str | None  # "send" or "receive"
    peer: int | None  # the other side of a send or a receive, as a place in the group
    tag: int | None
    has_counts: bool  # Each pair of ranks exchanges its own number of elements, which the next two give if known.
    send_counts: tuple[int, ...] | None
    recv_counts: tuple[int, ...] | None
    tied_variable: str | None  # the variable whose gradient it sums over the stages of a pipeline
    branch: str = ""  # the path through If nodes that leads to it
    batch_key: str = ""  # All-reduces with the same key can share a message.
    joins_batch: bool = False  # As far as this rank is concerned, it can be sent together with the event before it.
    # On a send or a receive that `grad` added: which transfer in the other direction it carries the gradient of. The
    # transfers from one rank to another within a group are numbered from 1, so both sides get the same number.
    gradient_of: int | None = None

    @property
    def payload(self) -> str:
        """The types of the payload, as messages show them."""
        return ", ".join(f"{dtype}{dims.show(shape)}" for dtype, shape in zip(self.dtypes, self.shapes, strict=True))


class Communicator(NamedTuple):
    """Ranks that must reach some events in one order: the members of a group, or a sender and its receiver."""

    group: str
    ranks: Sequence[int]
    is_collective: bool


class CommunicationTrace(NamedTuple):
    """The events of one graph in order, and the groups that the graph and its branches declare."""

    events: tuple[Event, ...]
    groups: Mapping[str, RankSets]

    def members(self, group: str, rank: int, world_size: int) -> Sequence[int] | None:
        """Return the ranks that `group` stands for on this rank, or None if the rank is not in the group."""
        if group == WORLD_GROUP:
            return range(world_size)
        return next((ranks for ranks in self.groups.get(group, ()) if rank in ranks), None)

    def communicator(self, event: Event, rank: int, world_size: int) -> Communicator:
        """Return the communicator of one of this rank's events. The event must have passed the check of groups."""
        members = self.members(event.group, rank, world_size) or ()
        if event.peer is None:
            return Communicator(event.group, members, is_collective=True)
        peer = members[event.peer]
        sender_and_receiver = (rank, peer) if event.direction == "send" else (peer, rank)
        return Communicator(event.group, sender_and_receiver, is_collective=False)

    def to_json(self) -> str:
        return json.dumps([self.events, dict(self.groups)])

    @classmethod
    def from_json(cls, text: str) -> "CommunicationTrace":
        events, groups = json.loads(text)
        return cls(tuple(map(event_from_json, events)), {name: _as_tuples(sets) for name, sets in groups.items()})


def event_from_json(fields: list[Any]) -> Event:
    """Return the event that `json.dumps` wrote as this list."""
    return Event(*_as_tuples(fields))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def communicates(node: Node) -> bool:
    """Return whether a node is a collective, a send, a receive, or an If with one of those in a branch."""
    return Effect.COMMUNICATION in node.effect


def payload_of(node: Node) -> list[Value]:
    """Return the values that a collective sends or receives, without the inputs that only hold counts."""
    collective = node.traits.collective
    assert collective is not None
    payload = list(node.outputs if collective.payload == "outputs" else node.operands)
    return payload[:1] if collective.payload == "first input" or collective.count_ports else payload


def event_of(node: Node, *, branch: str = "", batch_key: str = "", joins_batch: bool = False) -> Event:
    """Describe a node whose operator has the `Collective` trait. The keywords go into the event as they are."""
    attrs = node.attrs
    collective = node.traits.collective
    assert collective is not None
    payload = [value.type for value in payload_of(node)]
    shapes: tuple[dims.Shape | None, ...]
    if collective.count_ports:
        # The ranks' buffers may differ in size. It is the counts that have to fit.
        send_counts, recv_counts = (node.input(port).type.ints for port in collective.count_ports)
        shapes = (None,)
        is_static = send_counts is not None and recv_counts is not None
    else:
        send_counts = recv_counts = None
        shapes = tuple(type.shape for type in payload)
        is_static = all(type.is_static for type in payload)
    return Event(
        name=node.name,
        label=node.label,
        op=node.op.name,
        group=attrs["group"],
        dtypes=tuple(str(type.dtype) for type in payload),
        shapes=shapes,
        is_static=is_static,
        reduction=reduction_of(node),
        root=attrs.get("root_rank"),
        rank_size=attrs.get("rank_size"),
        equal_blocks=collective.equal_blocks,
        direction=collective.direction,
        peer=attrs.get("dest_rank" if collective.direction == "send" else "src_rank"),
        tag=attrs.get("sr_tag"),
        has_counts=collective.count_ports is not None,
        send_counts=send_counts,
        recv_counts=recv_counts,
        tied_variable=node.provenance.tied_variable,
        branch=branch,
        batch_key=batch_key,
        joins_batch=joins_batch,
    )


def reduction_of(collective: Node) -> str | None:
    """Return how a collective reduces, such as "sum", or None if it does not. GE has two names for the attribute."""
    reduction: str | None = collective.attrs.get("reduction") or collective.attrs.get("reduce_op")
    return reduction


def trace_of(graph: Graph) -> CommunicationTrace:
    """Return a graph's events in order. An If gives those of both its branches, one branch after the other."""
    if Effect.COMMUNICATION not in graph.effect:
        return CommunicationTrace((), graph.groups)
    return CommunicationTrace(tuple(_top_level_events(graph)), _groups_with_branches(graph))


def _groups_with_branches(graph: Graph) -> dict[str, RankSets]:
    """Return the groups that a graph and its branches declare. For a name in both, the graph's counts."""
    groups: dict[str, RankSets] = {}
    for node in graph.nodes:
        if node.is_if:
            for branch in node.subgraphs.values():
                groups.update(_groups_with_branches(branch))
    groups.update(graph.groups)
    return groups


def branch_events(graph: Graph, path: str) -> Iterator[Event]:
    """Yield the events of a branch, to which `path` leads through If nodes."""
    for node in filter(communicates, graph.nodes):
        yield from _events_of(node, path)


def _events_of(node: Node, path: str) -> Iterator[Event]:
    if not node.is_if:
        yield event_of(node, branch=path)
    for name, branch in branches(node).items():
        yield from branch_events(branch, f"{path}/{name}" if path else name)


def _top_level_events(graph: Graph) -> Iterator[Event]:
    """Yield a graph's events, and mark each all-reduce that can be sent together with the one before it."""
    waiting: set[Node] = set()  # the batch so far, and every node that needs its results
    batch_group = None
    batch_bytes = 0
    transfer_numbers = _transfer_numbers(graph)
    for node in graph.nodes:
        needs_batch = bool(waiting) and depends_on(node, waiting)
        if not communicates(node):
            if needs_batch:
                waiting.add(node)
        elif batch_key := _batch_key(node):
            batch_bytes += node.type.nbytes
            fits = node.attrs["group"] == batch_group and batch_bytes <= MAX_FUSED_BATCH_BYTES
            joins_batch = bool(waiting) and fits and not needs_batch
            if not joins_batch:
                waiting = set()
                batch_group = node.attrs["group"]
                batch_bytes = node.type.nbytes
            waiting.add(node)
            yield event_of(node, batch_key=batch_key, joins_batch=joins_batch)
        elif node.direction and node.provenance.gradient_of:
            waiting = set()
            yield event_of(node)._replace(gradient_of=transfer_numbers.get(node.provenance.gradient_of))
        else:
            waiting = set()
            yield from _events_of(node, "")


def _transfer_numbers(graph: Graph) -> dict[str, int]:
    """Return the place of each send and receive among those with the same group, peer and direction, by its name."""
    counts: collections.Counter[object] = collections.Counter()
    numbers = {}
    for node in graph.nodes:
        if node.direction:
            route = (node.attrs["group"], node.attrs.get("dest_rank"), node.attrs.get("src_rank"))
            counts[route] += 1
            numbers[node.name] = counts[route]
    return numbers


def depends_on(node: Node, nodes: set[Node]) -> bool:
    """Return whether a node reads an output of one of these nodes, or has a control edge from one."""
    return any(value.node in nodes for value in node.operands) or not nodes.isdisjoint(node.controls)


def _batch_key(node: Node) -> str:
    """Return a text that is the same for all-reduces that can share a message, or "" if the node must go alone."""
    collective = node.traits.collective
    if collective is None or not collective.can_batch:
        return ""
    if not node.type.is_static or node.type.nbytes > MAX_FUSED_TENSOR_BYTES:
        return ""
    fusion = node.attrs["fusion"]
    fusion_id = node.attrs["fusion_id"]
    if fusion == _NEVER_FUSE or (fusion == _FUSE_BY_ID and fusion_id < 0):
        return ""
    batch_id = fusion_id if fusion == _FUSE_BY_ID else "automatic"
    return f"{node.type.dtype} {reduction_of(node)} {batch_id}"
