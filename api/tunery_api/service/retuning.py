"""What a retune changed; and what an upgrade or a new device leaves to be tuned again.

Only a server moves old jobs to a new release, and only forward. A lone worker with a newer TVM would
otherwise take jobs whose results nobody could look up.
"""

import logging
from collections.abc import Collection
from datetime import datetime

from tunery_api.service.tuning import Tuning, default_trials
from tunery_core import limits
from tunery_core.devices import Device
from tunery_core.errors import BadInput
from tunery_core.upkeep import Change, Stale, StaleRequest
from tunery_core.versions import tvm_version
from tunery_core.wire import ListedJob, Page, Question
from tunery_db import changes, fleet, shapes, upgrades
from tunery_db.names import get_workload
from tunery_db.records import LOCAL, Caller, Order
from tunery_db.shapes import Edition
from tunery_rules import BUILT_IN, RULES_VERSION

log = logging.getLogger(__name__)

# Below anything that somebody is waiting for.
_PRIORITY = -50


class Retuning(Tuning):
    def changes(
        self,
        since: datetime | None,
        projects: Collection[str] | None,
        cursor: str | None,
        limit: int = limits.PAGE_SIZE,
        caller: Caller = LOCAL,
    ) -> Page[Change]:
        return changes.list_changes(self.db, limit, cursor, caller.among(projects), since)

    def stale(self, request: StaleRequest, caller: Caller = LOCAL) -> Page[Stale]:
        return self._stale(self._device_of(request), request, caller)

    def retune_stale(self, request: StaleRequest, caller: Caller = LOCAL) -> Page[ListedJob]:
        """Queues a page of them, each with the largest budget that it has had."""
        device, sent = self._device_of(request), []
        if why := self.why_no_worker(device, request.target):
            raise BadInput(why)
        found, today = self._stale(device, request, caller), self._today(device)
        for one in found.items:
            workload = get_workload(self.db, one.workload, frozenset([one.project]), one.name)
            order = Order(
                workload,
                tuple(one.shape.values()),
                device,
                today.tvm_version,
                today.rules_version,
                default_trials(device),
                priority=_PRIORITY,
                pack=one.pack,
                sender=caller.name,
                rules=today.rules,
                project=one.project,
            )
            sent.append(self._place(upgrades.as_before(self.db, order), workload.script))
        self._deliver(sent)
        return Page(items=[job.brief() for job in sent], next=found.next)

    def carry_over(self) -> None:
        """Jobs that were queued before an upgrade go on under this release."""

        def today(old: Edition) -> Edition | None:
            (device,) = (known for known in fleet.known_devices(self.db) if known.name == old.device)
            new = self._today(device)
            # A plugin's worker may come back.
            return None if old.rules.keys() - new.rules.keys() - BUILT_IN.keys() else new

        if moved := upgrades.carry_over(self.db, today):
            log.info(
                "%d jobs go on under TVM %s and version %d of the rules", moved, tvm_version(), RULES_VERSION
            )
            self.reconcile()

    def _stale(self, device: Device, request: StaleRequest, caller: Caller) -> Page[Stale]:
        projects = caller.among(request.project)
        return shapes.list_stale(self.db, self._today(device), projects, request.limit, request.cursor)

    def _device_of(self, request: StaleRequest) -> Device:
        return self.device(Question(target=request.target, emulate=request.emulate))

    def _today(self, device: Device) -> Edition:
        return Edition(device.name, tvm_version(), RULES_VERSION, self.rule_versions(device))
