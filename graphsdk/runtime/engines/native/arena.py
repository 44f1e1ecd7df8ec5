"""The one block of memory that holds the temporaries of all of a rank's programs, and their places in it."""

import bisect
import contextlib
import ctypes
import mmap
from collections.abc import Mapping

import numpy as np

from graphsdk.ir.dtypes import Array
from graphsdk.runtime.engines.memory import CACHE_LINE_BYTES, aligned_bytes
from graphsdk.runtime.engines.native.views import Buffer

_HUGE_PAGE_BYTES = 2 << 20


def whole_lines(size: int) -> int:
    """Round a number of bytes up to whole cache lines."""
    return size + -size % CACHE_LINE_BYTES


def allocate_pages(size: int) -> Array:
    """Return bytes that take memory only once they are touched, in huge pages if they fill one and Linux has them."""
    if size < _HUGE_PAGE_BYTES:
        return aligned_bytes(size)
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size} bytes") from None
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE_BYTES
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE_BYTES)
    return memory[start : start + size]


def release_rest_of_huge_page(memory: Array, used_bytes: int) -> None:
    """Give back the unused part of the huge page in which the used bytes end. `memory` is from `allocate_pages`."""
    start = used_bytes + -used_bytes % mmap.PAGESIZE
    stop = used_bytes + -used_bytes % _HUGE_PAGE_BYTES
    if stop > len(memory) or not hasattr(mmap, "MADV_NOHUGEPAGE"):
        return  # The bytes end in a small page.
    madvise = ctypes.CDLL(None).madvise
    for advice in (mmap.MADV_NOHUGEPAGE, mmap.MADV_DONTNEED):  # Without the first, Linux would soon refill the page.
        madvise(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(stop - start), advice)


class Arena:
    """Memory that grows to what the largest program needs. Only one program of a rank runs at a time."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)
        self._address = 0

    def address_for(self, size: int) -> int:
        """Return the address of at least this many bytes. What they held before is lost."""
        if size > len(self._memory):
            self.release()
            self._memory = allocate_pages(size)
            self._address = self._memory.ctypes.data
        return self._address

    def release(self) -> None:
        self._memory = np.empty(0, np.uint8)


def place_by_liveness(lifetimes: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, int], int]:
    """Return an offset for each buffer, and the size that holds them all.

    A lifetime is the first and the last instruction that use a buffer, and they come in the order of the first. Each
    buffer takes the lowest gap that is free by then, so that a run keeps coming back to memory that is in the cache.
    """
    offsets = {}
    size = 0
    live: list[tuple[int, int, int]] = []  # the start, the end and the last use of each, by start
    for buffer, (first_use, last_use) in lifetimes.items():
        live = [entry for entry in live if entry[2] >= first_use]
        nbytes = whole_lines(buffer.nbytes)
        offset = 0
        for start, end, _ in live:
            if offset + nbytes <= start:
                break
            offset = end
        bisect.insort(live, (offset, offset + nbytes, last_use))
        offsets[buffer] = offset
        size = max(size, offset + nbytes)
    return offsets, size
