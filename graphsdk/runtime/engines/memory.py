"""Allocating aligned arrays, and giving free memory back to the system."""

import ctypes

import numpy as np

from graphsdk.ir.dtypes import Array

CACHE_LINE_BYTES = 64


def aligned_bytes(size: int) -> Array:
    """Return uninitialized bytes that start a cache line, so that no vector in them straddles two."""
    memory = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[start : start + size]


def aligned_copy(array: Array) -> Array:
    """Return a contiguous copy that starts a cache line."""
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def return_free_memory() -> None:
    """Give the free parts of glibc's heap back to the system. With another C library, do nothing.

    Loading weights leaves holes of their size in the heap, which glibc would otherwise keep for good.
    """
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:
        malloc_trim(0)
