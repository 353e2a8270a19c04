"""One kernel's files: for each size a script, a source and a library, and for all a loader and a manifest."""

import platform
from collections.abc import Sequence
from pathlib import Path

from tunery.result import Result
from tunery.shipping.folder import loader_of, plain_name, replacing
from tunery.shipping.loader import loader_text
from tunery_backends.registry import backend_of
from tunery_backends.verified import Verified
from tunery_core.errors import BadInput, Error
from tunery_core.interrupts import interrupts


def save(results: Sequence[Result], folder: Path, name: str) -> Path:
    """`results` are one function's on one device. Returns the loader."""
    if len({(result.workload, result.device) for result in results}) != 1:
        raise BadInput("results that are saved together must be of one function and one device")
    results = list({tuple(result.shape.values()): result for result in results}.values())
    with interrupts():
        functions, name = [Verified.of(result, result.parameters) for result in results], plain_name(name)
    with replacing(folder, name, results) as staging:
        libraries = []
        for result, verified in zip(results, functions, strict=True):
            stem = name if len(results) == 1 else f"{name}.{'x'.join(map(str, result.shape.values()))}"
            (staging / f"{stem}.scheduled.py").write_text(f"{result.script.rstrip()}\n", "utf-8")
            libraries.append(f"lib{stem}.so")
            source = _write_library(result, verified, (staging / libraries[-1]).absolute())
            (staging / f"{stem}.{backend_of(result.target).suffix}").write_text(source, "utf-8")
        loader_of(staging, name).write_text(loader_text(results, functions, libraries), "utf-8")
    return loader_of(folder, name)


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
