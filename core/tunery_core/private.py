"""Keeps what Tunery stores from other accounts."""

import contextlib
import os
import stat
from pathlib import Path


def private(path: str, flags: int) -> int:
    """An `opener` for `open`: a file that it creates is its owner's alone."""
    return os.open(path, flags, 0o600)


def shut_others_out(path: Path) -> None:
    """If every account may use it. A group that may write there was let in on purpose, and stays."""
    # It may be missing, another account's, or on a read-only disk.
    with contextlib.suppress(OSError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & stat.S_IRWXO:
            path.chmod(mode & ~stat.S_IRWXO if mode & stat.S_IWGRP else mode & stat.S_IRWXU)
