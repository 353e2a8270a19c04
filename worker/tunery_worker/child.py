"""The worker's child process: everything that touches TVM or runs a kernel."""

import gc
import io
import math
import tempfile
import zipfile
from pathlib import Path

from tvm.target import codegen

from tunery_backends.registry import BACKENDS
from tunery_backends.shipping.files import write_files
from tunery_core.errors import WrongResult
from tunery_core.given import arrays_in
from tunery_core.ir import roles
from tunery_core.packing import packs_of
from tunery_core.sandbox.child import serve
from tunery_core.sandbox.wear import Wear
from tunery_core.script.parse import parse, scheduled_script
from tunery_core.tensors import Array
from tunery_emulator import CannotSample
from tunery_rules.hints import InvalidHint
from tunery_rules.registry import described
from tunery_worker import calls
from tunery_worker.heap import Heap, keep_freed_memory
from tunery_worker.probe import probe
from tunery_worker.traces import replayable_trace
from tunery_worker.workbench import Workbench

_MOST_CALLS = 1_000_000
_GROWTH_BYTES = 256 << 20

_current: list[Workbench] = []
_given: dict[int, Array] = {}
_wear = Wear(_GROWTH_BYTES)
_heap = Heap(_wear.measure)


def workbench(subject: calls.Subject) -> Workbench:
    if not _current or _current[0].subject != subject:
        forget(calls.Nothing())
        _heap.job_begins()
        _current.append(Workbench(subject, _given))
    return _current[0]


def forget(_: calls.Nothing) -> calls.Nothing:
    if _current:
        _current.clear()
        gc.collect()
        _heap.job_ends()
    return calls.Nothing()


def give(given: calls.Given) -> calls.Nothing:
    _given.update({int(position): array for position, array in arrays_in(io.BytesIO(given.arrays)).items()})
    return forget(calls.Nothing())


def estimate(question: calls.Hints) -> calls.Candidates:
    return calls.Candidates(ranked=list(map(workbench(question.subject).estimated, question.hints)))


def schedule(question: calls.Hinted) -> calls.Scheduled:
    try:
        return workbench(question.subject).schedule(question.hint)[1]
    except InvalidHint as reason:
        return calls.Scheduled(invalid=str(reason))


def compile_ahead(question: calls.Hints) -> calls.Nothing:
    workbench(question.subject).compile_ahead(question.hints)
    return calls.Nothing()


def build(question: calls.Kernels) -> calls.Footprints:
    return calls.Footprints(each=list(map(workbench(question.subject).footprint, question.kernels)))


def check(question: calls.Check) -> calls.Verdict:
    bench, verdicts = workbench(question.subject), []
    for case in question.cases:
        try:
            verdicts.append(calls.Verdict(coverage=bench.verifier.check(bench.module(question.kernel), case)))
        except WrongResult as wrong:
            return calls.Verdict(wrong=str(wrong))
        except CannotSample as refusal:
            verdicts.append(calls.Verdict(why_unchecked=str(refusal)))
    return calls.weakest(verdicts)


def race(question: calls.Race) -> calls.Timings:
    bench = workbench(question.subject)
    runner, modules = bench.verifier.runner, [bench.module(kernel) for kernel in question.kernels]
    runner.run(modules[0], bench.verifier.timing_inputs())
    timers = [runner.timer(module) for module in modules]
    first = [1e3 * timer(1) for timer in timers]
    if min(first) > max(question.hopeless_ms or math.inf, question.round_ms):
        return calls.Timings(milliseconds=[[ms] for ms in first])
    counts = [min(_MOST_CALLS, math.ceil(question.round_ms / max(ms, 1e-6))) for ms in first]
    # Where one call fills a round, the first was a round like any other.
    rounds = [first] if max(counts) == 1 else []
    while len(rounds) < question.rounds:
        rounds.append([1e3 * timer(n) for timer, n in zip(timers, counts, strict=True)])
    return calls.Timings(milliseconds=[list(timings) for timings in zip(*rounds, strict=True)])


def artifacts(question: calls.Hinted) -> calls.Artifacts:
    bench = workbench(question.subject)
    sch, _ = bench.schedule(question.hint)
    packing = {pack.position: scheduled_script(pack.function) for pack in packs_of(sch.mod["main"])}
    func = bench.analysis.func
    return calls.Artifacts(
        outputs=[position for position, param in enumerate(func.params) if param in roles(func)[1]],
        trace=replayable_trace(parse(question.subject.script), sch),
        packing=packing or None,
    )


def sources(question: calls.Kernels) -> calls.Sources:
    bench = workbench(question.subject)
    return calls.Sources(each=[bench.compiler.source_of(bench.module(kernel)) for kernel in question.kernels])


def library(question: calls.Library) -> calls.Archive:
    packed = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(packed, "w") as archive:
        write_files([question.result], question.parameters, Path(folder), question.name)
        for file in sorted(Path(folder).iterdir()):
            # With no date, so that the same files make the same zip.
            entry = zipfile.ZipInfo(file.name)
            entry.external_attr = file.stat().st_mode << 16
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return calls.Archive(zip=packed.getvalue())


def main() -> None:
    keep_freed_memory()
    serve(
        {
            calls.PROBE: probe,
            calls.VERSIONS: lambda _: calls.Versions(
                versions={"llvm": str(codegen.llvm_version_major())}, rules=described()
            ),
            calls.GIVE: give,
            calls.PLAN: lambda subject: workbench(subject).plan,
            calls.ESTIMATE: estimate,
            calls.CASES: lambda subject: workbench(subject).verifier.cases(),
            calls.PREPARE: lambda q: calls.Prepared(seconds=workbench(q.subject).verifier.prepare(q.case)),
            calls.SCHEDULE: schedule,
            calls.COMPILE_AHEAD: compile_ahead,
            calls.BUILD: build,
            calls.CHECK: check,
            calls.SOURCES: sources,
            calls.RACE: race,
            calls.ARTIFACTS: artifacts,
            calls.LIBRARY: library,
            calls.FORGET: forget,
        },
        fatal=tuple(error for backend in BACKENDS.values() for error in backend.running.FATAL),
        wear=_wear,
    )


if __name__ == "__main__":
    main()
