"""A thread-safe LRU cache of decoded chunks, which grows only if that saves decoding."""

from collections.abc import Callable
from functools import cache, partial
from threading import Lock

from imgsvd.utils.arrays import Array


class ChunkCache:
    """Holds `size` chunks, enough for sequential reads. Threads that need the same chunk decode it once.

    Dask reads out of order, so `size` doubles, up to `max_size`, at each miss that `max_size` would avoid.
    """

    def __init__(self, decode: Callable[[int], Array], size: int, max_size: int) -> None:
        self._decode, self._size, self._max_size, self._lock = decode, size, max(size, max_size), Lock()
        self._entries: dict[int, tuple[Lock, Callable[[], Array]]] = {}  # the least recently used is first
        self._miss_count, self._last_misses = 0, dict[int, int]()

    def get_chunk(self, index: int) -> Array:
        with self._lock:
            if not (entry := self._entries.pop(index, None)):
                if self._miss_count - self._last_misses.get(index, -self._max_size) < self._max_size:
                    self._size = min(2 * self._size, self._max_size)
                self._last_misses[index] = self._miss_count = self._miss_count + 1
            lock, decode = self._entries[index] = entry or (Lock(), cache(partial(self._decode, index)))
            if len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
        with lock:
            return decode()
