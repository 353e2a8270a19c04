"""One kernel's files: for each size a script, a source and a library, and for all a loader and a manifest."""

import platform
from collections.abc import Sequence
from pathlib import Path

from tunery.guard.entry import UNCHECKED
from tunery.result import Result
from tunery.shipping.cuda import write_cuda_library
from tunery.shipping.folder import LINK_OPTIONS, loader_of, plain_name, replacing
from tunery.shipping.loader import loader_text
from tunery.verified import Verified
from tunery_core.compile import compile_function, generated_source
from tunery_core.errors import BadInput, Error
from tunery_core.interrupts import interrupts


def save(results: Sequence[Result], folder: Path, name: str) -> Path:
    """`results` are one function's on one device. Returns the loader."""
    if len({(result.workload, result.device) for result in results}) != 1:
        raise BadInput("results that are saved together must be of one function and one device")
    results = list({tuple(result.shape.values()): result for result in results}.values())
    with interrupts():
        functions, name = [Verified.of(result) for result in results], plain_name(name)
    with replacing(folder, name, results) as staging:
        libraries = []
        for result, verified in zip(results, functions, strict=True):
            stem = name if len(results) == 1 else f"{name}.{'x'.join(map(str, result.shape.values()))}"
            (staging / f"{stem}.scheduled.py").write_text(f"{result.script.rstrip()}\n", "utf-8")
            libraries.append(f"lib{stem}.so")
            source = _write_library(result, verified, (staging / libraries[-1]).absolute())
            (staging / f"{stem}.{'cu' if result.target['kind'] == 'cuda' else 's'}").write_text(
                source, "utf-8"
            )
        loader_of(staging, name).write_text(loader_text(results, functions, libraries), "utf-8")
    return loader_of(folder, name)


def _write_library(result: Result, verified: Verified, path: Path) -> str:
    """Returns the kernel's generated source."""
    try:
        if result.target["kind"] == "cuda":
            return write_cuda_library(result, verified, path)
        kernel = compile_function(verified.scheduled, result.target, result.pass_config, UNCHECKED)
        library = verified.guard.for_library("cpu", result.target)
        library.import_module(kernel)
        library.export_library(str(path), options=LINK_OPTIONS)
        return generated_source(kernel)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise Error(
            f"can't build a library for {result.device} on this {platform.machine()} machine: {cause}"
        ) from None
