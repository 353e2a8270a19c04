"""Exports one device's results as MetaSchedule's JSON database."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tunery.backend import Backend
from tunery.exchange import calls
from tunery.exchange.choice import Choice, Exported, Follow
from tunery.exchange.files import RECORDS, WORKLOADS, reading, replacing_all
from tunery_core.devices import Device
from tunery_core.errors import BadInput
from tunery_core.wire import Exportable

MANIFEST = "tunery_export.json"


def export(backend: Backend, folder: Path, device: Device, follow: Follow) -> Iterator[Exported]:
    """The files change only once the last workload is done."""
    earlier, done = _make_room(folder), []
    # Records name their workloads by number, so the old ones must never lie beside the new workloads.
    with replacing_all([folder / name for name in (MANIFEST, WORKLOADS, RECORDS)]) as (
        notes,
        modules,
        records,
    ):
        writer = _Writer(modules, records)
        with calls.started() as child:
            for item in _exportable(backend, device):
                exported, lines = Choice(backend, child, item, device, follow).export()
                writer.add(lines)
                done.append(exported)
                yield done[-1]
        hashes = {WORKLOADS: _hash(modules), RECORDS: _hash(records)}
        manifest = {
            "device": device.name,
            "sha256": hashes,
            "replaces": earlier,
            "workloads": list(map(dict, done)),
        }
        notes.write(json.dumps(manifest, indent=1).encode() + b"\n")


class _Writer:
    def __init__(self, modules: IO[bytes], records: IO[bytes]) -> None:
        self._modules, self._records, self._count = modules, records, 0

    def add(self, records: list[calls.Record]) -> None:
        """Spellings that differ only in names are one function to MetaSchedule."""
        for record in {record.structural_hash: record for record in reversed(records)}.values():
            self._modules.write(f"{record.workload}\n".encode())
            self._records.write(f"[{self._count},{record.record}]\n".encode())
            self._count += 1


def _exportable(backend: Backend, device: Device) -> Iterator[Exportable]:
    page = backend.exportable(device.name, None)
    yield from page.items
    while page.next is not None:
        page = backend.exportable(device.name, page.next)
        yield from page.items


def _make_room(folder: Path) -> dict[str, str]:
    """Returns the hashes of an earlier export, which is replaced. Anyone else's records are not."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"can't make the folder {folder}: {error.strerror}") from None
    hashes = {}
    for path in (folder / WORKLOADS, folder / RECORDS):
        if path.exists() and path.stat().st_size:
            with reading(path) as file:
                hashes[path.name] = _hash(file)
    ours = set()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        ours = {*manifest["sha256"].items(), *manifest.get("replaces", {}).items()}
    if not hashes.items() <= ours:
        raise BadInput(f"{folder} holds records that no export wrote; name another folder")
    return hashes


def _hash(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()
