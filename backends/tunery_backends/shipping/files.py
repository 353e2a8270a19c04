"""One kernel's files: for each size a script, a source and a library, and for all a loader and a manifest.

A size has a library of its own so that it is compiled just as it was verified.
"""

import platform
from collections.abc import Sequence
from pathlib import Path

from tunery_backends.registry import backend_of
from tunery_backends.shipping.loader import loader_text
from tunery_backends.shipping.manifest import loader_of, plain_name, write_manifest
from tunery_backends.verified import Verified, check_buildable
from tunery_core.errors import BadInput, Error
from tunery_core.wire import Result


def write_files(results: Sequence[Result], parameters: Sequence[str], folder: Path, name: str) -> None:
    """Fills an empty folder, with the same bytes each time. `results` are one function's on one device.

    `parameters` are what the caller's script calls them, and may be left empty.
    """
    check_results(results)
    by_size = {tuple(result.shape.values()): result for result in results}
    results, name, libraries = [by_size[sizes] for sizes in sorted(by_size)], plain_name(name), []
    functions = [Verified.of(result, parameters) for result in results]
    for result, verified in zip(results, functions, strict=True):
        stem = name if len(results) == 1 else f"{name}.{'x'.join(map(str, result.shape.values()))}"
        (folder / f"{stem}.scheduled.py").write_text(f"{result.script.rstrip()}\n", "utf-8")
        libraries.append(f"lib{stem}.so")
        source = _write_library(result, verified, (folder / libraries[-1]).absolute())
        (folder / f"{stem}.{backend_of(result.target).suffix}").write_text(source, "utf-8")
    loader_of(folder, name).write_text(loader_text(results, functions, libraries), "utf-8")
    write_manifest(results, folder, name)


def check_results(results: Sequence[Result]) -> None:
    """What can be refused before a folder is made."""
    if len({(result.workload, result.device) for result in results}) != 1:
        raise BadInput("results that are saved together must be of one function and one device")
    for result in results:
        check_buildable(result)


def _write_library(result: Result, verified: Verified, path: Path) -> str:
    """Returns the kernel's generated source."""
    try:
        return backend_of(result.target).shipping.write_library(
            result, verified.scheduled, verified.guard, path
        )
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise Error(
            f"can't build a library for {result.device} on this {platform.machine()} machine: {cause}"
        ) from None
