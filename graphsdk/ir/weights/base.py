"""Weights, which are the contents of Const and Variable nodes. They are in memory, in a file, or missing."""

import abc
import dataclasses
import functools
import math
import uuid
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from graphsdk.errors import FileError, GraphError
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS, TensorType
from graphsdk.support.files import FileVersion, settled_version

_BUFFER_BYTES = 1 << 20

WHY_MISSING = (
    "A module on the meta device has none, nor has a graph that was built or saved with weights=False, so it can only "
    "be sharded, differentiated, checked and saved. Load the module's weights on the CPU and import it again, or leave "
    "out weights=False"
)


def raw_bytes(array: Array) -> memoryview:
    """Return an array's bytes, without a copy if it is contiguous. Unlike memoryview(array), this takes bf16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Weight(abc.ABC):
    """A tensor whose type and shape are known, and whose data is read only on request."""

    def __init__(self, dtype: DataType, shape: tuple[int, ...]) -> None:
        self.dtype = dtype
        self.shape = shape
        self.nbytes = TensorType(dtype, shape).nbytes

    @abc.abstractmethod
    def read(self) -> Array:
        """Return the data, C-contiguous, and packed if it is in a block format. The caller must not write to it."""

    @abc.abstractmethod
    def part(self, dim: int, start: int, stop: int) -> "Weight":
        """Return the slice from `start` to `stop` along `dim`, if possible without reading any data."""

    @property
    def is_missing(self) -> bool:
        """Whether the weight has no data, so that `read` would raise."""
        return False

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(raw_bytes(self.read()))

    @property
    def fingerprint(self) -> Hashable:
        """A key that is equal only for equal weights. Where it can, a subclass gives one without reading the data."""
        return self.dtype, self.shape, self.checksum

    @functools.cached_property
    def type(self) -> TensorType:
        """The weight's type. It includes the values of a short list of integers, which may be used as a shape."""
        is_short = len(self.shape) <= 1 and sum(self.shape) <= MAX_KNOWN_ELEMENTS
        known = None
        if is_short and self.dtype in dtypes.INDICES and not self.is_missing:
            known = tuple(self.read().reshape(-1).tolist())
        return TensorType(self.dtype, self.shape, known)

    def __repr__(self) -> str:
        return f"<weight {TensorType(self.dtype, self.shape)}>"


class ArrayWeight(Weight):
    """A weight in memory."""

    def __init__(self, array: Array) -> None:
        """Wrap the array without copying it. The caller must not write to it afterwards."""
        super().__init__(dtypes.from_numpy(array.dtype), array.shape)
        self._array = array

    def read(self) -> Array:
        return np.asarray(self._array, dtype=self.dtype.numpy, order="C")

    def part(self, dim: int, start: int, stop: int) -> Weight:
        index = [slice(None)] * dim + [slice(start, stop)]
        return ArrayWeight(self._array[tuple(index)])

    @property
    def repeated_element(self) -> Array | None:
        """The one element of an array that only broadcasts it, as a new KV cache does, and otherwise None."""
        is_broadcast = self._array.size > 1 and not any(self._array.strides)
        return np.asarray(self._array.flat[0], self.dtype.numpy) if is_broadcast else None


class MissingWeight(Weight):
    """A weight with a type and no data: one on torch's meta device, or one that `weights=False` left out.

    There are no values to compare, so `identity` says which weight this is. Each new weight gets its own, and keeps
    it in a file. Two missing weights are equal only if they have the same identity. Its dtype is no block format.
    """

    def __init__(self, dtype: DataType, shape: tuple[int, ...], identity: str | None = None) -> None:
        super().__init__(dtype, tuple(shape))
        self.identity = uuid.uuid4().hex if identity is None else identity

    @property
    def is_missing(self) -> bool:
        return True

    @property
    def fingerprint(self) -> Hashable:
        return self.dtype, self.shape, self.identity

    def read(self) -> Array:
        raise GraphError(f"the values of a weight of type {self.type} are needed. {WHY_MISSING}")

    def part(self, dim: int, start: int, stop: int) -> Weight:
        if stop - start == self.shape[dim]:
            return self
        shape = (*self.shape[:dim], stop - start, *self.shape[dim + 1 :])
        return MissingWeight(self.dtype, shape, f"{self.identity}[{dim},{start}:{stop}]")

    def converted(self, dtype: DataType) -> "MissingWeight":
        """Return the weight that stands for these values in another dtype."""
        return MissingWeight(dtype, self.shape, f"{self.identity}.{dtype}")

    def __repr__(self) -> str:
        return f"<missing weight {self.type}>"


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """Where a tensor is in a file. Its elements are little-endian and in C order.

    The file might be replaced before the tensor is read. That is detected by the checksum if there is one, and
    otherwise by the file's version, which by default is the one that the file has now.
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
    """A stored tensor or a slice of one, which is converted to `dtype` when it is read."""

    bytes_read = 0  # the total for this process, which progress bars show

    def __init__(
        self, stored: StoredTensor, dtype: DataType | None = None, block: tuple[tuple[int, int], ...] | None = None
    ) -> None:
        """`block` is the start and stop of the slice in each dimension. By default it is the whole tensor."""
        self.stored = stored
        self.block = tuple((0, size) for size in stored.shape) if block is None else block
        shape = tuple(stop - start for start, stop in self.block)
        super().__init__(stored.dtype if dtype is None else dtype, shape)
        is_as_stored = self.dtype == stored.dtype and self.shape == stored.shape
        if stored.crc32 is not None and is_as_stored:
            self.checksum = stored.crc32

    def part(self, dim: int, start: int, stop: int) -> Weight:
        first = self.block[dim][0]
        block = (*self.block[:dim], (first + start, first + stop), *self.block[dim + 1 :])
        return FileWeight(self.stored, self.dtype, block)

    @property
    def fingerprint(self) -> Hashable:
        has_checksum = "checksum" in vars(self)  # Computing it now would read the file.
        if has_checksum:
            return super().fingerprint
        return self.stored, self.dtype, self.block

    def read(self) -> Array:
        """Read the slice, and check that the file still holds the same tensor."""
        stored = self.stored
        result = np.empty(self.shape, self.dtype.numpy)
        try:
            with stored.path.open("rb") as file:
                is_intact = self._read_into(result, file)
                has_changed = stored.version not in (None, FileVersion.of(file.fileno()))
        except OSError as error:
            raise FileError(f"cannot read the weight file {stored.path}: {error.strerror}") from None
        if has_changed:
            raise FileError(
                f"the weight file {stored.path} has changed since it was opened, so the graph's weights are no "
                "longer in it; open the file again and build the graph anew, or save to another name than you load"
            )
        if not is_intact:
            raise FileError(
                f"the weight file {stored.path} is damaged: the bytes at offset {stored.offset} are not the ones "
                "that were saved; copy it again, or save the graph again"
            )
        FileWeight.bytes_read += self.nbytes
        return result

    def _read_into(self, result: Array, file: BinaryIO) -> bool:
        """Fill `result`, and return False if the file is too short or its checksum is wrong.

        The rows pass through a small buffer, so that a rank never holds much more than its own slice.
        """
        stored = self.stored
        # A scalar is treated as a vector of one element.
        row_count, *row_shape = stored.shape or (1,)
        (first_row, end_row), *other_bounds = self.block or ((0, 1),)
        target = result.reshape(self.shape or (1,))
        within_row = [slice(start, stop) for start, stop in other_bounds]

        row_bytes = math.prod(row_shape) * stored.dtype.itemsize
        if len(row_shape) > 1 and row_bytes > _BUFFER_BYTES and stored.crc32 is None:
            # Each row is a large matrix, such as an expert's, of which only some rows may be wanted.
            matrices = (self._entry(index, row_bytes) for index in range(first_row, end_row))
            return all(matrix._read_into(own, file) for matrix, own in zip(matrices, target, strict=True))
        step = max(1, _BUFFER_BYTES // max(1, row_bytes))
        # A checksum covers the whole tensor, so then all rows have to be read.
        starts = range(first_row, end_row, step) if stored.crc32 is None else range(0, row_count, step)
        crc32 = 0
        file.seek(stored.offset + starts.start * row_bytes)
        for start in starts:
            count = min(step, starts.stop - start)
            data = file.read(count * row_bytes)
            if len(data) != count * row_bytes:
                return False
            if stored.crc32 is not None:
                crc32 = zlib.crc32(data, crc32)
            low = max(start, first_row)
            high = min(start + count, end_row)
            if low < high:
                rows = np.frombuffer(data, stored.dtype.numpy).reshape(count, *row_shape)
                wanted = (slice(low - start, high - start), *within_row)
                target[low - first_row : high - first_row] = rows[wanted]
        return stored.crc32 in (None, crc32)

    def _entry(self, index: int, entry_bytes: int) -> "FileWeight":
        """Return this slice of the stored tensor's entry at `index` along dimension 0."""
        offset = self.stored.offset + index * entry_bytes
        stored = dataclasses.replace(self.stored, offset=offset, shape=self.stored.shape[1:])
        return FileWeight(stored, self.dtype, self.block[1:])
