"""One weight that stands for several of the same type, such as the matrices of a layer's experts."""

from collections.abc import Hashable, Sequence

import numpy as np

from graphsdk.ir.dtypes import Array
from graphsdk.ir.weights.base import ArrayWeight, Weight


class Stacked(Weight):
    """Weights of one shape and one plain dtype, as the entries along a new dimension 0. There is at least one.

    A slice leaves out entries or slices each of them, so a rank reads only its own part.
    """

    def __init__(self, entries: Sequence[Weight]) -> None:
        super().__init__(entries[0].dtype, (len(entries), *entries[0].shape))
        self.entries = tuple(entries)

    @property
    def fingerprint(self) -> Hashable:
        return type(self), tuple(entry.fingerprint for entry in self.entries)

    def read(self) -> Array:
        result = np.empty(self.shape, self.dtype.numpy)
        for index, entry in enumerate(self.entries):  # np.stack would hold everything twice.
            result[index] = entry.read()
        return result

    def part(self, dim: int, start: int, stop: int) -> Weight:
        if dim > 0:
            return Stacked([entry.part(dim - 1, start, stop) for entry in self.entries])
        if start == stop:
            return ArrayWeight(np.empty((0, *self.shape[1:]), self.dtype.numpy))
        return Stacked(self.entries[start:stop])
