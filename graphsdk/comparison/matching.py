"""Whether the ranks' arrays make up a value of the reference, and if not, how they differ from it."""

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.node import RankSets

# The ranks' error may be this many times the error that rounding gives the reference. In float64 they can differ from
# it only through constants that were rounded beforehand. In their own dtypes they round more often than one device.
TOLERANCE_IN_FLOAT64 = 3
TOLERANCE_AS_WRITTEN = 32
# The relative error that one rounding is taken to make.
_EPSILON = {dtypes.FP16: 2**-11, dtypes.BF16: 2**-8, dtypes.FP32: 2**-24, dtypes.FP64: 2**-45}
_MAX_PARTS_IN_ALL_ORDERS = 5
_MAX_PARTS_SWAPPED_IN_PAIRS = 16


def rms(array: Array) -> float:
    """Return the root mean square of an array, or 0 if it is empty."""
    return float(np.sqrt(np.mean(np.square(array)))) if array.size else 0.0


class Expected(NamedTuple):
    """A value of the reference as computed in float64, and the error that rounding gives it on one device."""

    label: str  # what messages call it
    exact: Array
    rms_rounding: float
    max_rounding: float

    @classmethod
    def of(cls, label: str, rounded: Array, exact: Array, dtype: DataType) -> "Expected":
        """Measure the error from the results in `dtype` and in float64. It is never less than one rounding."""
        exact = exact.astype(np.float64)
        is_finite = np.isfinite(exact) & np.isfinite(rounded)
        finite = exact[is_finite]
        error = rounded[is_finite].astype(np.float64) - finite
        epsilon = _EPSILON.get(dtype, 0)
        rms_rounding = max(rms(error), epsilon * rms(finite))
        max_rounding = max(np.abs(error).max(initial=0), epsilon * np.abs(finite).max(initial=0))
        return cls(label, exact, rms_rounding, float(max_rounding))

    def error(self, array: Array) -> Array:
        """Return the difference from the exact value. Two equal infinities, or two NaNs, do not differ."""
        same = (array == self.exact) | (np.isnan(array) & np.isnan(self.exact))
        return np.where(same, 0, array - self.exact)

    def accepts(self, array: Array, tolerance: float) -> bool:
        """Return whether an array's error is at most `tolerance` times that of rounding, or twice that at its peak."""
        max_error = 2 * tolerance * self.max_rounding
        if array.size and abs(array.flat[0] - self.exact.flat[0]) > max_error:
            return False  # One element is enough to rule out most candidates.
        error = self.error(array)
        return rms(error) <= tolerance * self.rms_rounding and np.abs(error).max(initial=0) <= max_error


class Combined(enum.Enum):
    """How the ranks' arrays are put together. The values are the words that reports use."""

    WHOLE = "whole"
    CONCATENATED = "concatenated"
    SUMMED = "summed"


class Combination(NamedTuple):
    """The result of putting the ranks' arrays together in one way."""

    how: Combined
    arrays: list[Array]  # Each must match. There are several if each rank, or each set of ranks, has the whole value.
    parts: Sequence[Array] = ()  # what was concatenated
    dim: int = 0  # the dimension along which it was

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.arrays[0].shape)

    def matches(self, expected: Expected, tolerance: float) -> bool:
        return self.shape == expected.exact.shape and all(expected.accepts(array, tolerance) for array in self.arrays)

    def rms_error(self, expected: Expected) -> float:
        return max(rms(expected.error(array)) for array in self.arrays)


def combinations(arrays: Mapping[int, Array], groups: Sequence[RankSets] = ()) -> Iterator[Combination]:
    """Yield the ways to put the ranks' arrays together, among them the sums within each of `groups`."""
    by_rank = {rank: array.astype(np.float64) for rank, array in arrays.items()}
    parts = list(by_rank.values())
    if _have_one_shape(parts):
        yield Combination(Combined.WHOLE, parts)
    if len(parts) > 1:
        yield from _concatenations(Combined.CONCATENATED, parts)
        if _have_one_shape(parts):
            yield Combination(Combined.SUMMED, [np.sum(parts, 0)])
    for rank_sets in groups:
        if not all(rank in by_rank for ranks in rank_sets for rank in ranks):
            continue
        terms_by_set = [[by_rank[rank] for rank in ranks] for ranks in rank_sets]
        if all(map(_have_one_shape, terms_by_set)):
            sums = [np.sum(terms, 0) for terms in terms_by_set]
            yield from _concatenations(Combined.SUMMED, sums)
            if _have_one_shape(sums):
                yield Combination(Combined.SUMMED, sums)


def _have_one_shape(arrays: Sequence[Array]) -> bool:
    return len({array.shape for array in arrays}) == 1


def _concatenations(how: Combined, parts: list[Array]) -> Iterator[Combination]:
    """Concatenate along each dimension that allows it. Try it without repeats too, as on a mesh ranks share parts."""
    selections = [parts]
    distinct = list({(part.shape, part.tobytes()): part for part in parts}.values())
    if 1 < len(distinct) < len(parts):
        selections.append(distinct)
    for selected in selections:
        for dim in range(selected[0].ndim):
            other_sizes = {(part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in selected}
            if len(other_sizes) == 1:
                yield Combination(how, [np.concatenate(selected, dim)], parts=selected, dim=dim)


def describe_swapped_shards(combination: Combination, expected: Expected, tolerance: float) -> str | None:
    """Return a sentence if the parts give the expected value in another order."""
    if not combination.parts or not _can_be_explained(combination, expected):
        return None
    for order in _orders(len(combination.parts)):
        reordered = np.concatenate([combination.parts[index] for index in order], combination.dim)
        if expected.accepts(reordered, tolerance):
            return (
                f"its shards are swapped: they make the reference's {expected.label} "
                f"in the order {list(order)}, along dimension {combination.dim}"
            )
    return None


def describe_miscount(
    combination: Combination, expected: Expected, tolerance: float, addends: Mapping[str, Array]
) -> str | None:
    """Return a sentence if the combination is off by a whole factor, or by extra copies of one of the `addends`."""
    if not _can_be_explained(combination, expected):
        return None
    subject = "it" if combination.how is Combined.WHOLE else f"{combination.how.value} over the ranks, it"
    reference = f"the reference's {expected.label}"
    factor = _whole_factor(combination, expected, tolerance)
    if factor is not None:
        return f"{subject} is exactly {factor:g} times {reference}"
    for name, addend in addends.items():
        extra = _extra_copies(combination.arrays[0], expected, tolerance, addend)
        if extra is not None:
            return f"{subject} is {reference} with {name} counted {extra + 1:g} times, not once"
    return None


def _can_be_explained(combination: Combination, expected: Expected) -> bool:
    return combination.shape == expected.exact.shape and rms(expected.exact) > 0


def _whole_factor(combination: Combination, expected: Expected, tolerance: float) -> float | None:
    """Return n or 1/n, for a whole number n, if the combination is the expected value times that."""
    best_fit = float(np.vdot(combination.arrays[0], expected.exact) / np.vdot(expected.exact, expected.exact))
    if not best_fit:
        return None
    for factor in (np.round(best_fit), 1 / np.round(1 / best_fit)):
        if 0 < abs(factor) < np.inf:
            unscaled = combination._replace(arrays=[array / factor for array in combination.arrays])
            if unscaled.matches(expected, tolerance):
                return float(factor)
    return None


def _extra_copies(array: Array, expected: Expected, tolerance: float, addend: Array) -> float | None:
    """Return how many times too often the array holds `addend`, if that explains its whole error."""
    trailing_sizes = zip(reversed(addend.shape), reversed(array.shape), strict=False)
    can_broadcast = addend.ndim <= array.ndim and all(own in (1, size) for own, size in trailing_sizes)
    if not can_broadcast:
        return None
    broadcast = np.broadcast_to(addend, array.shape)
    extra = np.round(np.vdot(expected.error(array), broadcast) / np.vdot(broadcast, broadcast))
    if extra and np.isfinite(extra) and expected.accepts(array - extra * broadcast, tolerance):
        return float(extra)
    return None


def _orders(count: int) -> Iterator[Sequence[int]]:
    """Yield every order of a few parts. Of many, yield the reverse order, the rotations and the swaps of two."""
    if count <= _MAX_PARTS_IN_ALL_ORDERS:
        yield from itertools.permutations(range(count))
        return
    yield range(count)[::-1]
    for shift in range(1, count):
        yield [(index + shift) % count for index in range(count)]
    for first, second in itertools.combinations(range(min(count, _MAX_PARTS_SWAPPED_IN_PAIRS)), 2):
        order = list(range(count))
        order[first], order[second] = second, first
        yield order
