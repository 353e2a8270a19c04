"""Takes a candidate through its steps in the child, and names whatever goes wrong."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tunery_backends.registry import BACKENDS
from tunery_core.coverage import trial_message
from tunery_core.errors import BadInput
from tunery_core.plans import Candidate, Plan
from tunery_core.sandbox.parent import ChildFault, Sandbox
from tunery_core.shapes import Sizes
from tunery_core.wire import Footprint, Json, Trial
from tunery_db.records import Build, Outcome, digest
from tunery_worker import calls
from tunery_worker.blame import Rejected, candidate_step, discreet, job_step
from tunery_worker.contention import Watch
from tunery_worker.locks import DeviceLock

# A kernel whose first run takes this many times the leader's gets no second.
_HOPELESS = 1.5


@dataclass(frozen=True)
class TimeLimits:
    """In seconds. A run may take `run` plus `per_reference` times as long as the reference did.

    In the emulator it may take `emulation` more.
    """

    build: float = 60
    reference: float = 3600
    run: float = 10
    per_reference: float = 10
    emulation: float = 300


@dataclass(frozen=True)
class Race:
    """For each kernel, its milliseconds in each round."""

    timings: list[list[float]]
    # Other programs used the cores meanwhile.
    contended: bool


class Examiner:
    """For one subject. A fault of the candidate raises Rejected; any other Error is the job's."""

    def __init__(
        self, sandbox: Sandbox, lock: DeviceLock, watch: Watch, subject: calls.Subject, limits: TimeLimits
    ) -> None:
        self._sandbox = sandbox
        self._lock = lock
        self._watch = watch
        self._subject = subject
        self.device = subject.device
        self._limits = limits
        self._on_host = BACKENDS[subject.device.kind].on_host
        self._cases: calls.Cases | None = None
        # What the child with this id has at hand: kernels by their JSON, and references with their time.
        self._child: int | None = None
        self._built: set[str] = set()
        self._prepared: dict[calls.Case, float] = {}

    def at(self, sizes: Sizes) -> "Examiner":
        # The child keeps one subject.
        self._child = None
        subject = self._subject.model_copy(update={"sizes": sizes, "given_inputs": False})
        return Examiner(self._sandbox, self._lock, self._watch, subject, self._limits)

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """For work in this process that would disturb another worker's timing."""
        return self._lock.shared()

    def plan(self) -> Plan:
        with self._lock.shared(), job_step("planning"):
            return self._sandbox.call(calls.PLAN, self._subject, 5 * self._limits.build)

    def estimate(self, hints: Sequence[Json]) -> list[Candidate]:
        question = calls.Hints(subject=self._subject, hints=list(hints))
        with self._lock.shared(), job_step("planning"):
            return self._sandbox.call(calls.ESTIMATE, question, 5 * self._limits.build).ranked

    def cases(self) -> calls.Cases:
        if self._cases is None:
            with (
                self._lock.shared(),
                discreet(self._subject.given_inputs),
                job_step("computing the reference"),
            ):
                self._cases = self._sandbox.call(calls.CASES, self._subject, self._limits.reference)
        return self._cases

    def compile_ahead(self, hints: Sequence[Json]) -> None:
        """Only saves time: a hint that fails here fails again in its own trial, which names the cause."""
        if len(hints) > 1:
            question = calls.Hints(subject=self._subject, hints=list(hints))
            with self._lock.shared(), contextlib.suppress(ChildFault, BadInput):
                self._sandbox.call(calls.COMPILE_AHEAD, question, self._limits.build * len(hints))

    def trial(self, hint: Json, known: Sequence[Trial], leading_ms: float | None) -> tuple[Outcome, Build]:
        """Code that one of the `known` trials had is not run again."""
        build = Build()
        try:
            kernel, build = self.draft(hint)
            # Where the script tells a twin, that is not even compiled.
            built = (
                Footprint(code=digest([kernel.script, kernel.pass_config]))
                if self._on_host
                else self.build([kernel])[0]
            )
            build = build.model_copy(update=dict(built))
            twin = next((trial for trial in known if built.code and trial.code == built.code), None)
            return _as_before(twin) if twin else self._run(kernel, built, leading_ms), build
        except Rejected as rejected:
            return rejected.outcome, build

    def schedule(self, hint: Json) -> tuple[calls.Kernel, Build]:
        question = calls.Hinted(subject=self._subject, hint=hint)
        with self._lock.shared(), candidate_step("scheduling", "build_error"):
            scheduled = self._sandbox.call(calls.SCHEDULE, question, self._limits.build)
        if scheduled.kernel is None:
            raise Rejected("invalid", str(scheduled.invalid))
        return scheduled.kernel, Build(facts=scheduled.facts, counts=scheduled.counts)

    def draft(self, hint: Json) -> tuple[calls.Kernel, Build]:
        """A CPU compiles a draft without parsing its script. The final compiles the very text."""
        kernel, build = self.schedule(hint)
        return kernel.as_draft(self.device), build

    def build(self, kernels: Sequence[calls.Kernel]) -> list[Footprint]:
        question = calls.Kernels(subject=self._subject, kernels=list(kernels))
        with self._lock.shared(), candidate_step("compiling", "build_error"):
            built = self._sandbox.call(calls.BUILD, question, self._limits.build * len(kernels)).each
        self._notice_a_new_child()
        self._built = {kernel.model_dump_json() for kernel in kernels}
        return built

    def check(self, kernel: calls.Kernel, *cases: calls.Case) -> calls.Verdict:
        """The cases are all on the caller's own inputs, or none is."""
        seconds = sum(self._ready([kernel], case) for case in cases)
        question = calls.Check(subject=self._subject, cases=list(cases), kernel=kernel)
        with self._lock.shared(), discreet(cases[0].given), candidate_step("running", "crashed"):
            verdict = self._sandbox.call(calls.CHECK, question, seconds)
            if verdict.wrong:
                raise Rejected("wrong_result", verdict.wrong)
        return verdict

    def race(
        self, kernels: Sequence[calls.Kernel], rounds: int, round_ms: float, hopeless_ms: float | None = None
    ) -> Race:
        seconds = self._ready(kernels, self.cases().for_all[0]) * len(kernels) * 2 * (rounds + 1)
        question = calls.Race(
            subject=self._subject,
            kernels=list(kernels),
            rounds=rounds,
            round_ms=round_ms,
            hopeless_ms=hopeless_ms,
        )
        race = functools.partial(self._sandbox.call, calls.RACE, question, seconds)
        with self._lock.alone(), discreet(self._subject.given_inputs), candidate_step("timing", "crashed"):
            # A card's own events time its kernels, whatever the host does.
            timings, contended = self._watch.quietly(race) if self._on_host else (race(), False)
        return Race(timings.milliseconds, contended)

    def time(self, kernel: calls.Kernel, leading_ms: float | None) -> Outcome:
        """As a trial is timed."""
        race = self.race([kernel], rounds=3, round_ms=5, hopeless_ms=leading_ms and _HOPELESS * leading_ms)
        return Outcome("ok", None, statistics.median(race.timings[0]), tuple(race.timings[0]), race.contended)

    def artifacts(self, hint: Json) -> calls.Artifacts:
        with self._lock.shared(), job_step("exporting the winner"):
            question = calls.Hinted(subject=self._subject, hint=hint)
            return self._sandbox.call(calls.ARTIFACTS, question, 2 * self._limits.build)

    def source(self, kernel: calls.Kernel) -> str:
        """As it was just checked. An earlier release may have made other code of the same script."""
        with self._lock.shared(), job_step("exporting the winner"):
            question = calls.Kernels(subject=self._subject, kernels=[kernel])
            return self._sandbox.call(calls.SOURCES, question, 2 * self._limits.build).each[0]

    def forget(self) -> None:
        """Frees the subject's inputs and references."""
        with contextlib.suppress(ChildFault):
            self._sandbox.call(calls.FORGET, calls.Nothing(), self._limits.build)

    def _run(self, kernel: calls.Kernel, built: Footprint, leading_ms: float | None) -> Outcome:
        device, needed = self._subject.device, built.resources.shared_bytes if built.resources else 0
        # Neither NVRTC nor the emulator knows this card's limit.
        if needed > (limit := device.shared_bytes_per_block or 0):
            raise Rejected("invalid", f"needs {needed} B of shared memory; {device.name} has {limit} B")
        alike = itertools.groupby(self.cases().for_all, lambda case: case.given)
        verdicts = [self.check(kernel, *cases) for _, cases in alike]
        if device.emulated:
            verdict = calls.weakest(verdicts)
            return Outcome("ok", trial_message(verdict.coverage, verdict.why_unchecked))
        return self.time(kernel, leading_ms)

    def _ready(self, kernels: Sequence[calls.Kernel], case: calls.Case) -> float:
        """Has a child that is new catch up, outside the kernel's time. Returns the time limit of one run."""
        self._notice_a_new_child()
        if not self._built.issuperset(kernel.model_dump_json() for kernel in kernels):
            self.build(kernels)
        if case not in self.cases().for_all:
            # To make room for a further case, a child may drop any other.
            self._prepared = {}
        if case not in self._prepared:
            question = calls.Preparation(subject=self._subject, case=case)
            with self._lock.shared(), discreet(case.given), job_step("computing the reference"):
                self._prepared[case] = self._sandbox.call(
                    calls.PREPARE, question, self._limits.reference
                ).seconds
        emulation = self._limits.emulation * self._subject.device.emulated
        return self._limits.run + self._limits.per_reference * self._prepared[case] + emulation

    def _notice_a_new_child(self) -> None:
        if self._child is None or self._child != self._sandbox.process_id:
            self._child, self._built, self._prepared = self._sandbox.process_id, set(), {}


def _as_before(twin: Trial) -> Outcome:
    message = ": ".join(filter(None, [f"the same code as trial {twin.id}", twin.message]))
    return Outcome(twin.status, message, twin.latency_ms, tuple(twin.timings_ms), twin.contended)
