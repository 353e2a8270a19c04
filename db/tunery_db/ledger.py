"""Tasks as workers see them. A worker claims one, renews its lease, and writes only while it holds it.

Every write locks the job's row first, so the workers of one job take turns and can't deadlock.
"""

import contextlib
import functools
import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import sqlalchemy as sa

from tunery_core.devices import EMULATED, Device
from tunery_core.errors import Error
from tunery_core.hint_json import rules_in
from tunery_core.plans import Candidate, RuleInfo
from tunery_core.queue import queue_of
from tunery_core.races import Races
from tunery_core.wire import Workload
from tunery_db import audit, results, shapes, withdrawals
from tunery_db.database import Database, Now
from tunery_db.fleet import has_rules
from tunery_db.jobs import add_task, end
from tunery_db.names import lock_results
from tunery_db.records import Build, Order, Outcome, Rival, Slot, Task, Winner, digest
from tunery_db.tables import bests, devices, jobs, races, shares, tallies, tasks, trials, workers, workloads

LEASE_SECONDS = 10.0

_claimable = tasks.c.lease_until.is_(None) | (tasks.c.lease_until < Now())
# Workers write every two seconds, so a longer gap is time in which the job had none.
_gap = Now() - jobs.c.worked_at
# Made once: building a statement costs more than running it.
_WORKING = (
    jobs.update()
    .where(jobs.c.id == sa.bindparam("job"))
    .values(worked=jobs.c.worked + sa.case((_gap < LEASE_SECONDS, _gap), else_=0), worked_at=Now())
)
_RENEW = (
    tasks.update()
    .where(tasks.c.id == sa.bindparam("task"), tasks.c.attempt == sa.bindparam("held"))
    .where(tasks.c.lease_until.is_not(None))
    .values(lease_until=Now() + sa.bindparam("seconds"))
)


class LeaseLost(Error):
    """The job has ended, another worker has the task, or the task must begin again."""


def waiting_tasks(db: Database) -> Counter[str]:
    """Per queue, how many tasks are unclaimed or expired."""
    query = sa.select(jobs.c.device, sa.func.count()).select_from(tasks.join(jobs)).where(_claimable)
    waiting: Counter[str] = Counter()
    with db.read() as connection:
        for device, count in connection.execute(query.group_by(jobs.c.device)):
            waiting[queue_of(device)] += count
    return waiting


class Ledger:
    """One worker's view. It takes jobs of its versions: its device's, and any emulated if it `emulates`.

    Of their tasks, it takes those whose rules it has.
    """

    def __init__(
        self,
        db: Database,
        worker: str,
        device: str,
        versions: dict[str, str],
        lease_seconds: float = LEASE_SECONDS,
        emulates: bool = False,
        rules: Sequence[RuleInfo] = (),
    ) -> None:
        self.db = db
        self.worker = worker
        self.device = device
        self.versions = versions
        self.emulates = emulates
        self.rules = rules
        self._lease_seconds = lease_seconds
        # On this process's monotonic clock.
        self.renewed_at = 0.0
        self._claims = functools.lru_cache(1)(self._claim_statements)
        self._add_trial = (
            db.insert(trials).values(created_at=Now()).on_conflict_do_nothing().returning(trials.c.id)
        )
        self._count_trial = (
            db.insert(tallies)
            .values(trials=1)
            .on_conflict_do_update(
                index_elements=list(tallies.primary_key), set_={"trials": tallies.c.trials + 1}
            )
        )

    def claim(self, only_job: str | None = None) -> Task | None:
        waiting, taken = self._claims(only_job)
        with self.db.read() as connection:
            wanted = connection.execute(waiting).scalars().all()
        if not (met := [needs for needs in wanted if has_rules(self.rules, json.loads(needs))]):
            return None
        with self.db.write() as connection:
            row = connection.execute(taken, {"met": met}).first()
        if row is None:
            return None
        with self.db.write() as connection:
            flying = jobs.update().where(jobs.c.id == row.job, jobs.c.in_flight.is_not(None))
            started_at = sa.func.coalesce(jobs.c.started_at, Now())
            begun = flying.values(status="running", started_at=started_at, worked_at=Now())
            if not connection.execute(begun).rowcount:
                return None
            if row.kind == "plan":
                follows = jobs.update().where(jobs.c.leader == row.job)
                connection.execute(follows.values(status="running", started_at=started_at))
            served = sa.select(jobs.c.payer, jobs.c.device, Now()).where(jobs.c.id == row.job)
            share = self.db.insert(shares).from_select(["payer", "device", "served_at"], served)
            connection.execute(
                share.on_conflict_do_update(index_elements=["payer", "device"], set_={"served_at": Now()})
            )
            return _task(connection, row)

    def renew(self, task: Task) -> None:
        with self._holding(task):
            pass

    def release(self, task: Task, **columns: int) -> None:
        """Hands the task back unfinished, for another worker to take at once."""
        with contextlib.suppress(LeaseLost), self._holding(task, **columns) as connection:
            connection.execute(
                tasks.update().where(tasks.c.id == task.id).values(worker=None, lease_until=None)
            )

    def out_of_time(self, task: Task) -> bool:
        """Have workers spent the job's seconds on it? It goes on regardless until some trial has passed."""
        if task.order.seconds is None:
            return False
        passed = sa.exists().where(trials.c.job == task.job, trials.c.status == "ok")
        late = sa.select(jobs.c.id).where(jobs.c.id == task.job, jobs.c.worked >= jobs.c.seconds, passed)
        with self.db.read() as connection:
            return connection.execute(late).first() is not None

    def add_trial(
        self, task: Task, candidate: Candidate, outcome: Outcome, build: Build | None = None
    ) -> None:
        row = {
            **(build.model_dump() if build else {}),
            **candidate.model_dump(exclude={"group"}),
            **asdict(outcome),
            "job": task.job,
            "hint_key": digest(candidate.hint),
        }
        tally = {"worker": self.worker, "device": task.order.device.name, "status": outcome.status}
        tally["project"] = task.order.project
        with self._holding(task, abandoned=0) as connection:
            if connection.execute(
                self._add_trial, {**row, "worker": self.worker, "versions": self.versions}
            ).first():
                connection.execute(self._count_trial, tally)

    def overturn_trial(self, task: Task, trial: int, outcome: Outcome) -> None:
        """For a finalist that fails the further checks, and for a timing that is made again."""
        with self._holding(task) as connection:
            connection.execute(trials.update().where(trials.c.id == trial).values(asdict(outcome)))

    def withdraw(self, task: Task, script: str, cause: str) -> None:
        """For a script that gave a wrong result. Any stored result that has it goes."""
        with self._holding(task) as connection:
            lock_results(connection, task.order.workload.key)
            # Other projects read the note, so only the audit log names the job.
            note = f"withdrawn by a later job, whose checks it failed: {cause}"
            for result in withdrawals.strike_every_size(connection, task.order.slot, script, note):
                audit.record(
                    connection, f"job {task.job}", "withdraw", f"result {result}: it failed the checks"
                )

    def set_aside(self, task: Task, result: str, cause: str) -> None:
        """For a stored result that could not be checked, for which this machine may be to blame."""
        with self._holding(task) as connection:
            lock_results(connection, task.order.workload.key)
            note = f"set aside by a later job until it passes the checks again: {cause}"
            withdrawals.set_aside(connection, task.order.slot, result, note)

    def finish_plan(
        self, task: Task, batches: Sequence[Sequence[Candidate]], trials_total: int, trials_before: int = 0
    ) -> None:
        """Queues the next round or, with no batches, the final."""
        counts = {"trials_total": trials_total, "trials_before": trials_before}
        with self._holding(task) as connection:
            connection.execute(tasks.delete().where(tasks.c.id == task.id))
            connection.execute(jobs.update().where(jobs.c.id == task.job).values(counts))
            for batch in batches:
                named = {name for candidate in batch for name in rules_in(candidate.hint)}
                needs = {name: version for name, version in task.order.rules.items() if name in named}
                add_task(
                    connection, task.job, "trials", [candidate.model_dump() for candidate in batch], needs
                )
            if not batches:
                add_task(connection, task.job, "final", [], task.order.rules)

    def finish_batch(self, task: Task) -> None:
        """The last batch of a round queues the next plan."""
        with self._holding(task) as connection:
            connection.execute(tasks.delete().where(tasks.c.id == task.id))
            if (
                connection.execute(sa.select(tasks.c.id).where(tasks.c.job == task.job).limit(1)).first()
                is None
            ):
                add_task(connection, task.job, "plan", [], task.order.rules)

    def succeed(
        self,
        task: Task,
        winner: Winner,
        is_best: bool,
        rival: Rival | None,
        searched: int | None,
        raced: Races | None = None,
    ) -> None:
        with self._holding(task) as connection:
            lock_results(connection, task.order.workload.key)
            twins = withdrawals.withdrawn_twins(connection, task.order.workload.key, winner.script)
            if twins.keys() - set(winner.cleared or ()) or winner.script in withdrawals.withdrawn_scripts(
                connection, task.order.slot
            ):
                raise LeaseLost(f"the winner of job {task.job} was withdrawn during its final")
            result = results.store_result(connection, task.order, winner)
            if is_best and not task.order.given_inputs:
                # Whoever allows packing is as well served by a faster kernel that needs none.
                for pack in (True,) if winner.packing else (False, True):
                    place = replace(task.order.slot, pack=pack)
                    if rival and rival.result == result and results.own_best(connection, place):
                        # It is no newcomer, so the best of this place has been weighed against it.
                        continue
                    # A loaded best that this final has not met has only its own word for its speed.
                    unmet = results.loaded_best(connection, place) if pack == task.order.pack else None
                    is_met = rival is not None and rival.result == unmet
                    beaten = Rival(unmet) if unmet and winner.verified_on and not is_met else rival
                    results.promote(self.db, connection, place, result, beaten, "final")
            if raced:
                connection.execute(races.insert().values(job=task.job, timings=raced.model_dump()))
            end(connection, task.job, "succeeded", result=result, searched=searched)
            shapes.refresh(connection, [task.order.workload.key])

    def answer(self, task: Task, searched: int) -> bool:
        """With the standing best, if there is one: the rules that reopened the search don't apply."""
        with self._holding(task) as connection:
            lock_results(connection, task.order.workload.key)
            if best := connection.execute(
                sa.select(bests.c.result).where(task.order.slot.matches(bests))
            ).scalar():
                end(
                    connection,
                    task.job,
                    "succeeded",
                    result=best,
                    searched=searched,
                    cached=True,
                    trials_total=0,
                )
                shapes.refresh(connection, [task.order.workload.key])
        return bool(best)

    def fail(self, task: Task, error: str) -> None:
        with self._holding(task) as connection:
            end(connection, task.job, "failed", error=error)

    def _claim_statements(self, only_job: str | None) -> tuple[sa.Select[Any], sa.Update]:
        draining = sa.exists().where(workers.c.id == self.worker, workers.c.draining)
        mine = [
            (jobs.c.device == self.device) | (jobs.c.device.endswith(EMULATED) & self.emulates),
            jobs.c.tvm_version == self.versions["tvm"],
            jobs.c.rules_version == int(self.versions["rules"]),
            _is_or_leads(only_job) if only_job else ~draining,
        ]
        waiting = sa.select(tasks.c.id).join(jobs).where(_claimable, *mine).limit(1)
        able = waiting.where(tasks.c.needs.in_(sa.bindparam("met", expanding=True)))
        first = _in_turn(able).with_for_update(of=tasks, skip_locked=True).correlate(None)
        taken = (
            tasks.update()
            .where(tasks.c.id == first.scalar_subquery())
            .values(
                worker=self.worker,
                attempt=tasks.c.attempt + 1,
                abandoned=tasks.c.abandoned + sa.case((tasks.c.lease_until.is_(None), 0), else_=1),
                lease_until=Now() + self._lease_seconds,
            )
        )
        return waiting.with_only_columns(tasks.c.needs).distinct().limit(None), taken.returning(tasks)

    @contextlib.contextmanager
    def _holding(self, task: Task, **columns: Any) -> Iterator[sa.Connection]:
        lease = {"task": task.id, "held": task.attempt, "seconds": self._lease_seconds}
        with self.db.write() as connection:
            connection.execute(_WORKING, {"job": task.job})
            if not connection.execute(_RENEW, lease | columns).rowcount:
                raise LeaseLost(f"task {task.id} of job {task.job} is no longer this worker's")
            self.renewed_at = time.monotonic()
            yield connection


def _is_or_leads(job: str) -> sa.ColumnElement[bool]:
    own = jobs.alias("own")
    return (
        jobs.c.id
        == sa.select(sa.func.coalesce(own.c.leader, own.c.id)).where(own.c.id == job).scalar_subquery()
    )


def _in_turn(waiting: sa.Select[Any]) -> sa.Select[Any]:
    """By priority; then the user who has the fewest workers of the device, and has waited longest for one."""
    held, theirs = tasks.alias("held"), jobs.alias("theirs")
    busy = (
        sa.select(theirs.c.payer, theirs.c.device, sa.func.count().label("workers"))
        .select_from(held.join(theirs))
        .where(held.c.lease_until > Now())
        .group_by(theirs.c.payer, theirs.c.device)
        .subquery()
    )
    for table in (busy, shares):
        waiting = waiting.outerjoin(
            table, (table.c.payer == jobs.c.payer) & (table.c.device == jobs.c.device)
        )
    fairly = sa.func.coalesce(busy.c.workers, 0), sa.func.coalesce(shares.c.served_at, 0)
    return waiting.order_by(jobs.c.priority.desc(), *fairly, jobs.c.number, tasks.c.id)


def order_of(connection: sa.Connection, id: str) -> Order:
    query = sa.select(jobs, workloads.c.script, devices.c.description).join(workloads).join(devices)
    job = connection.execute(query.where(jobs.c.id == id)).one()
    return Order(
        workload=Workload(key=job.workload, name=job.name, symbols=job.symbols, script=job.script),
        sizes=Slot.of(job).sizes,
        device=Device.model_validate(job.description),
        tvm_version=job.tvm_version,
        rules_version=job.rules_version,
        trials=job.trials,
        seconds=job.seconds,
        hints=job.hints,
        retune=job.retune,
        priority=job.priority,
        pack=job.pack,
        sender=job.sender,
        given_inputs=job.given_inputs,
        rules=job.rules,
        project=job.project,
        first_hint=job.first_hint,
    )


def _task(connection: sa.Connection, row: Any) -> Task:
    candidates = [Candidate.model_validate(candidate) for candidate in row.candidates]
    return Task(
        row.id, row.attempt, row.abandoned, row.kind, candidates, row.job, order_of(connection, row.job)
    )
