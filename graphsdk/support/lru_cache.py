"""A cache of bounded size."""

import collections
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRUCache(Generic[T]):
    """Keeps the most recently used results by key. Feed shapes can change in every run, so caches must be bounded."""

    def __init__(self, size: int = 32) -> None:
        self._size = size
        self._items: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        self._latest: tuple[Hashable, T] | None = None

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the result for `key`, calling `make` if it is not cached."""
        if self._latest is not None and self._latest[0] == key:
            return self._latest[1]
        if key in self._items:
            self._items.move_to_end(key)
        else:
            self._items[key] = make()
            if len(self._items) > self._size:
                self._items.popitem(last=False)
        self._latest = key, self._items[key]
        return self._latest[1]
