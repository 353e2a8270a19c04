"""The tasks before the final: planning a round, and running one of its batches.

A worker decides whether a new rule applies to a finished search, since the server has neither TVM nor the
plugin. If it doesn't, the job ends with no trial.
"""

import contextlib
import math
import threading
from typing import TYPE_CHECKING

import cachetools

from tunery_backends.registry import BACKENDS
from tunery_core.queue import queue_of
from tunery_core.wire import Trial
from tunery_db import fleet, jobs, results
from tunery_db.history import Precedent, precedents
from tunery_db.ledger import Ledger, waiting_tasks
from tunery_db.records import Outcome, Task, digest
from tunery_db.trials import job_trials, slot_trials
from tunery_worker.blame import Rejected
from tunery_worker.examiner import Examiner

if TYPE_CHECKING:
    from tunery_worker.search.groups import GroupSearch

_BATCH = 4
_EARLIER_WINNERS = 2
_SEARCHES_KEPT = 16
_TIMED_AGAIN = 32


def known_trials(ledger: Ledger, task: Task) -> list[Trial]:
    """The latest trial of each hint that the job builds on: its own and, for a search, earlier jobs'.

    A busy machine's timing doesn't take the place of a quiet one.
    """
    trials = job_trials(ledger.db, task.job)
    if not task.order.hints and not task.order.retune and not task.order.given_inputs:
        own = {trial.id for trial in trials}
        earlier = [trial for trial in slot_trials(ledger.db, task.order) if trial.id not in own]
        # If nothing passed then, the cause may have been the machine's, so all is tried again.
        if any(trial.status == "ok" for trial in earlier):
            trials = sorted([*earlier, *trials], key=lambda trial: trial.id)
    latest: dict[str, Trial] = {}
    for trial in trials:
        before = latest.get(digest(trial.hint))
        if not (trial.contended and before and before.status == "ok" and not before.contended):
            latest[digest(trial.hint)] = trial
    return list(latest.values())


# It only saves planning again: all that a search has learned follows from the stored trials.
@cachetools.cached(cachetools.LRUCache(_SEARCHES_KEPT), lambda _, task, __: task.job, threading.Lock())
def search_of(ledger: Ledger, task: Task, examiner: Examiner) -> "GroupSearch":
    """What won before, and can't stand for this job, is a candidate, and the nearest precedent."""
    # Imported here, since a lookup has no use for NumPy.
    from tunery_worker.search.groups import GroupSearch

    order, plan = task.order, examiner.plan()
    winners = results.earlier_winners(ledger.db, order)[:_EARLIER_WINNERS]
    if winners:
        ranked = {digest(c.hint): c for c in plan.candidates}
        ranked |= {
            digest(c.hint): c for c in examiner.estimate([h for h in winners if digest(h) not in ranked])
        }
        plan = plan.model_copy(update={"candidates": list(ranked.values())})
    # Where nothing is timed the best estimate wins, whatever won elsewhere.
    earlier = [Precedent([(hint, 1)]) for hint in winners] + (
        [] if order.device.emulated else precedents(ledger.db, order)
    )
    done = searched_rules(ledger, task)
    return GroupSearch(plan, earlier, order.rules.keys() - done.keys() if done else None)


def searched_rules(ledger: Ledger, task: Task) -> dict[str, int]:
    """If only some of the job's rules are new: the budget that each of the others has had."""
    with ledger.db.read() as connection:
        done = jobs.searched_before(connection, task.order) or {}
    return done if done.keys() < task.order.rules.keys() else {}


def plan_round(ledger: Ledger, task: Task, examiner: Examiner) -> None:
    _time_again(ledger, task, examiner)
    known, device = known_trials(ledger, task), task.order.device
    workers = fleet.live_workers(ledger.db, device)
    # Workers for whom other tasks are waiting need no share, and whole batches cost the ledger least.
    free = workers - waiting_tasks(ledger.db)[queue_of(device.name)]
    if ledger.out_of_time(task):
        chosen, left = [], 0
    elif task.order.hints:
        tried = {digest(trial.hint) for trial in known}
        chosen = examiner.estimate([hint for hint in task.order.hints if digest(hint) not in tried])
        left = len(chosen)
    else:
        search, done = search_of(ledger, task, examiner), searched_rules(ledger, task)
        if done and not search.size and ledger.answer(task, min(done.values())):
            return
        # A round ends with its slowest batch, so several workers need larger ones.
        least = 2 * max(_BATCH, free) if workers > 1 else _BATCH
        with examiner.computing():
            chosen = search.next_round(known, task.order.trials, least)
        left = max(len(chosen), min(task.order.trials, search.size) - search.spent(known)) if chosen else 0
    # Every worker gets a share, and the most promising hints come first for each.
    # A batch is compiled in parallel, so a GPU's shares are not halved, nor are a lone worker's.
    shares = max(1, free * (2 if BACKENDS[device.kind].on_host and workers > 1 else 1))
    size = min(_BATCH, math.ceil(len(chosen) / shares))
    batches = [chosen[start : start + size] for start in range(0, len(chosen), max(size, 1))]
    own = len(job_trials(ledger.db, task.job))
    spent = own if task.order.hints else search_of(ledger, task, examiner).spent(known)
    ledger.finish_plan(task, batches, own + left, max(spent - own, 0))


def _time_again(ledger: Ledger, task: Task, examiner: Examiner) -> None:
    """The trials that met a busy machine, the fastest first, for as long as it is quiet now."""
    known = known_trials(ledger, task)
    leading_ms = min((trial.latency_ms for trial in known if trial.latency_ms), default=None)
    timed: dict[str | int, Outcome] = {}
    contended = sorted((trial for trial in known if trial.contended), key=lambda trial: trial.latency_ms or 0)
    for trial in contended[:_TIMED_AGAIN]:
        if (code := trial.code or trial.id) not in timed:
            try:
                timed[code] = examiner.time(examiner.draft(trial.hint)[0], leading_ms)
            except Rejected as rejected:
                timed[code] = rejected.outcome
        if timed[code].contended:
            return
        ledger.overturn_trial(task, trial.id, timed[code])


def run_batch(ledger: Ledger, task: Task, examiner: Examiner) -> None:
    stored = {digest(trial.hint) for trial in job_trials(ledger.db, task.job)}
    waiting = [candidate for candidate in task.candidates if digest(candidate.hint) not in stored]
    if not ledger.out_of_time(task):
        examiner.compile_ahead([candidate.hint for candidate in waiting])
    for candidate in waiting:
        if ledger.out_of_time(task):
            break
        known = known_trials(ledger, task)
        leading_ms = min((trial.latency_ms for trial in known if trial.latency_ms), default=None)
        outcome, build = examiner.trial(candidate.hint, known, leading_ms)
        if outcome.status == "wrong_result" and not task.order.given_inputs:
            # An earlier release, or another machine, may have passed the same script.
            with contextlib.suppress(Rejected):
                ledger.withdraw(task, examiner.schedule(candidate.hint)[0].script, str(outcome.message))
        ledger.add_trial(task, candidate, outcome, build)
    ledger.finish_batch(task)
