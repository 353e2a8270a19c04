"""`tune` and `best`, for one function and for a whole model."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery.backend import Backend, default_backend, follow, inputs_for, submitted
from tunery.job_notices import notices
from tunery.models.report import ModelReport
from tunery.result import Result, ResultSet
from tunery.scripts import script_of
from tunery_core import limits
from tunery_core.errors import BadInput, Error, TuningFailed
from tunery_core.plans import Explanation
from tunery_core.requests import job_requests, shapes_for
from tunery_core.script.functions import Function, functions_of
from tunery_core.settings import load_settings
from tunery_core.wire import ExplainRequest, Job, JobRequest, Json, LookupRequest, Question, Target

if TYPE_CHECKING:
    from tunery.pins.pinned import Pinned

Tuned = Result | ResultSet


class Client:
    """`tune`, `best`, `explain`, `tune_module` and `apply_best`, for the server at `url`.

    Without `url` it asks `TUNERY_SERVER`, or else works in this process. Its jobs go to `project`, or else to
    `TUNERY_PROJECT`.
    """

    def __init__(self, url: str | None = None, token: str | None = None, project: str | None = None) -> None:
        self._project = project
        if url:
            self._backend = _remote(url, token)
        else:
            with contextlib.suppress(Error):
                self._backend = default_backend()

    @functools.cached_property
    def _backend(self) -> Backend:
        """One that could not be opened raises at its first use, where a pass can go on without it."""
        return default_backend()

    def tune(
        self,
        func: Any,
        target: Any = "auto",
        *,
        trials: int | None = None,
        seconds: float | None = None,
        shape: Mapping[str, int | Sequence[int]] | None = None,
        hints: Sequence[Json] | None = None,
        inputs: Sequence[Any] | Mapping[str, Any] | None = None,
        emulate: bool = False,
        pack: bool = False,
        retune: bool = False,
        priority: int = 0,
        project: str | None = None,
    ) -> Tuned | dict[str, Tuned]:
        """Returns the best verified schedule of a PrimFunc, an IRModule, a script's text or a Path.

        The options are those of `tunery tune`. Where `shape` gives a list of sizes, it returns a `ResultSet`.
        With several functions it tunes each, and returns a dict by name. Ctrl-C cancels, and keeps the
        trials.

        `inputs` are your own arrays, in parameter order or by name, with None for one to be generated. They
        are checked too and are what is timed, and the result answers only your own lookups.
        """
        options = {
            "trials": trials,
            "seconds": seconds,
            "hints": hints,
            "pack": pack,
            "retune": retune,
            "priority": priority,
            "project": project or self._project,
        }
        functions = functions_of(script_of(func))
        shapes = shapes_for(functions, shape)
        asked = [
            job_requests(function.script, sizes, target=_plain(target), emulate=emulate, **options)
            for function, sizes in zip(functions, shapes, strict=True)
        ]
        every = [request for requests in asked for request in requests]
        with submitted(self._backend, every, inputs_for(inputs)) as jobs:
            for function in (function for function in functions if function.notice):
                logging.getLogger("tunery").warning("%s: %s", function.name, function.notice)
            finished = [follow(self._backend, job) for job in jobs]
        for request, job in zip(every, finished, strict=True):
            for notice in notices(self._backend, request, job):
                logging.getLogger("tunery").warning("%s: %s", job.name, notice)
        ended = iter(finished)
        tuned: dict[str, Tuned] = {}
        for function, sizes, requests in zip(functions, shapes, asked, strict=True):
            results = [_result(next(ended), function) for _ in requests]
            several = any(isinstance(size, Iterable) and not isinstance(size, str) for size in sizes.values())
            tuned[function.name] = ResultSet(results) if several else results[0]
        return tuned if len(functions) > 1 else tuned[functions[0].name]

    def best(
        self,
        func: Any,
        target: Any = "auto",
        *,
        shape: Mapping[str, int] | None = None,
        emulate: bool = False,
        pack: bool = False,
    ) -> Result | dict[str, Result | None] | None:
        """Looks up the best known result. It never tunes."""
        functions = functions_of(script_of(func))
        shapes_for(functions, shape)
        fields = {"target": _plain(target), "shape": shape, "emulate": emulate, "pack": pack}
        found = self._backend.lookup(
            LookupRequest.checked({"scripts": [f.script for f in functions], **fields})
        )
        results = [
            Result.of(one, f.parameters) if one else None for f, one in zip(functions, found, strict=True)
        ]
        return (
            {f.name: r for f, r in zip(functions, results, strict=True)} if len(functions) > 1 else results[0]
        )

    def explain(
        self,
        func: Any,
        target: Any = "auto",
        *,
        shape: Mapping[str, int] | None = None,
        emulate: bool = False,
        pack: bool = False,
    ) -> Explanation | dict[str, Explanation]:
        """The function's pattern, blocks, groups and ranked hints. Nothing is built, run or stored."""
        functions, found = functions_of(script_of(func)), {}
        for function, sizes in zip(functions, shapes_for(functions, shape), strict=True):
            fields = {
                "script": function.script,
                "target": _plain(target),
                "shape": sizes,
                "emulate": emulate,
                "pack": pack,
            }
            found[function.name] = self._backend.explain(ExplainRequest.checked(fields))
        return found if len(functions) > 1 else found[functions[0].name]

    def tune_module(
        self,
        mod: Any,
        target: Any = "auto",
        *,
        trials: int | None = None,
        seconds: float | None = None,
        shape: Mapping[str, int | Sequence[int]] | None = None,
        inputs: Sequence[Any] | Mapping[str, Any] | None = None,
        emulate: bool = False,
        retune: bool = False,
        priority: int = 0,
        project: str | None = None,
        name: str | None = None,
        report: Callable[[ModelReport], object] | None = None,
    ) -> Any:
        """Returns a Relax module lowered and fused, with each kernel scheduled. `mod` is not changed.

        `mod` is a Relax module or PyTorch's ExportedProgram. The outcome is compared with it, on `inputs` (in
        order or by name) or else on seeded ones. A mismatch is `BadInput` before tuning, and `TuningFailed`
        after. With several sizes in `shape`, a kernel is tuned at each, and picks among its results when it
        runs. A kernel that one run calls at several sizes is tuned for the largest.

        Build it with `tvm.compile(tuned, tuned.attrs["target"])`. `trials` is for each kernel that takes a
        large share of the time; the others get fewer. `seconds` is for the whole model. A kernel that can't
        be tuned is left as it was. `report` is called with a `ModelReport`, in place of printing a table. The
        dashboard lists the model under `name`.
        """
        from tunery.models import table, tuning

        if not isinstance(name, str | None):
            raise BadInput(f"name must be a string, not {type(name).__name__}")
        options: Json = {"trials": trials, "seconds": seconds, "retune": retune, "priority": priority}
        options["project"] = project or self._project
        asked = JobRequest.checked({"script": "", "target": _plain(target), "emulate": emulate, **options})
        return tuning.tune_module(self._backend, mod, asked, shape, report or table.show_table, inputs, name)

    def apply_best(
        self,
        target: Any = "auto",
        *,
        lower: bool = True,
        shape: Mapping[str, int | Sequence[int]] | None = None,
        inputs: Sequence[Any] | Mapping[str, Any] | None = None,
        emulate: bool = False,
        misses: str | os.PathLike[str] | None = None,
        timeout: float = 10,
        pins: str | os.PathLike[str] | None = None,
        report: Callable[[ModelReport], object] | None = None,
    ) -> Any:
        """A Relax pass that does what `tune_module` does, with the results known now. It never tunes.

        It also takes an ExportedProgram.

        Where a fused kernel has no result and its parts have, it takes those. It sets `attrs["target"]` if
        any kernel has a result. `report` is called with a `ModelReport`, in place of printing the misses.
        With `pins`, a lock file, the results come from that alone, and one that has been withdrawn is an
        error.

        With `lower=False` it only replaces the PrimFuncs that have a result, at whichever sizes. Each keeps
        its name, symbol, parameters and attributes, but its `op_pattern` becomes opaque. It writes the others
        to the file `misses`, for `tunery tune`, with the sizes in `shape`; dimensions that are not named
        there go through 1, 16 and 128 together. If a server fails, or has not answered in `timeout` seconds,
        it says so and replaces nothing.
        """
        if callable(getattr(target, "script", None)):
            raise BadInput("apply_best takes a target, and returns a pass: apply_best(target)(mod)")
        question = Question.checked({"target": _plain(target), "emulate": emulate})
        if not (report is None or callable(report)):
            raise BadInput("report must be a function, such as `reports.append`")
        pinned = None if pins is None else self._pinned(pins, question)
        if lower:
            from tunery.models import table, tuning

            if misses is not None:
                raise BadInput(
                    "misses is for lower=False; with lowering, `tune_module` tunes what is missing"
                )
            return tuning.lookup_pass(
                pinned or self._backend, question, shape, report or table.show_misses, inputs
            )
        from tunery.models.replacing import Replacer

        if inputs is not None:
            raise BadInput("inputs are for the check of a lowered model, and lower=False lowers nothing")
        if not (isinstance(timeout, int | float) and 0 < timeout <= limits.SECONDS):
            raise BadInput(f"timeout must be a number of seconds above 0, not {timeout!r}")
        if not isinstance(misses, str | os.PathLike | None):
            raise BadInput('misses must be the path of the file to write, such as "misses.py"')
        if not isinstance(shape, Mapping | None):
            raise BadInput('shape must be a dict, such as {"tokens": [1, 16, 128]}')
        shapes = [request.shape or {} for request in job_requests("", shape)]
        sizes = {name: sorted({one[name] for one in shapes}) for name in shape or {}}
        file = None if misses is None else Path(misses)
        absent = pinned.absent if pinned else "it has no result for this target yet"
        return Replacer(
            lambda: pinned or self._backend, question, sizes, file, timeout, report, absent
        ).as_pass()

    def _pinned(self, pins: object, question: Question) -> "Pinned":
        """Whatever is wrong is raised here, since a pass may go on after a lookup that fails."""
        from tunery.pins.file import read_lock
        from tunery.pins.pinned import Pinned
        from tunery.pins.withdrawals import check_standing

        if not isinstance(pins, str | os.PathLike):
            raise BadInput('pins must be the path of a lock file, such as "tunery.lock"')
        lock = read_lock(path := Path(pins))
        pinned = Pinned(lock.results, path)
        pinned.lookup_device(question)
        check_standing(lock, path, lambda: self._backend)
        return pinned


def tune(func: Any, target: Any = "auto", **options: Any) -> Tuned | dict[str, Tuned]:
    """`Client.tune`, on TUNERY_SERVER or the embedded default."""
    return Client().tune(func, target, **options)


def best(func: Any, target: Any = "auto", **options: Any) -> Result | dict[str, Result | None] | None:
    """`Client.best`, on TUNERY_SERVER or the embedded default."""
    return Client().best(func, target, **options)


def explain(func: Any, target: Any = "auto", **options: Any) -> Explanation | dict[str, Explanation]:
    """`Client.explain`, on TUNERY_SERVER or the embedded default."""
    return Client().explain(func, target, **options)


def tune_module(mod: Any, target: Any = "auto", **options: Any) -> Any:
    """`Client.tune_module`, on TUNERY_SERVER or the embedded default."""
    return Client().tune_module(mod, target, **options)


def apply_best(target: Any = "auto", **options: Any) -> Any:
    """`Client.apply_best`, on TUNERY_SERVER or the embedded default."""
    return Client().apply_best(target, **options)


def save_module(tuned: Any, folder: str | os.PathLike[str], name: str = "model") -> Path:
    """Writes what `tune_module` or `apply_best` returned as a library, with a loader that needs no Tunery.

    Returns the loader's path. Symbolic dimensions stay so.
    """
    from tunery.models import library

    return library.save_module(tuned, Path(folder), name)


def _remote(url: str, token: str | None) -> Backend:
    # Imported here, so that the embedded default loads no HTTP client.
    from tunery.remote import Remote

    return Remote(url, token, load_settings().project)


def _plain(target: Any) -> Target:
    # A tvm.target.Target prints as its dict.
    return target if isinstance(target, str | dict) else str(target)


def _result(job: Job, function: Function) -> Result:
    if job.best is None:
        raise TuningFailed(f"job {job.id} " + (f"failed: {job.error}" if job.error else "was cancelled"))
    return Result.of(job.best, function.parameters)
