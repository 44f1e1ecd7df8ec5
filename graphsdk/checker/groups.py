"""What can be wrong with groups, before any order of events matters."""

from collections.abc import Iterator, Mapping, Sequence

from graphsdk.analysis.communication import Event, Trace
from graphsdk.checker.findings import Finding, finding
from graphsdk.errors import name_ranks, suggestion
from graphsdk.ir import dims
from graphsdk.ir.node import WORLD_GROUP


def check_groups(traces: Mapping[int, Trace], world_size: int) -> list[Finding]:
    cohorts: dict[int, list[int]] = {}
    for rank, trace in traces.items():
        cohorts.setdefault(id(trace), []).append(rank)
    faults: dict[tuple[str, str], dict[int, str]] = {}  # One finding for all the ranks that have a fault.
    compared: set[tuple[str, Sequence[int]]] = set()
    for ranks in cohorts.values():
        trace = traces[ranks[0]]
        by_group: dict[str, list[Event]] = {}
        for event in trace.events:
            by_group.setdefault(event.group, []).append(event)
        for group, events in by_group.items():
            users: dict[Sequence[int] | None, list[int]] = {}
            for rank in ranks:
                users.setdefault(trace.members(group, rank, world_size), []).append(rank)
            for members, using in users.items():
                for code, message, event, concerned in _faults(trace, events, members, using, world_size):
                    for rank in concerned:
                        faults.setdefault((code, message), {}).setdefault(rank, event.label)
                if members and group != WORLD_GROUP and (group, members) not in compared:
                    compared.add((group, members))
                    for rank, other in _other_views(traces, group, members, world_size):
                        places = faults.setdefault(("group-mismatch", f"the ranks disagree on who is in {group!r}"), {})
                        places[using[0]] = f"{events[0].label} has it as {list(members)}"
                        places.setdefault(rank, f"declares it as {other}")
    return [finding(code, message, places) for (code, message), places in faults.items()]


def check_ties(traces: Mapping[int, Trace], world_size: int) -> list[Finding]:
    """Groups whose members do not sum the gradients of the same variables. Their shapes alone may well match."""
    distinct = {id(trace): trace for trace in traces.values()}
    ties = {key: [event for event in trace.events if event.tied_variable] for key, trace in distinct.items()}
    tied_groups = {
        (event.group, trace.members(event.group, rank, world_size) or ()): None
        for rank, trace in traces.items()
        for event in ties[id(trace)]
    }
    found = []
    for group, members in tied_groups:
        events = {
            rank: [event for event in ties[id(traces[rank])] if event.group == group]
            for rank in members
            if rank in traces
        }
        if len({tuple(event.tied_variable for event in own) for own in events.values()}) > 1:
            message = f"the ranks of {group!r} do not declare the same variables replicated, so no sum can join them"
            found.append(finding("tied-mismatch", message, {rank: _tied_names(own) for rank, own in events.items()}))
    return found


def _tied_names(events: Sequence[Event]) -> str:
    if not events:
        return "has none"
    names = [repr(event.tied_variable) for event in events[:4]] + (["..."] if len(events) > 4 else [])
    return f"has {', '.join(names)}, from {events[0].label} on"


def _other_views(
    traces: Mapping[int, Trace], group: str, members: Sequence[int], world_size: int
) -> Iterator[tuple[int, object]]:
    for rank in members:
        if rank in traces and group in traces[rank].groups and traces[rank].members(group, rank, world_size) != members:
            sets = [list(ranks) for ranks in traces[rank].groups[group]]
            yield rank, sets[0] if len(sets) == 1 else sets


def _faults(
    trace: Trace, events: list[Event], members: Sequence[int] | None, ranks: list[int], world_size: int
) -> Iterator[tuple[str, str, Event, list[int]]]:
    first = events[0]
    group = f"the group {first.group!r}"
    if members is None and first.group not in trace.groups:
        hint = suggestion(first.group, [WORLD_GROUP, *trace.groups])
        yield "unknown-group", f"{first.name} uses {group}, which is not declared{hint}", first, ranks
    elif members is None:
        held = name_ranks(rank for ranks in trace.groups[first.group] for rank in ranks)
        yield ("outside-group", f"{first.name} runs on a rank outside {group}, which holds {held}", first, ranks)
    elif first.group != WORLD_GROUP and max(members) >= world_size:
        yield (
            "outside-group",
            f"{group} holds rank {max(members)}, but the world has {world_size} ranks",
            first,
            ranks,
        )
    else:
        for event in events:
            for code, problem in size_faults(event, len(members)):
                yield code, f"{event.name} {problem}, but {group} has {len(members)} ranks", event, ranks
            if event.peer is not None and event.peer < len(members) and members[event.peer] in ranks:
                message = f"{event.name} waits for the rank that runs it; give each side of an exchange its own graph"
                yield "wait-cycle", message, event, [members[event.peer]]


def size_faults(event: Event, size: int) -> Iterator[tuple[str, str]]:
    """How an event does not fit a group of this size."""
    if event.rank_size not in (None, size):
        yield "wrong-rank-size", f"has rank_size={event.rank_size}"
    for rank in (event.root, event.peer):
        if rank is not None and rank >= size:
            yield "outside-group", f"names rank {rank}"
    if (counts := event.send_counts or event.recv_counts) is not None and len(counts) != size:
        yield "wrong-rank-size", f"has counts for {len(counts)} ranks"
    if event.equal_blocks and event.is_static and int(count := dims.product(event.shapes[0] or ())) % size:
        yield "wrong-rank-size", f"cuts {count} elements into equal blocks"
