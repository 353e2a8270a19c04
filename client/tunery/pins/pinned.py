"""Answers lookups from a lock's results, as a backend does from the database.

So a pinned model takes the same path as any other, and gets the same check.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tunery.pins.lock import slot_of
from tunery_backends.registry import backend_of
from tunery_backends.targets import Wanted, wanted_by
from tunery_backends.tvm_target import describe_target
from tunery_core.devices import EMULATED, INSTRUCTION_SETS
from tunery_core.errors import BadInput
from tunery_core.gpus import family_of
from tunery_core.script.read import read
from tunery_core.script.source import prepare
from tunery_core.versions import tvm_version
from tunery_core.wire import Json, Lookup, LookupRequest, Question, Result, SizesRequest, TunedSizes


@dataclass(frozen=True)
class PinnedDevice:
    """As much of a device as its results tell."""

    name: str
    target: Json

    @property
    def kind(self) -> str:
        return backend_of(self.target).kind

    def fits(self, wanted: Wanted) -> bool:
        levels = (isa for isa, level in INSTRUCTION_SETS.items() if level.mcpu == self.target.get("mcpu"))
        words = self.name.split("-")
        threads = re.fullmatch(r"(\d+)t", words[-1])
        has = {
            "kind": self.kind,
            "isa": next(levels, str(self.target.get("arch")).rstrip("af")),
            "threads": threads and int(threads[1]),
            "family": family_of(words),
        }
        return all(has[field] == value for field, value in wanted if value is not None)


class Pinned:
    """A target means one of the lock's devices, whatever this machine is."""

    works_itself = True

    def __init__(self, results: Iterable[Result], path: Path) -> None:
        self.path, self.absent = path, f"it has no pin in {path}"
        self._results: dict[tuple[str, str, tuple[int, ...], bool], Result] = {}
        for result in results:
            if (other := self._results.setdefault(slot_of(result), result)).id != result.id:
                raise BadInput(f"{path} pins both {other.id} and {result.id} for one kernel; pin again")
        self._devices = {r.device: PinnedDevice(r.device, r.target) for r in self._results.values()}

    def looked_up(self, request: LookupRequest) -> Lookup:
        device = self.lookup_device(request).name

        def pinned(script: str) -> Result | None:
            workload, sizes = read(prepare(script), request.shape or {}, spare_names=True)
            slots = ((device, workload.key, sizes, packed) for packed in (request.pack, False))
            result = next(filter(None, map(self._results.get, slots)), None)
            shape = dict(zip(workload.symbols, sizes, strict=True))
            return result and result.model_copy(update={"shape": shape})

        results = list(map(pinned, request.scripts))
        return Lookup(results=results, elsewhere=[None] * len(results), tvm_version=tvm_version())

    def lookup_sizes(self, request: SizesRequest) -> TunedSizes:
        device = self.lookup_device(Question(target=request.target, emulate=request.emulate))
        found: dict[str, list[Result]] = {key: [] for key in request.workloads}
        for (name, key, _, packed), result in sorted(self._results.items()):
            if name == device.name and key in found and not packed:
                found[key].append(result)
        return TunedSizes(kind=device.kind, results=[found[key] for key in request.workloads])

    def lookup_device(self, question: Question) -> PinnedDevice:
        target, ending = question.target, EMULATED * question.emulate
        devices = [d for name, d in self._devices.items() if name.endswith(EMULATED) == question.emulate]
        if question.emulate and isinstance(target, str):
            target = target.removesuffix(EMULATED)
        fitting = [device for device in devices if device.name == f"{target}{ending}"]
        if not fitting and (wanted := wanted_by(target, describe_target)) is not None:
            fitting = [device for device in devices if device.fits(wanted)]
        if len(fitting) == 1:
            return fitting[0]
        shown = str(question.target)[:200]
        if fitting:
            names = ", ".join(sorted(device.name for device in fitting))
            raise BadInput(f"several devices of {self.path} fit the target {shown}; name one of {names}")
        names, advice = (
            ", ".join(sorted(self._devices)),
            f"; pass emulate={not question.emulate}" * (not devices),
        )
        raise BadInput(f"{self.path} has no pin for the target {shown}, only for {names}{advice}")
