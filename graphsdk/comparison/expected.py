"""A value of the reference, and how far from it a result may be."""

from typing import NamedTuple

import numpy as np

from graphsdk.ir import Value, dtypes
from graphsdk.ir.dtypes import Array, DataType

# The ranks' error may be this many times the error that rounding gives the reference. In float64 they can differ from
# it only through constants that were rounded beforehand. In their own dtypes they round more often than one device.
TOLERANCE_IN_FLOAT64 = 3
TOLERANCE_AS_WRITTEN = 32
# The relative error that one rounding is taken to make.
_EPSILON = {dtypes.FP16: 2**-11, dtypes.BF16: 2**-8, dtypes.FP32: 2**-24, dtypes.FP64: 2**-45}
# A single number is taken as evidence only if it is known to this relative error, and has more bits than this.
_PRECISE_ERROR = 1e-5
_ROUND_NUMBER_BITS = 10


def rms(array: Array) -> float:
    """Return the root mean square of an array, or 0 if it is empty."""
    return float(np.sqrt(np.mean(np.square(array)))) if array.size else 0.0


class Expected(NamedTuple):
    """A value of the reference as computed in float64, and the error that rounding gives it on one device."""

    label: str  # what messages call it
    exact: Array
    rms_rounding: float
    max_rounding: float
    value: Value | None = None  # in the reference's graph, if it has one
    from_feeds: bool = True
    rounded: Array | None = None  # the result in its own dtype, which is kept for indices only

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
        return cls(
            label, exact, rms_rounding, float(max_rounding), rounded=rounded if dtype in dtypes.INDICES else None
        )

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

    def locate(self, part: Array, dim: int, tolerance: float, *, width: int = 1) -> list[list[int]]:
        """Find each unit of a part, such as a head, among this value's. A unit is `width` entries of a dimension.

        Return the positions at which each unit is found. The list is empty if one of them is found nowhere.
        """
        whole = self.exact
        other_sizes = {(own.ndim, *own.shape[:dim], *own.shape[dim + 1 :]) for own in (part, whole)}
        if len(other_sizes) > 1 or not part.size or not whole.size or part.shape[dim] % width:
            return []
        whole_units = [self._replace(exact=own) for own in np.split(whole, whole.shape[dim] // width, dim)]
        found = [
            [place for place, own in enumerate(whole_units) if own.accepts(unit, tolerance)]
            for unit in np.split(part.astype(np.float64), part.shape[dim] // width, dim)
        ]
        return found if all(found) else []

    def is_distinctive(self) -> bool:
        """Return whether equality with this value can hardly be chance, as it can with integers, masks and counts."""
        if self.value is not None and self.value.type.dtype not in dtypes.FLOATS:
            return False
        finite = self.exact[np.isfinite(self.exact)]
        if np.any((finite != finite.max(initial=-np.inf)) & (finite != finite.min(initial=np.inf))):
            return True
        leading_bits = np.ldexp(np.frexp(finite)[0], _ROUND_NUMBER_BITS)
        is_round = bool(np.all(leading_bits == np.round(leading_bits)))
        return self.from_feeds and not is_round and self.rms_rounding < _PRECISE_ERROR * rms(finite)
