"""Choices that every side of a collective has to make alike, derived from everybody's traces."""

from collections.abc import Mapping
from typing import NamedTuple

from graphsdk.analysis.communication import Event, Stream, Trace


class Agreement(NamedTuple):
    """About one rank's nodes outside of branches, by name."""

    guarded: frozenset[str] = frozenset()  # Some side learns its shape only in the run, so the sides compare then.
    batches: tuple[tuple[tuple[str, ...], ...], ...] = ()  # All-reduces that wait for each other, by message.


def agree(rank: int, traces: Mapping[int, Trace], world_size: int) -> Agreement:
    """`traces` are known to match, and hold those of all the ranks that this one talks to."""
    streams: dict[Stream, dict[int, list[Event]]] = {}
    for other, trace in traces.items():
        for event in trace.events:
            streams.setdefault(trace.stream(event, other, world_size), {}).setdefault(other, []).append(event)
    guarded = set()
    batches: list[dict[str, list[str]]] = []
    for by_rank in (by_rank for by_rank in streams.values() if rank in by_rank):
        is_open = False
        for own, *sides in zip(by_rank[rank], *by_rank.values(), strict=True):
            if not own.branch and not all(side.is_static for side in sides):
                guarded.add(own.name)
            can_batch = bool(own.batch) and all(side.batch == own.batch for side in sides)
            if can_batch:
                if not (is_open and all(side.joins for side in sides)):
                    batches.append({})
                batches[-1].setdefault(own.batch, []).append(own.name)
            is_open = can_batch
    shared = (batch for batch in batches if any(len(names) > 1 for names in batch.values()))
    return Agreement(frozenset(guarded), tuple(tuple(map(tuple, batch.values())) for batch in shared))
