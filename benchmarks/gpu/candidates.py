"""Tunery's own contestants for a workload: the policy's first hints, and the ablations."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.gpu.calls import Verdict
from benchmarks.gpu.manifest import ABLATIONS, Contestant, Side, Stored
from tunery_backends.registry import compile_function
from tunery_core.cuda.program import CudaModule
from tunery_core.devices import Device
from tunery_core.errors import summarize
from tunery_core.script.parse import parse, scheduled_script
from tunery_core.wire import Json
from tunery_rules import planning
from tunery_rules.analysis.function import Analysis
from tunery_rules.hints import InvalidHint

# A candidate that is thought this much slower than the first would only use up the GPU's minutes.
_HOPELESS = 20
# For each candidate that is wanted, how many hints may be tried.
_TRIES = 4


def ablated(hint: Json) -> dict[Side, Json]:
    """Of a `cuda_mma` hint. The output's padding has no part in the main loop, and stays."""
    return {
        "no_swizzle": hint | {"permuted_layout": False, "strides": hint["strides"] | {"a": 0, "b": 0}},
        "no_async": hint | {"use_async": False, "pipeline_stage": min(hint["pipeline_stage"], 2)},
    }


class Candidates:
    def __init__(self, analysis: Analysis, device: Device, store: Callable[[CudaModule], Stored]) -> None:
        self._analysis = analysis
        self._device = device
        self._store = store
        self._ranked = planning.plan(analysis, device).candidates
        self._for_mma = [c.hint for c in self._ranked if c.hint["rule"] == "cuda_mma"]
        for_wgmma = [c.hint for c in self._ranked if c.hint["rule"] == "cuda_wgmma"]
        self._by_loader = {hint["use_tma"]: hint for hint in reversed(for_wgmma)}
        self.for_tensor_cores = bool(self._for_mma) and analysis.pattern not in ("gemv", "attention")

    def contestants(self, top: int) -> list[Contestant]:
        """Whatever their rank, they include each ablation's control, and each way to load for `wgmma`."""
        found, ablations = self._leaders(top), []
        for hint in self._by_loader.values() if self.for_tensor_cores and top else ():
            if all(contestant.hint != hint for contestant in found):
                found.append(self._built("tunery", hint))
        for side in ABLATIONS if self.for_tensor_cores else ():
            for hint in self._to_ablate(side):
                if all(contestant.hint != hint for contestant in found):
                    found.append(self._built("tunery", hint))
                control = [contestant.hint for contestant in found].index(hint)
                ablation = self._built(side, ablated(hint)[side]).model_copy(update={"control": control})
                if _is_among(ablation, [found[control]]):
                    verdict = Verdict(status="skipped", message="its control compiles to the same code")
                    ablation = ablation.model_copy(update={"module": None, "verdict": verdict})
                ablations.append(ablation)
        return found + ablations

    def _to_ablate(self, side: Side) -> list[Json]:
        """The top hint; and if the card can't hold its ablation, the first of which it can.

        Without async copies a tile passes through registers, and the largest tiles have none to spare.
        """
        top = self._for_mma[0]
        first = next((hint for hint in self._for_mma if self._fits(ablated(hint)[side])), top)
        return [top] if first is top else [top, first]

    def _fits(self, hint: Json) -> bool:
        try:
            self._estimated_ms(hint)
        except InvalidHint:
            return False
        return True

    def _estimated_ms(self, hint: Json) -> float:
        return 1e3 * planning.estimate(self._analysis, self._device, hint)

    def _leaders(self, top: int) -> list[Contestant]:
        ceiling = _HOPELESS * min((c.estimated_ms for c in self._ranked if c.estimated_ms), default=math.inf)
        hopeful = (c.hint for c in self._ranked if (c.estimated_ms or 0) <= ceiling)
        found: list[Contestant] = []
        for hint in itertools.islice(hopeful, _TRIES * top):
            if not _is_among(candidate := self._built("tunery", hint), found):
                found.append(candidate)
            if sum(contestant.module is not None for contestant in found) == top:
                break
        return found

    def _built(self, side: Side, hint: Json) -> Contestant:
        known: dict[str, Any] = {"side": side, "hint": hint}
        try:
            known["estimated_ms"] = self._estimated_ms(hint)
            script = scheduled_script(planning.schedule(self._analysis, self._device, hint).mod["main"])
            module = self._store(compile_function(parse(script), self._device.target))
        except InvalidHint as reason:
            return Contestant(**known, verdict=Verdict(status="invalid", message=str(reason)))
        except Exception as error:
            return Contestant(**known, verdict=Verdict(status="build_error", message=summarize(error)))
        return Contestant(**known, module=module)


def _is_among(contestant: Contestant, others: Sequence[Contestant]) -> bool:
    return contestant.module is not None and any(contestant.module == other.module for other in others)
