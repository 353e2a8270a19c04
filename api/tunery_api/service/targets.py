"""What every request needs: the database, its scripts' readings, and its device and rules."""

import functools
import json
import time
from collections.abc import Mapping, Sequence

from tunery_api.calls import Reading
from tunery_api.reader import Reader
from tunery_backends.targets import NoGpu, choose_device, device_to_emulate
from tunery_core.devices import Device
from tunery_core.errors import BadInput, NotFound
from tunery_core.hint_json import rules_in
from tunery_core.plans import RuleInfo
from tunery_core.queue import Delivery
from tunery_core.versions import tvm_version
from tunery_core.wire import Json, Question, Target
from tunery_db import fleet
from tunery_db.database import Database
from tunery_rules import BUILT_IN, RULES_VERSION, built_in_versions


class Targets:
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
        return choose_device(
            target, fleet.roster(self.db), self.reader.describe_target, self.why_gpu_is_unusable
        )

    def why_no_worker(self, device: Device, target: Target) -> str | None:
        """None if a job for the device, which `target` meant, is worth queueing. A worker may come back."""
        if device.name in fleet.roster(self.db).retired:
            return f"{device.name} is retired; choose another target, or: tunery device restore {device.name}"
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

    def _recent_device(self, target: Target, emulate: bool) -> Device:
        """What a target means is worked out once a second. It follows the workers' heartbeats no faster."""
        return self._device_at(json.dumps(target), emulate, int(time.monotonic()))

    def rule_versions(self, device: Device, hints: list[Json] | None = None) -> dict[str, int]:
        """Of the rules for a job. One worker must have them all, so its plugins are those of one worker."""
        named = None if hints is None else {name for hint in hints for name in rules_in(hint)}
        fitting = (
            {
                rule.name: rule.version
                for rule in offer
                if (rule.name in named if named else rule.backend == device.kind)
            }
            for offer in self.plugins(device)
        )
        plugins = max(fitting, key=lambda versions: (len(versions), sum(versions.values())), default={})
        if named and named - BUILT_IN.keys() - plugins.keys():
            raise BadInput(f"no one worker for {device.name} has all of the rules {', '.join(sorted(named))}")
        return built_in_versions(device.kind) | plugins

    def read_each(self, scripts: Sequence[str], shape: Mapping[str, int] | None) -> list[Reading]:
        """Among several, each takes the sizes that it has a use for."""
        several, readings = len(scripts) > 1, []
        for position, script in enumerate(scripts):
            try:
                readings.append(self.reader.read(script, shape, spare_names=several))
            except BadInput as error:
                raise BadInput(f"scripts[{position}]: " * several + error.cause, error.line) from None
        return readings
