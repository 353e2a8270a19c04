"""The worker's loop: wait for a notice, claim tasks, and keep their leases."""

import contextlib
import itertools
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator

from tunery_backends.registry import BACKENDS
from tunery_core.devices import Device, physical_cores
from tunery_core.errors import Error, Unavailable
from tunery_core.gpus import catalogue_device
from tunery_core.queue import EMULATION_QUEUE, Delivery, queue_of
from tunery_core.sandbox.memory import usable_bytes
from tunery_core.sandbox.parent import ChildCrashed, Interrupted, Sandbox
from tunery_core.versions import tvm_version
from tunery_db import fleet, jobs, libraries
from tunery_db.database import Database, DatabaseUnavailable
from tunery_db.ledger import LeaseLost, Ledger, waiting_tasks
from tunery_db.records import Task, new_id
from tunery_rules import RULES_VERSION
from tunery_worker import calls
from tunery_worker.blame import Mishap
from tunery_worker.contention import Watch
from tunery_worker.examiner import Examiner, TimeLimits
from tunery_worker.final import run_final
from tunery_worker.library import build_library
from tunery_worker.locks import DeviceLock
from tunery_worker.rounds import plan_round, run_batch

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.5
_BEATS_TO_ANNOUNCE = 8
_RENEW_SECONDS = 1.5
# An idle worker looks in the ledger after this many waits, in case no server is up to deliver.
_QUIET_WAITS = 4
_MOST_ABANDONED = 4
_STEPS = {"plan": plan_round, "trials": run_batch, "final": run_final}
# Any would do: one compiler and one runtime serve them all.
_PROBED_GPU = "a100"
_CHILD = "tunery_worker.child"


class Unfit(Error):
    """The worker's child can't run kernels."""


def sandbox_for(device: Device, card: str | None = None, child_module: str = _CHILD) -> Sandbox:
    """A worker's, which may be started ahead of it."""
    # TVM pins its threads to the machine's first cores, even those that this process was not given.
    pinned = len(os.sched_getaffinity(0)) == os.cpu_count()
    env = {
        "TVM_NUM_THREADS": str(physical_cores() if card else device.threads),
        "TVM_BIND_THREADS": str(int(pinned)),
        "CUDA_VISIBLE_DEVICES": card or "",
    }
    if not card and device.threads == 1:
        # Only the reference has threads then, and they must not go on spinning beside a timing.
        env["TVM_THREAD_POOL_SPIN_COUNT"] = "0"
    return Sandbox(child_module, usable_bytes() * 3 // 4, env)


class Worker:
    """For one real device; a GPU comes with its `card`'s uuid. Where it can, it takes emulated jobs too."""

    def __init__(
        self,
        db: Database,
        delivery: Delivery,
        device: Device,
        child_module: str = _CHILD,
        limits: TimeLimits | None = None,
        card: str | None = None,
        sandbox: Sandbox | None = None,
    ) -> None:
        self.id = f"{socket.gethostname()}-{os.getpid()}-{new_id()[:4]}"
        self.device = device
        self._db = db
        self._delivery = delivery
        self._limits = limits or TimeLimits()
        versions = {"tvm": tvm_version(), "rules": str(RULES_VERSION)}
        for backend in BACKENDS.values():
            versions |= backend.versions(card)
        self._ledger = Ledger(db, self.id, device.name, versions)
        self._proven: set[str] = set()
        self._sandbox = sandbox or sandbox_for(device, card, child_module)
        self._lock = DeviceLock(self._sandbox.interrupted, card=card)
        self._watch = Watch(lambda: self._sandbox.process_id)
        self._holds_inputs_of: str | None = None
        self._stopping = threading.Event()
        self._draining, self._drained = threading.Event(), threading.Event()
        self._task: Task | None = None
        self._only_job: str | None = None
        # Why it has given up on its only job, which stays in the ledger.
        self.stuck: Unavailable | None = None
        self._switching = threading.Lock()
        # Set whenever it has finished a task or let go of one.
        self.progressed = threading.Event()

    @contextlib.contextmanager
    def running(self, only_job: str | None = None) -> Iterator[None]:
        """Works in a thread. On leaving, the task in hand goes back to the ledger; its trials stay.

        Raises Unfit, and never joins the fleet, if it can't run a kernel.
        """
        for event in (self._stopping, self._draining, self._drained):
            event.clear()
        self._sandbox.interrupted.clear()
        self._only_job, self.stuck = only_job, None
        self._qualify(only_job)
        threads = [
            threading.Thread(target=self._work, args=(only_job,), name="tunery-worker", daemon=True),
            threading.Thread(target=self._keep_alive, name="tunery-heartbeat", daemon=True),
        ]
        # Its heartbeats do so again.
        with contextlib.suppress(Unavailable):
            self._announce()
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with self._switching:
                self._stopping.set()
                if self._task is not None:
                    self._sandbox.interrupted.set()
            if only_job:
                # Its caller is waiting, so this ends the wait for a notice.
                self._delivery.notify(self.device.name, 0)
            for thread in threads:
                thread.join()
            with contextlib.suppress(Unavailable):
                fleet.leave(self._db, self.id)

    def wait_until_drained(self) -> None:
        """While running: returns once an admin has told it to drain, and its task is finished."""
        self._drained.wait()

    def drain(self) -> None:
        """While running: returns once the task in hand is finished. No other is taken."""
        self._draining.set()
        self._drained.wait()

    def close(self) -> None:
        self._sandbox.close()

    def _qualify(self, only_job: str | None) -> None:
        self._probe(self.device)
        if not self._ledger.rules:
            try:
                found = self._sandbox.call(calls.VERSIONS, calls.Nothing(), self._limits.build)
            except Error as error:
                raise Unfit(str(error)) from None
            self._ledger.versions, self._ledger.rules = self._ledger.versions | found.versions, found.rules
        # The emulator's first kernel needs g++, which a job for a real device shouldn't wait for.
        if only_job and not jobs.is_emulated(self._db, only_job):
            return
        try:
            emulated = catalogue_device(_PROBED_GPU, emulated=True)
            if why := BACKENDS[emulated.kind].why_no_emulation():
                raise Unfit(why)
            self._probe(emulated)
            self._ledger.emulates = True
        except Unfit as unfit:
            if only_job:
                raise
            log.info("taking no emulated jobs: %s", unfit, extra={"worker": self.id})

    def _probe(self, device: Device) -> None:
        if device.name in self._proven:
            return
        try:
            self._sandbox.wait_until_warm()
            with self._lock.shared():
                self._sandbox.call(calls.PROBE, device, self._limits.build + self._limits.emulation)
        except Error as error:
            # A driver that has failed stays so, and a later attempt deserves a new one.
            self._sandbox.close()
            where = "in the emulator" if device.emulated else f"on {device.name}"
            advice = ". It ran in a confined process; to see if that is the cause, set TUNERY_UNCONFINED=1"
            raise Unfit(f"a test kernel failed {where}: {error}" + advice * self._sandbox.confines) from None
        self._proven.add(device.name)

    def _announce(self) -> None:
        versions, confinement = dict(self._ledger.versions), self._sandbox.confinement
        told = fleet.heartbeat(
            self._db, self.id, self.device, versions, self._ledger.emulates, confinement, self._ledger.rules
        )
        # One whose caller is waiting leaves with its job in any case.
        if told and not self._only_job:
            self._draining.set()

    def _work(self, only_job: str | None) -> None:
        self._sandbox.start()
        queues = [self.device.name, *[EMULATION_QUEUE] * self._ledger.emulates]
        quiet = 0
        while not self._stopping.is_set() and not self._draining.is_set():
            try:
                # A library takes a moment, and someone is waiting for it.
                if not (only_job or quiet % _QUIET_WAITS) and self._build_library():
                    continue
                task = None if quiet % _QUIET_WAITS else self._ledger.claim(only_job)
                if task is None:
                    if (held := self._holds_inputs_of) and not jobs.in_flight(self._db, [held]):
                        self._hold_inputs(None)
                    quiet = 0 if self._delivery.wait(queues, 1) else quiet + 1
                    continue
                quiet = 0
                self._perform(task)
                # Any other task leaves at most one more, and this worker is free for that.
                if task.kind == "plan":
                    queue = queue_of(task.order.device.name)
                    self._delivery.notify(queue, waiting_tasks(self._db)[queue])
            except Exception as error:
                self._warn(error)
                self._stopping.wait(1)
        self._hold_inputs(None)
        self._drained.set()

    def _build_library(self) -> bool:
        """Returns whether one was wanted."""
        if not (wanted := libraries.claim(self._db, self.device.name, self._ledger.emulates, tvm_version())):
            return False
        self._hold_inputs(None)
        self._sandbox.interrupted.clear()
        build_library(self._db, self._sandbox, self._lock, wanted, 2 * self._limits.build)
        return True

    def _perform(self, task: Task) -> None:
        with self._switching:
            self._task = task
            if self._stopping.is_set():
                self._sandbox.interrupted.set()
            else:
                self._sandbox.interrupted.clear()
        about = {"job": task.job, "worker": self.id}
        log.info("%s, attempt %d", task.kind, task.attempt, extra=about)
        try:
            self._step(task)
        except (Interrupted, LeaseLost, Unavailable) as error:
            log.info("%s is given back: %s", task.kind, error, extra=about)
            if isinstance(error, Unavailable):
                self._warn(error)
            self._release(task)
        except Exception as error:
            log.error("%s failed: %s", task.kind, error, extra=about, exc_info=not isinstance(error, Error))
            if isinstance(error, Mishap | ChildCrashed) and task.abandoned + 1 < _MOST_ABANDONED:
                return self._ledger.release(task, abandoned=task.abandoned + 1)
            with contextlib.suppress(LeaseLost):
                self._ledger.fail(
                    task, str(error) if isinstance(error, Error) else f"internal error: {error!r}"
                )
        finally:
            with self._switching:
                self._task = None
            self.progressed.set()

    def _release(self, task: Task) -> None:
        """As soon as the database is back, so that an outage doesn't count as this worker's death."""
        while True:
            with contextlib.suppress(Unavailable):
                return self._ledger.release(task)
            if self._stopping.wait(1) or self._draining.is_set():
                return None

    def _warn(self, error: Exception) -> None:
        """With a caller waiting, a database that won't mend by itself ends the work, as a full disk does."""
        if self._only_job and isinstance(error, DatabaseUnavailable) and not error.may_pass:
            self.stuck = error
            self._stopping.set()
            return
        log.warning("%s", error, extra={"worker": self.id}, exc_info=not isinstance(error, Error))

    def _step(self, task: Task) -> None:
        if task.abandoned >= _MOST_ABANDONED:
            among = json.dumps([candidate.hint for candidate in task.candidates])
            raise Error(
                f"{task.abandoned} workers in a row died or froze on its {task.kind} task"
                + f", which has the hints {among}" * bool(task.candidates)
            )
        order = task.order
        device = (
            order.device
            if order.device.emulated
            else self.device.model_copy(update={"costs": order.device.costs})
        )
        subject = calls.Subject(
            script=order.workload.script,
            sizes=order.sizes,
            device=device,
            pack=order.pack,
            given_inputs=order.given_inputs,
        )
        self._hold_inputs(task.job if order.given_inputs else None)
        _STEPS[task.kind](
            self._ledger, task, Examiner(self._sandbox, self._lock, self._watch, subject, self._limits)
        )

    def _hold_inputs(self, job: str | None) -> None:
        """A job's own inputs share no child with a later job."""
        if job == self._holds_inputs_of:
            return
        self._sandbox.forget()
        self._holds_inputs_of = None
        if job is not None:
            if (arrays := jobs.inputs_of(self._db, job)) is None:
                raise LeaseLost(f"job {job} has ended")
            self._sandbox.confide(calls.GIVE, calls.Given(arrays=arrays))
            self._holds_inputs_of = job

    def _keep_alive(self) -> None:
        for beat in itertools.count(1):
            if self._stopping.wait(_HEARTBEAT_SECONDS):
                return
            task = self._task
            try:
                if beat % _BEATS_TO_ANNOUNCE == 0:
                    self._announce()
                # Every other write renews the lease too.
                if task is not None and time.monotonic() - self._ledger.renewed_at > _RENEW_SECONDS:
                    self._ledger.renew(task)
            except LeaseLost:
                with self._switching:
                    if self._task is task:
                        self._sandbox.interrupted.set()
            except Exception as error:
                self._warn(error)
