"""What only an admin may do. What concerns every project needs a token for all of them."""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

from tunery_api.service.targets import Targets
from tunery_core import limits
from tunery_core.dump.entries import Entry, JobEntry, Loaded, LoadRequest, WorkloadEntry
from tunery_core.errors import BadInput, NotFound
from tunery_core.upkeep import (
    AuditEntry,
    Deleted,
    DeviceRequest,
    Fit,
    FitRequest,
    ListedDevice,
    Pruned,
    PruneRequest,
    Token,
    TokenRequest,
    Withdrawal,
    WithdrawRequest,
)
from tunery_core.versions import tvm_version
from tunery_core.wire import Page, Question, Worker
from tunery_db import audit, care, deletion, dumping, fleet, fleet_care, loading, tokens
from tunery_db.records import LOCAL, Caller, Order
from tunery_rules import RULES_VERSION


class Admin(Targets):
    def create_token(self, request: TokenRequest, caller: Caller = LOCAL) -> Token:
        return tokens.create(self.db, request, caller)

    def revoke_tokens(self, id_or_name: str, caller: Caller = LOCAL) -> list[Token]:
        return tokens.revoke(self.db, id_or_name, caller)

    def withdraw(self, result: str, request: WithdrawRequest, caller: Caller = LOCAL) -> Withdrawal:
        def renewed(order: Order) -> Order:
            rules = self.rule_versions(order.device)
            return replace(order, tvm_version=tvm_version(), rules_version=RULES_VERSION, rules=rules)

        return care.withdraw(self.db, result, caller, request.reason, renewed)

    def delete(self, key: str, projects: Collection[str] | None = None, caller: Caller = LOCAL) -> Deleted:
        return deletion.delete(self.db, key, caller.among(projects), caller.name)

    def prune(self, request: PruneRequest, caller: Caller = LOCAL) -> Pruned:
        return Pruned(trials=care.prune(self.db, request.older_than_days, caller))

    def dump(
        self, cursor: str | None, projects: Collection[str] | None = None, caller: Caller = LOCAL
    ) -> Page[Entry]:
        return dumping.dump_page(self.db, cursor, caller.among(projects))

    def load(self, request: LoadRequest, caller: Caller = LOCAL) -> Loaded:
        # A loaded result may become the best of every project that has its workload.
        caller.check_unlimited()
        for entry in request.entries:
            if isinstance(entry, WorkloadEntry):
                self._check_key(entry)
            elif isinstance(entry, JobEntry):
                entry.screen()
        return Loaded() if request.check else loading.load(self.db, request.entries, caller.name)

    def fit(self, request: FitRequest, caller: Caller = LOCAL) -> Fit:
        caller.check_unlimited()
        device = self.lookup_device(Question(target=request.target))
        if request.reset:
            fleet.set_costs(self.db, device.name, None)
            return Fit(device=device.name, timings=0, constants={})
        # Imported here, since a lookup has no use for SciPy.
        from tunery_api.fitting import fit_device

        return fit_device(self.db, device)

    def set_device(self, name: str, request: DeviceRequest, caller: Caller = LOCAL) -> ListedDevice:
        caller.check_unlimited()
        return fleet_care.set_device(self.db, name, request, caller.name)

    def drain(self, worker: str, caller: Caller = LOCAL) -> Worker:
        caller.check_unlimited()
        fleet_care.drain(self.db, worker, caller.name)
        for found in fleet.list_workers(self.db, 1, None, id=[worker]).items:
            return found
        raise NotFound(f"worker {worker} has left")

    def audit(
        self,
        since: datetime | None,
        cursor: str | None,
        limit: int = limits.PAGE_SIZE,
        caller: Caller = LOCAL,
        **filters: Collection[str] | None,
    ) -> Page[AuditEntry]:
        caller.check_unlimited()
        return audit.list_entries(self.db, limit, cursor, since, **filters)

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
