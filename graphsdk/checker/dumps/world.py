"""All ranks' calls in one graph, with the members of their groups, which a dump never holds."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from graphsdk.analysis.communication import CommunicationTrace, Event
from graphsdk.analysis.dumped_calls import UNNAMED_GROUP, DumpedCommunication
from graphsdk.checker.dumps import doubts
from graphsdk.checker.dumps.doubts import Doubt
from graphsdk.ir.node import WORLD_GROUP, RankSets

# A group of one rank has nothing to exchange. So two ranks have only one way to form groups, and three that use one
# name cannot be two groups.
SMALLEST_GROUP = 2


class WorldCall(NamedTuple):
    event: Event
    signature: Event  # the event without what may differ between ranks that make the same call
    after: int  # as in DumpedCall
    doubt: Doubt | None  # why its group or its peer may be another


@dataclasses.dataclass(frozen=True)
class DumpedWorld:
    size: int
    calls: Mapping[int, Sequence[WorldCall]]  # Ranks with the same dump share one list.
    groups: Mapping[str, RankSets]
    assumed_groups: Sequence[str]  # the named groups whose members were not given

    def members(self, rank: int, event: Event) -> Sequence[int]:
        return CommunicationTrace((), self.groups).members(event.group, rank, self.size) or ()

    def partners(self, rank: int, event: Event) -> list[int]:
        """Return the other ranks that take part in a call and have a dump."""
        members = self.members(rank, event)
        involved = members if event.peer is None else members[event.peer : event.peer + 1]
        return [other for other in involved if other != rank and other in self.calls]

    def traces(self, calls: Mapping[int, Sequence[WorldCall]]) -> dict[int, CommunicationTrace]:
        distinct = {id(own): own for own in calls.values()}
        events = {key: tuple(call.event for call in own) for key, own in distinct.items()}
        trace_of = {key: CommunicationTrace(own, self.groups) for key, own in events.items()}
        return {rank: trace_of[id(own)] for rank, own in calls.items()}


def make_world(
    dumps: Mapping[int, DumpedCommunication], size: int, given: Mapping[str, RankSets], *, ranks_are_assumed: bool
) -> DumpedWorld:
    """Put the ranks' calls into groups: those that are `given`, and else the likeliest ones."""
    distinct = {id(dump): dump for dump in dumps.values()}
    # Dumps of several levels can be compared only in what all of them hold.
    has_names = all(dump.level == 1 for dump in distinct.values() if dump.calls)
    events = {key: [_in_a_group(call.event, size, has_names) for call in dump.calls] for key, dump in distinct.items()}
    uses: dict[str, dict[int, list[Event]]] = {}
    for rank, dump in dumps.items():
        for event in events[id(dump)]:
            uses.setdefault(event.group, {}).setdefault(rank, []).append(event)

    absent = [rank for rank in range(size) if rank not in dumps]
    groups = dict(given)
    doubt_of: dict[str, Doubt | None] = {}
    for group, events_by_rank in uses.items():
        if group != WORLD_GROUP and group not in given:
            groups[group], is_certain = _likeliest_members(events_by_rank, absent, size)
            doubt_of[group] = None if is_certain else doubts.assumed_members(group)

    def doubt_about(event: Event, is_named: bool) -> Doubt | None:
        if ranks_are_assumed and (event.direction or event.has_counts or event.group in given):
            return doubts.ASSUMED_RANKS
        if is_named:
            return doubt_of.get(event.group)
        spans_world = event.group == WORLD_GROUP and (event.rank_size is not None or size <= SMALLEST_GROUP)
        return None if spans_world else doubts.UNNAMED_GROUPS

    calls = {
        key: [
            WorldCall(event, _signature(event), call.after, doubt_about(event, event.group == call.event.group))
            for event, call in zip(events[key], dump.calls, strict=True)
        ]
        for key, dump in distinct.items()
    }
    assumed_groups = list(doubt_of) if has_names else []
    return DumpedWorld(size, {rank: calls[id(dump)] for rank, dump in dumps.items()}, groups, assumed_groups)


def _signature(event: Event) -> Event:
    return event._replace(name="", label="", branch="")


def _in_a_group(event: Event, world_size: int, has_names: bool) -> Event:
    """Give a call whose group has no name the world, unless its rank_size is smaller."""
    if has_names and event.group != UNNAMED_GROUP:
        return event
    size = _stated_size(event)
    return event._replace(group=f"unnamed, of {size}" if size and 0 < size < world_size else WORLD_GROUP)


def _stated_size(event: Event) -> int | None:
    return event.rank_size or len(event.send_counts or event.recv_counts or ()) or None


def smallest_world(events: Iterable[Event]) -> int:
    """Return the least number of ranks in which the sizes, roots and peers of these calls have room."""
    needs = [max(_stated_size(event) or 1, (event.root or 0) + 1, (event.peer or 0) + 1) for event in events]
    return max(needs, default=1)


def _likeliest_members(
    events_by_rank: Mapping[int, Sequence[Event]], absent: Sequence[int], world_size: int
) -> tuple[RankSets, bool]:
    """Return the sets of ranks for a group that these ranks use, and whether no other sets could fit better."""
    users = list(events_by_rank)
    events = [event for own in events_by_rank.values() for event in own]
    sizes = {size for event in events if (size := _stated_size(event)) and size > 0}
    if len(sizes) == 1:
        (size,) = sizes
        if size >= len(users):
            return (_filled(users, absent, size),), not absent
        # The name stands for several groups, and ranks with the same calls probably belong together.
        by_calls: dict[tuple[Event, ...], list[int]] = {}
        for rank, own in events_by_rank.items():
            by_calls.setdefault(tuple(map(_signature, own)), []).append(rank)
        is_even = all(len(ranks) % size == 0 for ranks in by_calls.values())
        ordered = [rank for ranks in by_calls.values() for rank in ranks] if is_even else users
        if absent or len(users) % size == 0:
            return _in_blocks(ordered, absent, size), size == 1
        return (tuple(users),), False

    least_size = max(smallest_world(events), SMALLEST_GROUP)
    members = _filled(users, absent, least_size)
    if len(members) < least_size:
        return (tuple(range(world_size)),), len(users) == world_size
    # A member that neither sends nor receives would not show, but every member has each collective.
    shows_all_members = not absent and (len(users) == world_size or any(event.direction is None for event in events))
    return (members,), shows_all_members and len(users) < 2 * SMALLEST_GROUP


def _filled(ranks: Sequence[int], absent: Sequence[int], size: int) -> tuple[int, ...]:
    """Return the ranks, with as many of those that have no dump as it takes to reach the size."""
    return tuple(sorted([*ranks, *absent[: max(size - len(ranks), 0)]]))


def _in_blocks(ranks: Sequence[int], absent: Sequence[int], size: int) -> RankSets:
    return tuple(_filled(ranks[start : start + size], absent, size) for start in range(0, len(ranks), size))
