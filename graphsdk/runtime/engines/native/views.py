"""Buffers, and strided views of them. Neither holds data: they say where values will lie when a program runs."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import Array, DataType

Sizes = tuple[int, ...]


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """A run of bytes. A temporary lies in the arena, unless the program hands it out as a result."""

    nbytes: int
    memory: Array | None = None  # the array that a constant lies in
    start: int = 0  # where in that array
    is_input: bool = False

    @property
    def is_temporary(self) -> bool:
        return self.memory is None and not self.is_input


@functools.lru_cache(maxsize=1024)
def contiguous_strides(shape: Sizes) -> Sizes:
    """Return the strides of C order, with 0 for a dimension of size 1, as every View has."""
    return tuple(0 if size == 1 else math.prod(shape[dim + 1 :]) for dim, size in enumerate(shape))


class View(NamedTuple):
    """Elements of a buffer. The strides and the offset count elements, and no size is 0."""

    buffer: Buffer
    dtype: DataType
    shape: Sizes
    strides: Sizes
    offset: int = 0

    @classmethod
    def whole(cls, buffer: Buffer, dtype: DataType, shape: Sizes) -> "View":
        return cls(buffer, dtype, shape, contiguous_strides(shape))

    @classmethod
    def of_array(cls, array: Array) -> "View":
        """Return a view of an array's own memory, or of a copy if that is not contiguous and aligned."""
        array = np.require(array, requirements=("C", "ALIGNED"))
        return cls.whole(Buffer(array.nbytes, array), dtypes.from_numpy(array.dtype), array.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return self.strides == contiguous_strides(self.shape)

    @property
    def has_contiguous_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1

    def with_dims(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        """Return a view of the same buffer, which starts `shift` elements further on."""
        own_strides = tuple([0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)])
        return View(self.buffer, self.dtype, tuple(shape), own_strides, self.offset + shift)

    def permuted(self, order: Sequence[int]) -> "View":
        return self.with_dims([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def transposed(self) -> "View":
        """Return the view with its last two dimensions swapped."""
        return self.permuted([*range(len(self.shape) - 2), -1, -2])

    def broadcast_to(self, shape: Sizes) -> "View":
        if shape == self.shape:
            return self
        return self.with_dims(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def narrowed(self, dim: int, start: int, count: int) -> "View":
        shape = list(self.shape)
        shape[dim] = count
        return self.with_dims(shape, self.strides, start * self.strides[dim])

    def indexed(self, key: Sequence[object]) -> "View":
        """Return what numpy's basic indexing gives."""
        items = list(key) if ... in key else [*key, ...]
        indexed_count = sum(item is not None and item is not ... for item in items)
        gap = items.index(...)
        items[gap : gap + 1] = [slice(None)] * (len(self.shape) - indexed_count)
        dims = zip(self.shape, self.strides, strict=True)
        shape, strides, shift = [], [], 0
        for item in items:
            size, stride = (1, 0) if item is None else next(dims)
            if isinstance(item, int):
                shift += range(size)[item] * stride
                continue
            picked = range(size)[item] if isinstance(item, slice) else range(1)
            shape.append(len(picked))
            strides.append(picked.step * stride)
            shift += picked.start * stride
        return self.with_dims(shape, strides, shift)

    def reshaped(self, shape: Sizes) -> "View | None":
        """Return the same elements in another shape, or None if only a copy can give that."""
        if self.is_contiguous:
            return View(self.buffer, self.dtype, shape, contiguous_strides(shape), self.offset)
        # Each run of evenly spaced elements must be cut into whole dimensions of the new shape.
        (merged,) = merge_dims([self])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        run_size, stride = 1, 0
        strides = []
        for size in reversed(shape):
            if run_size == 1 and size > 1:
                run_size, stride = runs.pop()
            if run_size % size:
                return None
            strides.append(stride)
            run_size //= size
            stride *= size
        return self.with_dims(shape, strides[::-1])

    def check_bounds(self) -> None:
        """Raise if an element lies outside the buffer. Every operand passes this before the core sees it."""
        first = last = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                first += (size - 1) * stride
            else:
                last += (size - 1) * stride
        if first < 0 or (last + 1) * self.dtype.itemsize > self.buffer.nbytes or 0 in self.shape:
            raise AssertionError(f"a view of {self.dtype}{list(self.shape)} leaves its {self.buffer.nbytes} bytes")


def merge_dims(views: Sequence[View], *, keeps_rows: bool = False) -> list[View]:
    """Return views of one shape with as few dimensions as suit them all, and at least one.

    With `keeps_rows`, the last dimension stays as it is.
    """
    old_shape = views[0].shape
    shape: list[int] = []
    strides: list[tuple[int, ...]] = []  # for each new dimension, those of all the views
    for dim, own_strides in enumerate(zip(*[view.strides for view in views], strict=True)):
        size = old_shape[dim]
        is_kept = keeps_rows and dim == len(old_shape) - 1
        if size == 1 and not is_kept:
            continue
        if shape and not is_kept and strides[-1] == tuple([stride * size for stride in own_strides]):
            shape[-1] *= size
            strides[-1] = own_strides
        else:
            shape.append(size)
            strides.append(own_strides)
    if not shape:
        return [view.with_dims((1,), (0,)) for view in views]
    new_shape = tuple(shape)
    by_view = zip(views, zip(*strides, strict=True), strict=True)
    return [View(view.buffer, view.dtype, new_shape, own, view.offset) for view, own in by_view]
