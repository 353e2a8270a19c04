"""A lane's child process: everything that touches the driver."""

import functools
import importlib.metadata
import os
import platform
import statistics
from pathlib import Path

from benchmarks.gpu import calls
from benchmarks.gpu.manifest import Manifest
from benchmarks.gpu.workbench import Workbench, copier, require_healthy_card, wake
from tunery_backends.cuda.runner import CudaRunner
from tunery_core.cuda.cards import driver_version, local_cards, why_no_card
from tunery_core.errors import Error, WrongResult, summarize
from tunery_core.sandbox.child import serve
from tunery_worker.calls import Nothing

_LARGE_COPY_L2_SIZES = 32

_folder = Path(os.environ[calls.FOLDER_VARIABLE])
_rehearsal = bool(os.getenv(calls.REHEARSAL_VARIABLE))
_manifest = Manifest.read(_folder)
_runner = CudaRunner(flush=_manifest.flush.load(_folder).binary)


@functools.lru_cache(1)
def workbench(entry: int) -> Workbench:
    return Workbench(_manifest.entries[entry], _folder, _runner, "cpu" if _rehearsal else "cuda")


def survey(_: Nothing) -> calls.Machine:
    if not local_cards():
        raise Error(f"{why_no_card()}; without a GPU there is only --rehearse")
    gpu = local_cards()[0].gpu
    if gpu.model.startswith("Stand-in") and not _rehearsal:
        raise Error("the stand-in for the driver may be used only with --rehearse")
    if gpu.arch // 10 != _manifest.arch // 10 or gpu.arch < _manifest.arch:
        raise Error(f"the {gpu.model} is sm_{gpu.arch}, and the bundle is for sm_{_manifest.arch}; see --gpu")
    traffic = _LARGE_COPY_L2_SIZES * gpu.l2_bytes
    copy, empty_ms = _runner.stopwatch.timer(copier(traffic)), wake(_runner)
    installed = [
        name for name in ("numpy", "torch", "triton") if any(importlib.metadata.distributions(name=name))
    ]
    return calls.Machine(
        model=gpu.model,
        versions={"python": platform.python_version(), "cuda": driver_version()}
        | {name: importlib.metadata.version(name) for name in installed},
        memory_gb=gpu.memory_gb,
        large_copy_gbs=traffic / 1e9 / statistics.median(copy(8) for _ in range(5)),
        empty_ms=empty_ms,
    )


def check(question: calls.Check) -> calls.Verdict:
    try:
        return workbench(question.entry).check(question.contestant, question.case)
    except WrongResult as wrong:
        return calls.Verdict(status="wrong_result", message=str(wrong))
    except Exception as error:
        # A new child has to work out the references again, so this one stays if its card still works.
        try:
            require_healthy_card()
        except Error:
            raise error from None
        return calls.Verdict(status="crashed", message=summarize(error))


def warm_up(question: calls.WarmUp) -> Nothing:
    try:
        workbench(question.entry).warm_up(question.contestant)
    except Exception:
        # The peer's check meets the same error, and reports it.
        require_healthy_card()
    return Nothing()


def race(question: calls.Race) -> calls.Timings:
    return calls.Timings(milliseconds=workbench(question.entry).race(question.contestants, question.rounds))


if __name__ == "__main__":
    serve(
        {
            calls.SURVEY: survey,
            calls.CASES: lambda question: workbench(question.entry).judge.cases(),
            calls.PREPARE: lambda q: calls.Prepared(seconds=workbench(q.entry).judge.prepare(q.case)),
            calls.CHECK: check,
            calls.WARM_UP: warm_up,
            calls.RACE: race,
        }
    )
