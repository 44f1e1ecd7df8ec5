"""Weights that are computed from another weight when they are read.

Slicing one of them slices its source, so a rank reads and converts only its own part.
"""

import abc
import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from graphsdk.errors import GraphError, RuleError
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import BLOCK_SIZE, Array, DataType
from graphsdk.ir.weights import blocks
from graphsdk.ir.weights.base import ArrayWeight, Weight

_STEP_ELEMENTS = 1 << 20


def row_ranges(weight: Weight) -> Iterator[tuple[int, int]]:
    """Return the start and stop of consecutive groups of rows, each small enough to hold in fp32."""
    rows = weight.shape[0]
    width = max(1, math.prod(weight.shape[1:]))
    step = max(1, _STEP_ELEMENTS // width)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


class Derived(Weight, abc.ABC):
    """A weight that is computed from `source`.

    `settings` holds the other arguments of the subclass's constructor. The class's name, the source and the settings
    are therefore enough to rebuild the weight in another process. They are never stored in a file.
    """

    def __init__(self, source: Weight, settings: tuple[Any, ...], dtype: DataType, shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape)
        self.source = source
        self.settings = settings

    @property
    def fingerprint(self) -> Hashable:
        return type(self), self.settings, self.source.fingerprint

    def part(self, dim: int, start: int, stop: int) -> Weight:
        return type(self)(self.source.part(dim, start, stop), *self.settings)


class Packed(Derived):
    """A weight in a block format, whose source is the bytes of its blocks."""

    def __init__(self, source: Weight, dtype: int) -> None:
        block_count = source.shape[-1] // dtypes.BLOCKS[DataType(dtype)].nbytes
        shape = (*source.shape[:-1], block_count * BLOCK_SIZE)
        super().__init__(source, settings=(dtype,), dtype=DataType(dtype), shape=shape)

    def read(self) -> Array:
        return self.source.read()

    def part(self, dim: int, start: int, stop: int) -> Weight:
        if dim == len(self.shape) - 1:  # The source counts this dimension in bytes.
            (start,) = dtypes.packed_shape(self.dtype, (start,))
            (stop,) = dtypes.packed_shape(self.dtype, (stop,))
        return super().part(dim, start, stop)


class Quantized(Derived):
    """Floats that are encoded in a block format, or rounded to fp16. Error messages call the weight `name`."""

    def __init__(self, source: Weight, dtype: int, name: str) -> None:
        super().__init__(source, settings=(dtype, name), dtype=DataType(dtype), shape=source.shape)
        self._name = name

    def read(self) -> Array:
        result = np.empty(dtypes.packed_shape(self.dtype, self.shape), self.dtype.numpy)
        try:
            if len(self.shape) == 1:  # Cutting a vector into groups of rows would cut its blocks.
                result[:] = blocks.encode(self.source.read(), self.dtype)
            else:
                for start, stop in row_ranges(self):
                    result[start:stop] = blocks.encode(self.source.part(0, start, stop).read(), self.dtype)
        except RuleError as error:
            raise GraphError(f"cannot quantize {self._name}: {error}") from None
        return result


class Widened(Derived):
    """The fp32 values of a weight in half precision."""

    def __init__(self, source: Weight) -> None:
        super().__init__(source, settings=(), dtype=dtypes.FP32, shape=source.shape)

    def read(self) -> Array:
        return self.source.read().astype(self.dtype.numpy)


class Dequantized(Derived):
    """The fp32 values of a weight whose DataType is a block format."""

    def __init__(self, source: Weight) -> None:
        super().__init__(source, settings=(), dtype=dtypes.FP32, shape=source.shape)

    def read(self) -> Array:
        return blocks.decode(self.source.read(), self.source.dtype)

    def part(self, dim: int, start: int, stop: int) -> Weight:
        cuts_a_block = dim == len(self.shape) - 1 and (start % BLOCK_SIZE or stop % BLOCK_SIZE)
        if cuts_a_block:
            return ArrayWeight(self.read()).part(dim, start, stop)
        return super().part(dim, start, stop)


class Decoded(Derived):
    """The fp32 values of bytes in a ggml type that is no DataType, such as Q6_K.

    The source holds whole blocks. Of each row's values, those from `first` up to `last` are kept, so that a cut
    inside a block needs only the blocks that it touches.
    """

    def __init__(self, source: Weight, type_name: str, first: int, last: int) -> None:
        shape = (*source.shape[:-1], last - first)
        super().__init__(source, settings=(type_name, first, last), dtype=dtypes.FP32, shape=shape)
        self.type_name = type_name
        self.first = first
        self._last = last

    def read(self) -> Array:
        values = blocks.decode_ggml(self.source.read(), self.type_name)
        return np.ascontiguousarray(values[..., self.first : self._last])

    def part(self, dim: int, start: int, stop: int) -> Weight:
        if dim != len(self.shape) - 1:
            return super().part(dim, start, stop)
        block_size, block_bytes = blocks.block_layout(self.type_name)
        first = self.first + start
        last = self.first + stop
        first_block = first // block_size
        last_block = math.ceil(last / block_size)
        source = self.source.part(dim, first_block * block_bytes, last_block * block_bytes)
        dropped = first_block * block_size
        return Decoded(source, self.type_name, first - dropped, last - dropped)


class Transposed(Derived):
    """The transpose of a matrix."""

    def __init__(self, source: Weight) -> None:
        super().__init__(source, settings=(), dtype=source.dtype, shape=source.shape[::-1])

    def read(self) -> Array:
        return np.ascontiguousarray(self.source.read().T)

    def part(self, dim: int, start: int, stop: int) -> Weight:
        return super().part(1 - dim, start, stop)


class Interleaved(Derived):
    """A weight with its rows reordered: each group of `size` rows is cut into `ways` parts, which are interleaved.

    With size 6 and 2 ways, the rows 0 1 2 3 4 5 become 0 3 1 4 2 5. Doing it again with `size // ways` ways undoes it.
    """

    def __init__(self, source: Weight, size: int, ways: int) -> None:
        super().__init__(source, settings=(size, ways), dtype=source.dtype, shape=source.shape)
        self._size = size
        self._ways = ways

    def read(self) -> Array:
        rows = self.source.read()
        groups = rows.reshape(-1, self._ways, self._size // self._ways, *rows.shape[1:])
        return groups.swapaxes(1, 2).reshape(rows.shape)

    def part(self, dim: int, start: int, stop: int) -> Weight:
        size = self._size
        cuts_a_group = dim == 0 and (start % size or stop % size)
        if not cuts_a_group:
            return super().part(dim, start, stop)
        # Read the whole groups that the slice touches, and slice those.
        first = start // size * size
        last = math.ceil(stop / size) * size
        return in_memory(super().part(0, first, last)).part(0, start - first, stop - first)


# The classes by name, for rebuilding a weight that another process has sent.
DERIVED: dict[str, Any] = {
    kind.__name__: kind for kind in (Packed, Quantized, Widened, Dequantized, Decoded, Transposed, Interleaved)
}


def origin(weight: Weight) -> Weight:
    """Return the weight in memory or in a file from which this one is derived."""
    return origin(weight.source) if isinstance(weight, Derived) else weight


def in_memory(weight: Weight) -> Weight:
    """Read a weight now, and return an equal one that is held in memory."""
    held = ArrayWeight(weight.read())
    return Packed(held, weight.dtype) if weight.dtype in dtypes.BLOCKS else held


class Joined(Weight):
    """The concatenation of several weights along one dimension."""

    def __init__(self, parts: list[Weight], dim: int) -> None:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        super().__init__(parts[0].dtype, tuple(shape))
        self._parts = parts
        self._dim = dim

    def read(self) -> Array:
        return np.concatenate([part.read() for part in self._parts], self._dim)

    def part(self, dim: int, start: int, stop: int) -> Weight:
        return in_memory(self).part(dim, start, stop)
