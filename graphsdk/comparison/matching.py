"""Whether the ranks' arrays are a reference value, and if not, how they differ from it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphsdk.ir import Value, dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.node import RankSets

WHOLE, CONCATENATED, SUMMED = "whole", "concatenated", "summed"
_EPSILON = {dtypes.FP16: 2**-11, dtypes.BF16: 2**-8, dtypes.FP32: 2**-24, dtypes.FP64: 2**-45}
_MAX_PERMUTED = 5


def rms(array: Array) -> float:
    return float(np.sqrt(np.mean(np.square(array)))) if array.size else 0.0


class Target(NamedTuple):
    """A value of the reference in float64, and how far rounding alone has moved it on one device."""

    value: Value
    exact: Array
    noise: float  # root mean square
    peak_noise: float

    @classmethod
    def of(cls, value: Value, rounded: Array, exact: Array, dtype: DataType) -> "Target":
        exact = exact.astype(np.float64)
        finite = np.isfinite(exact) & np.isfinite(rounded)
        error, step = rounded[finite].astype(np.float64) - exact[finite], _EPSILON.get(dtype, 0)
        peak = max(np.abs(error).max(initial=0), step * np.abs(exact[finite]).max(initial=0))
        return cls(value, exact, max(rms(error), step * rms(exact[finite])), float(peak))

    def error(self, array: Array) -> Array:
        """Equal infinities and NaNs do not differ."""
        same = (array == self.exact) | (np.isnan(array) & np.isnan(self.exact))
        return np.where(same, 0, array - self.exact)

    def accepts(self, array: Array, slack: float) -> bool:
        if array.size and abs(array.flat[0] - self.exact.flat[0]) > 2 * slack * self.peak_noise:
            return False  # Most candidates end here.
        error = self.error(array)
        return rms(error) <= slack * self.noise and np.abs(error).max(initial=0) <= 2 * slack * self.peak_noise


class Form(NamedTuple):
    """One way to put the ranks' arrays together."""

    kind: str
    arrays: list[Array]  # Each has to match. There are several only for WHOLE.
    parts: Sequence[Array] = ()
    dim: int = 0


def forms(arrays: Mapping[int, Array], groups: Sequence[RankSets]) -> Iterator[Form]:
    own = [array.astype(np.float64) for array in arrays.values()]
    is_alike = len({array.shape for array in own}) == 1
    if is_alike:
        yield Form(WHOLE, own)
    if len(own) > 1:
        yield from _concatenations(CONCATENATED, own)
        if is_alike:
            yield Form(SUMMED, [np.sum(own, 0)])
    by_rank = dict(zip(arrays, own, strict=True))
    for sets in groups:
        if all(set(ranks) <= set(by_rank) and len({by_rank[r].shape for r in ranks}) == 1 for ranks in sets):
            sums = [np.sum([by_rank[rank] for rank in ranks], 0) for ranks in sets]
            yield from _concatenations(SUMMED, sums)
            if len({array.shape for array in sums}) == 1:
                yield Form(SUMMED, sums)


def _concatenations(kind: str, parts: list[Array]) -> Iterator[Form]:
    """Also without repeats, since on a mesh several ranks hold each part."""
    distinct = list({(part.shape, part.tobytes()): part for part in parts}.values())
    for chosen in [parts] + [distinct] * (1 < len(distinct) < len(parts)):
        for dim in range(chosen[0].ndim):
            if len({(part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in chosen}) == 1:
                yield Form(kind, [np.concatenate(chosen, dim)], chosen, dim)


def matches(form: Form, target: Target, slack: float) -> bool:
    return form.arrays[0].shape == target.exact.shape and all(target.accepts(array, slack) for array in form.arrays)


def resemblance(form: Form, target: Target, slack: float, addends: Mapping[str, Array]) -> str | None:
    """A simple way in which the form is off: the order of its parts, a factor, or extra copies of an addend."""
    array, name = form.arrays[0], f"the reference's {target.value.node.label}"
    if array.shape != target.exact.shape or not rms(target.exact) > 0:
        return None
    count = len(form.parts)
    orders = itertools.permutations(range(count)) if count <= _MAX_PERMUTED else _simple_orders(count)
    for order in orders if count else ():
        if target.accepts(np.concatenate([form.parts[at] for at in order], form.dim), slack):
            return f"its shards are swapped: they make {name} in the order {list(order)}, along dimension {form.dim}"
    it = "it" if form.kind == WHOLE else f"{form.kind} over the ranks, it"
    factor = float(np.vdot(array, target.exact) / np.vdot(target.exact, target.exact))
    for simple in (np.round(factor), 1 / np.round(1 / factor)) if factor else ():
        if 0 < abs(simple) < np.inf and matches(form._replace(arrays=[a / simple for a in form.arrays]), target, slack):
            return f"{it} is exactly {simple:g} times {name}"
    for addend_name, addend in addends.items():
        if addend.ndim <= array.ndim and all(
            a in (1, b) for a, b in zip(addend.shape[::-1], array.shape[::-1], strict=False)
        ):
            spread = np.broadcast_to(addend, array.shape)
            extra = np.round(np.vdot(target.error(array), spread) / np.vdot(spread, spread))
            if extra and np.isfinite(extra) and target.accepts(array - extra * spread, slack):
                return f"{it} is {name} with {addend_name} counted {extra + 1:g} times, not once"
    return None


def _simple_orders(count: int) -> Iterator[Sequence[int]]:
    yield range(count)[::-1]
    for shift in range(1, count):
        yield [(at + shift) % count for at in range(count)]
    for a, b in itertools.combinations(range(min(count, 16)), 2):
        yield [b if at == a else a if at == b else at for at in range(count)]
