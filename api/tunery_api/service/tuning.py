"""From a request to its jobs, and their delivery to the workers."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

from tunery_api.calls import Reading
from tunery_api.service.targets import Targets
from tunery_core import limits
from tunery_core.devices import Device
from tunery_core.errors import BadInput, Unavailable
from tunery_core.script.functions import functions_of
from tunery_core.tuned_models import ListedModel, ModelRequest
from tunery_core.versions import tvm_version
from tunery_core.wire import (
    BatchRequest,
    Job,
    JobOptions,
    JobRequest,
)
from tunery_db import jobs, ledger, models, spellings
from tunery_db.records import LOCAL, Caller, Order, new_id
from tunery_rules import RULES_VERSION

log = logging.getLogger(__name__)


class Tuning(Targets):
    def order(self, request: JobRequest, caller: Caller = LOCAL, given_inputs: bool = False) -> Order:
        """Refuses all that can be refused, and stores nothing."""
        return self._order(self.reader.read(request.script, request.shape), request, caller, given_inputs)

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
        job = self._place(
            self.order(request, caller, given_inputs=arrays is not None), request.script, arrays
        )
        self._deliver([job])
        return job

    def submit_batch(self, request: BatchRequest, caller: Caller = LOCAL) -> str:
        """If one script is refused, no job is made. Returns the batch's id."""
        readings = self.read_each(request.scripts, request.shape)
        if spare := (request.shape or {}).keys() - {
            name for one in readings for name in one.workload.symbols
        }:
            raise BadInput(f"shape: no script has the symbolic dimension {min(spare)[:80]}")
        orders = [self._order(reading, request, caller) for reading in readings]
        return self._place_batch(orders, request.scripts)

    def submit_each(self, requests: Sequence[JobRequest], caller: Caller = LOCAL) -> str:
        """As `submit_batch`, where each has options of its own."""
        orders = []
        for request in requests:
            try:
                orders.append(self.order(request, caller))
            except BadInput as error:
                raise BadInput(f"{functions_of(request.script)[0].name}: {error.cause}", error.line) from None
        return self._place_batch(orders, [request.script for request in requests])

    def save_model(self, request: ModelRequest, id: str | None = None, caller: Caller = LOCAL) -> ListedModel:
        return models.save(self.db, request, caller, id)

    def reconcile(self) -> None:
        """Delivers whatever is unclaimed or expired. A notice too many is harmless."""
        for queue, count in ledger.waiting_tasks(self.db).items():
            self.delivery.notify(queue, count)

    def _order(
        self, reading: Reading, asked: JobOptions, caller: Caller, given_inputs: bool = False
    ) -> Order:
        project, device = caller.project_for(asked.project), self.device(asked)
        given = None
        if asked.hints:
            plugins = [rule for offer in self.plugins(device) for rule in offer]
            given = self.reader.complete_hints(asked.hints, plugins)
        # A time limit alone asks for as many trials as fit into it.
        trials = asked.trials or (limits.TRIALS if asked.seconds else default_trials(device))
        order = Order(
            workload=reading.workload,
            sizes=reading.sizes,
            device=device,
            tvm_version=tvm_version(),
            rules_version=RULES_VERSION,
            trials=len(given.hints) if given else trials,
            seconds=asked.seconds,
            hints=given.hints if given else None,
            retune=asked.retune,
            priority=asked.priority,
            pack=asked.pack or bool(given and given.packs),
            sender=caller.name,
            given_inputs=given_inputs,
            rules=self.rule_versions(device, given.hints if given else None),
            project=project,
        )
        if asked.tvm_version not in (None, tvm_version()) and not (given or asked.retune or given_inputs):
            theirs = replace(order, tvm_version=str(asked.tvm_version), any_best=True)
            if jobs.is_answered(self.db, theirs):
                return replace(theirs, rules_version=0, rules={})
        if (why := self.why_no_worker(device, asked.target)) and not jobs.is_answered(self.db, order):
            raise BadInput(why)
        return order

    def _place_batch(self, orders: Sequence[Order], scripts: Sequence[str]) -> str:
        batch = new_id()
        self._deliver(
            [
                self._place(order, script, in_batch=(batch, position))
                for position, (order, script) in enumerate(zip(orders, scripts, strict=True))
            ]
        )
        return batch

    def _place(
        self, order: Order, script: str, arrays: bytes | None = None, in_batch: tuple[str, int] | None = None
    ) -> Job:
        job = jobs.submit(self.db, order, arrays, in_batch)
        # The job is stored, so the caller must hear of it. Only an export and a library need the spelling.
        with contextlib.suppress(Unavailable):
            if script != order.workload.script:
                spellings.remember(self.db, job.workload, order.project, [script], make_room=True)
        log.info("%s, for %s", "answered" if job.cached else job.status, order.sender, extra={"job": job.id})
        return job

    def _deliver(self, sent: Sequence[Job]) -> None:
        if not all(job.ended for job in sent):
            # They are delivered later in any case.
            with contextlib.suppress(Unavailable):
                self.reconcile()


def default_trials(device: Device) -> int:
    return limits.DEFAULT_EMULATED_TRIALS if device.emulated else limits.DEFAULT_TRIALS
