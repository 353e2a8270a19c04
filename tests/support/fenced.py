"""Arrays between pages that can't be touched, so that a stray access ends the process."""

import ctypes
import mmap

import numpy as np

_libc = ctypes.CDLL(None)
_FENCE = 256 * mmap.PAGESIZE


def fenced(values, at_end=True):
    """A copy that ends where the fence after it begins, or begins where the one before it ends."""
    values = np.asarray(values)
    inside = values.nbytes + -values.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * _FENCE), np.uint8)
    for start in (0, _FENCE + inside):
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(_FENCE), 0) == 0
    start = _FENCE + (inside - values.nbytes) * at_end
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy
