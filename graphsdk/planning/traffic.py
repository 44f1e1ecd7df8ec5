"""What a rank sends for one collective, if the ranks of its group form a ring."""

import enum
from typing import NamedTuple

from graphsdk.analysis.communication import payload_of
from graphsdk.ir import Node
from graphsdk.planning.sizes import StaticTypes


class Pattern(enum.Enum):
    """The kinds of collective, by the names that reports give them."""

    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"
    ALL_GATHER = "all-gather"
    ALL_TO_ALL = "all-to-all"
    BROADCAST = "broadcast"
    REDUCE = "reduce"
    SEND = "send"
    RECEIVE = "receive"


class Message(NamedTuple):
    """One node's communication, as far as it is the same for any rank that has the node."""

    group: str
    pattern: Pattern
    nbytes: int  # what the rank brings; for a receive, and for a reduce-scatter inside a product, what it gets
    place: int | None  # in the group: that of the peer, or of the root
    counts: tuple[int, ...] | None = None  # the bytes for each rank of the group, if an all-to-all states them
    is_result: bool = False  # `nbytes` is one rank's block of a reduce-scatter
    joins_batch: bool = False  # It travels together with the message before it.

    def bytes_on_a_link(self, group_size: int) -> int:
        """Return the bytes that pass over each link of the ring."""
        others = group_size - 1
        match self.pattern:
            case Pattern.ALL_REDUCE:
                return 2 * others * self.nbytes // group_size
            case Pattern.ALL_GATHER:
                return others * self.nbytes
            case Pattern.REDUCE_SCATTER if self.is_result:
                return others * self.nbytes
            case Pattern.REDUCE_SCATTER | Pattern.ALL_TO_ALL:
                return others * self.nbytes // group_size
        return self.nbytes if others else 0

    def bytes_sent(self, own_place: int, group_size: int) -> int:
        """Return the bytes that the rank at this place of the group sends."""
        if self.counts is not None:
            return sum(count for place, count in enumerate(self.counts) if place != own_place)
        ends_chain = (self.pattern is Pattern.REDUCE and own_place == self.place) or (
            self.pattern is Pattern.BROADCAST and (own_place + 1) % group_size == self.place
        )
        return 0 if ends_chain or self.pattern is Pattern.RECEIVE else self.bytes_on_a_link(group_size)

    def rounds(self, group_size: int) -> int:
        """Return how many messages follow one another, each of which pays a link's latency."""
        if self.joins_batch or group_size == 1:
            return 0
        if self.is_point_to_point or self.pattern is Pattern.ALL_TO_ALL:
            return 1
        return (group_size - 1) * (2 if self.pattern is Pattern.ALL_REDUCE else 1)

    @property
    def is_point_to_point(self) -> bool:
        return self.pattern in (Pattern.SEND, Pattern.RECEIVE)


def message_of(node: Node, types: StaticTypes, *, joins_batch: bool) -> Message | None:
    """Return what a node sends or receives, or None if it does neither."""
    collective = node.traits.collective
    if collective is None or collective.tells:
        return None
    element_counts = node.input(collective.count_ports[0]).type.ints if collective.count_ports else None
    places = (node.attrs.get(name) for name in ("dest_rank", "src_rank", "root_rank"))
    return Message(
        group=node.attrs["group"],
        pattern=_pattern_of(node),
        nbytes=sum(types[value].nbytes for value in payload_of(node)),
        place=next((place for place in places if place is not None), None),
        counts=element_counts and tuple(count * node.type.dtype.itemsize for count in element_counts),
        is_result=collective.scatters and collective.payload == "outputs",
        joins_batch=joins_batch,
    )


def _pattern_of(node: Node) -> Pattern:
    collective = node.traits.collective
    assert collective is not None
    if collective.direction:
        return Pattern(collective.direction)
    if collective.all_reduces:
        return Pattern.ALL_REDUCE
    if collective.scatters:
        return Pattern.REDUCE_SCATTER
    if collective.equal_blocks or collective.count_ports:
        return Pattern.ALL_TO_ALL
    if "root_rank" in node.attrs:
        return Pattern.BROADCAST if collective.same_result else Pattern.REDUCE
    return Pattern.ALL_GATHER
