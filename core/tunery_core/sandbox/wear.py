"""Notices memory that a child can't give back, such as a leak inside TVM, LLVM or a driver."""

import gc
import resource
from pathlib import Path


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


class Wear:
    def __init__(self, allowed_bytes: int) -> None:
        self.worn_out = False
        self._allowed_bytes = allowed_bytes
        self._first_bytes: int | None = None

    def measure(self) -> None:
        """For a moment at which the process holds no work. The first one is the yardstick."""
        gc.collect()
        held = resident_bytes()
        self._first_bytes = self._first_bytes or held
        self.worn_out = held - self._first_bytes > self._allowed_bytes
