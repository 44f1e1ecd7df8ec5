"""Running all ranks' calls in whatever order lets them go on, where the dumps leave the order open."""

import bisect
from collections.abc import Mapping, Sequence

from graphsdk.checker.deadlock import count_mismatches, mismatches
from graphsdk.checker.dumps.partners import are_alike, face_each_other
from graphsdk.checker.dumps.world import DumpedWorld, WorldCall


class RankProgress:
    """How far one rank has come. Calls go by their positions in its list."""

    def __init__(self, calls: Sequence[WorldCall]) -> None:
        self.calls = calls
        self.ready: list[int] = []  # the calls that wait for no other call of this rank, in ascending order
        self._finished = 0  # a bit for each call
        self._waiting_for: dict[int, list[int]] = {}
        for position in range(len(calls)):
            self._enqueue(position)

    def finish(self, position: int) -> None:
        self.ready.remove(position)
        self._finished |= 1 << position
        for waiting in self._waiting_for.pop(position, ()):
            self._enqueue(waiting)

    def _enqueue(self, position: int) -> None:
        """Make a call ready, or let it wait for the last of its unfinished predecessors."""
        if unfinished := self.calls[position].after & ~self._finished:
            self._waiting_for.setdefault(unfinished.bit_length() - 1, []).append(position)
        else:
            bisect.insort(self.ready, position)

    def remaining(self, first: int) -> list[WorldCall]:
        """Return the unfinished calls, starting with one that is ready."""
        others = [position for position in range(len(self.calls)) if not self._finished >> position & 1]
        return [self.calls[first], *(self.calls[position] for position in others if position != first)]

    def could_swap(self, position: int) -> bool:
        """Whether another call might have met this one's partners, since they look alike and have no fixed order."""
        call = self.calls[position]
        return any(
            other.event.peer == call.event.peer
            and other.event.direction == call.event.direction
            and are_alike(other.signature, call.signature)
            for number, other in enumerate(self.calls)
            if number != position and not call.after >> number & 1 and not other.after >> position & 1
        )


def run_in_any_order(world: DumpedWorld) -> dict[int, RankProgress]:
    """Let ready calls that fit each other finish, until there are none. Return where that leaves each rank."""
    progress = {rank: RankProgress(calls) for rank, calls in world.calls.items()}
    to_try = dict.fromkeys(progress)
    while to_try:
        rank, _ = to_try.popitem()
        meetings = (_meeting(world, progress, rank, position) for position in progress[rank].ready)
        for member, position in next(filter(None, meetings), {}).items():
            progress[member].finish(position)
            to_try[member] = None
    return progress


def _meeting(world: DumpedWorld, progress: Mapping[int, RankProgress], rank: int, position: int) -> dict[int, int]:
    """Return a ready call for each rank that takes part in this one, or nothing if a rank has none that fits."""
    call = world.calls[rank][position]
    meeting = {rank: position}
    for partner in world.partners(rank, call.event):
        for candidate in progress[partner].ready:
            other = world.calls[partner][candidate]
            if face_each_other(world, rank, call.event, other.event) and are_alike(call.signature, other.signature):
                meeting[partner] = candidate
                break
        else:
            return {}
    events = {member: world.calls[member][own].event for member, own in meeting.items()}
    if mismatches(events) or (call.event.has_counts and count_mismatches(events, world.members(rank, call.event))):
        return {}
    return meeting
