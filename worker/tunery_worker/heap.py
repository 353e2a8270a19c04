"""Keeps freed memory for the next array, since touching a new page costs more than most kernels do."""

import ctypes
import threading
from collections.abc import Callable

from tunery_core.sandbox.wear import resident_bytes

# glibc's numbers for the options of `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_NEVER = -1
# A larger block is still mapped by itself, since a gap of its size could exhaust the memory.
_LARGEST_KEPT_BYTES = 1 << 30
# So much is worth handing on to a job that follows within so many seconds, so many times in a row.
_MUCH_BYTES, _IDLE_SECONDS, _MOST_JOBS = 1 << 30, 5, 4

_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """Where the library doesn't know these options, it goes on as before."""
    if hasattr(_libc, "malloc_trim") and _libc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES):
        _libc.mallopt(_TRIM_THRESHOLD, _NEVER)


class Heap:
    """Returns free memory to the system between jobs, and calls `emptied` when it has."""

    def __init__(self, emptied: Callable[[], None], idle_seconds: float = _IDLE_SECONDS) -> None:
        self._emptied, self._idle_seconds = emptied, idle_seconds
        self._timer: threading.Timer | None = None
        self._handed_on = 0

    def job_begins(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
            self._timer = None

    def job_ends(self) -> None:
        if resident_bytes() < _MUCH_BYTES or self._handed_on == _MOST_JOBS:
            return self._empty()
        self._handed_on += 1
        self._timer = threading.Timer(self._idle_seconds, self._empty)
        self._timer.daemon = True
        self._timer.start()

    def _empty(self) -> None:
        if hasattr(_libc, "malloc_trim"):
            _libc.malloc_trim(0)
        self._handed_on = 0
        self._emptied()
