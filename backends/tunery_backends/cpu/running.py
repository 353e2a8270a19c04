"""Runs a result's function behind its guard, on this machine's CPU."""

import os
from collections.abc import Sequence

from tunery_backends.cpu.compiler import library_of
from tunery_backends.cpu.runner import CpuRunner
from tunery_backends.guard.entry import Guard
from tunery_backends.interface import Executor, Runner
from tunery_backends.verified import Verified
from tunery_core.devices import physical_cores, runs_here
from tunery_core.errors import Error
from tunery_core.ir import substitute
from tunery_core.nodes import PrimFunc
from tunery_core.packing import packs_of, without_packers
from tunery_core.wire import Result

FATAL: tuple[type[Exception], ...] = ()


def runner() -> Runner:
    return CpuRunner()


def load(result: Result, verified: Verified) -> Executor:
    return OnCpu(result, verified.scheduled, verified.guard)


def load_packed(result: Result, func: PrimFunc, guard: Guard, packers: Sequence[Guard]) -> list[Executor]:
    packs = packs_of(func)
    functions = [without_packers(func, packs), *(pack.function for pack in packs)]
    # The caller's packed arrays are a little longer.
    longer = {pack.packed: guard.params[pack.position] for pack in packs}
    pairs = zip(functions, [guard, *packers], strict=True)
    return [OnCpu(result, substitute(function, longer), own) for function, own in pairs]


class OnCpu:
    def __init__(self, result: Result, func: PrimFunc, guard: Guard) -> None:
        if not runs_here(result.target):
            raise Error(f"result {result.id} is for {result.device}, whose instructions this machine lacks")
        # Left alone, TVM takes half of the logical cores, which is not what a device counts.
        if not {"TVM_NUM_THREADS", "OMP_NUM_THREADS"} & os.environ.keys():
            os.environ["TVM_NUM_THREADS"] = str(physical_cores())
        self._kernel = library_of(func, result.target, result.pass_config, "main")["main"]
        self.run = guard.around(self._kernel)
