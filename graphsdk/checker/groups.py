"""The checks of groups and their members, which do not depend on the order of events."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphsdk.analysis.communication import CommunicationTrace, Event
from graphsdk.checker.findings import Finding, finding
from graphsdk.errors import name_ranks, suggestion
from graphsdk.ir import dims
from graphsdk.ir.node import WORLD_GROUP

_MAX_NAMES_SHOWN = 4


class _GroupUse(NamedTuple):
    """The events in one group, of ranks that have the same trace and the same set of members."""

    group: str
    trace: CommunicationTrace
    events: list[Event]
    members: Sequence[int] | None  # None if the ranks are not in the group
    ranks: list[int]


class _Fault(NamedTuple):
    code: str
    message: str
    event: Event
    ranks: list[int]


def check_groups(traces: Mapping[int, CommunicationTrace], world_size: int) -> list[Finding]:
    """Return the errors in how these ranks declare and use groups. Ranks with the same fault share one finding."""
    places_of: dict[tuple[str, str], dict[int, str]] = {}  # by code and message
    compared: set[tuple[str, Sequence[int]]] = set()
    for use in _group_uses(traces, world_size):
        for fault in _faults(use, world_size):
            places = places_of.setdefault((fault.code, fault.message), {})
            for rank in fault.ranks:
                places.setdefault(rank, fault.event.label)
        if use.members and use.group != WORLD_GROUP and (use.group, use.members) not in compared:
            compared.add((use.group, use.members))
            for rank, declaration in _other_declarations(traces, use.group, use.members, world_size):
                places = places_of.setdefault(("group-mismatch", f"the ranks disagree on who is in {use.group!r}"), {})
                places[use.ranks[0]] = f"{use.events[0].label} has it as {list(use.members)}"
                places.setdefault(rank, f"declares it as {declaration}")
    return [finding(code, message, places) for (code, message), places in places_of.items()]


def _group_uses(traces: Mapping[int, CommunicationTrace], world_size: int) -> Iterator[_GroupUse]:
    ranks_by_trace: dict[int, list[int]] = {}
    for rank, trace in traces.items():
        ranks_by_trace.setdefault(id(trace), []).append(rank)
    for ranks in ranks_by_trace.values():
        trace = traces[ranks[0]]
        events_by_group: dict[str, list[Event]] = {}
        for event in trace.events:
            events_by_group.setdefault(event.group, []).append(event)
        for group, events in events_by_group.items():
            ranks_by_members: dict[Sequence[int] | None, list[int]] = {}
            for rank in ranks:
                ranks_by_members.setdefault(trace.members(group, rank, world_size), []).append(rank)
            for members, own_ranks in ranks_by_members.items():
                yield _GroupUse(group=group, trace=trace, events=events, members=members, ranks=own_ranks)


def _other_declarations(
    traces: Mapping[int, CommunicationTrace], group: str, members: Sequence[int], world_size: int
) -> Iterator[tuple[int, object]]:
    """Yield each member that declares the group with other members, and its declaration as a user writes it."""
    for rank in members:
        declares_group = rank in traces and group in traces[rank].groups
        if declares_group and traces[rank].members(group, rank, world_size) != members:
            rank_sets = [list(ranks) for ranks in traces[rank].groups[group]]
            yield rank, rank_sets[0] if len(rank_sets) == 1 else rank_sets


def _faults(use: _GroupUse, world_size: int) -> Iterator[_Fault]:
    first = use.events[0]
    group = f"the group {use.group!r}"
    if use.members is None and use.group not in use.trace.groups:
        hint = suggestion(use.group, [WORLD_GROUP, *use.trace.groups])
        yield _Fault("unknown-group", f"{first.name} uses {group}, which is not declared{hint}", first, use.ranks)
    elif use.members is None:
        held = name_ranks(rank for ranks in use.trace.groups[use.group] for rank in ranks)
        message = f"{first.name} runs on a rank outside {group}, which holds {held}"
        yield _Fault("outside-group", message, first, use.ranks)
    elif use.group != WORLD_GROUP and max(use.members) >= world_size:
        message = f"{group} holds rank {max(use.members)}, but the world has {world_size} ranks"
        yield _Fault("outside-group", message, first, use.ranks)
    else:
        size = len(use.members)
        for event in use.events:
            for code, problem in size_faults(event, size):
                yield _Fault(code, f"{event.name} {problem}, but {group} has {size} ranks", event, use.ranks)
            if event.peer is not None and 0 <= event.peer < size and use.members[event.peer] in use.ranks:
                message = f"{event.name} waits for the rank that runs it; give each side of an exchange its own graph"
                yield _Fault("wait-cycle", message, event, [use.members[event.peer]])


def size_faults(event: Event, size: int) -> Iterator[tuple[str, str]]:
    """Yield a code and a phrase for each way in which an event does not fit a group of this size."""
    if event.rank_size not in (None, size):
        yield "wrong-rank-size", f"has rank_size={event.rank_size}"
    for rank in (event.root, event.peer):
        if rank is not None and not 0 <= rank < size:
            yield "outside-group", f"names rank {rank}"
    counts = event.send_counts or event.recv_counts
    if counts is not None and len(counts) != size:
        yield "wrong-rank-size", f"has counts for {len(counts)} ranks"
    if event.equal_blocks and event.is_static:
        element_count = int(dims.product(event.shapes[0] or ()))
        if element_count % size:
            yield "wrong-rank-size", f"cuts {element_count} elements into equal blocks"


def check_ties(traces: Mapping[int, CommunicationTrace], world_size: int) -> list[Finding]:
    """Find the groups whose members do not sum the gradients of the same tied variables.

    The deadlock check can miss this, because the gradients of different variables may have the same shape.
    """
    distinct = {id(trace): trace for trace in traces.values()}
    tied_events = {key: [event for event in trace.events if event.tied_variable] for key, trace in distinct.items()}
    tied_groups = dict.fromkeys(
        (event.group, trace.members(event.group, rank, world_size) or ())
        for rank, trace in traces.items()
        for event in tied_events[id(trace)]
    )
    findings = []
    for group, members in tied_groups:
        events_by_rank = {
            rank: [event for event in tied_events[id(traces[rank])] if event.group == group]
            for rank in members
            if rank in traces
        }
        name_lists = {tuple(event.tied_variable for event in events) for events in events_by_rank.values()}
        if len(name_lists) > 1:
            message = f"the ranks of {group!r} do not declare the same variables replicated, so no sum can join them"
            places = {rank: _describe_tied_variables(events) for rank, events in events_by_rank.items()}
            findings.append(finding("tied-mismatch", message, places))
    return findings


def _describe_tied_variables(events: Sequence[Event]) -> str:
    if not events:
        return "has none"
    names = [repr(event.tied_variable) for event in events[:_MAX_NAMES_SHOWN]]
    if len(events) > _MAX_NAMES_SHOWN:
        names.append("...")
    return f"has {', '.join(names)}, from {events[0].label} on"
