"""The checks for an emulated GPU. A grid that is too large to run whole is judged by a sample."""

import contextlib
import functools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cachetools
import numpy as np

from tunery_backends.registry import HOST
from tunery_core import boxes, limits
from tunery_core.cuda.program import CudaModule, Program
from tunery_core.devices import Device
from tunery_core.evaluate import bytes_of
from tunery_core.ir import buffers
from tunery_core.script.read import iterations
from tunery_core.shapes import Sizes
from tunery_core.tensors import Array
from tunery_emulator import CannotSample, OutOfMemory, Sample
from tunery_rules.analysis.function import Analysis, analyze
from tunery_rules.analysis.sections import sections_of
from tunery_rules.analysis.updates.update import updates_of
from tunery_worker.calls import Case
from tunery_worker.verify.compare import compare
from tunery_worker.verify.covering import covering, ends_and_others
from tunery_worker.verify.emulator import EmulatorRunner
from tunery_worker.verify.expected import CompiledReference, Slice
from tunery_worker.verify.gaps import check_output, check_workspace
from tunery_worker.verify.slicing import Slicer
from tunery_worker.verify.verifier import Verifier, compiled_reference

# Whether inputs can judge an output is seen from a box of this side at each of its ends, and in the middle.
_PROBE = 4
# The reference is scheduled for boxes of this side.
_TILE = 128
# Of the reference, which runs some 10^9 a second: enough for a sample, and the most that its least may take.
_AMPLE_ITERATIONS = 2**31
_REFERENCE_ITERATIONS = 2**34
# A call of the reference costs about as much as so many.
_CALL_ITERATIONS = 2**22
_SAMPLES_KEPT = 2

# A kernel's source, and its launches at one shape.
_Code = tuple[str, Program]


@dataclass(frozen=True, eq=False)
class _Compared:
    """What a sample shows: for each slice of the reference, the elements of its box that count."""

    sample: Sample
    parts: list[tuple[Slice, Array]]
    coverage: float


class EmulatedVerifier(Verifier):
    """The reference runs on `cpu`. `check` raises CannotSample for a kernel that it can't judge."""

    def __init__(
        self,
        analysis: Analysis,
        cpu: Device,
        emulator: EmulatorRunner,
        given: Mapping[int, Array] | None = None,
    ) -> None:
        super().__init__(analysis, cpu, emulator, math.inf, given, emulator.arch)
        self._analysis, self._device, self._emulator = analysis, cpu, emulator
        self._inputs: dict[Case, tuple[list[Any], float]] = {}
        self._samples = cachetools.LRUCache[_Code, _Compared](_SAMPLES_KEPT)
        # The emulator is deterministic, so the final need not repeat what a trial has run.
        self._passed: dict[tuple[_Code, Case], float] = {}
        self._refused: dict[_Code, CannotSample] = {}

    def prepare(self, case: Case) -> float:
        if not self.is_sampled(case.sizes):
            return super().prepare(case)
        # The check will say so.
        with contextlib.suppress(MemoryError):
            return self._arguments(case)[1]
        return 0

    def check(self, module: CudaModule, case: Case) -> float:
        if not self.is_sampled(case.sizes):
            return super().check(module, case)
        try:
            return self._check_once(module, case)
        except MemoryError:
            raise OutOfMemory from None

    def _check_once(self, module: CudaModule, case: Case) -> float:
        arguments, _ = self._arguments(case)
        code = module.source, module.program(arguments)
        if code in self._refused:
            raise self._refused[code]
        if (code, case) not in self._passed:
            try:
                with self._naming(case):
                    self._passed[code, case] = self._check_sample(code, case.sizes, arguments)
            except CannotSample as refusal:
                self._refused[code] = CannotSample(" ".join(str(refusal).split()))
                raise self._refused[code] from None
        return self._passed[code, case]

    def is_sampled(self, sizes: Sizes) -> bool:
        func, values = self._analysis.func, dict(zip(self._analysis.sizes, sizes, strict=True))
        held = sum(bytes_of(buffer, values) for buffer in buffers(func))
        if self._orders_stores:
            most = limits.EMULATED_SCATTER_BYTES, limits.EMULATED_SCATTER_ITERATIONS
        else:
            most = limits.EMULATED_BYTES, limits.EMULATED_ITERATIONS
        return held > most[0] or iterations(func, values) > most[1]

    @functools.cached_property
    def _orders_stores(self) -> bool:
        found = map(updates_of, sections_of(self._analysis) if self._analysis.no_normal_form else [])
        return any(update.ordered for own in found if not isinstance(own, str) for update in own)

    @functools.cached_property
    def _slicer(self) -> Slicer:
        return Slicer(self._analysis.func, limits.REFERENCE_BYTES)

    @functools.cached_property
    def _sliced(self) -> CompiledReference:
        shape = self._recipes[self._sizes].parameters[self._slicer.outputs[0]].shape or ()
        tile = self._slicer.typical(self._sizes, _cube(shape, _TILE, 0))
        runner, analysis = HOST.running.runner(), analyze(self._slicer.func, tile)
        scope, arch = runner.register_scope, self._emulator.arch
        return CompiledReference(
            *compiled_reference(self._analysis, analysis, self._device, scope, {}, arch), runner
        )

    def _arguments(self, case: Case) -> tuple[list[Any], float]:
        """With the time that they took. Only the latest are kept, since they may take gigabytes."""
        if case not in self._inputs:
            self._inputs.clear()
            start, recipe = time.perf_counter(), self._recipes[case.sizes]
            arguments: list[Any] = self._inputs_of(case)
            for position, param in enumerate(recipe.parameters):
                if param.shape is not None and not param.written:
                    arguments[position] = self._sliced.in_place(arguments[position], param.dtype)
            self._inputs[case] = arguments, time.perf_counter() - start
        return self._inputs[case]

    def _decided(self, case: Case) -> float:
        if not self.is_sampled(case.sizes):
            return super()._decided(case)
        with contextlib.suppress(MemoryError):
            return self._probed(case)
        return 1

    def _probed(self, case: Case) -> float:
        recipe, shares = self._recipes[case.sizes], []
        for position, param in enumerate(recipe.parameters):
            if param.shape is not None and param.written:
                probes = dict.fromkeys(_cube(param.shape, _PROBE, place) for place in (0, 0.5, 1))
                pieces = [s for box in probes for s in self._slicer.slices(case.sizes, position, box)]
                # No kernel can then be checked, and each will say so.
                if sum(piece.iterations for piece in pieces) > _REFERENCE_ITERATIONS:
                    return 1
                found = [self._sliced.of_slice(recipe, self._arguments(case)[0], piece) for piece in pieces]
                shares.append(np.mean([expected.decided for expected in found]))
        return float(min(shares))

    def _check_sample(self, code: _Code, sizes: Sizes, arguments: list[Any]) -> float:
        recipe, earlier = self._recipes[sizes], self._samples.get(code)
        outputs = [position for position, param in enumerate(recipe.parameters) if param.written]
        after, sample = self._emulator.run_sample(
            *code, arguments, outputs, earlier.sample if earlier else None
        )
        if earlier is None or not sample.is_like(earlier.sample):
            earlier = self._compared(
                sample, code[1], sizes, {position: after[position] for position in outputs}
            )
        self._samples[code] = earlier
        for piece, counted in earlier.parts:
            expected, part = self._sliced.of_slice(recipe, arguments, piece), boxes.index(piece.box)
            got = np.where(counted, after[piece.output][part], expected.values)
            origin = [start for start, _ in piece.box]
            compare(f"p{piece.output}", got, expected, arguments[piece.output][part], origin)
        return earlier.coverage

    def _compared(
        self, sample: Sample, program: Program, sizes: Sizes, outputs: dict[int, Array]
    ) -> _Compared:
        """Raises WrongResult where no block writes what the function plainly does."""
        params, values = list(self._analysis.func.params), dict(zip(self._analysis.sizes, sizes, strict=True))
        stores, parts = self._slicer.dependences.stores(values), list[tuple[Slice, Array]]()
        for number in range(len(program.workspaces)):
            check_workspace(sample, len(params) + number, number, stores, set(params))
        for position, array in outputs.items():
            unwritten = check_output(sample, position, array, stores, params[position])
            parts += self._parts(sizes, position, sample.computed(position, array), len(outputs))
            parts += self._parts(sizes, position, unwritten, len(outputs), may_shrink=True)
        if (needed := sum(piece.iterations for piece, _ in parts)) > _REFERENCE_ITERATIONS:
            raise CannotSample(f"the reference for the least sample runs {needed:.1e} iterations")
        count = sum(int(np.count_nonzero(counted)) for _, counted in parts)
        return _Compared(sample, parts, count / sum(array.size for array in outputs.values()))

    def _parts(
        self, sizes: Sizes, position: int, counted: Array, outputs: int, may_shrink: bool = False
    ) -> Iterator[tuple[Slice, Array]]:
        """The ends of what is `counted`, and then as much more as this output's share of the time allows."""
        ends, others = ends_and_others(list(covering(counted)), counted.shape)
        left = _AMPLE_ITERATIONS // outputs
        for box in (*ends, *others):
            if left <= 0 and box not in ends:
                break
            for piece in self._slicer.slices(
                sizes, position, self._shrunk(sizes, position, box, counted) if may_shrink else box
            ):
                yield piece, counted[boxes.index(piece.box)].copy()
                left -= piece.iterations + _CALL_ITERATIONS

    def _shrunk(self, sizes: Sizes, position: int, box: boxes.Box, counted: Array) -> boxes.Box:
        """To the fuller half, for as long as its reference is slow."""
        while (
            boxes.volume(box) > 1
            and sum(p.iterations for p in self._slicer.slices(sizes, position, box)) > _AMPLE_ITERATIONS // 8
        ):
            halves = boxes.halves(box, int(np.argmax(boxes.extents(box))))
            box = max(halves, key=lambda half: np.count_nonzero(counted[boxes.index(half)]))
        return box


def _cube(shape: tuple[int, ...], side: int, place: float) -> boxes.Box:
    """`place` is from 0 for the first corner to 1 for the last."""
    sides = [min(extent, side) for extent in shape]
    starts = [int(place * (extent - side)) for extent, side in zip(shape, sides, strict=True)]
    return tuple((start, start + side) for start, side in zip(starts, sides, strict=True))
