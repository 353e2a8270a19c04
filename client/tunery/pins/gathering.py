"""`tunery.pin`: a lock of the results and reports that a program has at hand."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tunery.models.report import KernelReport, ModelReport
from tunery.pins.file import write_lock
from tunery.pins.lock import in_order
from tunery.subjects import distinct_names
from tunery_core.errors import BadInput
from tunery_core.wire import Result


def pin(found: Any, path: str | os.PathLike[str] = "tunery.lock") -> None:
    """Writes a lock, for `apply_best(pins=...)`, the PyTorch back end and `tunery build`.

    `found` is a result or a report, or a list of those, or a dict of them by name. Of two results for
    one kernel and size, the later is pinned. A report's kernels that have no result are left out.
    """
    if not isinstance(path, str | os.PathLike):
        raise BadInput('path must be that of the file to write, such as "tunery.lock"')
    # Whatever it is called, a kernel is pinned once.
    kernels: dict[tuple[str, str], tuple[str, list[Result]]] = {}
    for name, result in _named(found, "kernel"):
        kernels.setdefault((result.workload, result.device), (name, []))[1].append(result)
    ordered = [kernels[key] for key in sorted(kernels)]
    functions = [
        {"name": name, "parameters": getattr(results[0], "parameters", []), "results": in_order(results)}
        for name, (_, results) in zip(distinct_names([name for name, _ in ordered]), ordered, strict=True)
    ]
    write_lock(Path(path), {"functions": functions})


def _named(found: Any, name: str) -> Iterator[tuple[str, Result]]:
    if isinstance(found, Result):
        yield name, found
    elif isinstance(found, KernelReport):
        yield from _named(found.results, found.name)
    elif isinstance(found, ModelReport):
        yield from _named(found.kernels, name)
    elif isinstance(found, Mapping):
        for key, part in found.items():
            yield from _named(part, str(key))
    elif found is None:
        raise BadInput(f"{name} has no result to pin; get one with `tunery.tune`")
    elif isinstance(found, Iterable) and not isinstance(found, str | bytes):
        for part in found:
            yield from _named(part, name)
    else:
        raise BadInput(f"expected results, or what `report` is called with, not {type(found).__name__}")
