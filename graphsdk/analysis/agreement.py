"""Choices that all sides of a collective have to make alike. Each rank derives them from the traces of all."""

from collections.abc import Mapping
from typing import NamedTuple

from graphsdk.analysis.communication import CommunicationTrace, Communicator, Event

Message = tuple[str, ...]  # the names of the all-reduces that are packed into one message
Batch = tuple[Message, ...]  # messages that are sent at the same point


class Agreement(NamedTuple):
    """The choices for one rank's nodes outside of branches. It names the nodes."""

    # Collectives whose shape some rank learns only in the run, so that the ranks must compare it then.
    guarded: frozenset[str] = frozenset()
    # All-reduces that are held back until all of their batch are ready.
    batches: tuple[Batch, ...] = ()


def agree(rank: int, traces: Mapping[int, CommunicationTrace], world_size: int) -> Agreement:
    """Return the choices for a rank. `traces` must match, and hold those of all the ranks that it talks to."""
    guarded = set()
    batches: list[dict[str, list[str]]] = []  # for each batch, the nodes' names by batch key
    for events_by_rank in _events_by_communicator(traces, world_size).values():
        if rank not in events_by_rank:
            continue
        is_batch_open = False
        for own, *sides in zip(events_by_rank[rank], *events_by_rank.values(), strict=True):
            if not own.branch and not all(side.is_static for side in sides):
                guarded.add(own.name)
            can_batch = bool(own.batch_key) and all(side.batch_key == own.batch_key for side in sides)
            if can_batch:
                joins_open_batch = is_batch_open and all(side.joins_batch for side in sides)
                if not joins_open_batch:
                    batches.append({})
                batches[-1].setdefault(own.batch_key, []).append(own.name)
            is_batch_open = can_batch
    worthwhile = [batch for batch in batches if any(len(names) > 1 for names in batch.values())]
    return Agreement(frozenset(guarded), tuple(tuple(map(tuple, batch.values())) for batch in worthwhile))


def _events_by_communicator(
    traces: Mapping[int, CommunicationTrace], world_size: int
) -> dict[Communicator, dict[int, list[Event]]]:
    events: dict[Communicator, dict[int, list[Event]]] = {}
    for rank, trace in traces.items():
        for event in trace.events:
            communicator = trace.communicator(event, rank, world_size)
            events.setdefault(communicator, {}).setdefault(rank, []).append(event)
    return events
