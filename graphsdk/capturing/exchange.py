"""Matching the ranks' calls with each other as they come in, and computing their results.

The collectives of a group are matched in the order in which each rank starts them. A send is matched with the first
receive that fits it. Neither blocks a rank; only a wait does.
"""

import collections
import dataclasses
from collections.abc import Sequence

from graphsdk.capturing.mismatches import disagreements
from graphsdk.capturing.values import results_of
from graphsdk.checker.findings import Finding
from graphsdk.formats.torch.distributed.messages import RecordedCall, RecordedGroup
from graphsdk.ir.dtypes import Array


@dataclasses.dataclass(eq=False)
class StartedCall:
    """A call that a rank has started.

    Attributes:
        number: Its place among the rank's calls.
        array: What it sends until it is matched, and then what it receives.
        sides: Once it is matched, the calls of all ranks that take part, with itself among them.
        has_failed: Whether those calls disagree.
    """

    rank: int
    number: int
    call: RecordedCall
    group: RecordedGroup
    array: Array | None
    sides: Sequence["StartedCall"] = ()
    has_failed: bool = False

    @property
    def is_done(self) -> bool:
        return bool(self.sides) and not self.has_failed


class Exchange:
    """The calls of all ranks.

    Attributes:
        calls: Each rank's calls, in the order in which it started them.
        groups: Each rank's groups by their keys, with those that it is no member of.
        mismatches: A finding for each way in which matched calls disagree, with those calls.
    """

    def __init__(self, world_size: int) -> None:
        self.calls: list[list[StartedCall]] = [[] for _ in range(world_size)]
        self.groups: list[dict[str, RecordedGroup]] = [{} for _ in range(world_size)]
        self.mismatches: list[tuple[Finding, Sequence[StartedCall]]] = []
        # The calls that are not matched yet, by group and rank.
        self._collectives = collections.defaultdict[tuple[str, int], collections.deque[StartedCall]](collections.deque)
        self._transfers = collections.defaultdict[tuple[str, int], list[StartedCall]](list)

    def start(self, rank: int, call: RecordedCall, array: Array | None) -> None:
        """Add a rank's next call, and complete it if the other sides are there."""
        started = StartedCall(rank, len(self.calls[rank]), call, self.groups[rank][call.group], array)
        self.calls[rank].append(started)
        sides = self._match_transfer(started) if call.is_point_to_point else self._match_collective(started)
        if not sides:
            return
        findings = disagreements({side.rank: side.call for side in sides}, started.group)
        self.mismatches += [(finding, sides) for finding in findings]
        arrays = [None] * len(sides) if findings else [side.array for side in sides]
        for side, result in zip(sides, results_of([side.call for side in sides], arrays), strict=True):
            side.sides, side.array, side.has_failed = sides, result, bool(findings)

    def awaited_ranks(self, started: StartedCall) -> list[int]:
        """Return the ranks whose calls an unmatched one lacks. For a receive from any rank, one of them is enough."""
        call, members = started.call, started.group.ranks
        if call.is_point_to_point:
            return [rank for rank in members if rank != started.rank] if call.peer is None else [members[call.peer]]
        position = self._collectives[call.group, started.rank].index(started)
        queues = {rank: self._queue_in(started.group, rank) for rank in members}
        return [rank for rank, queue in queues.items() if len(queue) <= position]

    def open_transfers(self, group: RecordedGroup, rank: int) -> list[StartedCall]:
        """Return a rank's sends and receives in a group that are not matched yet."""
        return [own for own in self._transfers[group.key, rank] if own.group.ranks == group.ranks]

    def _queue_in(self, group: RecordedGroup, rank: int) -> collections.deque[StartedCall]:
        """A rank that made its groups in another order has other members under the same key."""
        queue = self._collectives[group.key, rank]
        return queue if queue and queue[0].group.ranks == group.ranks else collections.deque()

    def _match_collective(self, started: StartedCall) -> list[StartedCall]:
        own_queue = self._collectives[started.group.key, started.rank]
        own_queue.append(started)
        queues = (self._queue_in(started.group, rank) for rank in reversed(started.group.ranks))
        if len(own_queue) > 1 or not all(queues):
            return []
        return [self._queue_in(started.group, rank).popleft() for rank in started.group.ranks]

    def _match_transfer(self, started: StartedCall) -> list[StartedCall]:
        group = started.group
        for rank in self.awaited_ranks(started):
            for other in self.open_transfers(group, rank):
                if are_counterparts(started, other) and other.call.tag == started.call.tag:
                    self._transfers[group.key, rank].remove(other)
                    return [started, other] if started.call.kind == "send" else [other, started]
        self._transfers[group.key, started.rank].append(started)
        return []


def are_counterparts(first: StartedCall, second: StartedCall) -> bool:
    """Return whether two calls in one group are a send and a receive that name each other's ranks."""

    def accepts(own: StartedCall, other: StartedCall) -> bool:
        return own.call.peer is None or own.group.ranks[own.call.peer] == other.rank

    return first.call.kind != second.call.kind and accepts(first, second) and accepts(second, first)
