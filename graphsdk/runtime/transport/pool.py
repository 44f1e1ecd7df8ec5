"""Memory for the large results of collectives and of the native engine.

New memory costs a page fault for every 4 KB, which takes longer than the all-reduce that fills it. So a few
buffers are kept, and each is used again once the last tensor or array that views it is gone.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import numpy as np

from graphsdk.ir.dtypes import Array

if TYPE_CHECKING:
    from torch import Tensor

_MIN_BYTES = 512 << 10
_MAX_BUFFERS = 4
_MAX_BYTES = 256 << 20
_ALIGNMENT = 64


class Pool:
    """A few reusable buffers. A buffer's reference count shows whether some tensor still views it."""

    def __init__(self) -> None:
        self._buffers = [np.empty(0, np.uint8)]
        self._references_when_unused = self._references(0)  # It is measured, since it differs between Python versions.

    def _references(self, index: int) -> int:
        return sys.getrefcount(self._buffers[index])

    @staticmethod
    def serves(size: int) -> bool:
        """Whether a result of this many bytes should come from the pool."""
        return _MIN_BYTES <= size <= _MAX_BYTES // 2

    def empty(self, size: int) -> Array:
        """Return this many uninitialized bytes."""
        buffer = self._take(size + _ALIGNMENT)
        start = -buffer.ctypes.data % _ALIGNMENT
        return buffer[start : start + size]

    def empty_like(self, tensor: Tensor) -> Tensor:
        """Return an uninitialized tensor like this contiguous one. Only large ones come from the pool."""
        import torch

        if not self.serves(tensor.nbytes):
            return torch.empty_like(tensor)
        return torch.from_numpy(self.empty(tensor.nbytes)).view(tensor.dtype).view(tensor.shape)

    def clear(self) -> None:
        """Drop all buffers. One that is in use lives on for as long as a tensor views it."""
        self._buffers.clear()

    def _take(self, size: int) -> Array:
        """Return an unused buffer of this size. If a new one is needed, the oldest ones may be dropped."""
        for index in range(len(self._buffers)):
            if self._buffers[index].size == size and self._references(index) == self._references_when_unused:
                return self._buffers[index]
        self._buffers.append(np.empty(size, np.uint8))
        while (
            len(self._buffers) > _MAX_BUFFERS
            or sum(buffer.size for buffer in self._buffers) > _MAX_BYTES + 2 * _ALIGNMENT
        ):
            del self._buffers[0]
        return self._buffers[-1]
