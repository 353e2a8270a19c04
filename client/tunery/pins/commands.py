"""`tunery pin` and `tunery build`."""

import hashlib
import os
from pathlib import Path
from typing import Annotated

import typer

from tunery import display, options
from tunery.admin import AsJson
from tunery.backend import default_backend
from tunery.exchange.files import reading
from tunery.folder import check_folder
from tunery.models.report import ModelReport
from tunery.pins.file import check_replaceable, read_lock, write_lock
from tunery.pins.lock import Function, Model, in_order
from tunery.pins.withdrawals import check_standing
from tunery.result import Result, ResultSet
from tunery.subjects import ModelSubject
from tunery.tuning import arrays_in, look_up_files
from tunery_core.errors import Error
from tunery_core.wire import Json


def pin(
    files: options.FilesOrModels,
    target: options.Target = "auto",
    shape: options.TunedShape = None,
    function: options.Functions = None,
    inputs: options.ModelInputs = None,
    emulate: options.Emulate = False,
    pack: options.Pack = False,
    keep_going: options.KeepGoing = False,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The lock file to write.")] = Path(
        "tunery.lock"
    ),
    as_json: AsJson = False,
) -> None:
    """Write today's bests to a lock file, for builds to repeat.

    It never tunes. If a result is missing, it exits with 1 and leaves the old lock as it was. The new lock
    replaces the old one whole, so name every file each time, and give each target a lock. A file that is not
    a lock is never overwritten.
    """
    check_replaceable(output)
    asked = {"target": target, "emulate": emulate, "pack": pack}
    found = look_up_files(files, function, shape, inputs, asked, keep_going, None, as_json)
    if found.failed:
        raise Error(f"{output} is not written, since a result is missing")
    functions = [
        {"name": subject.name, "parameters": subject.parameters, "results": in_order(results)}
        for subject, results in found.functions
    ]
    models = [_model_fields(model, report, inputs, _folder_of(output)) for model, report in found.models]
    lock = write_lock(output, {"functions": functions, "models": models})
    (display.err if as_json else display.out).print(
        f"{output} has {display.counted(len(lock.results), 'pin')}"
    )
    raise typer.Exit(found.status)


def build(
    file: Annotated[Path, typer.Argument(metavar="LOCK", help="A file that `tunery pin` wrote.")],
    output: Annotated[Path, typer.Option(metavar="DIR", help="Write the libraries and their loaders here.")],
) -> None:
    """Make a lock file's libraries, with no server and no database.

    They are the same bytes each time, given the same Tunery, TVM, linker and NVRTC. If one of a model's files
    is missing or has changed, the others are built and the exit status is 1. A machine that can't run the
    pinned CPU's instructions doesn't pack a model's weights ahead, so its library differs.
    """
    lock, failed = read_lock(file), False
    check_standing(lock, file, default_backend)
    check_folder(output)
    for library in lock.libraries:
        try:
            if isinstance(library, Model):
                loader = _built_model(library, file, output)
            else:
                assert isinstance(library, Function)
                results = ResultSet(Result.of(result, library.parameters) for result in library.results)
                loader = results.save(output, library.name)
            display.out.print(f"{library.name}: {loader}")
        except Error as error:
            failed = True
            display.err.print(f"error: {library.name}: {error}")
    raise typer.Exit(failed)


def _model_fields(model: ModelSubject, report: ModelReport, inputs: Path | None, folder: Path) -> Json:
    from tunery_models.onnx.file import outline_of

    def relative(path: Path) -> str:
        # The file itself may be a link into a cache that only this machine has.
        return os.path.relpath(path.parent.resolve() / path.name, folder)

    if not (results := in_order(result for kernel in report.kernels for result in kernel.results)):
        raise Error(f"{model.file} has no kernel that can be tuned, so there is nothing to pin")
    files = [model.file, *outline_of(model.file).weight_files, *filter(None, [inputs])]
    return {
        "name": model.name,
        "results": results,
        "file": relative(model.file),
        "shape": model.shape,
        "inputs": inputs and relative(inputs),
        "sha256": {relative(file): _sha256(file) for file in files},
    }


def _built_model(model: Model, lock: Path, output: Path) -> Path:
    from tunery.models.command import build_onnx
    from tunery.pins.pinned import Pinned

    folder = _folder_of(lock)
    for name, digest in model.sha256.items():
        if not os.path.isfile(folder / name):
            raise Error(f"{folder / name} is missing; a model's library is made from its files and its pins")
        if _sha256(folder / name) != digest:
            raise Error(f"{folder / name} has changed since it was pinned; restore it, or pin again")
    subject = ModelSubject(folder / model.file, model.name, model.shape)
    inputs = arrays_in(folder / model.inputs if model.inputs else None)
    return build_onnx(subject, Pinned(model.results, lock), model.results[0].device, inputs, output)


def _folder_of(lock: Path) -> Path:
    return lock.resolve().parent


def _sha256(path: Path) -> str:
    with reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
