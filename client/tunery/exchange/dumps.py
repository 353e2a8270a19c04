"""A dump's file: a line of JSON for its format, one for each entry, and one with their count and hash."""

import contextlib
import gzip
import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from pydantic import TypeAdapter, ValidationError

from tunery.backend import Backend
from tunery.exchange.files import lines_of, reading, replacing
from tunery.exchange.references import References
from tunery_core import limits
from tunery_core.dump.entries import FORMAT, Entry, JobEntry, Loaded, LoadRequest, WorkloadEntry
from tunery_core.errors import BadInput
from tunery_core.wire import ALL_PROJECTS, describe_errors

_NAME = "tunery dump"
_END = b'{"kind": "end"'
_LINE_BYTES = 64 * 1024**2
_BATCH_BYTES = limits.REQUEST_BYTES // 4
# A server reads each new workload's script, and stores each job in a transaction of its own.
_BATCH_ENTRIES = {"workload": 50, "job": 200, "model": 50}

_ENTRY: TypeAdapter[Entry] = TypeAdapter(Entry)


def dump(backend: Backend, path: Path, projects: list[str] | None = None) -> Counter[str]:
    """Returns how many entries there are of each kind. A name that ends in `.gz` is compressed."""
    holds_entries = _check_replaceable(path)
    counts: Counter[str] = Counter()
    absent = set(projects or []) - {ALL_PROJECTS}
    digest, page, references = hashlib.sha256(), backend.dump(None, projects), References()
    with replacing(path, secret=True) as raw, _compressed(raw, path) as file:
        file.write(json.dumps({"format": _NAME, "version": FORMAT}).encode() + b"\n")
        while True:
            # A job that ended just as the dump began may have come too late for its workload's page.
            for entry in (entry for entry in page.items if not references.fault_of(entry)):
                line = entry.model_dump_json().encode() + b"\n"
                file.write(line)
                digest.update(line)
                counts[entry.kind] += 1
                if isinstance(entry, WorkloadEntry):
                    absent.discard(entry.project)
            if page.next is None:
                break
            page = backend.dump(page.next, projects)
        # Or a mistyped name would give a backup that lacks the project.
        if absent:
            raise BadInput(f"the project {min(absent)} has nothing to dump, so {path} is not written")
        if holds_entries and not counts:
            raise BadInput(f"the database is empty and {path} is not, so that is left as it is")
        file.write(_last_line(counts.total(), digest.hexdigest()) + b"\n")
    return counts


def load(backend: Backend, path: Path) -> Loaded:
    """Nothing is stored until all of the file has been checked."""
    with reading(path) as raw:
        if not raw.seekable():
            raise BadInput(f"{path} is read more than once, so it must be a file and not a pipe")
        # Whoever may not load hears so before a long read.
        backend.load(LoadRequest(entries=[], check=True))
        try:
            _check(backend, raw)
        except BadInput as error:
            raise BadInput(f"{path} is refused, and nothing is loaded: {error}") from None
        return sum((backend.load(LoadRequest(entries=batch)) for batch in _batches(_entries(raw))), Loaded())


def _check(backend: Backend, raw: IO[bytes]) -> None:
    references, fault = References(), None
    for entry, _ in _entries(raw):
        fault = fault or references.fault_of(entry)
        if isinstance(entry, JobEntry):
            entry.screen()
    for batch in _batches(_workloads(raw)):
        backend.load(LoadRequest(entries=batch, check=True))
    # Only now, since a wrong checksum or key tells the cause better.
    if fault:
        raise BadInput(fault)


def _entries(raw: IO[bytes]) -> Iterator[tuple[Entry, int]]:
    """Each with its size. Raises BadInput at the latest after the last."""
    count, digest, lines = 0, hashlib.sha256(), _lines(raw)
    _check_format(next(lines, (0, None))[1])
    for number, line in lines:
        if line is None:
            raise BadInput(f"line {number} is longer than {_LINE_BYTES >> 20} MiB")
        if line.startswith(_END):
            if line != _last_line(count, digest.hexdigest()):
                raise BadInput("it has been damaged or edited: its entries don't match its checksum")
            if following := next(lines, None):
                raise BadInput(f"line {following[0]} comes after its end; load each dump on its own")
            return
        try:
            yield _ENTRY.validate_json(line), len(line)
        except ValidationError as error:
            cause = "cut short" if next(lines, None) is None else "damaged"
            raise BadInput(
                f"it is {cause} at line {number}: {describe_errors(error.errors()[:3])[:300]}"
            ) from None
        digest.update(line + b"\n")
        count += 1
    raise BadInput(f"it is cut short: it ends after {count} entries, with no checksum")


def _workloads(raw: IO[bytes]) -> Iterator[tuple[Entry, int]]:
    return ((entry, size) for entry, size in _entries(raw) if isinstance(entry, WorkloadEntry))


def _lines(raw: IO[bytes]) -> Iterator[tuple[int, bytes | None]]:
    raw.seek(0)
    compressed = raw.read(2) == b"\x1f\x8b"
    raw.seek(0)
    try:
        yield from lines_of(cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if compressed else raw, _LINE_BYTES)
    except EOFError:
        raise BadInput("it is cut short: its compressed data ends early") from None
    except (OSError, zlib.error) as error:
        raise BadInput(f"it is damaged: {error}") from None


def _check_format(line: bytes | None) -> None:
    header = None
    with contextlib.suppress(ValueError, RecursionError):
        header = json.loads(line or b"")
    if not isinstance(header, dict) or header.get("format") != _NAME:
        raise BadInput("it was not written by `tunery dump`")
    if header.get("version") != FORMAT:
        version = str(header.get("version"))[:20]
        raise BadInput(f"it has format {version}, and this release reads format {FORMAT}; upgrade Tunery")


def _last_line(count: int, sha256: str) -> bytes:
    return json.dumps({"kind": "end", "entries": count, "sha256": sha256}).encode()


def _batches(entries: Iterable[tuple[Entry, int]]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    held = 0
    for entry, size in entries:
        full = len(batch) >= _BATCH_ENTRIES.get(entry.kind, limits.PAGE_SIZE) or held + size > _BATCH_BYTES
        if batch and full:
            yield batch
            batch, held = [], 0
        batch.append(entry)
        held += size
    if batch:
        yield batch


def _compressed(raw: IO[bytes], path: Path) -> contextlib.AbstractContextManager[IO[bytes] | gzip.GzipFile]:
    if path.suffix == ".gz":
        return gzip.GzipFile("", "wb", compresslevel=6, fileobj=raw, mtime=0)
    return contextlib.nullcontext(raw)


def _check_replaceable(path: Path) -> bool:
    """A slip of the hand must not replace a script or the database. Returns whether it has entries."""
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a file; name one, such as results.jsonl.gz")
    if not path.exists() or not path.stat().st_size:
        return False
    with reading(path) as raw:
        lines = _lines(raw)
        try:
            _check_format(next(lines, (0, None))[1])
            return not (next(lines, (0, _END))[1] or b"").startswith(_END)
        except BadInput as error:
            raise BadInput(f"{path} exists, and is left as it is: {error}") from None
