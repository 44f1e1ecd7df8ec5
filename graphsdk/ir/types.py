"""What is known of a tensor before it is computed."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from graphsdk.ir import dims
from graphsdk.ir.dims import Dim, Shape
from graphsdk.ir.dtypes import DataType, packed_shape

Elements = tuple[Dim | None, ...]

MAX_RANK = 16
MAX_KNOWN_ELEMENTS = 256
_MAX_ELEMENTS = 2**59


def is_possible_shape(sizes: Sequence[int]) -> bool:
    """Whether an array can have these sizes from a file. The file's length does not limit those of an empty tensor."""
    return len(sizes) <= MAX_RANK and min(sizes, default=0) >= 0 and math.prod(filter(None, sizes)) < _MAX_ELEMENTS


class TensorType(NamedTuple):
    """The dtype and shape of a tensor, as far as they are known."""

    dtype: DataType
    shape: Shape | None  # None if even the number of dimensions is unknown
    # The elements of a short integer scalar or vector, None where one is unknown. GE passes shapes and
    # axes as tensors, and this is how type rules see them.
    known: Elements | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{dims.show(self.shape)}"

    @property
    def is_static(self) -> bool:
        """Whether every size is known as a number."""
        return self.shape is not None and all(map(dims.is_static, self.shape))

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a static type."""
        return cast(tuple[int, ...], self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes that a tensor of a static type takes."""
        return math.prod(packed_shape(self.dtype, self.sizes)) * self.dtype.itemsize

    @property
    def ints(self) -> tuple[int, ...] | None:
        """The elements, if each is known as a number."""
        if self.known is None or not all(isinstance(element, int) for element in self.known):
            return None
        return cast(tuple[int, ...], self.known)

    def with_shape(self, shape: Shape | None) -> "TensorType":
        return TensorType(self.dtype, shape)

    def with_known(self, known: Elements | None) -> "TensorType":
        """Return this integer type with these elements, if it is a short list and its dtype holds them."""
        if known is None or len(known) > MAX_KNOWN_ELEMENTS or self.shape not in ((), (len(known),)):
            return self
        limit = 2 ** (8 * self.dtype.itemsize - 1)
        if any(isinstance(element, int) and not -limit <= element < limit for element in known):
            return self
        return TensorType(self.dtype, self.shape, known)

    def with_dtype(self, dtype: DataType) -> "TensorType":
        return TensorType(dtype, self.shape)
