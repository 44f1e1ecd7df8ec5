"""The communication in one of GE's dumps as plain data. Unlike a graph's trace, it may have gaps and no fixed order."""

from collections.abc import Sequence
from typing import NamedTuple

from graphsdk.analysis.communication import Event

UNNAMED_GROUP = ""  # the group of an event whose dump leaves the name out


class DumpedCall(NamedTuple):
    """A collective, a send or a receive. Its event has a `branch` if it may run any number of times."""

    event: Event
    stream: int | None
    subgraph: str | None
    after: int  # Bit i is set if call i of the same list must finish before this one starts.


class DumpedCommunication(NamedTuple):
    """The calls of one dump, each after those that it waits for, and what the dump does not tell about them."""

    calls: tuple[DumpedCall, ...]
    level: int = 1  # the value of DUMP_GE_GRAPH that the contents fit
    has_streams: bool = True
    has_inferred_types: bool = True
    unplaced_subgraphs: frozenset[str] = frozenset()  # These have calls, and no node is known to run them.
    unknown_operators: frozenset[str] = frozenset()  # These seem to communicate, but it is not known how.


def in_sequence(dumps: Sequence[DumpedCommunication]) -> DumpedCommunication:
    """Return the communication of a rank that runs these graphs one after the other."""
    calls: list[DumpedCall] = []
    for dump in dumps:
        start = len(calls)
        all_earlier = (1 << start) - 1
        calls += [call._replace(after=call.after << start | all_earlier) for call in dump.calls]
    return DumpedCommunication(
        calls=tuple(calls),
        level=max((dump.level for dump in dumps if dump.calls), default=1),
        has_streams=all(dump.has_streams for dump in dumps),
        has_inferred_types=all(dump.has_inferred_types for dump in dumps),
        unplaced_subgraphs=frozenset(name for dump in dumps for name in dump.unplaced_subgraphs),
        unknown_operators=frozenset(name for dump in dumps for name in dump.unknown_operators),
    )
