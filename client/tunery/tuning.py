"""The commands that take scripts: `tune`, `best` and `explain`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import typer

from tunery import display, options
from tunery.admin import AsJson
from tunery.backend import default_backend, follow, inputs_for, submitted
from tunery.folder import check_folder
from tunery.job_notices import notices
from tunery.models.report import ModelReport
from tunery.projects import job_project
from tunery.result import Result as Tuned
from tunery.result import ResultSet
from tunery.scripts import is_onnx
from tunery.subjects import ModelSubject, Subject, subjects_and_models_in, subjects_in
from tunery_core.errors import BadInput, Error
from tunery_core.plans import Explanation
from tunery_core.requests import job_requests
from tunery_core.settings import load_settings
from tunery_core.wire import ExplainRequest, Job, JobRequest, LookupRequest, Question, Result

Answer = TypeVar("Answer")

_BAD_INPUT = 2


def tune(
    files: options.Files,
    target: options.Target = "auto",
    trials: options.Trials = None,
    seconds: options.Seconds = None,
    shape: options.TunedShape = None,
    function: options.Functions = None,
    hint: options.Hints = None,
    inputs: options.Inputs = None,
    emulate: options.Emulate = False,
    pack: options.Pack = False,
    retune: options.Retune = False,
    project: options.Project = None,
    no_wait: options.NoWait = False,
    keep_going: options.KeepGoing = False,
    output: options.Output = None,
    as_json: AsJson = False,
) -> None:
    """Find the best verified schedule of each function.

    There is a job for each function and each combination of sizes. If one of several files is bad, no job is
    made. Ctrl-C cancels, and the same command later goes on from the stored trials.

    For an ONNX model, `--trials` is the most for one kernel, and `--seconds` is for all of them. `--hint`,
    `--pack` and `--no-wait` are refused. `--json` prints a line for each kernel: its last job, with `calls`,
    `share`, `new_trials`, and `results` if it has several.
    """
    asked: dict[str, Any] = {"target": target, "trials": trials, "seconds": seconds}
    asked |= {"emulate": emulate, "pack": pack, "retune": retune, "project": job_project(project)}
    arrays = arrays_in(inputs)
    if _is_model(files, function):
        from tunery.models.command import tune_onnx

        asked |= {"hints": hint, "no_wait": no_wait, "inputs": arrays}
        raise typer.Exit(tune_onnx(files, shape=shape, output=output, as_json=as_json, **asked))
    if output and no_wait:
        raise BadInput("--output needs the result; leave out --no-wait, or use `tunery best --output` later")
    backend, subjects = default_backend(), subjects_in(files, function, shape)
    asked["hints"] = [_json(text) for text in hint] if hint else None

    def checked(request: JobRequest) -> JobRequest:
        backend.check(request)
        return request

    accepted = _ask_each(subjects, asked, checked, keep_going)
    if output:
        check_folder(output)
    failed = False
    every = [request for _, requests in accepted for request in requests]
    with submitted(backend, every, inputs_for(arrays)) as jobs:
        pending = iter(jobs)
        for subject, requests in accepted:
            results = []
            if subject.notice:
                display.err.print(f"{subject.label}: {subject.notice}")
            for request in requests:
                name = display.label(subject.label, request.shape or {})
                job = next(pending) if no_wait else watch(name, next(pending))
                failed |= report(name, job, as_json)
                for notice in notices(backend, request, job):
                    display.err.print(f"{name}: {notice}")
                results.append(job.best)
            failed |= not _saved(subject, results, output, as_json)
    raise typer.Exit(_BAD_INPUT if len(accepted) < len(subjects) else failed)


def best(
    files: options.FilesOrModels,
    target: options.Target = "auto",
    shape: options.TunedShape = None,
    function: options.Functions = None,
    inputs: options.ModelInputs = None,
    emulate: options.Emulate = False,
    pack: options.Pack = False,
    keep_going: options.KeepGoing = False,
    output: options.Output = None,
    as_json: AsJson = False,
) -> None:
    """Look up the best of each function or model. Never tunes.

    A model is checked as `tune` checks it. If a kernel that can be tuned lacks a result at some size, no
    library is written and the exit status is 1. `--json` prints a line for each result; a model's also have
    their kernel's `name`, `calls` and `share`.
    """
    asked = {"target": target, "emulate": emulate, "pack": pack}
    raise typer.Exit(look_up_files(files, function, shape, inputs, asked, keep_going, output, as_json).status)


@dataclass
class Found:
    functions: list[tuple[Subject, list[Result]]] = field(default_factory=list)
    models: list[tuple[ModelSubject, ModelReport]] = field(default_factory=list)
    # A result is missing, or its files could not be written.
    failed: bool = False
    # Something was refused, and the command kept going.
    refused: bool = False

    @property
    def status(self) -> int:
        return _BAD_INPUT if self.refused else self.failed


def look_up_files(
    files: Sequence[Path],
    function: list[str] | None,
    shape: list[str] | None,
    inputs: Path | None,
    asked: dict[str, Any],
    keep_going: bool,
    output: Path | None,
    as_json: bool,
) -> Found:
    """Shows each best, and with an `output` saves it."""
    subjects, models = subjects_and_models_in(files, function, shape)
    if inputs and len(models) != 1:
        raise BadInput("--inputs is for the check of one ONNX model; a function's lookup needs none")
    if asked["pack"] and len(models) == len(files):
        raise BadInput("--pack is for single functions, and can't be used with an ONNX model")
    found, arrays = Found(), arrays_in(inputs)
    if subjects or not models:
        found = _look_up_functions(subjects, asked, keep_going, output, as_json)
    for model in models:
        from tunery.models.command import best_onnx

        if len(files) > 1 and not as_json:
            display.out.print(f"{model.file}:", style="bold")
        try:
            report, failed = best_onnx(
                model, Question.checked(asked | {"pack": False}), arrays, output, as_json
            )
        except BadInput as error:
            if not keep_going:
                raise
            found.refused = True
            display.err.print(f"error: {error}")
        else:
            found.models.append((model, report))
            found.failed |= failed
    return found


def _look_up_functions(
    subjects: Sequence[Subject], asked: dict[str, Any], keep_going: bool, output: Path | None, as_json: bool
) -> Found:
    def look_up(request: JobRequest) -> tuple[JobRequest, Result | None, str | None]:
        answer = default_backend().looked_up(LookupRequest(scripts=[request.script], **request.question()))
        return request, answer.results[0], answer.elsewhere[0]

    accepted = _ask_each(subjects, asked, look_up, keep_going)
    if output:
        check_folder(output)
    found = Found(refused=len(accepted) < len(subjects))
    for subject, answers in accepted:
        for request, result, elsewhere in answers:
            name = display.label(subject.label, request.shape or {})
            if result is None:
                found.failed = True
                advice = (
                    f"{elsewhere}. Get one with `tunery stale --retune`, or" if elsewhere else "get one with"
                )
                display.err.print(
                    f"error: {name} has no result for this target and shape; {advice} `tunery tune`"
                )
            elif as_json:
                print(result.model_dump_json())
            else:
                display.show_result(name, result)
        found.failed |= not _saved(subject, [result for _, result, _ in answers], output, as_json)
        found.functions.append((subject, [result for _, result, _ in answers if result]))
    return found


def explain(
    file: options.File,
    target: options.Target = "auto",
    shape: options.Shape = None,
    function: options.Functions = None,
    emulate: options.Emulate = False,
    pack: options.Pack = False,
    keep_going: options.KeepGoing = False,
    as_json: AsJson = False,
) -> None:
    """Show each function's pattern and ranked hints. Builds nothing."""

    def ask(request: JobRequest) -> tuple[JobRequest, Explanation]:
        return request, default_backend().explain(ExplainRequest(script=request.script, **request.question()))

    subjects = subjects_in([file], function, shape)
    accepted = _ask_each(subjects, {"target": target, "emulate": emulate, "pack": pack}, ask, keep_going)
    shown = [(s.label, *answer) for s, answers in accepted for answer in answers]
    for position, (label, request, explanation) in enumerate(shown):
        if as_json:
            print(explanation.model_dump_json())
        else:
            display.show_explanation(
                "\n" * bool(position) + display.label(label, request.shape or {}), explanation
            )
    raise typer.Exit(_BAD_INPUT * (len(accepted) < len(subjects)))


def watch(name: str, job: Job) -> Job:
    # A terminal shows it live, and the embedded default is about to start its own worker.
    if job.stalled and load_settings().server and not display.err.is_terminal:
        display.err.print(f"{name}: waiting, since {job.stalled}")
    with display.progress(name) as show:
        return follow(default_backend(), job, show)


def report(name: str, job: Job, as_json: bool) -> bool:
    """Returns whether the job ended without a result."""
    failed = job.ended and job.best is None
    if as_json:
        print(job.model_dump_json(), flush=True)
    if failed or not as_json:
        display.show_job(name, job)
    return failed


def _is_model(files: Sequence[Path], function: list[str] | None) -> bool:
    is_model = any(map(is_onnx, files))
    if is_model and function:
        raise BadInput("--function picks from a TVMScript module, and an ONNX model is tuned whole")
    return is_model


def _ask_each(
    subjects: Sequence[Subject], asked: dict[str, Any], ask: Callable[[JobRequest], Answer], keep_going: bool
) -> list[tuple[Subject, list[Answer]]]:
    """Asks for each function at each of its sizes. Every refusal is named, and not just the first."""
    accepted: list[tuple[Subject, list[Answer]]] = []
    refusals: list[tuple[str, BadInput]] = []
    for subject in subjects:
        requests = [one for shape in subject.shapes for one in job_requests(subject.script, shape, **asked)]
        try:
            accepted.append((subject, [ask(request) for request in requests]))
        except BadInput as error:
            refusals.append((subject.label, error))
    if not subjects:
        display.err.print("The file lists no function: its build had a result for each.")
    keep_going = keep_going or all(subject.listed for subject in subjects)
    # A bad target or hint is the same for every function.
    alike = not accepted and len({str(error) for _, error in refusals}) == 1
    for label, refusal in refusals[:1] if alike else refusals:
        display.err.print(f"error: {label}: {refusal}")
    if refusals and not (keep_going and accepted):
        if accepted:
            display.err.print(
                "Nothing was done. --keep-going goes on without these, and --function picks one."
            )
        raise typer.Exit(_BAD_INPUT)
    return accepted


def _saved(subject: Subject, results: list[Result | None], output: Path | None, as_json: bool) -> bool:
    """False if files were asked for and not written. One kernel's trouble doesn't stop the others."""
    if output is None:
        return True
    found = [Tuned.of(result, subject.parameters) for result in results if result]
    if len(found) < len(results):
        display.err.print(f"{subject.label}: nothing is written, since a result is missing")
        return False
    try:
        loader = ResultSet(found).save(output, subject.name)
    except Error as error:
        display.err.print(f"error: {subject.label}: {error}")
        return False
    (display.err if as_json else display.out).print(f"  loader    {loader}")
    return True


def arrays_in(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    # Imported here, since a lookup has no use for NumPy.
    from tunery_core.arrays import read_arrays

    return read_arrays(path)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"--hint is not valid JSON: {error}") from None
