"""All that the worker's child works out once per subject."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cachetools
from tvm.s_tir import Schedule

from tunery_backends.registry import BACKENDS
from tunery_core.cost import counts_of
from tunery_core.devices import local_cpu
from tunery_core.errors import BadInput
from tunery_core.gpus import arch_of
from tunery_core.ir import same
from tunery_core.nodes import PrimFunc
from tunery_core.packing import packs_of
from tunery_core.plans import Candidate, Plan
from tunery_core.script.parse import parse, scheduled_script
from tunery_core.tensors import Array
from tunery_core.wire import Footprint, Json
from tunery_rules import planning
from tunery_rules.analysis.function import analyze
from tunery_rules.hints import FACTS, InvalidHint
from tunery_worker import calls
from tunery_worker.verify.emulator import EmulatorRunner
from tunery_worker.verify.sampled import EmulatedVerifier
from tunery_worker.verify.verifier import Verifier

_KEPT = 64


class Workbench:
    def __init__(self, subject: calls.Subject, given: Mapping[int, Array] | None = None) -> None:
        self.subject = subject
        self._given = given or {}
        self.analysis = analyze(parse(subject.script), subject.sizes)
        self._device = subject.device
        self.compiler = BACKENDS[subject.device.kind].compiler
        self._schedules = cachetools.LRUCache[str, tuple[Schedule, calls.Scheduled]](_KEPT)
        self._printed = cachetools.LRUCache[str, PrimFunc](_KEPT)
        self._modules = cachetools.LRUCache[str, Any](_KEPT)

    @functools.cached_property
    def plan(self) -> Plan:
        return planning.plan(self.analysis, self._device, pack=self.subject.pack)

    @functools.cached_property
    def verifier(self) -> Verifier:
        given = self._given if self.subject.given_inputs else {}
        if self._device.emulated:
            return EmulatedVerifier(
                self.analysis, local_cpu(), EmulatorRunner(arch_of(self._device.target)), given
            )
        return Verifier(self.analysis, self._device, given=given)

    def estimated(self, hint: Json) -> Candidate:
        seconds = self._estimate(hint)
        return Candidate(hint=hint, estimated_ms=seconds and 1e3 * seconds)

    def schedule(self, hint: Json) -> tuple[Schedule, calls.Scheduled]:
        if (key := json.dumps(hint)) not in self._schedules:
            try:
                sch = planning.schedule(self.analysis, self._device, hint)
            except BadInput as error:
                # The server can't judge the values for a rule that it lacks.
                raise InvalidHint(error.cause) from None
            if packs_of(func := sch.mod["main"]) and not self.subject.pack:
                raise InvalidHint("it packs an operand, and the job did not ask for `pack`")
            kernel = calls.Kernel(script=scheduled_script(func), pass_config=self.compiler.PASS_CONFIG)
            self._printed[kernel.script] = func.with_attr("global_symbol", "main")
            facts, counts = json.loads(func.attrs.get(FACTS, "null")), counts_of(self._estimate(hint) or 0)
            self._schedules[key] = sch, calls.Scheduled(kernel=kernel, facts=facts, counts=counts)
        return self._schedules[key]

    def module(self, kernel: calls.Kernel) -> Any:
        if (key := kernel.model_dump_json()) not in self._modules:
            self._modules[key] = self._lowered(kernel)()
        return self._modules[key]

    def footprint(self, kernel: calls.Kernel) -> Footprint:
        return self.compiler.footprint(self.module(kernel), self.analysis.func, self.analysis.sizes)

    def compile_ahead(self, hints: Sequence[Json]) -> None:
        """In parallel. Whatever fails is for its trial to report."""
        waiting = {}
        for hint in hints:
            with contextlib.suppress(Exception):
                kernel = self.schedule(hint)[1].kernel
                assert kernel is not None
                if (key := (kernel := kernel.as_draft(self._device)).model_dump_json()) not in self._modules:
                    waiting[key] = self._lowered(kernel)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            made = {key: pool.submit(rest) for key, rest in waiting.items()}
        self._modules.update({key: module.result() for key, module in made.items() if not module.exception()})

    def _estimate(self, hint: Json) -> float | None:
        # Whatever is wrong with the hint is for its trial to report.
        with contextlib.suppress(Exception):
            seconds = planning.estimate(self.analysis, self._device, hint)
            return seconds if math.isfinite(seconds) else None
        return None

    def _lowered(self, kernel: calls.Kernel) -> Callable[[], Any]:
        """From the text, since the text is what a result keeps; but a draft need not be.

        A text that parses to the very function of its draft has been compiled already.
        """
        printed = self._printed.get(kernel.script)
        func = printed if kernel.draft and printed is not None else parse(kernel.script)
        drafted = self._modules.get(kernel.model_copy(update={"draft": True}).model_dump_json())
        if drafted is not None and printed is not None and same(func, printed):
            return lambda: drafted
        return self.compiler.lowered(func, self._device.target, kernel.pass_config, self._device.emulated)
