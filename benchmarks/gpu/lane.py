"""Takes one entry through its steps in a child, and writes down whatever goes wrong."""

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.gpu import calls
from benchmarks.gpu.manifest import ABLATIONS, ATTENTIONS, PEERS
from benchmarks.gpu.results import NOT_REACHED, Row
from tunery_core.errors import BadInput, Error
from tunery_core.sandbox.calls import Answer, Call, Question
from tunery_core.sandbox.parent import ChildFault, ChildTimedOut, Interrupted, Sandbox
from tunery_worker.calls import Case, Cases

# Other lanes share the card during a check, as they did while its reference was timed.
_PER_REFERENCE = 3
_PYTORCH_SECONDS = 120


@dataclass(frozen=True)
class Pace:
    """A run of a kernel may take `kernel_seconds`, plus a few times as long as its reference did."""

    kernel_seconds: float
    trial_rounds: int
    final_rounds: int


class OutOfTime(Exception):
    """The step's time is over. That is nobody's fault."""


class Lane:
    """The steps are `check`, `trial`, `confirm` and `final`. The second and the last need the card alone."""

    def __init__(self, sandbox: Sandbox, entry: int, row: Row, pace: Pace) -> None:
        self.row = row
        self._sandbox = sandbox
        self._entry = entry
        self._pace = pace
        self._cases: Cases | None = None
        self._start = self._deadline = 0.0

    def take(self, step: Callable[["Lane"], None], deadline: float) -> None:
        self._start, self._deadline = time.monotonic(), deadline
        try:
            step(self)
        except (OutOfTime, Interrupted):
            self.row.error = self.row.error or f"time ran out in the step `{step.__name__}`"
        except Error as fault:
            self.row.error = f"the reference failed: {fault}"
            self._cases = None
        self.row.seconds[step.__name__] = round(time.monotonic() - self._start, 1)

    def check(self) -> None:
        """What matters most comes first, so that a shortage of time costs only the lowest candidates."""
        cases = self._cases = self._call(calls.CASES, calls.Subject(entry=self._entry))
        while not self._with("ok", "tunery") and (waiting := self._waiting("tunery")):
            self._passes(waiting[0], cases.for_all)
        for contestant in self._waiting("dlight"):
            self._passes(contestant, cases.for_all[:1])
        for contestant in self._waiting("compile", "triton"):
            with contextlib.suppress(ChildFault):
                self._ready(cases.for_all[0])
                question = calls.WarmUp(entry=self._entry, contestant=contestant)
                self._call(calls.WARM_UP, question, _PYTORCH_SECONDS)
        ablations = self._with_controls(self._waiting(*ABLATIONS), self._waiting("tunery"))
        longest = 0.0
        for contestant in dict.fromkeys(ablations + self._waiting("tunery")):
            # A check that the deadline cuts off takes the child, and its references, with it.
            if (start := time.monotonic()) + max(2 * longest, self._span / 4) > self._deadline:
                break
            self._passes(contestant, cases.for_all)
            longest = max(longest, time.monotonic() - start)

    def trial(self) -> None:
        for contestant, timings in self._race(self._with("ok", "tunery"), self._pace.trial_rounds).items():
            self.row.attempts[contestant].trial_ms = timings

    def confirm(self) -> None:
        for contestant in self._leaders():
            if self._cases and self._passes(contestant, self._cases.for_finalists):
                self.row.attempts[contestant].passed_final_checks = True
                return

    def final(self) -> None:
        """The winner is timed afresh, since the least of several timings is too low."""
        if self._cases is None:
            return
        for contestant in self._waiting("eager", "compile", "triton", *ATTENTIONS, "copy"):
            self._passes(contestant, self._cases.for_all[:1], _PYTORCH_SECONDS)
        ablations = self._with_controls(self._with("ok", *ABLATIONS), self._with("ok", "tunery"))
        field = list(dict.fromkeys(self._leaders()[:1] + ablations + self._with("ok", *PEERS, "copy")))
        for contestant, timings in self._race(field, self._pace.final_rounds).items():
            self.row.attempts[contestant].raced, self.row.attempts[contestant].final_ms = True, timings

    @property
    def _span(self) -> float:
        return self._deadline - self._start

    def _with(self, status: calls.Status, *sides: str) -> list[int]:
        return [n for n, a in enumerate(self.row.attempts) if a.status == status and a.side in sides]

    def _waiting(self, *sides: str) -> list[int]:
        return [n for n in self._with("skipped", *sides) if self.row.attempts[n].message == NOT_REACHED]

    def _with_controls(self, ablations: list[int], candidates: list[int]) -> list[int]:
        controls = {self.row.attempts[n].control for n in ablations}
        return [n for n in candidates if n in controls] + ablations

    def _leaders(self) -> list[int]:
        timed = [n for n in self._with("ok", "tunery") if self.row.attempts[n].trial_ms]
        return sorted(timed, key=lambda n: statistics.median(self.row.attempts[n].trial_ms))

    def _passes(self, contestant: int, cases: list[Case], extra_seconds: float = 0) -> bool:
        verdict = calls.Verdict(status="ok")
        for case in cases:
            seconds = self._ready(case) + extra_seconds
            question = calls.Check(entry=self._entry, case=case, contestant=contestant)
            try:
                verdict = self._call(calls.CHECK, question, seconds)
            except ChildFault as fault:
                verdict = _verdict(fault)
            if verdict.status != "ok":
                break
        self._record(contestant, verdict)
        return verdict.status == "ok"

    def _race(self, contestants: list[int], rounds: int) -> dict[int, list[float]]:
        if not contestants or self._cases is None:
            return {}
        question = calls.Race(entry=self._entry, contestants=contestants, rounds=rounds)
        seconds = self._ready(self._cases.for_all[0]) * (1 + len(contestants) / 4)
        try:
            return dict(zip(contestants, self._call(calls.RACE, question, seconds).milliseconds, strict=True))
        except ChildFault as fault:
            if len(contestants) == 1:
                self._record(contestants[0], _verdict(fault))
                return {}
        # One at a time shows whose fault it was.
        return {n: ms for contestant in contestants for n, ms in self._race([contestant], rounds).items()}

    def _record(self, contestant: int, verdict: calls.Verdict) -> None:
        attempt = self.row.attempts[contestant]
        attempt.status, attempt.message = verdict.status, verdict.message
        attempt.hint = verdict.hint or attempt.hint

    def _ready(self, case: Case) -> float:
        """Has a child that is new catch up, outside the kernel's time. Returns the time limit of one run."""
        prepared = self._call(calls.PREPARE, calls.Preparation(entry=self._entry, case=case))
        return self._pace.kernel_seconds + _PER_REFERENCE * prepared.seconds

    def _call(
        self, call: Call[Question, Answer], question: Question, seconds: float = float("inf")
    ) -> Answer:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        try:
            return self._sandbox.call(call, question, min(seconds, left))
        except (ChildFault, BadInput) as fault:
            # After a kernel's fault the driver fails every call of that process.
            self._sandbox.close()
            if isinstance(fault, ChildTimedOut) and left < seconds:
                raise OutOfTime from None
            raise fault if isinstance(fault, ChildFault) else ChildFault(str(fault)) from None


def _verdict(fault: ChildFault) -> calls.Verdict:
    return calls.Verdict(
        status="timeout" if isinstance(fault, ChildTimedOut) else "crashed", message=str(fault)
    )
