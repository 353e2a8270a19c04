"""Has the C library keep freed memory during a job. Touching a new page costs more than most kernels do."""

import ctypes

# glibc's numbers for the options of `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_NEVER = -1
# A larger block is still mapped by itself, since a gap of its size could exhaust the memory.
_LARGEST_KEPT_BYTES = 1 << 30

_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    """Where the library doesn't know these options, it goes on as before."""
    if hasattr(_libc, "malloc_trim") and _libc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_BYTES):
        _libc.mallopt(_TRIM_THRESHOLD, _NEVER)


def return_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
