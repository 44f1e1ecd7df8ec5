"""Which elements of its storage a tensor holds."""

import math
from typing import NamedTuple

import numpy as np
import torch


class Geometry(NamedTuple):
    """Two tensors with one storage and one geometry are the same elements, whichever Python objects they are."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> range:
        """The bytes from the first element to the last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        stop = self.offset + reach + 1 if self.element_count else self.offset
        return range(self.offset * self.dtype.itemsize, stop * self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span, in any order of the dimensions."""
        return self._is_packed(sorted(zip(self.strides, self.shape, strict=True)))

    @property
    def is_contiguous(self) -> bool:
        return self._is_packed(list(zip(self.strides, self.shape, strict=True))[::-1])

    def _is_packed(self, strides_and_sizes: list[tuple[int, int]]) -> bool:
        expected = 1
        for stride, size in strides_and_sizes:
            if size != 1 and stride != expected:
                return not self.element_count
            expected *= size
        return True

    def contains(self, other: "Geometry") -> bool:
        own, others = self.span, other.span
        return self.dtype == other.dtype and own.start <= others.start and others.stop <= own.stop and self.is_dense

    def overlaps(self, other: "Geometry") -> bool:
        own, others = self.span, other.span
        if max(own.start, others.start) >= min(own.stop, others.stop):
            return False
        if self.is_dense and other.is_dense:
            return True
        # The spans of two sets of columns cross although they share no element. numpy reads only the addresses.
        anchor = np.empty(1, np.uint8)
        return bool(np.shares_memory(self._addresses(anchor), other._addresses(anchor)))

    def _addresses(
        self, anchor: np.ndarray[tuple[int], np.dtype[np.uint8]]
    ) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
        width, start = self.dtype.itemsize, self.span.start
        first_byte = np.lib.stride_tricks.as_strided(anchor, (start + 1,), (1,))[start:]
        strides = (*(stride * width for stride in self.strides), 1)
        return np.lib.stride_tricks.as_strided(first_byte, (*self.shape, width), strides)
