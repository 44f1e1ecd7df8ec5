"""Sends and receives in dumps of level 3, which do not say who is on the other side."""

import functools
from collections.abc import Mapping

from graphsdk.analysis.communication import Event
from graphsdk.analysis.dumped_calls import DumpedCall, DumpedCommunication
from graphsdk.checker.dumps import doubts
from graphsdk.checker.findings import Finding, finding


def _lacks_peer(event: Event) -> bool:
    return event.direction is not None and event.peer is None


def _any_lacks_peer(dumps: Mapping[int, DumpedCommunication]) -> bool:
    distinct = {id(dump): dump for dump in dumps.values()}
    return any(_lacks_peer(call.event) for dump in distinct.values() for call in dump.calls)


def with_peers(dumps: Mapping[int, DumpedCommunication], world_size: int) -> Mapping[int, DumpedCommunication]:
    """Return dumps whose transfers all have a peer. Of two ranks it is the other; else the transfers are left out."""
    if not _any_lacks_peer(dumps):
        return dumps
    if world_size == 2:
        return {
            rank: dump._replace(calls=tuple(_with_peer(call, 1 - rank) for call in dump.calls))
            for rank, dump in dumps.items()
        }
    return {rank: _without_transfers(dump) for rank, dump in dumps.items()}


def _with_peer(call: DumpedCall, peer: int) -> DumpedCall:
    return call._replace(event=call.event._replace(peer=peer)) if _lacks_peer(call.event) else call


def _without_transfers(dump: DumpedCommunication) -> DumpedCommunication:
    calls = []
    dropped: list[int] = []
    for position, call in enumerate(dump.calls):
        if call.event.direction:
            dropped.append(position)
        else:
            calls.append(call._replace(after=functools.reduce(_without_bit, reversed(dropped), call.after)))
    return dump._replace(calls=tuple(calls))


def _without_bit(bits: int, position: int) -> int:
    """Remove one bit, and move the higher ones down."""
    lower = bits & ((1 << position) - 1)
    return (bits >> (position + 1) << position) | lower


def check_transfer_counts(dumps: Mapping[int, DumpedCommunication], world_size: int) -> list[Finding]:
    """For the transfers that `with_peers` leaves out, check that there are as many sends as receives."""
    if world_size == 2 or len(dumps) < world_size or not _any_lacks_peer(dumps):
        return []
    events = [(rank, call.event) for rank, dump in dumps.items() for call in dump.calls if call.event.direction]
    sends = [(rank, event) for rank, event in events if event.direction == "send"]
    receives = [(rank, event) for rank, event in events if event.direction == "receive"]
    if len(sends) == len(receives):
        return []
    code, surplus = ("unmatched-send", sends) if len(sends) > len(receives) else ("unmatched-receive", receives)
    message = f"a rank would wait for ever: in all, there are {len(sends)} HcomSend and {len(receives)} HcomReceive"
    item = finding(code, message, {rank: event.label for rank, event in surplus})
    return [doubts.as_uncertain(item, doubts.CONDITIONAL) if any(event.branch for _, event in events) else item]
