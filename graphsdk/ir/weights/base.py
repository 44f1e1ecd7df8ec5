"""The contents of Const and Variable nodes: in memory, or in a file until somebody needs them."""

import abc
import dataclasses
import functools
import math
import zlib
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from graphsdk.errors import FileError
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS, TensorType
from graphsdk.support.files import FileVersion, settled_version

_BUFFER_BYTES = 1 << 20


def raw_bytes(array: Array) -> memoryview:
    """The bytes of an array, without a copy if it is contiguous. The buffer protocol lacks bf16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Weight(abc.ABC):
    def __init__(self, dtype: DataType, shape: tuple[int, ...]) -> None:
        self.dtype = dtype
        self.shape = shape
        self.nbytes = TensorType(dtype, shape).nbytes

    @abc.abstractmethod
    def read(self) -> Array:
        """The contents, C-contiguous, and packed if they are in a block format. Nobody may write to them."""

    @abc.abstractmethod
    def part(self, dim: int, start: int, stop: int) -> "Weight":
        """A slice, made without reading anything."""

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(raw_bytes(self.read()))

    @property
    def fingerprint(self) -> Hashable:
        """Equal only for equal weights, and cheap."""
        return self.dtype, self.shape, self.checksum

    @functools.cached_property
    def type(self) -> TensorType:
        short = len(self.shape) <= 1 and sum(self.shape) <= MAX_KNOWN_ELEMENTS
        known = tuple(self.read().reshape(-1).tolist()) if short and self.dtype in dtypes.INDICES else None
        return TensorType(self.dtype, self.shape, known)

    def __repr__(self) -> str:
        return f"<weight {TensorType(self.dtype, self.shape)}>"


class ArrayWeight(Weight):
    def __init__(self, array: Array) -> None:
        """Takes the array over: the caller must not write to it again."""
        super().__init__(dtypes.from_numpy(array.dtype), array.shape)
        self._array = array

    def read(self) -> Array:
        return np.asarray(self._array, dtype=self.dtype.numpy, order="C")

    def part(self, dim: int, start: int, stop: int) -> Weight:
        return ArrayWeight(self._array[(slice(None),) * dim + (slice(start, stop),)])


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """Little-endian elements in C order, at an offset in a file.

    The file may be replaced before the tensor is read. A checksum shows that, or else the file's version, which is
    by default the one that it has now.
    """

    path: Path
    offset: int
    dtype: DataType
    shape: tuple[int, ...]
    crc32: int | None = None
    version: FileVersion | None = None

    def __post_init__(self) -> None:
        if self.crc32 is None and self.version is None:
            try:
                object.__setattr__(self, "version", settled_version(self.path))
            except OSError as error:
                raise FileError(f"cannot read the weight file {self.path}: {error.strerror}") from None


class FileWeight(Weight):
    """A block of a stored tensor, in the dtype that the graph wants."""

    bytes_read = 0  # by this process, for progress bars

    def __init__(
        self, stored: StoredTensor, dtype: DataType | None = None, block: tuple[tuple[int, int], ...] | None = None
    ) -> None:
        self.stored = stored
        self.block = tuple((0, size) for size in stored.shape) if block is None else block
        super().__init__(stored.dtype if dtype is None else dtype, tuple(stop - start for start, stop in self.block))
        if stored.crc32 is not None and (self.dtype, self.shape) == (stored.dtype, stored.shape):
            self.checksum = stored.crc32

    def part(self, dim: int, start: int, stop: int) -> Weight:
        first = self.block[dim][0]
        block = (*self.block[:dim], (first + start, first + stop), *self.block[dim + 1 :])
        return FileWeight(self.stored, self.dtype, block)

    @property
    def fingerprint(self) -> Hashable:
        return super().fingerprint if "checksum" in vars(self) else (self.stored, self.dtype, self.block)

    def read(self) -> Array:
        """Rows pass through a small buffer, so a rank never holds more than its own block."""
        stored, result = self.stored, np.empty(self.shape, self.dtype.numpy)
        rows, *inner = stored.shape or (1,)
        (first, last), *others = self.block or ((0, 1),)
        row_bytes = math.prod(inner) * stored.dtype.itemsize
        step = max(1, _BUFFER_BYTES // max(1, row_bytes))
        needed = range(first, last, step) if stored.crc32 is None else range(0, rows, step)
        crc32, is_whole, target = 0, True, result.reshape(self.shape or (1,))
        try:
            with stored.path.open("rb") as file:
                file.seek(stored.offset + needed.start * row_bytes)
                for start in needed:
                    count = min(step, needed.stop - start)
                    data = file.read(count * row_bytes)
                    if not (is_whole := len(data) == count * row_bytes):
                        break
                    crc32 = crc32 if stored.crc32 is None else zlib.crc32(data, crc32)
                    low, high = max(start, first), min(start + count, last)
                    if low < high:
                        chunk = np.frombuffer(data, stored.dtype.numpy).reshape(count, *inner)
                        picked = (slice(low - start, high - start), *(slice(*bounds) for bounds in others))
                        target[low - first : high - first] = chunk[picked]
                has_changed = stored.version not in (None, FileVersion.of(file.fileno()))
        except OSError as error:
            raise FileError(f"cannot read the weight file {stored.path}: {error.strerror}") from None
        if has_changed:
            raise FileError(
                f"the weight file {stored.path} has changed since it was opened, so the graph's weights are no "
                "longer in it; open the file again and build the graph anew, or save to another name than you load"
            )
        if not is_whole or stored.crc32 not in (None, crc32):
            raise FileError(
                f"the weight file {stored.path} is damaged: the bytes at offset {stored.offset} are not the ones "
                "that were saved; copy it again, or save the graph again"
            )
        FileWeight.bytes_read += self.nbytes
        return result
