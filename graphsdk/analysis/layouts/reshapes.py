"""Where a place in a tensor's shape lies after a reshape.

A split cuts a tensor at one place of its row-major order: within some dimension, after some whole runs of it. A
reshape keeps that order, so the number of elements that lie outside the cut stays the same.
"""

from typing import NamedTuple

from graphsdk.ir import dims
from graphsdk.ir.dims import Dim, Shape
from graphsdk.ir.layout import Layout, split

_UNKNOWN_SIZE = "unknown_size"


class CutPosition(NamedTuple):
    dim: int
    runs: Dim

    def outside(self, shape: Shape) -> Dim:
        """Return the product of all that lies before this place in the shape."""
        return dims.product((*shape[: self.dim], self.runs))


def exact_quotient(whole: Dim, part: Dim) -> Dim | None:
    """Return whole / part, or None if it may not be a whole number."""
    quotient = dims.over(dims.to_element(whole), dims.to_element(part))
    if quotient is None or (_has_fractions(quotient) and not _has_fractions(whole)):
        return None
    return quotient


def _has_fractions(size: Dim) -> bool:
    return any(coefficient.denominator != 1 for coefficient in dims.terms(size).values())


def with_named_sizes(old: Shape, new: Shape) -> tuple[Shape, Shape] | None:
    """Return a reshape's shapes with a name for an unknown size, or None if too little is known of them."""
    if 0 in old or max(old.count(dims.UNKNOWN), new.count(dims.UNKNOWN)) > 1:
        return None
    old = tuple(_UNKNOWN_SIZE if size == dims.UNKNOWN else size for size in old)
    if dims.UNKNOWN in new:
        rest = dims.over(dims.product(old), dims.product(size for size in new if size != dims.UNKNOWN))
        if rest is None:
            return None
        new = tuple(rest if size == dims.UNKNOWN else size for size in new)
    return (old, new) if dims.product(old) == dims.product(new) != dims.UNKNOWN else None


def places_after(place: CutPosition, old: Shape, new: Shape) -> list[CutPosition]:
    """Return where a place can lie in the new shape. Dimensions of size 1 make it ambiguous.

    The end of a dimension counts only if the place already was at the end of one, as with one head on each rank.
    """
    outside = place.outside(old)
    was_at_end = place.runs == old[place.dim]
    found = []
    for dim, size in enumerate(new):
        runs = exact_quotient(outside, dims.product(new[:dim]))
        fits = runs is not None and exact_quotient(size, runs) is not None
        if runs is not None and fits and (runs != size or size == 1 or was_at_end):
            found.append(CutPosition(dim, runs))
    return found


def splits_after(layout: Layout, old: Shape, new: Shape) -> frozenset[Layout]:
    """Return the layouts that a split value can have after a reshape. There is none if it cuts across the parts."""
    place = CutPosition(layout.dim, layout.runs)
    places = places_after(place, old, new)
    if not layout.is_ordered:
        # A fused weight may hold [3, heads, size] and be split by heads, so any piece of the dimension may be it.
        start, stop = place.outside(old), dims.product(old[: layout.dim + 1])
        for dim in range(len(new)):
            outside = dims.product(new[:dim])
            if outside != stop and exact_quotient(outside, start) and exact_quotient(stop, outside):
                places.append(CutPosition(dim, 1))
    return frozenset(split(dim, runs, is_ordered=layout.is_ordered) for dim, runs in places)


def rescaled_dim(old: Shape, new: Shape, factor: int) -> int | None:
    """Return the dimension by which `new` is `factor` times `old`, if all the other sizes are the same."""
    if len(old) != len(new) or dims.UNKNOWN in (*old, *new):
        return None
    changed = [dim for dim, (before, after) in enumerate(zip(old, new, strict=True)) if before != after]
    is_scaled = len(changed) == 1 and dims.product((old[changed[0]], factor)) == new[changed[0]]
    return changed[0] if is_scaled else None
