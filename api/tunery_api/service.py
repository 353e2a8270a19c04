"""What the API does, apart from HTTP."""

import contextlib
import functools
import json
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import replace

from pydantic_core import to_json

from tunery_api.reader import Reader
from tunery_backends.targets import NoGpu, choose_device, device_to_emulate, listed_device
from tunery_core import limits
from tunery_core.devices import Device
from tunery_core.dump.entries import Entry, JobEntry, Loaded, LoadRequest, WorkloadEntry
from tunery_core.errors import BadInput, NotFound, TooLarge, Unavailable
from tunery_core.hint_json import rules_in
from tunery_core.queue import Delivery
from tunery_core.script.functions import functions_of
from tunery_core.script.source import prepare
from tunery_core.shapes import by_position
from tunery_core.versions import tvm_version
from tunery_core.wire import (
    ExplainRequest,
    Explanation,
    Exportable,
    Fit,
    FitRequest,
    Job,
    JobRequest,
    Json,
    LookupRequest,
    Page,
    Pruned,
    PruneRequest,
    Question,
    Result,
    RuleInfo,
    SizesRequest,
    Target,
    Token,
    TokenRequest,
    Trial,
    TunedSizes,
    Withdrawal,
    WithdrawRequest,
)
from tunery_db import care, dumping, exportable, fleet, jobs, ledger, loading, results, spellings, tokens
from tunery_db.database import Database
from tunery_db.records import LOCAL, Caller, Order, Slot
from tunery_rules import BUILT_IN, RULES_VERSION, built_in_versions

log = logging.getLogger(__name__)


class Service:
    def __init__(self, db: Database, delivery: Delivery) -> None:
        self._db = db
        self.delivery = delivery
        self.reader = Reader()
        # Set where the server runs its own workers, and its machine's GPU can have none.
        self.why_gpu_is_unusable: str | None = None
        # Set where its children are not wholly confined, and so may run only its own account's scripts.
        self.why_unconfined: str | None = None
        self._device_at = functools.lru_cache(64)(
            lambda target, emulate, _: self.lookup_device(
                Question(target=json.loads(target), emulate=emulate)
            )
        )

    @property
    def db(self) -> Database:
        return self._db

    def close(self) -> None:
        self.reader.close()
        self._db.close()

    def device_for(self, target: Target) -> Device:
        with self.db.read() as connection:
            known, live = fleet.roster(connection)
        return choose_device(target, known, live, self.reader.describe_target, self.why_gpu_is_unusable)

    def why_no_worker(self, device: Device, target: Target) -> str | None:
        """None if a job for the device, which `target` meant, is worth queueing. A worker may come back."""
        if not device.emulated or fleet.live_workers(self.db, device):
            return None
        return (
            "no worker of this server can emulate; start `tunery worker` on a machine that has g++ and "
            "Tunery's cuda extra. It needs no GPU"
        )

    def plugins(self, device: Device | None) -> list[list[RuleInfo]]:
        """The rules of other packages, as each live worker for the device has them."""
        with self.db.read() as connection:
            offers = fleet.offered_rules(
                connection, device.name if device else None, tvm_version(), RULES_VERSION
            )
        return [[rule for rule in offer if rule.name not in BUILT_IN] for offer in offers]

    def rules(self) -> list[RuleInfo]:
        plugins = {(rule.name, rule.version): rule for offer in self.plugins(None) for rule in offer}
        return [*(rule for rule in self.reader.rules() if rule.name in BUILT_IN), *plugins.values()]

    def fit(self, request: FitRequest) -> Fit:
        device = self.lookup_device(Question(target=request.target))
        if request.reset:
            fleet.set_costs(self.db, device.name, None)
            return Fit(device=device.name, timings=0, constants={})
        # Imported here, since a lookup has no use for SciPy.
        from tunery_api.fitting import fit_device

        return fit_device(self.db, device)

    def order(self, request: JobRequest, given_inputs: bool = False) -> Order:
        """Refuses all that can be refused, and stores nothing."""
        reading = self.reader.read(request.script, request.shape)
        device = self.device(request)
        offers = self.plugins(device)
        plugins = [rule for offer in offers for rule in offer]
        given = self.reader.complete_hints(request.hints, plugins) if request.hints else None
        default = limits.DEFAULT_EMULATED_TRIALS if request.emulate else limits.DEFAULT_TRIALS
        # A time limit alone asks for as many trials as fit into it.
        trials = request.trials or (limits.TRIALS if request.seconds else default)
        order = Order(
            workload=reading.workload,
            sizes=reading.sizes,
            device=device,
            tvm_version=tvm_version(),
            rules_version=RULES_VERSION,
            trials=len(given.hints) if given else trials,
            seconds=request.seconds,
            hints=given.hints if given else None,
            retune=request.retune,
            priority=request.priority,
            pack=request.pack or bool(given and given.packs),
            given_inputs=given_inputs,
            rules=_versions(device, offers, given.hints if given else None),
        )
        if (why := self.why_no_worker(order.device, request.target)) and not jobs.is_answered(self.db, order):
            raise BadInput(why)
        return order

    def checked_inputs(self, request: JobRequest, file: bytes) -> bytes | None:
        """None if the function reads none of them."""
        # Imported here, since a lookup has no use for NumPy.
        from tunery_api.inputs import fitted

        reading = self.reader.read(request.script, request.shape)
        profile = self.reader.profile(reading.workload, reading.sizes, self.device(request))
        return fitted(file, functions_of(request.script)[0].parameters, profile.parameters)

    def submit(self, request: JobRequest, caller: Caller = LOCAL, *, inputs: bytes | None = None) -> Job:
        """`inputs` is a file from `numpy.savez`."""
        arrays = None if inputs is None else self.checked_inputs(request, inputs)
        order = self.order(request, given_inputs=arrays is not None)
        job = jobs.submit(self.db, replace(order, sender=caller.name), arrays)
        # The job is stored, so the caller must hear of it. Only an export needs the spelling.
        with contextlib.suppress(Unavailable):
            if request.script != order.workload.script:
                spellings.remember(self.db, job.workload, [request.script], make_room=True)
        log.info("%s, for %s", "answered" if job.cached else job.status, caller.name, extra={"job": job.id})
        if not job.ended:
            # It is delivered later in any case.
            with contextlib.suppress(Unavailable):
                self.reconcile()
        return job

    def lookup(
        self, request: LookupRequest, caller: Caller = LOCAL, most_bytes: float = math.inf
    ) -> list[Result | None]:
        several = len(request.scripts) > 1
        readings = []
        for position, script in enumerate(request.scripts):
            try:
                readings.append(self.reader.read(script, request.shape, spare_names=several))
            except BadInput as error:
                raise BadInput(f"scripts[{position}]: " * several + error.cause, error.line) from None
        try:
            device = self.lookup_device(request).name
        except NotFound:
            return [None] * len(readings)
        slots = [Slot(r.workload.key, r.sizes, device, tvm_version(), request.pack) for r in readings]
        found: list[Result | None] = []
        for slot, reading in zip(slots, readings, strict=True):
            found.append(results.best(self.db, slot, reading.workload.symbols, caller.name))
            most_bytes -= len(to_json(found[-1])) if several else 0
            if most_bytes < 0:
                raise TooLarge(
                    f"the results are too large for one reply; look up {len(found) - 1} scripts at a time"
                )
        return found

    def lookup_sizes(
        self, request: SizesRequest, caller: Caller = LOCAL, most_bytes: float = math.inf
    ) -> TunedSizes:
        try:
            device = self.lookup_device(Question(target=request.target, emulate=request.emulate))
        except NotFound:
            return TunedSizes(kind=None, results=[[] for _ in request.workloads])
        found: dict[str, list[Result]] = {key: [] for key in request.workloads}
        for slot, symbols in results.tuned_slots(self.db, list(found), device.name, tvm_version()):
            if result := results.best(self.db, slot, symbols, caller.name):
                found[slot.workload].append(result)
                most_bytes -= len(to_json(result)) * request.workloads.count(slot.workload)
            if most_bytes < 0:
                raise TooLarge("the results are too large for one reply; look up fewer workloads at a time")
        return TunedSizes(kind=device.kind, results=[found[key] for key in request.workloads])

    def best(self, key: str, question: Question, caller: Caller = LOCAL) -> Result:
        """One query, where there is a result and at most one symbol."""
        shape: Mapping[str, int] = question.shape or {}
        # A lone symbol can't be mistaken, whatever its first sender called it.
        symbols = tuple(shape) if len(shape) <= 1 else results.get_workload(self.db, key).symbols
        device = self._recent_device(question.target, question.emulate).name
        slot = Slot(key, by_position(symbols, shape), device, tvm_version(), question.pack)
        if found := results.best(self.db, slot, symbols, caller.name):
            return found
        if len(stored := results.get_workload(self.db, key).symbols) != len(shape):
            by_position(stored, shape)
        raise NotFound(f"workload {key} has no result for {device} at this shape")

    def explain(self, request: ExplainRequest) -> Explanation:
        reading = self.reader.read(request.script, request.shape)
        try:
            device = self.device(request)
        except NoGpu:
            # Nothing is run, so the catalogue's description will do.
            if (listed := listed_device(request.target, self.reader.describe_target)) is None:
                raise
            device = listed
        explanation = self.reader.explain(reading, fleet.with_costs(self.db, device), request.pack)
        return explanation.model_copy(update={"notice": prepare(request.script).notice})

    def create_token(self, request: TokenRequest) -> Token:
        return tokens.create(self.db, request)

    def revoke_tokens(self, id_or_name: str) -> list[Token]:
        return tokens.revoke(self.db, id_or_name)

    def withdraw(self, result: str, request: WithdrawRequest, caller: Caller = LOCAL) -> Withdrawal:
        def renewed(order: Order) -> Order:
            rules = _versions(order.device, self.plugins(order.device), None)
            return replace(order, tvm_version=tvm_version(), rules_version=RULES_VERSION, rules=rules)

        return care.withdraw(self.db, result, caller.name, request.reason, renewed)

    def prune(self, request: PruneRequest) -> Pruned:
        return Pruned(trials=care.prune(self.db, request.older_than_days))

    def trials(self, job: str) -> list[Trial]:
        return results.job_trials(self.db, job)

    def device(self, question: Question) -> Device:
        if question.emulate:
            return device_to_emulate(question.target, self.device_for, self.reader.describe_target)
        return self.device_for(question.target)

    def lookup_device(self, question: Question) -> Device:
        """For stored results. That no GPU fits is then a miss, and not a fault of the request."""
        try:
            return self.device(question)
        except NoGpu:
            raise NotFound(f"there is no result for the target {json.dumps(question.target)[:200]}") from None

    def exportable(self, device: str, cursor: str | None) -> Page[Exportable]:
        return exportable.list_exportable(self.db, device, tvm_version(), RULES_VERSION, cursor)

    def dump(self, cursor: str | None) -> Page[Entry]:
        return dumping.dump_page(self.db, cursor)

    def load(self, request: LoadRequest) -> Loaded:
        for entry in request.entries:
            if isinstance(entry, WorkloadEntry):
                self._check_key(entry)
            elif isinstance(entry, JobEntry):
                entry.screen()
        return Loaded() if request.check else loading.load(self.db, request.entries)

    def reconcile(self) -> None:
        """Delivers whatever is unclaimed or expired. A notice too many is harmless."""
        for queue, count in ledger.waiting_tasks(self.db).items():
            self.delivery.notify(queue, count)

    def _check_key(self, entry: WorkloadEntry) -> None:
        """Workers parse a stored script as it is, so it must be what the reader makes of it."""
        if loading.stored_script(self.db, entry.key) == entry.script:
            return
        try:
            shape = {f"n{position}": size for position, size in enumerate(entry.sizes)}
            found = self.reader.read(entry.script, shape).workload
        except BadInput as error:
            raise BadInput(f"the script of workload {entry.name} is refused: {error}") from None
        if (found.key, found.script, len(found.symbols)) != (entry.key, entry.script, len(entry.symbols)):
            raise BadInput(f"the key of workload {entry.name} is not that of its script")

    def _recent_device(self, target: Target, emulate: bool) -> Device:
        """What a target means is worked out once a second. It follows the workers' heartbeats no faster."""
        return self._device_at(json.dumps(target), emulate, int(time.monotonic()))


def _versions(device: Device, offers: list[list[RuleInfo]], hints: list[Json] | None) -> dict[str, int]:
    """Of the rules for a job. One worker must have them all, so its plugins are those of one worker."""
    named = None if hints is None else {name for hint in hints for name in rules_in(hint)}
    fitting = (
        {
            rule.name: rule.version
            for rule in offer
            if (rule.name in named if named else rule.backend == device.kind)
        }
        for offer in offers
    )
    plugins = max(fitting, key=lambda versions: (len(versions), sum(versions.values())), default={})
    if named and named - BUILT_IN.keys() - plugins.keys():
        raise BadInput(f"no one worker for {device.name} has all of the rules {', '.join(sorted(named))}")
    return built_in_versions(device.kind) | plugins
