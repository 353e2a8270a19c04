"""Puts the final's entries through every check, and records what becomes of those that fail."""

from dataclasses import dataclass, field

from tunery_core.shapes import Sizes
from tunery_core.wire import Result, Trial
from tunery_db import withdrawals
from tunery_db.ledger import Ledger
from tunery_db.records import Task
from tunery_db.trials import wrong_at
from tunery_worker.blame import Rejected
from tunery_worker.calls import Kernel, Verdict, weakest
from tunery_worker.examiner import Examiner
from tunery_worker.rounds import known_trials


@dataclass(frozen=True, eq=False)
class Finalist:
    entry: Trial | Result
    kernel: Kernel
    # The ids of the withdrawn results that have its script.
    twins: list[str]
    # It must also pass at their sizes, and at those where a trial like it was wrong.
    also_at: set[Sizes]
    # Of the cases at the job's own sizes.
    verdicts: list[Verdict] = field(default_factory=list)

    @property
    def is_plan(self) -> bool:
        return weakest(self.verdicts).coverage is None


def stored_kernel(result: Result) -> Kernel:
    return Kernel(script=result.script, pass_config=result.pass_config)


class Qualifier:
    def __init__(self, ledger: Ledger, task: Task, examiner: Examiner) -> None:
        self._ledger, self._task, self._examiner = ledger, task, examiner
        # Until some kernel has passed here, a crash may be this machine's own fault.
        self._any_passed = False

    def qualify(self, entries: list[Trial | Result]) -> list[Finalist]:
        """Those that pass every case. The very text that a result will keep is checked, on this worker."""
        own = self._task.order.sizes
        finalists = self._passing([f for entry in entries if (f := self._entered(entry))], own)
        for sizes in sorted({sizes for finalist in finalists for sizes in finalist.also_at} - {own}):
            due = [finalist for finalist in finalists if sizes in finalist.also_at]
            failed = set(due) - set(self._passing(due, sizes))
            finalists = [finalist for finalist in finalists if finalist not in failed]
        self._any_passed |= bool(finalists)
        return finalists

    def reject(self, entry: Trial | Result, kernel: Kernel | None, rejected: Rejected) -> None:
        ledger, task = self._ledger, self._task
        if kernel and rejected.outcome.status == "wrong_result" and not rejected.on_given_inputs:
            ledger.withdraw(task, kernel.script, str(rejected))
        elif isinstance(entry, Result) and self._any_passed:
            ledger.set_aside(task, entry.id, str(rejected))
        if isinstance(entry, Trial):
            for trial in known_trials(ledger, task):
                if (trial.code or trial.id) == (entry.code or entry.id):
                    ledger.overturn_trial(task, trial.id, rejected.outcome)

    def _entered(self, entry: Trial | Result) -> Finalist | None:
        slot = self._task.order.slot
        try:
            kernel = (
                self._examiner.schedule(entry.hint)[0] if isinstance(entry, Trial) else stored_kernel(entry)
            )
            with self._ledger.db.read() as connection:
                if note := withdrawals.withdrawn_scripts(connection, slot).get(kernel.script):
                    raise Rejected("invalid", f"this schedule was {note}")
                twins = withdrawals.withdrawn_twins(connection, slot.workload, kernel.script)
            self._examiner.build([kernel])
        except Rejected as rejected:
            self.reject(entry, None, rejected)
            return None
        code = entry.code if isinstance(entry, Trial) else None
        failed_at = wrong_at(self._ledger.db, slot, entry.hint, code)
        return Finalist(entry, kernel, sorted(twins), {*twins.values(), *failed_at})

    def _passing(self, entered: list[Finalist], sizes: Sizes) -> list[Finalist]:
        own = sizes == self._task.order.sizes
        examiner, finalists = self._examiner if own else self._examiner.at(sizes), list(entered)
        cases = examiner.cases()
        for case in (*cases.for_all, *cases.for_finalists):
            for finalist in list(finalists):
                try:
                    verdict = examiner.check(finalist.kernel, case)
                    finalist.verdicts.extend([verdict] * (own and case.sizes == sizes))
                except Rejected as rejected:
                    self.reject(finalist.entry, finalist.kernel, rejected)
                    finalists.remove(finalist)
        return finalists
