"""Weights that are made from another weight when they are read, and can be cut before that."""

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
    """Runs of rows that are small enough to hold in fp32."""
    rows, width = weight.shape[0], max(1, math.prod(weight.shape[1:]))
    step = max(1, _STEP_ELEMENTS // width)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


class Derived(Weight, abc.ABC):
    """`type(self)(self.source, *self.settings)` is an equal weight, so it can travel as just that."""

    def __init__(self, source: Weight, settings: tuple[Any, ...], dtype: DataType, shape: tuple[int, ...]) -> None:
        super().__init__(dtype, shape)
        self.source, self.settings = source, settings

    @property
    def fingerprint(self) -> Hashable:
        return type(self), self.settings, self.source.fingerprint

    def part(self, dim: int, start: int, stop: int) -> Weight:
        return type(self)(self.source.part(dim, start, stop), *self.settings)


class Packed(Derived):
    """Bytes, taken for blocks."""

    def __init__(self, source: Weight, dtype: int) -> None:
        count = source.shape[-1] // dtypes.BLOCKS[DataType(dtype)].nbytes
        super().__init__(source, (dtype,), DataType(dtype), (*source.shape[:-1], count * BLOCK_SIZE))

    def read(self) -> Array:
        return self.source.read()

    def part(self, dim: int, start: int, stop: int) -> Weight:
        if dim == len(self.shape) - 1:
            start, stop = (dtypes.packed_shape(self.dtype, (end,))[0] for end in (start, stop))
        return super().part(dim, start, stop)


class Quantized(Derived):
    """Floats in a block format, or rounded to fp16. `name` is for errors."""

    def __init__(self, source: Weight, dtype: int, name: str) -> None:
        super().__init__(source, (dtype, name), DataType(dtype), source.shape)

    def read(self) -> Array:
        result = np.empty(dtypes.packed_shape(self.dtype, self.shape), self.dtype.numpy)
        try:
            for start, stop in row_ranges(self) if len(self.shape) > 1 else [(0, self.shape[0])]:
                rows = self.source.part(0, start, stop).read()
                result[start : stop if len(self.shape) > 1 else None] = blocks.encode(rows, self.dtype)
        except RuleError as error:
            raise GraphError(f"cannot quantize {self.settings[1]}: {error}") from None
        return result


class Dequantized(Derived):
    def __init__(self, source: Weight) -> None:
        super().__init__(source, (), dtypes.FP32, source.shape)

    def read(self) -> Array:
        return blocks.decode(self.source.read(), self.source.dtype)

    def part(self, dim: int, start: int, stop: int) -> Weight:
        cuts_a_block = dim == len(self.shape) - 1 and (start % BLOCK_SIZE or stop % BLOCK_SIZE)
        return ArrayWeight(self.read()).part(dim, start, stop) if cuts_a_block else super().part(dim, start, stop)


class Decoded(Derived):
    """The fp32 values of bytes in a ggml type that is no DataType, such as Q6_K.

    The source holds whole blocks. Of each row's values, those from `first` up to `last` are kept, so that a cut
    inside a block needs only the blocks that it touches.
    """

    def __init__(self, source: Weight, type_name: str, first: int, last: int) -> None:
        super().__init__(source, (type_name, first, last), dtypes.FP32, (*source.shape[:-1], last - first))
        self.type_name, self._first, self._last = type_name, first, last

    def read(self) -> Array:
        values = blocks.decode_ggml(self.source.read(), self.type_name)
        return np.ascontiguousarray(values[..., self._first : self._last])

    def part(self, dim: int, start: int, stop: int) -> Weight:
        if dim != len(self.shape) - 1:
            return super().part(dim, start, stop)
        block_size, block_bytes = blocks.block_layout(self.type_name)
        first, last = self._first + start, self._first + stop
        first_block, last_block = first // block_size, math.ceil(last / block_size)
        source = self.source.part(dim, first_block * block_bytes, last_block * block_bytes)
        dropped = first_block * block_size
        return Decoded(source, self.type_name, first - dropped, last - dropped)


class Transposed(Derived):
    def __init__(self, source: Weight) -> None:
        super().__init__(source, (), source.dtype, source.shape[::-1])

    def read(self) -> Array:
        return np.ascontiguousarray(self.source.read().T)

    def part(self, dim: int, start: int, stop: int) -> Weight:
        return super().part(1 - dim, start, stop)


class Interleaved(Derived):
    """Within each run of `size` rows, `ways` equal parts dealt out in turn. With `size / ways` it is undone."""

    def __init__(self, source: Weight, size: int, ways: int) -> None:
        super().__init__(source, (size, ways), source.dtype, source.shape)

    def read(self) -> Array:
        (size, ways), rows = self.settings, self.source.read()
        return rows.reshape(-1, ways, size // ways, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    def part(self, dim: int, start: int, stop: int) -> Weight:
        size = self.settings[0]
        if dim or not (start % size or stop % size):
            return super().part(dim, start, stop)
        first = start - start % size
        return in_memory(super().part(0, first, stop + -stop % size)).part(0, start - first, stop - first)


DERIVED: dict[str, Any] = {
    kind.__name__: kind for kind in (Packed, Quantized, Dequantized, Decoded, Transposed, Interleaved)
}


def origin(weight: Weight) -> Weight:
    return origin(weight.source) if isinstance(weight, Derived) else weight


def in_memory(weight: Weight) -> Weight:
    held = ArrayWeight(weight.read())
    return Packed(held, weight.dtype) if weight.dtype in dtypes.BLOCKS else held


class Joined(Weight):
    """Weights side by side."""

    def __init__(self, parts: list[Weight], dim: int) -> None:
        shape = parts[0].shape
        super().__init__(parts[0].dtype, (*shape[:dim], sum(part.shape[dim] for part in parts), *shape[dim + 1 :]))
        self._parts, self._dim = parts, dim

    def read(self) -> Array:
        return np.concatenate([part.read() for part in self._parts], self._dim)

    def part(self, dim: int, start: int, stop: int) -> Weight:
        return in_memory(self).part(dim, start, stop)
