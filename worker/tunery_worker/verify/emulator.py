"""Runs GPU kernels in the emulator. It times nothing."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tunery_core.cuda.program import CudaModule, Program
from tunery_core.errors import Error, WrongResult
from tunery_core.tensors import Array
from tunery_emulator import KernelFault, Sample, emulate, emulate_sample
from tunery_emulator.sampling import Budget


class EmulatorRunner:
    register_scope = "local"
    in_place = False

    def __init__(self, arch: int, budget: Budget | None = None) -> None:
        self.arch, self._budget = arch, budget or Budget()

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.zeros(shape, dtype)

    def run(self, module: CudaModule, arguments: Sequence[Any]) -> list[Any]:
        copies = [value.copy() if isinstance(value, np.ndarray) else value for value in arguments]
        with _faults_as_wrong_results():
            emulate(module.source, module.program(copies), copies, self.arch)
        return copies

    def run_sample(
        self,
        source: str,
        program: Program,
        arguments: Sequence[Any],
        outputs: Collection[int],
        like: Sample | None,
    ) -> tuple[list[Any], Sample]:
        """The arguments as some blocks left them, and which blocks those were. Only outputs are copied."""
        given = list(arguments)
        for position, value in enumerate(arguments):
            if isinstance(value, np.ndarray):
                given[position] = value.copy() if position in outputs else value.view()
                given[position].flags.writeable = position in outputs
        with _faults_as_wrong_results():
            return given, emulate_sample(source, program, given, self.arch, like=like, budget=self._budget)

    def timer(self, module: CudaModule) -> Callable[[int], float]:
        raise Error("the emulator's speed says nothing about a GPU's")


@contextlib.contextmanager
def _faults_as_wrong_results() -> Iterator[None]:
    try:
        yield
    except KernelFault as fault:
        raise WrongResult(f"the emulator found a fault: {' '.join(str(fault).split())}") from None
