"""Answers from what is stored. None of these makes a job."""

import math
from collections.abc import Mapping

from pydantic_core import to_json

from tunery_api.service.targets import Targets
from tunery_backends.targets import NoGpu, listed_device
from tunery_core.errors import BadInput, NotFound, TooLarge, Unavailable
from tunery_core.plans import Explanation
from tunery_core.queue import queue_of
from tunery_core.script.source import prepare
from tunery_core.shapes import by_position
from tunery_core.versions import tvm_version
from tunery_core.wire import (
    BestRequest,
    ExplainRequest,
    Exportable,
    Lookup,
    LookupRequest,
    Page,
    Question,
    Result,
    ResultIds,
    SizesRequest,
    Trial,
    TunedSizes,
    Unserved,
)
from tunery_db import exportable, fleet, libraries, results
from tunery_db.libraries import Naming
from tunery_db.names import get_workload
from tunery_db.records import LOCAL, Caller, Slot
from tunery_db.trials import job_trials
from tunery_rules import RULES_VERSION

_NAMED_ELSEWHERE = 3


class Lookups(Targets):
    def lookup(self, request: LookupRequest, caller: Caller = LOCAL) -> list[Result | None]:
        return self.looked_up(request, caller).results

    def looked_up(
        self, request: LookupRequest, caller: Caller = LOCAL, most_bytes: float = math.inf
    ) -> Lookup:
        readings, version = (
            self.read_each(request.scripts, request.shape),
            request.tvm_version or tvm_version(),
        )
        try:
            device = self.lookup_device(request).name
        except NotFound:
            device = ""
        found: list[Result | None] = []
        elsewhere = []
        for reading in readings:
            slot = Slot(reading.workload.key, reading.sizes, device, version, request.pack)
            found.append(results.best(self.db, slot, reading.workload.symbols, caller.name, caller.projects))
            elsewhere.append(None if found[-1] else self._elsewhere(slot, caller))
            most_bytes -= len(to_json(found[-1])) if len(readings) > 1 else 0
            if most_bytes < 0:
                raise TooLarge(
                    f"the results are too large for one reply; look up {len(found) - 1} scripts at a time"
                )
        return Lookup(results=found, elsewhere=elsewhere, tvm_version=tvm_version())

    def lookup_sizes(
        self, request: SizesRequest, caller: Caller = LOCAL, most_bytes: float = math.inf
    ) -> TunedSizes:
        try:
            device = self.lookup_device(Question(target=request.target, emulate=request.emulate))
        except NotFound:
            return TunedSizes(kind=None, results=[[] for _ in request.workloads])
        version = request.tvm_version or tvm_version()
        found: dict[str, list[Result]] = {key: [] for key in request.workloads}
        for slot, symbols in results.tuned_slots(self.db, list(found), device.name, version, caller.projects):
            if result := results.best(self.db, slot, symbols, caller.name, caller.projects):
                found[slot.workload].append(result)
                most_bytes -= len(to_json(result)) * request.workloads.count(slot.workload)
            if most_bytes < 0:
                raise TooLarge("the results are too large for one reply; look up fewer workloads at a time")
        each = [found[key] for key in request.workloads]
        return TunedSizes(kind=device.kind, results=each, tvm_version=tvm_version())

    def best(self, key: str, question: BestRequest, caller: Caller = LOCAL) -> Result:
        """One query, where there is a result and at most one symbol."""
        shape: Mapping[str, int] = question.shape or {}
        # A lone symbol can't be mistaken, whatever its first sender called it.
        symbols = tuple(shape) if len(shape) <= 1 else get_workload(self.db, key, caller.projects).symbols
        device = self._recent_device(question.target, question.emulate).name
        slot = Slot(
            key, by_position(symbols, shape), device, question.tvm_version or tvm_version(), question.pack
        )
        if found := results.best(self.db, slot, symbols, caller.name, caller.projects):
            return found
        if len(stored := get_workload(self.db, key, caller.projects).symbols) != len(shape):
            by_position(stored, shape)
        miss = f"workload {key} has no result for {device} at this shape", self._elsewhere(slot, caller)
        raise NotFound("; ".join(filter(None, miss)))

    def why_unserved(self, request: ResultIds, caller: Caller = LOCAL) -> Unserved:
        return results.why_unserved(self.db, request.ids, caller.projects)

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

    def trials(self, job: str) -> list[Trial]:
        return job_trials(self.db, job)

    def exportable(self, device: str, cursor: str | None, caller: Caller = LOCAL) -> Page[Exportable]:
        return exportable.list_exportable(
            self.db, device, tvm_version(), RULES_VERSION, cursor, caller.projects
        )

    def library(self, result: str, name: str | None, caller: Caller) -> tuple[Naming, bytes | None]:
        """Its files as a zip, in the names of the caller's projects. None while a worker builds it."""
        found, workload = results.get_result(self.db, result, caller.projects, name)
        if found.verified_on is None:
            raise BadInput(f"result {result} is a plan that was never checked, so it has no library")
        naming = libraries.naming_of(self.db, workload, caller.projects)
        if (archive := libraries.fetch(self.db, result, naming)) is None:
            if not fleet.has_worker(self.db, found.device, found.tvm_version):
                raise Unavailable(
                    f"no live worker for {found.device} has TVM {found.tvm_version}, to build it"
                )
            if libraries.ask_for(self.db, result, naming):
                self.delivery.notify(queue_of(found.device), 1)
        return naming, archive

    def _elsewhere(self, slot: Slot, caller: Caller) -> str | None:
        others = results.bests_elsewhere(self.db, slot, caller.projects)
        if versions := [version for device, version in others if device == slot.device]:
            return (
                f"it has one under TVM {', '.join(versions[-_NAMED_ELSEWHERE:])}, and not {slot.tvm_version}"
            )
        devices = list(dict.fromkeys(device for device, _ in others))
        return f"it has one for {', '.join(devices[:_NAMED_ELSEWHERE])}" if devices else None
