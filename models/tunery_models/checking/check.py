"""A model's two checks: of its rewritten graph, before any tuning, and of the tuned module."""

import bisect
import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvm.relax import analysis

from tunery_core.errors import BadInput, TuningFailed
from tunery_models.checking.comparison import Expectation
from tunery_models.checking.index_inputs import index_limits
from tunery_models.checking.inputs import Sizes
from tunery_models.checking.seeded import expectations
from tunery_models.gpu_kernels import without_gpu_kernels
from tunery_models.graph import Module
from tunery_models.lowering import fused, grouped, last_line, lower
from tunery_models.relax_source import RelaxSource
from tunery_models.running import Executable, as_tuned, on_this_cpu
from tunery_models.source import Source

Build = Callable[[Module], Executable | None]

# The most tuned shapes that a model is checked at. Each kernel has been checked at all of its own.
_POINTS = 4


def lower_source(source: Source) -> tuple[Module, Module]:
    """The `grouped` module, and the `fused` one. An error names the operator."""
    module = source.module
    try:
        return (groups := grouped(module)), fused(groups)
    except BadInput as error:
        operator, _ = _first_fault(source, lambda part: _failure(lambda: lower(part.module)), "")
        raise BadInput(f"{error.cause}; the first operator that it fails on is {operator}") from error


class Check:
    """Of one function. Making it checks `lowered` on this CPU, at `sizes` and at some tuned `points`."""

    def __init__(
        self,
        source: Source,
        lowered: Module,
        given: Mapping[int, Any],
        sizes: Sizes,
        points: Sequence[Sizes] = (),
    ) -> None:
        start = time.monotonic()
        self._source, self._lowered = source, lowered
        # Of the tuned module, which can't run here if it is for another machine.
        self.has_run_tuned = False
        self.fault: str | None = None
        self.expected = expectations(source, given, sizes, index_limits(lowered, source.entry, sizes))
        self.expected += self._at_other_sizes(given, sizes, points) if len(points) > 1 else []
        fault = _fault(source, self.expected, lambda: self.unscheduled, _rewritten) or self._in_segments()
        if fault:
            raise BadInput(f"the model fails its check, first at the operator {fault}")
        self.seconds = time.monotonic() - start

    def _at_other_sizes(
        self, given: Mapping[int, Any], done: Sizes, points: Sequence[Sizes]
    ) -> list[Expectation]:
        """Spread from the least point to the greatest, and at a size in between that was not tuned."""
        source = self._source
        params = source.module[source.entry].params
        kept = {n: x for n, x in given.items() if not analysis.tir_vars_in_type(params[n].ty)}

        def at(sizes: Sizes) -> list[Expectation]:
            return expectations(source, kept, sizes, index_limits(self._lowered, source.entry, sizes))

        points = sorted(points, key=lambda point: math.prod(point.values()))
        places = sorted({n * (len(points) - 1) // (_POINTS - 1) for n in range(_POINTS)})
        found = [each for place in places if points[place] != done for each in at(points[place])]
        between = {name: min(size + 1, points[-1][name]) for name, size in points[0].items()}
        # The source itself may take only some sizes, such as even ones.
        with contextlib.suppress(BadInput):
            found += at(between) if between not in (done, *points) else []
        return found

    @functools.cached_property
    def unscheduled(self) -> Executable:
        return on_this_cpu(self._lowered)

    def tuned(self, tuned: Module, schedule: Callable[[Module], Module]) -> None:
        """`schedule` made it of the lowered module, and can do the same for a part of that."""
        start, lowered = time.monotonic(), without_gpu_kernels(self._lowered)

        def whole() -> Executable | None:
            executable = as_tuned(tuned if lowered is self._lowered else schedule(lowered))
            self.has_run_tuned = executable is not None
            return executable

        self.fault = _fault(
            RelaxSource(lowered, self._source.entry),
            self.expected,
            whole,
            lambda part: as_tuned(schedule(part)),
        )
        if self.fault:
            raise TuningFailed(f"the tuned model fails its check, first at {self.fault}")
        self.seconds += time.monotonic() - start

    def _in_segments(self) -> str | None:
        """A value that rounds the other way sets off more in each layer, and a fault could hide there."""
        noisy = next((each for each in self.expected if each.has_needed_noise), None)
        if noisy is None or (cut := self._source.in_segments(noisy.arguments)) is None:
            return None
        return _fault(cut[0], [Expectation(*cut)], lambda: _rewritten(cut[0].module), _rewritten)


def _rewritten(mod: Module) -> Executable:
    return on_this_cpu(lower(mod))


def _fault(
    steps: Source, expected: Sequence[Expectation], whole: Callable[[], Executable | None], build: Build
) -> str | None:
    """The first operator of `steps` that differs, and how. It is found by building more or fewer of them."""
    if (found := _difference(whole, steps.entry, expected)) is None:
        return None

    def of_part(part: Source) -> str | None:
        try:
            own = [Expectation(part, each.arguments) for each in expected]
        except Exception:
            return None
        return _difference(lambda: build(part.module), part.entry, own, whole=False)

    return ": ".join(_first_fault(steps, of_part, found))


def _difference(
    build: Callable[[], Executable | None], entry: str, expected: Sequence[Expectation], whole: bool = True
) -> str | None:
    try:
        if (executable := build()) is None:
            return None
        runs = [executable.run(entry, expectation.arguments) for expectation in expected]
    except Exception as error:
        return f"TVM can't build or run it: {last_line(error)}"
    pairs = list(zip(expected, runs, strict=True))
    found = next(filter(None, (expectation.difference(outputs) for expectation, outputs in pairs)), None)
    if whole and not found and all(expectation.drowns_in_noise(outputs) for expectation, outputs in pairs):
        raise BadInput(
            "the model can't be checked: on these inputs, rounding alone changes its outputs by more than "
            "their size; give others (`inputs=`, or --inputs), or use a wider dtype"
        )
    return found


def _failure(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except BadInput as error:
        return error.cause
    return None


def _first_fault(source: Source, fault: Callable[[Source], str | None], of_whole: str) -> tuple[str, str]:
    """By bisection. A rewrite of several operators shows at the last of them."""
    operators = source.operators
    causes: dict[int, str | None] = {len(operators): of_whole}

    def is_faulty(count: int) -> bool:
        causes[count] = fault(source.until(count))
        return causes[count] is not None

    count = 1 + bisect.bisect_left(range(1, len(operators)), True, key=is_faulty)
    return (operators[count - 1], causes[count] or of_whole) if operators else ("that returns", of_whole)
