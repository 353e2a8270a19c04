"""Files of lines, read no further than a limit and written whole or not at all."""

import contextlib
import fcntl
import io
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from tunery_core.errors import BadInput, Error
from tunery_core.interrupts import interrupts
from tunery_core.private import private

WORKLOADS, RECORDS = "database_workload.json", "database_tuning_record.json"


def lines_of(file: IO[bytes], most_bytes: int) -> Iterator[tuple[int, bytes | None]]:
    """Each line that is not blank, with its number. One that is too long is None."""
    number = 0
    while line := file.readline(most_bytes + 1):
        number += 1
        if len(line) > most_bytes:
            yield number, None
            while line and not line.endswith(b"\n"):
                line = file.readline(most_bytes)
        elif stripped := line.removeprefix(b"\xef\xbb\xbf").strip():
            yield number, stripped


@contextlib.contextmanager
def reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise BadInput(f"can't read {path}: {error.strerror}") from None
    with file:
        yield file


@contextlib.contextmanager
def replacing(path: Path, secret: bool = False) -> Iterator[IO[bytes]]:
    """What was there stays until the new file is complete. A `secret` one is its owner's alone."""
    with replacing_all([path], secret) as (file,):
        yield file


@contextlib.contextmanager
def replacing_all(paths: Sequence[Path], secret: bool = False) -> Iterator[list[IO[bytes]]]:
    """They take their places in order. Of several, the last is missing while the others do."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(_partial(path, secret)) for path in paths]
        try:
            yield files
            for file in files:
                file.flush()
                os.fsync(file.fileno())
            with interrupts() as interrupt:
                interrupt.hold()
                if len(paths) > 1:
                    paths[-1].unlink(missing_ok=True)
                for file, path in zip(files, paths, strict=True):
                    Path(file.name).replace(path)
        except OSError as error:
            raise Error(f"can't write {paths[-1]}: {error.strerror}") from None


@contextlib.contextmanager
def _partial(path: Path, secret: bool) -> Iterator[IO[bytes]]:
    """It is locked while it is written, so one that isn't was left by a process that died."""
    for leftover in path.parent.glob(".????????.partial"):
        with contextlib.suppress(OSError), leftover.open("r+b") as old:
            fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # An empty one may be about to be locked.
            if old.read(1):
                leftover.unlink()
    partial = path.with_name(f".{secrets.token_hex(4)}.partial")
    try:
        file = open(partial, "x+b", opener=private if secret else None)  # noqa: SIM115
    except OSError as error:
        raise BadInput(f"can't write {path}: {error.strerror}") from None
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file
    finally:
        partial.unlink(missing_ok=True)
        # Whatever is still buffered belongs to a write that has failed already.
        with contextlib.suppress(OSError):
            file.close()
