"""Deciding where the ranks' graphs have their collectives.

In a graph, every collective blocks. In torch, a rank may start several and wait later, as each rank of a ring does. So
the calls get one order for all ranks, which is that in which they can complete.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphsdk.capturing.exchange import Exchange, StartedCall
from graphsdk.formats.torch.distributed.messages import CallSlot
from graphsdk.ir.node import WORLD_GROUP


class ReturnedWait(NamedTuple):
    """A wait that has returned."""

    started: StartedCall
    calls_before: int  # the number of calls that the rank had started by then


def graph_plans(
    exchange: Exchange, waits: Sequence[Sequence[ReturnedWait]], taped: Sequence[int] | None
) -> list[dict[str, Any]]:
    """Return the message that tells each rank what its graph holds.

    `taped` is the number of calls that each rank's graph can have. With None, it has them all, matched or not.
    """
    order = _order_of_completion(exchange, waits)
    names = _group_names(exchange)
    counts = [None] * len(exchange.calls) if taped is None else _common_prefix(exchange, taped)
    return [
        {
            "call_count": count,
            "slots": [_slot(own, order) if own in order else None for own in calls[:count]],
            "group_names": {key: names[key, tuple(own.ranks)] for key, own in groups.items() if rank in own.ranks},
        }
        for rank, (calls, groups, count) in enumerate(zip(exchange.calls, exchange.groups, counts, strict=True))
    ]


def _slot(started: StartedCall, order: dict[StartedCall, int]) -> CallSlot:
    first = started.sides[0]
    peer = started.group.ranks.index(first.rank) if started.call.kind == "receive" else started.call.peer
    are_alike = all(side.call.shape is not None for side in started.sides)
    return CallSlot(order[started], first.call.shape if are_alike else None, peer, first.call.tag)


def _order_of_completion(exchange: Exchange, waits: Sequence[Sequence[ReturnedWait]]) -> dict[StartedCall, int]:
    """Replay the ranks in turn, each up to a wait that cannot return yet. The real order would vary from run to run."""
    order: dict[StartedCall, int] = {}
    started_counts = [0] * len(waits)
    wait_counts = [0] * len(waits)
    has_moved = True
    while has_moved:
        has_moved = False
        for rank, calls in enumerate(exchange.calls):
            wait = waits[rank][wait_counts[rank]] if wait_counts[rank] < len(waits[rank]) else None
            for own in calls[started_counts[rank] : wait.calls_before if wait else None]:
                started_counts[rank] += 1
                has_moved = True
                if own.is_done and all(side.number < started_counts[side.rank] for side in own.sides):
                    order.update(dict.fromkeys(own.sides, len(order)))
            if wait is not None and wait.started in order:
                wait_counts[rank] += 1
                has_moved = True
    return order


def _common_prefix(exchange: Exchange, taped: Sequence[int]) -> list[int]:
    """Return how many calls each rank can keep, so that every call that is kept has all its sides."""
    counts = list(taped)
    has_shrunk = True
    while has_shrunk:
        has_shrunk = False
        for rank, calls in enumerate(exchange.calls):
            for own in calls[: counts[rank]]:
                if not own.is_done or any(side.number >= counts[side.rank] for side in own.sides):
                    counts[rank], has_shrunk = own.number, True
                    break
    return counts


def _group_names(exchange: Exchange) -> dict[tuple[str, tuple[int, ...]], str]:
    """Name each group. Those that one line makes share a name, as long as no rank is in two of them."""
    names: dict[tuple[str, tuple[int, ...]], str] = {}
    members_by_name: dict[str, set[int]] = {}
    for groups in exchange.groups:
        for group in groups.values():
            identity = (group.key, tuple(group.ranks))
            if identity in names:
                continue
            name, number = group.name, 1
            while name != WORLD_GROUP and not members_by_name.setdefault(name, set()).isdisjoint(group.ranks):
                number += 1
                name = f"{group.name} #{number}"
            members_by_name.setdefault(name, set()).update(group.ranks)
            names[identity] = name
    return names
