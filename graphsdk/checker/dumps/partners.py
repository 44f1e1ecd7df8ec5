"""Which calls can meet each other, and which have no partner in any order and with any groups."""

import collections
import functools
import math

from graphsdk.analysis.communication import Event
from graphsdk.checker.deadlock import mismatches
from graphsdk.checker.dumps.world import SMALLEST_GROUP, DumpedWorld, WorldCall


def are_alike(one: Event, other: Event) -> bool:
    """Whether two signatures agree in all that the dumps tell, apart from their peers and counts."""
    if one.is_static and other.is_static and one.shapes != other.shapes:  # This settles most pairs, and quickly.
        return False
    if one.group != other.group or (one.direction is None) != (other.direction is None):
        return False
    sizes_agree = one.rank_size == other.rank_size or None in (one.rank_size, other.rank_size)
    return sizes_agree and _have_no_mismatch(one, other)


@functools.lru_cache(maxsize=1 << 16)
def _have_no_mismatch(one: Event, other: Event) -> bool:
    return not mismatches({0: one, 1: other})


def face_each_other(world: DumpedWorld, rank: int, event: Event, other: Event) -> bool:
    """Whether a partner's event is of the kind that this rank's needs: a collective, or the transfer's other side."""
    if event.group != other.group or event.peer is None or other.peer is None:
        return event.group == other.group and event.peer is None and other.peer is None
    return event.direction != other.direction and rank in world.members(rank, event)[other.peer : other.peer + 1]


class PartnerCounts:
    """Counts each rank's calls by their signatures. The counts do not depend on any order."""

    def __init__(self, world: DumpedWorld) -> None:
        self._world = world
        self._counts: dict[int, dict[Event, float]] = {}  # by the id of a list of calls
        for calls in world.calls.values():
            if id(calls) not in self._counts:
                counts = self._counts[id(calls)] = collections.defaultdict(float)
                for call in calls:
                    counts[call.signature] += math.inf if call.event.branch else 1

    def _of(self, rank: int) -> dict[Event, float]:
        return self._counts[id(self._world.calls[rank])]

    def lacks_partner(self, rank: int, call: WorldCall) -> bool:
        """Whether a call, or another with its signature, would wait for ever, whatever is assumed."""
        return bool(self.ranks_without_partner(rank, call))

    def ranks_without_partner(self, rank: int, call: WorldCall) -> list[int]:
        """Return the ranks that prove that a call lacks a partner."""
        if call.doubt is None:
            needed = self._of(rank)[call.signature]
            needed = 1 if needed == math.inf else needed
            partners = self._world.partners(rank, call.event)
            return [other for other in partners if not self._has_enough(rank, call.signature, other, needed)]

        # Any ranks could form its group, including those without a dump.
        others = [other for other in self._world.calls if other != rank]
        lacking = [other for other in others if not self._has_any(call.signature, other)]
        is_in_named_subgroup = call.event.group in self._world.assumed_groups
        if is_in_named_subgroup and call.event.rank_size is None and not self._is_shared(rank, call.event.group):
            return []  # It may be a group of this rank alone.
        return lacking if self._world.size - len(lacking) < (call.event.rank_size or SMALLEST_GROUP) else []

    def _is_shared(self, rank: int, group: str) -> bool:
        return any(event.group == group for other in self._world.calls if other != rank for event in self._of(other))

    def _has_enough(self, rank: int, signature: Event, other_rank: int, needed: float) -> bool:
        counts = self._of(other_rank)
        if signature.direction is None and counts.get(signature, 0) >= needed:
            return True
        fitting = [
            count
            for other, count in counts.items()
            if face_each_other(self._world, rank, signature, other) and are_alike(signature, other)
        ]
        return sum(fitting) >= needed

    def _has_any(self, signature: Event, other_rank: int) -> bool:
        counts = self._of(other_rank)
        if signature.direction is None and signature in counts:
            return True
        candidates = [other for other in counts if other.direction is None or other.direction != signature.direction]
        return any(are_alike(signature, other) for other in candidates)
