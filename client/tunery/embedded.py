"""The embedded default: the server's service and a worker, in this process, on this machine's device."""

import atexit
import contextlib
import threading
import time
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from tunery.readings import RememberingReader
from tunery_api.service import Service
from tunery_backends.registry import BACKENDS
from tunery_backends.targets import NoGpu, local_devices
from tunery_core import limits, upkeep, wire
from tunery_core.devices import Device, local_cpu, local_instruction_sets
from tunery_core.dump.entries import Entry, Loaded, LoadRequest
from tunery_core.errors import BadInput, Unavailable
from tunery_core.plans import RuleInfo
from tunery_core.plugins import rule_entry_points
from tunery_core.queue import LocalDelivery
from tunery_core.sandbox.parent import Sandbox
from tunery_core.settings import READINGS, Settings
from tunery_core.tuned_models import ListedModel, ModelRequest
from tunery_core.wire import Job, JobRequest, Target, every_item
from tunery_db import fleet, jobs, names, tokens
from tunery_db.database import Database, EmptyDatabase, NoDatabase
from tunery_db.records import LOCAL, Caller, Order
from tunery_rules import BUILT_IN

if TYPE_CHECKING:
    from tunery_worker.worker import Worker

_POLL_SECONDS = 0.1


class Embedded(Service):
    works_itself = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(EmptyDatabase(), LocalDelivery())
        self._url, self._home, self._opening = settings.database, settings.home.expanduser(), threading.Lock()
        with contextlib.suppress(NoDatabase):
            self._open(create=False)
        self.reader = self._readings = RememberingReader(self._home / READINGS)
        self._threads, self._project = settings.threads, settings.project
        self._workers: dict[str, Worker] = {}
        # By device: children that were started ahead of their workers.
        self._early: dict[str, Sandbox] = {}
        # By the job that each is on.
        self._working: dict[str, Worker] = {}
        self._turn = threading.Lock()
        atexit.register(self.close)

    @property
    def db(self) -> Database:
        """An empty one, until something is stored, by this process or another."""
        with contextlib.suppress(NoDatabase):
            self._open(create=False)
        return self._db

    def order(self, request: JobRequest, caller: Caller = LOCAL, given_inputs: bool = False) -> Order:
        own = JobRequest.checked(dict(request) | {"project": request.project or self._project})
        return super().order(own, caller, given_inputs)

    def submit(self, request: JobRequest, caller: Caller = LOCAL, *, inputs: bytes | None = None) -> Job:
        if request.target == "cpu" and not self._readings.remembers(request.script, request.shape):
            # A script that was never read here most likely has no result either.
            self.warm_up()
        if isinstance(self.db, EmptyDatabase):
            self.check(request)
            if inputs is not None:
                self.checked_inputs(request, inputs)
            self._open(create=True)
        return super().submit(request, caller, inputs=inputs)

    def save_model(self, request: ModelRequest, id: str | None = None, caller: Caller = LOCAL) -> ListedModel:
        own = request.model_copy(update={"project": request.project or self._project})
        return super().save_model(own, id, caller)

    def warm_up(self) -> None:
        """Starts the children that a job for this CPU needs, side by side, and doesn't wait for them."""
        self.reader.warm_up()
        # Imported here, so that a lookup starts sooner.
        from tunery_worker.worker import sandbox_for

        device = local_cpu(self._threads)
        with self._opening:
            if device.name not in self._workers and device.name not in self._early:
                self._early[device.name] = sandbox_for(device)
                self._early[device.name].start()

    def create_token(self, request: upkeep.TokenRequest, caller: Caller = LOCAL) -> upkeep.Token:
        self._open(create=True)
        return super().create_token(request, caller)

    def load(self, request: LoadRequest, caller: Caller = LOCAL) -> Loaded:
        if not request.check:
            self._open(create=True)
        return super().load(request, caller)

    def dump(
        self, cursor: str | None, projects: Collection[str] | None = None, caller: Caller = LOCAL
    ) -> wire.Page[Entry]:
        self._open(create=False)
        return super().dump(cursor, projects, caller)

    def delete(
        self, key: str, projects: Collection[str] | None = None, caller: Caller = LOCAL
    ) -> upkeep.Deleted:
        deleted = super().delete(key, projects, caller)
        self._readings.forget(key)
        return deleted

    def prune(self, request: upkeep.PruneRequest, caller: Caller = LOCAL) -> upkeep.Pruned:
        self._open(create=False)
        return super().prune(request, caller)

    def fit(self, request: upkeep.FitRequest, caller: Caller = LOCAL) -> upkeep.Fit:
        self._open(create=False)
        return super().fit(request, caller)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        for sandbox in self._early.values():
            sandbox.close()
        super().close()

    def device_for(self, target: Target) -> Device:
        """This machine's. Where it has no such GPU, a stored one, whose results may have been loaded."""
        named = (d for d in fleet.known_devices(self.db) if d.name == target and not d.emulated)
        try:
            return next(named, None) or self._local_device(target)
        except NoGpu:
            with contextlib.suppress(NoGpu):
                return super().device_for(target)
            raise

    def why_no_worker(self, device: Device, target: Target) -> str | None:
        if fleet.is_retired(self.db, device.name):
            return super().why_no_worker(device, target)
        if device.emulated:
            return BACKENDS[device.kind].why_no_emulation()
        if _as_it_is_here(device):
            return None
        if target != device.name:
            try:
                self._local_device(target)
            except NoGpu as absent:
                return str(absent)
        return f"{device.name} is not this machine; to tune on it, set TUNERY_SERVER"

    def plugins(self, device: Device | None) -> list[list[RuleInfo]]:
        """Its own worker will have those that are installed here. Without any, no child need start."""
        return (
            [[rule for rule in self.reader.rules() if rule.name not in BUILT_IN]]
            if rule_entry_points()
            else []
        )

    def check(self, request: JobRequest) -> None:
        self.order(request)

    @contextlib.contextmanager
    def working_on(self, job: Job) -> Iterator[None]:
        # Imported here, so that a lookup starts sooner.
        from tunery_worker.worker import Unfit, Worker

        (device,) = (known for known in fleet.known_devices(self.db) if known.name == job.device)
        if self.why_no_worker(device, device.name):
            yield
            return
        # The stored description may be a dump's, or an earlier release's.
        device = _as_it_is_here(device) or local_cpu(self._threads)
        with self._turn, contextlib.ExitStack() as stack:
            if device.name not in self._workers:
                card, early = _card_of(device), self._early.get(device.name)
                self._workers[device.name] = Worker(self.db, self.delivery, device, card=card, sandbox=early)
            try:
                stack.enter_context(self._workers[device.name].running(only_job=job.id))
            except Unfit as unfit:
                # A refusal, like those of `why_no_worker`: the caller then takes its jobs back.
                raise BadInput(str(unfit)) from None
            self.carry_over()
            stack.callback(self._working.pop, job.id)
            self._working[job.id] = self._workers[device.name]
            yield

    def wait_for_news(self, job: str) -> None:
        """Another process may be working on it too."""
        if (worker := self._working.get(job)) is None:
            time.sleep(_POLL_SECONDS)
        elif worker.progressed.wait(_POLL_SECONDS):
            worker.progressed.clear()

    def job(self, job: str) -> Job:
        if (worker := self._working.get(job)) and worker.stuck:
            raise Unavailable(
                f"{worker.stuck}. The trials so far are kept, and the same command goes on from them"
            )
        return jobs.get(self.db, job)

    def jobs(self, limit: int, projects: Collection[str] | None = None) -> list[wire.ListedJob]:
        among = LOCAL.among(projects)
        return every_item(lambda cursor: jobs.list_jobs(self.db, limit, cursor, project=among), limit)

    def jobs_for(self, workload: str) -> list[wire.ListedJob]:
        return every_item(
            lambda cursor: jobs.list_jobs(self.db, limits.PAGE_SIZE, cursor, brief=True, workload=[workload])
        )

    def cancel(self, job: str) -> Job:
        return jobs.cancel(self.db, job)

    def workloads(
        self, limit: int, cursor: str | None, projects: Collection[str] | None
    ) -> wire.Page[wire.Workload]:
        return names.list_workloads(self.db, None, limit, cursor, LOCAL.among(projects))

    def workers(self) -> list[wire.Worker]:
        return every_item(lambda cursor: fleet.list_workers(self.db, limits.PAGE_SIZE, cursor))

    def devices(self) -> list[upkeep.ListedDevice]:
        return every_item(lambda cursor: fleet.list_devices(self.db, limits.PAGE_SIZE, cursor))

    def identity(self) -> upkeep.Identity:
        return LOCAL.identity

    def tokens(self) -> list[upkeep.Token]:
        return every_item(lambda cursor: tokens.list_tokens(self.db, limits.PAGE_SIZE, cursor))

    def _open(self, create: bool) -> None:
        with self._opening:
            if isinstance(self._db, EmptyDatabase):
                try:
                    self._db = Database(self._url, create=create)
                except NoDatabase as absent:
                    raise NoDatabase(f"{absent}; is TUNERY_HOME or TUNERY_DATABASE_URL right?") from None
                # For the readings, where the database is elsewhere.
                with contextlib.suppress(OSError):
                    self._home.mkdir(0o700, parents=True, exist_ok=True)

    def _local_device(self, target: Target) -> Device:
        return local_devices(target, self._threads, self.reader.describe_target)[0]


def _card_of(device: Device) -> str | None:
    """Its card may have a worker already: they take turns to time."""
    gpus = BACKENDS[device.kind].cards()
    return next((card for card, gpu in gpus.items() if gpu.name == device.name), None)


def _as_it_is_here(device: Device) -> Device | None:
    """This machine's own description of the device, if it has it."""
    own = [] if device.emulated else list(BACKENDS[device.kind].cards().values())
    if device.isa in local_instruction_sets():
        own.append(local_cpu(device.threads, device.isa))
    return next((one for one in own if one.name == device.name), None)
