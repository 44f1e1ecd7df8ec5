"""Explaining why recorded ranks cannot go on."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from graphsdk.capturing.exchange import Exchange, StartedCall, are_counterparts
from graphsdk.capturing.wording import FOR_BRANCH_OR_LOOP, FOR_LOOP, name_group
from graphsdk.checker.cycles import wait_cycles
from graphsdk.checker.findings import Finding, finding, ranks_by_value
from graphsdk.errors import name_ranks
from graphsdk.formats.torch.distributed.messages import Report

_UNMATCHED = {"send": "unmatched-send", "receive": "unmatched-receive"}


def find_hangs(exchange: Exchange, waiting: Mapping[int, StartedCall], reports: Mapping[int, Report]) -> list[Finding]:
    """Return the findings, given the ranks that wait and those that have ended. Any other rank is still running."""
    if misordered := _groups_in_other_orders(exchange):
        return [misordered]
    findings = [_with_call_counts(found, sides, exchange) for found, sides in exchange.mismatches]
    unmatched = {rank: own for rank, own in sorted(waiting.items()) if not own.sides}
    findings += _different_tags(exchange, unmatched)
    for rank, report in sorted(reports.items()):
        # A rank can end without waiting for a call, but that call still needs its other sides.
        left_open = next((own for own in exchange.calls[rank] if not own.sides), None)
        if report.ending == "finished" and left_open is not None:
            unmatched[rank] = left_open
    explained = {rank for found in findings for rank in found.ranks}
    unmatched = {rank: own for rank, own in unmatched.items() if rank not in explained}
    findings += _waits_for_finished_ranks(exchange, unmatched, reports)
    findings += _cycles_among(exchange, {rank: own for rank, own in unmatched.items() if rank in waiting}, waiting)
    return findings


def _groups_in_other_orders(exchange: Exchange) -> Finding | None:
    """torch knows a group only by its number, so every rank must make every group, and in the same order."""
    for key in dict.fromkeys(key for groups in exchange.groups for key in groups):
        made = {rank: groups[key] for rank, groups in enumerate(exchange.groups) if key in groups}
        members = ranks_by_value({rank: str(list(group.ranks)) for rank, group in made.items()})
        if len(members) > 1:
            variants = " against ".join(f"{text} on {name_ranks(ranks)}" for text, ranks in list(members.items())[:2])
            places = {rank: f"new_group ({group.place}), {list(group.ranks)}" for rank, group in made.items()}
            return finding("group-mismatch", f"the ranks make their groups in different orders: {variants}", places)
    return None


def _different_tags(exchange: Exchange, unmatched: Mapping[int, StartedCall]) -> list[Finding]:
    found = {}
    for own in unmatched.values():
        peers = exchange.awaited_ranks(own) if own.call.is_point_to_point else []
        others = (other for rank in peers for other in exchange.open_transfers(own.group, rank))
        other = next((other for other in others if are_counterparts(own, other)), None)
        if other is not None:
            pair = sorted((own, other), key=lambda side: side.rank)
            variants = " against ".join(f"{side.call.tag} on rank {side.rank}" for side in pair)
            message = f"at {pair[0].call.function} the ranks disagree on the tag: {variants}"
            found[message] = finding("tag-mismatch", message, {side.rank: side.call.label for side in pair})
    return list(found.values())


def _waits_for_finished_ranks(
    exchange: Exchange, unmatched: Mapping[int, StartedCall], reports: Mapping[int, Report]
) -> Iterator[Finding]:
    finished = {rank for rank, report in reports.items() if report.ending == "finished"}
    # The groups that one line makes share a name, and then they share a finding too.
    together: dict[tuple[str, str, str], dict[StartedCall, list[int]]] = {}
    for own in unmatched.values():
        awaited = exchange.awaited_ranks(own)
        absent = [rank for rank in awaited if rank in finished]
        takes_any_rank = own.call.kind == "receive" and own.call.peer is None
        if absent and (absent == awaited or not takes_any_rank):
            code = _UNMATCHED.get(own.call.kind, "missing-collective")
            together.setdefault((code, own.group.name, own.call.function), {})[own] = absent
    for (code, group_name, function), absent_by_call in together.items():
        calls = list(absent_by_call)
        absent = sorted(set().union(*absent_by_call.values()))
        is_one_group = len({own.group.key for own in calls}) == 1
        message = (
            f"{name_ranks(own.rank for own in calls)} would wait for ever at {function} in "
            f"{name_group(calls[0].group) if is_one_group else repr(group_name)}: "
            f"{name_ranks(absent)} {'have' if len(absent) > 1 else 'has'} ended"
        )
        places = {rank: _ending(exchange, rank) for rank in absent} | {own.rank: own.call.label for own in calls}
        yield _with_call_counts(finding(code, message, dict(sorted(places.items()))), calls[:1], exchange)


def _ending(exchange: Exchange, rank: int) -> str:
    calls = exchange.calls[rank]
    return f"ended after {calls[-1].call.label}" if calls else "ended before any collective"


def _cycles_among(
    exchange: Exchange, unmatched: Mapping[int, StartedCall], waiting: Mapping[int, StartedCall]
) -> Iterator[Finding]:
    waits_for = {}
    for rank, own in unmatched.items():
        awaited = exchange.awaited_ranks(own)
        if all(other in waiting for other in awaited):
            waits_for[rank] = awaited[0]
    for cycle in wait_cycles(waits_for):
        places = {
            rank: f"{waiting[rank].call.label} in {name_group(waiting[rank].group)} waits for rank {waits_for[rank]}"
            for rank in cycle
        }
        arrows = " -> ".join(f"rank {rank}" for rank in [*cycle, cycle[0]])
        found = finding("wait-cycle", f"the ranks wait for each other: {arrows}", places)
        yield _with_call_counts(found, [waiting[rank] for rank in cycle], exchange)


def _with_call_counts(found: Finding, calls: Sequence[StartedCall], exchange: Exchange) -> Finding:
    """If the ranks have got out of step in a loop, add how often each has reached the lines of these calls."""
    collectives = {own.call.label: own.group for own in calls if not own.call.is_point_to_point}
    counts_by_label = {
        label: {rank: sum(own.call.label == label for own in exchange.calls[rank]) for rank in group.ranks}
        for label, group in collectives.items()
    }
    uneven = {label: counts for label, counts in counts_by_label.items() if len(set(counts.values())) > 1}
    if all(0 in counts.values() for counts in uneven.values()):
        return found
    evidence = []
    for label, counts in uneven.items():
        ranks_by_count = ranks_by_value({rank: _times(count) for rank, count in counts.items()})
        listed = " and ".join(f"{times} on {name_ranks(ranks)}" for times, ranks in ranks_by_count.items())
        evidence.append(f"{label} is reached {listed}")
    # A line that only some ranks reach is either in a branch of theirs, or after a loop that they have left early.
    has_unreached_line = any(0 in counts.values() for counts in uneven.values())
    return dataclasses.replace(found, evidence=evidence, remedy=FOR_BRANCH_OR_LOOP if has_unreached_line else FOR_LOOP)


def _times(count: int) -> str:
    return {0: "never", 1: "once", 2: "twice"}.get(count, f"{count} times")
