"""Writing many names that differ only in their numbers as one, such as `layers.{0-79}.weight`."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MIN_REPEATS = 3  # Two rows are as easy to read as one that stands for both.
_MAX_RUNS = 4
# A number with zeros in front counts as those zeros and a number, so that each name can be written out again.
_NUMBER = re.compile(r"([1-9][0-9]{0,17}|0(?![0-9]))")

Pattern = tuple[str, ...]  # the texts before, between and after a name's numbers
_Choices = tuple[tuple[int, ...], ...]  # for each number of a pattern, the values that it takes


class FoldedName(NamedTuple):
    """The names that have a pattern, with every combination of some values for its numbers."""

    pattern: Pattern
    choices: _Choices

    @property
    def name_count(self) -> int:
        return math.prod(map(len, self.choices))

    def names(self) -> list[str]:
        return [_filled(self.pattern, map(str, numbers)) for numbers in itertools.product(*self.choices)]

    def __str__(self) -> str:
        texts = (str(own[0]) if len(own) == 1 else f"{{{format_numbers(own)}}}" for own in self.choices)
        return _filled(self.pattern, texts)


def pattern_of(name: str) -> Pattern:
    return tuple(_NUMBER.split(name)[::2])


def fold_names(names: Iterable[str]) -> list[FoldedName]:
    """Return folded names that stand for exactly these names, with the patterns in their first order."""
    by_pattern: dict[Pattern, list[_Choices]] = {}
    for name in dict.fromkeys(names):
        numbers = tuple((int(number),) for number in _NUMBER.findall(name))
        by_pattern.setdefault(pattern_of(name), []).append(numbers)
    folded = []
    for pattern, entries in by_pattern.items():
        for position in range(len(pattern) - 1):
            entries = _merged_at(position, entries)
        folded += [FoldedName(pattern, choices) for choices in entries]
    return folded


def format_numbers(numbers: Sequence[int]) -> str:
    """Return rising numbers as "0-7", "0-3,8-11" or "0,2,...,14", or as "9 of 0-40" if they follow no short rule."""
    runs = []
    for _, run in itertools.groupby(enumerate(numbers), key=lambda entry: entry[1] - entry[0]):
        first, *others = (number for _, number in run)
        runs.append(f"{first}-{others[-1]}" if others else str(first))
    if len(runs) <= _MAX_RUNS:
        return ",".join(runs)
    if len({later - earlier for earlier, later in itertools.pairwise(numbers)}) == 1:
        return f"{numbers[0]},{numbers[1]},...,{numbers[-1]}"
    return f"{len(numbers)} of {numbers[0]}-{numbers[-1]}"


def _merged_at(position: int, entries: Iterable[_Choices]) -> list[_Choices]:
    """Merge the entries that differ only in the number at this position."""
    values: dict[tuple[_Choices, _Choices], list[int]] = {}
    for entry in entries:
        values.setdefault((entry[:position], entry[position + 1 :]), []).extend(entry[position])
    return [(*before, tuple(sorted(own)), *after) for (before, after), own in values.items()]


def _filled(pattern: Pattern, numbers: Iterable[str]) -> str:
    return "".join(text + number for text, number in zip(pattern, [*numbers, ""], strict=True))
