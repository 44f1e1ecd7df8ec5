"""Finding out whether the calls of `grad` in a stage of a pipeline are for separate micro-batches.

A sender cannot see what its receiver does with a tensor. What both see is the order of the transfers on their *route*,
which is a group, a peer and a direction. So each route is cut into runs of equal length, one for each micro-batch.
Transfers that come before the first run are shared by all micro-batches.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from graphsdk.ir import Node


class CallOutline(NamedTuple):
    """A call of `grad`, without its backward pass."""

    y: Node
    through: Sequence[Node]
    exchanges_before: set[Node]
    gradients: Sequence[Node]


class ExchangeChoice(NamedTuple):
    """The micro-batch that a call is for, and those of the user's exchanges that it takes."""

    micro_batch: int
    exchanges: set[Node]


def choose_exchanges(exchanges: Sequence[Node], calls: Sequence[CallOutline]) -> list[ExchangeChoice]:
    """Return a choice for each call, with as many micro-batches as fit. With one, a call takes all that precedes it."""
    search = _MicroBatchSearch(exchanges, calls)
    for count in range(len({call.y for call in calls}), 1, -1):
        if choices := search.choices_with(count):
            return choices
    return [ExchangeChoice(0, call.exchanges_before) for call in calls]


class _MicroBatchSearch:
    """Tries to divide the exchanges of a stage among its calls."""

    def __init__(self, exchanges: Sequence[Node], calls: Sequence[CallOutline]) -> None:
        self._calls = calls
        self._gradients = {node for call in calls for node in call.gradients}
        in_time = [node for node in exchanges if node in calls[-1].exchanges_before]
        # A route that starts only after a backward pass carries results, such as losses for a log.
        self._routes = [route for route in _by_route(in_time) if route[0] in calls[0].exchanges_before]
        on_routes = {node for route in self._routes for node in route}
        self._sources_of = {node: self._sources([node]) for node in in_time if node in on_routes}

        sources_of_ys = {call.y: self._sources([call.y]) for call in calls}
        of_first_order = [sources for sources in sources_of_ys.values() if sources.isdisjoint(self._gradients)]
        # What every y is computed from, such as the weights, belongs to no one micro-batch.
        self._common = set.intersection(*of_first_order)
        self._related = {y: self._exchanges_that_use(sources - self._common) for y, sources in sources_of_ys.items()}

    def choices_with(self, count: int) -> list[ExchangeChoice] | None:
        """Return the choices for that many micro-batches, or None if the calls do not keep them apart."""
        batch_of: dict[Node, int] = {}
        for route in self._routes:
            batch_of |= self._cut(route, count)
        batches = [{node for node in batch_of if batch_of[node] == number} for number in range(count)]
        shared = self._shared(batch_of)
        choices: list[ExchangeChoice] = []
        for call in self._calls:
            number = self._batch_for(call, batch_of)
            if number is None or not batches[number] <= call.exchanges_before:
                return None
            needed = self._sources([call.y, *call.through, *batches[number], *(shared & call.exchanges_before)])
            if _batches_among(needed, batch_of) != {number}:
                return None  # A gradient that reached an exchange of another micro-batch would be lost.
            batch_of |= dict.fromkeys([call.y, *call.gradients], number)
            choices.append(ExchangeChoice(number, needed & call.exchanges_before))
        has_a_call_for_each = len({choice.micro_batch for choice in choices}) == count
        return choices if has_a_call_for_each else None

    def _cut(self, route: Sequence[Node], count: int) -> dict[Node, int]:
        """Return the micro-batch of each transfer that is not shared, with the longest runs that suit the ys."""
        cuts = [_last_runs(route, count, length) for length in range(len(route) // count, 0, -1)]
        cuts = [cut for cut in cuts if self._common.isdisjoint(cut)]  # A receive that every y needs is shared.
        for cut in cuts:
            batches_of_ys = [_batches_among(related, cut) for related in self._related.values()]
            if all(len(own) <= 1 for own in batches_of_ys) and len(set().union(*batches_of_ys)) == count:
                return cut
        return cuts[0] if cuts else {}

    def _shared(self, batch_of: dict[Node, int]) -> set[Node]:
        """Return the exchanges of no micro-batch, but not those at the end that sum all up, as a logged loss does."""
        shared = self._sources_of.keys() - batch_of.keys()
        for node, sources in reversed(self._sources_of.items()):
            if node in batch_of:
                break
            if node.direction == "receive" or _batches_among(sources, batch_of):
                shared.remove(node)
        return shared

    def _batch_for(self, call: CallOutline, batch_of: dict[Node, int]) -> int | None:
        """Return the micro-batch that a call is for, or None if that is not a single one."""
        if call.y in batch_of or (call.y.direction == "send" and call.y in self._sources_of):
            return batch_of.get(call.y)
        numbers = _batches_among(self._sources([call.y, *call.through]), batch_of)
        if not numbers:  # The loss of a first stage needs no exchange, but shares values with what that stage sends.
            numbers = _batches_among(self._related[call.y], batch_of)
        return numbers.pop() if len(numbers) == 1 else None

    def _exchanges_that_use(self, nodes: set[Node]) -> list[Node]:
        return [exchange for exchange, sources in self._sources_of.items() if not sources.isdisjoint(nodes)]

    def _sources(self, roots: Iterable[Node]) -> set[Node]:
        """Return the roots and the nodes that they are computed from, but not those of provisional backward passes."""
        found = set()
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node not in found and node not in self._gradients:
                pending += [value.node for value in node.operands]
            found.add(node)
        return found


def _by_route(exchanges: Iterable[Node]) -> Iterable[list[Node]]:
    routes = collections.defaultdict(list)
    for node in exchanges:
        routes[node.attrs["group"], node.attrs.get("dest_rank"), node.attrs.get("src_rank")].append(node)
    return routes.values()


def _last_runs(route: Sequence[Node], count: int, length: int) -> dict[Node, int]:
    """Cut that many runs of that length from the end of a route, and return the number of each transfer's run."""
    return {node: position // length for position, node in enumerate(route[-count * length :])}


def _batches_among(nodes: Iterable[Node], batch_of: dict[Node, int]) -> set[int]:
    return {batch_of[node] for node in nodes if node in batch_of}
