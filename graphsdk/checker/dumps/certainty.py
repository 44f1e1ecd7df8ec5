"""The check of one graph's dumps. It runs the checks of `gs.check`, and then asks which findings are certain."""

import dataclasses
from collections.abc import Callable, Sequence

from graphsdk.checker.deadlock import UNMATCHED, check_communication
from graphsdk.checker.dumps import doubts
from graphsdk.checker.dumps.doubts import Doubt, as_uncertain
from graphsdk.checker.dumps.orders import run_in_any_order
from graphsdk.checker.dumps.partners import PartnerCounts, are_alike, face_each_other
from graphsdk.checker.dumps.world import DumpedWorld, WorldCall
from graphsdk.checker.findings import Finding, finding
from graphsdk.checker.groups import check_groups
from graphsdk.errors import name_ranks


def check_world(world: DumpedWorld, open_order: Doubt) -> list[Finding]:
    """Return the findings in one graph. `open_order` says why calls without an edge between them have no order."""
    in_listed_order = check_communication(world.traces(world.calls), world.size)
    if not in_listed_order:
        return []
    counts = PartnerCounts(world)
    findings = _group_faults(world) or _StuckRanks(world, counts, open_order).findings()
    if not findings:  # Another order works, so it depends on the order that the cards take.
        return [as_uncertain(item, open_order) for item in in_listed_order]
    if all(item.severity == "warning" for item in findings):
        # The ranks were followed only as far as a doubtful finding, which must not hide a certain one.
        findings += _first_call_without_partner(world, counts)
    return findings


def _doubt_about(call: WorldCall) -> Doubt | None:
    return call.doubt or (doubts.CONDITIONAL if call.event.branch else None)


def _group_faults(world: DumpedWorld) -> list[Finding]:
    """Find the calls that do not fit their groups, separately for each reason to doubt them."""
    findings = []
    distinct = {id(calls): calls for calls in world.calls.values()}
    for doubt in dict.fromkeys(_doubt_about(call) for calls in distinct.values() for call in calls):
        chosen = {key: [call for call in calls if _doubt_about(call) == doubt] for key, calls in distinct.items()}
        traces = world.traces({rank: chosen[id(calls)] for rank, calls in world.calls.items()})
        faults = check_groups(traces, world.size)
        findings += [as_uncertain(item, doubt) if doubt else item for item in once_for_each_code(faults)]
    return findings


def once_for_each_code(findings: Sequence[Finding]) -> list[Finding]:
    """Keep the first of the findings that have the same code and ranks. A wrong size shows in each layer."""
    by_code: dict[tuple[object, ...], list[Finding]] = {}
    for item in findings:
        by_code.setdefault((item.code, *item.ranks), []).append(item)
    return [
        dataclasses.replace(first, places=[*first.places, f"and {len(others)} more like it"]) if others else first
        for first, *others in by_code.values()
    ]


class _StuckRanks:
    """Explains why ranks cannot go on, even when each takes its calls in the order that suits the others."""

    def __init__(self, world: DumpedWorld, counts: PartnerCounts, open_order: Doubt) -> None:
        self._world = world
        self._counts = counts
        self._open_order = open_order
        self._progress = run_in_any_order(world)
        self._stuck = {rank: own for rank, own in self._progress.items() if own.ready}
        self._blamed = {rank: min(own.ready, key=self._order_of_blame(rank)) for rank, own in self._stuck.items()}

    def findings(self) -> list[Finding]:
        remaining = {
            rank: own.remaining(self._blamed[rank]) if rank in self._stuck else []
            for rank, own in self._progress.items()
        }
        found = check_communication(self._world.traces(remaining), self._world.size)
        return [as_uncertain(item, doubt) if (doubt := self._doubt(item)) else item for item in found]

    def _order_of_blame(self, rank: int) -> Callable[[int], tuple[bool, bool]]:
        """Of a rank's ready calls, prefer one that can never finish, and then one whose partners have all come."""

        def key(position: int) -> tuple[bool, bool]:
            call = self._world.calls[rank][position]
            have_come = all(
                any(face_each_other(self._world, rank, call.event, other.event) for other in self._ready(partner))
                for partner in self._world.partners(rank, call.event)
            )
            return not self._counts.lacks_partner(rank, call), not have_come

        return key

    def _ready(self, rank: int) -> list[WorldCall]:
        return [self._world.calls[rank][position] for position in self._progress[rank].ready]

    def _doubt(self, item: Finding) -> Doubt | None:
        blamed = {rank: self._world.calls[rank][self._blamed[rank]] for rank in item.ranks if rank in self._stuck}
        # A conditional call may never run. But if all the ranks have one here, it fails whenever it does.
        all_are_conditional = all(rank in blamed and blamed[rank].event.branch for rank in item.ranks)
        for rank, call in blamed.items():
            if (all_are_conditional or not call.event.branch) and self._counts.lacks_partner(rank, call):
                return None
        # A rank with several ready calls may be held up by ranks that the finding does not name.
        has_choice = any(len(self._stuck[rank].ready) > 1 for rank in blamed)
        concerned = list(self._stuck if has_choice else blamed)
        waiting = [call for rank in concerned for call in self._ready(rank)]
        for call in [*waiting, *self._alike_calls(item.ranks, waiting)]:
            if doubt := _doubt_about(call):
                return doubt
        for own in (self._stuck[rank] for rank in concerned):
            if any(map(own.could_swap, own.ready)):
                return self._open_order
        return None

    def _alike_calls(self, ranks: Sequence[int], waiting: Sequence[WorldCall]) -> list[WorldCall]:
        """Return the calls of these ranks that could have met one of those that are left waiting."""
        signatures = {call.signature for call in waiting}
        calls = [call for rank in ranks for call in self._world.calls[rank]]
        return [call for call in calls if any(are_alike(call.signature, signature) for signature in signatures)]


def _first_call_without_partner(world: DumpedWorld, counts: PartnerCounts) -> list[Finding]:
    for rank, calls in world.calls.items():
        distinct = {call.signature: call for call in reversed(calls) if not call.event.branch}
        for call in reversed(distinct.values()):
            if lacking := counts.ranks_without_partner(rank, call):
                event = call.event
                message = (
                    f"rank {rank} would wait for ever at {event.name}, or at another {event.op} of {event.payload}: "
                    f"there are too few calls that fit it on {name_ranks(lacking)}"
                )
                return [finding(UNMATCHED[event.direction][0], message, {rank: event.label}, others=lacking)]
    return []
