"""What `tune`, `best` and `build` do with an ONNX model."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery import display
from tunery.backend import default_backend
from tunery.folder import check_folder
from tunery.models.library import save_module
from tunery.models.report import ModelReport
from tunery.models.table import show_misses, show_table
from tunery.models.tuning import look_up_module, tune_module
from tunery.pins.pinned import Pinned
from tunery.subjects import ModelSubject
from tunery_core.devices import EMULATED
from tunery_core.errors import BadInput, Error, TuningFailed
from tunery_core.wire import JobRequest, Question
from tunery_models.graph import Module
from tunery_models.onnx.file import load_onnx, parse_shapes

if TYPE_CHECKING:
    from tunery_models.onnx.source import OnnxSource

Inputs = Mapping[str, Any] | None


def tune_onnx(
    files: Sequence[Path],
    *,
    shape: Sequence[str] | None,
    output: Path | None,
    as_json: bool,
    inputs: Inputs = None,
    hints: object = None,
    pack: bool = False,
    no_wait: bool = False,
    **options: Any,
) -> bool:
    """`options` are a job's. Returns whether a job ended without a result."""
    if len(files) > 1:
        raise BadInput("an ONNX model is tuned on its own; give no other file with it")
    for flag, given in {"--hint": hints, "--pack": pack, "--no-wait": no_wait}.items():
        if given:
            raise BadInput(f"{flag} is for single functions, and can't be used with an ONNX model")
    asked = JobRequest.checked({"script": "", **options})
    source = _loaded(files[0], shape, inputs, output)
    reports: list[ModelReport] = []
    tuned = tune_module(
        default_backend(), source, asked, source.varying, reports.append, inputs, files[0].stem
    )
    (report,) = reports
    if as_json:
        _show_jobs(report)
    else:
        show_table(report, display.out)
    if output:
        if report.misses == report.kernels and any(kernel.job for kernel in report.kernels):
            raise TuningFailed("no kernel has a verified schedule, so no library was written")
        _save(tuned, output, files[0].stem, as_json)
    return any(kernel.job and kernel.job.best is None for kernel in report.kernels)


def best_onnx(
    model: ModelSubject, question: Question, inputs: Inputs, output: Path | None, as_json: bool
) -> tuple[ModelReport, bool]:
    """Also returns whether a result is missing."""
    file, source = model.file, _loaded(model.file, model.shape, inputs, output)
    tuned, report = look_up_module(default_backend(), source, question, source.varying, inputs)
    if as_json:
        _show_results(report)
    else:
        show_table(report, display.out)
    if missing := sum(kernel.lacking > 0 for kernel in report.kernels):
        display.err.print(
            f"error: {file} has no result for {missing} of its kernels at this target and shape; "
            "get them with `tunery tune`, or after an upgrade with `tunery stale --retune`"
            + ". Nothing is written"
            * bool(output)
        )
    elif output:
        _save(tuned, output, model.name, as_json)
    return report, bool(missing)


def build_onnx(model: ModelSubject, pins: Pinned, device: str, inputs: Inputs, output: Path) -> Path:
    """Returns the loader."""
    question = Question(target=device, emulate=device.endswith(EMULATED))
    source = _loaded(model.file, model.shape, inputs, output)
    tuned, report = look_up_module(pins, source, question, source.varying, inputs)
    if missing := [kernel.name for kernel in report.kernels if kernel.lacking]:
        raise Error(
            f"{pins.path} has no pin for {', '.join(missing)}; use the Tunery that wrote it, or pin again"
        )
    return save_module(tuned, output, model.name)


def _loaded(file: Path, shape: Sequence[str] | None, inputs: Inputs, output: Path | None) -> "OnnxSource":
    shapes = parse_shapes(shape or [])
    try:
        source = load_onnx(file, shapes, inputs)
        fixed = source.fixed
    except BadInput as error:
        raise BadInput(f"{file}: {error}") from None
    if output:
        check_folder(output)
    for name, value in fixed.items():
        display.err.print(
            f"{name} decides a shape or an axis, so the model takes only {value.tolist()} for it"
        )
    return source


def _save(tuned: Module, folder: Path, name: str, as_json: bool) -> None:
    (display.err if as_json else display.out).print(f"{save_module(tuned, folder, name)} runs the model")


def _show_jobs(report: ModelReport) -> None:
    for kernel in report.kernels:
        if kernel.job:
            more = {"calls": kernel.calls, "share": kernel.share, "new_trials": kernel.trials}
            results = [result.model_dump(mode="json") for result in kernel.results]
            several = {"results": results} if len(results) > 1 else {}
            print(json.dumps(kernel.job.model_dump(mode="json") | more | several), flush=True)
    show_misses(report)


def _show_results(report: ModelReport) -> None:
    for kernel in report.kernels:
        for result in kernel.results:
            more = {"name": kernel.name, "calls": kernel.calls, "share": kernel.share}
            print(json.dumps(result.model_dump(mode="json") | more), flush=True)
    show_misses(report)
