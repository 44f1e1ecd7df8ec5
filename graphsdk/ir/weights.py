"""The contents of Const and Variable nodes: in memory, or in a file until somebody needs them."""

import abc
import functools
import zlib
from pathlib import Path

import numpy as np

from graphsdk import dtypes
from graphsdk.dtypes import Array, DataType
from graphsdk.errors import FileError
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS, TensorType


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
        """The contents, C-contiguous. Nobody may write to them."""

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(raw_bytes(self.read()))

    @functools.cached_property
    def type(self) -> TensorType:
        short = len(self.shape) <= 1 and sum(self.shape) <= MAX_KNOWN_ELEMENTS
        known = tuple(self.read().reshape(-1).tolist()) if short and self.dtype in dtypes.INDICES else None
        return TensorType(self.dtype, self.shape, known)


class ArrayWeight(Weight):
    def __init__(self, array: Array) -> None:
        """Takes the array over: the caller must not write to it again."""
        super().__init__(dtypes.from_numpy(array.dtype), array.shape)
        self._array = np.asarray(array, dtype=self.dtype.numpy, order="C")

    def read(self) -> Array:
        return self._array


class FileWeight(Weight):
    """Little-endian elements in C order, at an offset in a file."""

    def __init__(self, dtype: DataType, shape: tuple[int, ...], path: Path, offset: int, checksum: int) -> None:
        super().__init__(dtype, shape)
        self.path = path
        self.offset = offset
        self.checksum = checksum

    def read(self) -> Array:
        try:
            data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        except OSError as error:
            raise FileError(f"cannot read the weight file {self.path}: {error.strerror}") from None
        if data.size != self.nbytes or zlib.crc32(data.data) != self.checksum:
            raise FileError(
                f"the weight file {self.path} is damaged: the bytes at offset {self.offset} are not the ones "
                "that were saved; copy it again, or save the graph again"
            )
        return data.view(self.dtype.numpy).reshape(self.shape)
