"""Finding the layers of a model: runs of statements that repeat with other weights."""

import heapq
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphsdk.formats.torch.writer.statements import Atom, Local, Number, Statement, Stored

_FEWEST_LINES_SAVED = 8  # Below this, a class and a loop are longer than what they replace.
_PHASES_TRIED = 4
_LEAST_SHARE_OF_OWN_WEIGHTS = 1 / 3  # Layers may share some tensors, and micro-batches may each have a small constant.

Slot = tuple[int, int]  # a statement's position in a layer, and the position of one of its targets


class Repeat(NamedTuple):
    """`times` layers of `period` statements each, from the statement `start` on."""

    start: int
    period: int
    times: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.times

    def origins(self, statements: Sequence[Statement]) -> dict[Atom, tuple[int, Slot]]:
        """Return the layer and the slot in which each of the variables is set."""
        return {
            target: (position // self.period, (position % self.period, number))
            for position, statement in enumerate(statements[self.start : self.stop])
            for number, target in enumerate(statement.targets)
        }

    def columns(self, statements: Sequence[Statement], offset: int) -> Iterator[tuple[Atom, ...]]:
        """Yield, for each hole of one statement of the layer, its atom in every layer."""
        copies = statements[self.start + offset : self.stop : self.period]
        return zip(*(statement.code.atoms for statement in copies), strict=True)


def find_repeats(statements: Sequence[Statement]) -> list[Repeat]:
    """Return repeats that do not overlap and can each become a loop, in order. Those that save most are preferred."""
    numbers: dict[Hashable, int] = {}
    keys = [numbers.setdefault(_key(statement), len(numbers)) for statement in statements]
    # Each candidate is a stretch in which every statement equals the one a period before it.
    candidates = [(period + start - stop, period, start, stop) for period, start, stop in _periodic_stretches(keys)]
    heapq.heapify(candidates)
    found: list[Repeat] = []
    while candidates:
        _, period, start, stop = heapq.heappop(candidates)
        taken = next((own for own in found if own.start < stop and start < own.stop), None)
        if taken is not None:
            for first, end in ((start, taken.start), (taken.stop, stop)):
                if end - first >= 2 * period:
                    heapq.heappush(candidates, (period + first - end, period, first, end))
        elif _is_worth_a_loop(statements, Repeat(start, period, (stop - start) // period)):
            repeat = next((own for own in _phases(statements, period, start, stop) if _can_loop(statements, own)), None)
            found += [repeat] if repeat else []
    return sorted(found)


def _key(statement: Statement) -> Hashable:
    """Return what the same statement of two layers has in common."""

    def kind(atom: Atom) -> object:
        if isinstance(atom, Stored):
            return atom.pattern
        return type(atom) if isinstance(atom, Local | Number) else atom

    source = statement.source
    is_node_number = source is not None and source.file.endswith(".onnx")  # No two layers share those.
    return statement.whole.template, None if is_node_number else source, *map(kind, statement.code.atoms)


def _periodic_stretches(keys: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Yield the period, the start and the stop of each stretch that holds at least two periods."""
    last_seen: dict[int, int] = {}
    periods = set()
    for position, key in enumerate(keys):
        periods.add(position - last_seen.get(key, position))
        last_seen[key] = position
    array = np.array(keys)
    for period in sorted(periods - {0}):
        is_repeated = np.concatenate([[False], array[period:] == array[:-period], [False]])
        starts, stops = np.flatnonzero(np.diff(is_repeated)).reshape(-1, 2).T
        is_long = stops - starts >= period
        for start, stop in zip(starts[is_long].tolist(), stops[is_long].tolist(), strict=True):
            yield period, start, stop + period


def _is_worth_a_loop(statements: Sequence[Statement], repeat: Repeat) -> bool:
    """Whether each layer has weights of its own, which micro-batches do not, and the loop is shorter."""
    columns = (column for offset in range(repeat.period) for column in repeat.columns(statements, offset))
    weights = {column for column in columns if isinstance(column[0], Stored)}
    own_count = sum(len(set(column)) == repeat.times for column in weights)
    lines_saved = (repeat.times - 1) * (repeat.period + own_count)
    has_own_weights = own_count >= max(len(weights) * _LEAST_SHARE_OF_OWN_WEIGHTS, 1)
    return has_own_weights and lines_saved >= _FEWEST_LINES_SAVED


def _phases(statements: Sequence[Statement], period: int, start: int, stop: int) -> Iterator[Repeat]:
    """Yield ways to cut a stretch into layers: first those with the most layers, and the fewest values between them."""
    two_layers = statements[start : start + 2 * period]
    set_at = {target: position for position, statement in enumerate(two_layers) for target in statement.targets}
    read_until = {local: position for position, statement in enumerate(two_layers) for local in statement.reads}
    crossing = np.zeros(2 * period + 1, int)
    for local, position in set_at.items():
        if position < period and read_until.get(local, position) - position <= period:
            crossing[position + 1 : read_until.get(local, position) + 1] += 1
    passed_on = crossing[:period] + crossing[period : 2 * period]

    repeats = [Repeat(start + phase, period, (stop - start - phase) // period) for phase in range(period)]
    repeats.sort(key=lambda own: (-own.times, passed_on[own.start - start]))
    for repeat in repeats[:_PHASES_TRIED]:
        yield repeat
        yield Repeat(repeat.start + period, period, repeat.times - 1)  # The first layer may make what all others read.


def _can_loop(statements: Sequence[Statement], repeat: Repeat) -> bool:
    """Whether each hole holds, in all layers alike, a value of the same layer, of the one before, or from outside."""
    if repeat.times < 2:
        return False
    origins = repeat.origins(statements)
    for offset in range(repeat.period):
        for column in repeat.columns(statements, offset):
            found = [origins.get(atom) for atom in column]
            slot = found[-1][1] if found[-1] else None
            in_each_layer = [(layer, slot) for layer in range(repeat.times)]
            if found not in ([None] * repeat.times, in_each_layer, [None, *in_each_layer[:-1]]):
                return False
    return True
