"""A program's distinct kernels, and the sizes at which each is tuned."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunery_core.errors import BadInput
from tunery_core.ir import LAYOUT_FREE
from tunery_core.script.read import read
from tunery_core.script.source import prepare
from tunery_models.kernels import Kernel
from tunery_models.pytorch.loops.sizes import value_at
from tunery_models.pytorch.program import Program, Step

Point = Mapping[Any, int]

# Dynamic sizes are tuned at some of these, whatever the first call had, so that people share their results.
_LADDER = (2, 16, 128, 1024, 8192, 65536)
_POINTS = 3
# The part of the budget for any but the first, whose winners they start from.
_ELSEWHERE = 1 / 4
# A point is passed over if a kernel would take both this long there, and so many times its first call.
_LONG_SECONDS, _LONGER = 0.03, 4
_ATTRIBUTES = 'T.func_attr({"tirx.noalias": True'


def workloads_of(programs: Sequence[Program], steady: Sequence[Collection[int]]) -> list[Kernel]:
    """`steady` has each program's memories that can be packed ahead. A kernel goes by its step's name."""
    steps: dict[str, list[tuple[Step, list[int]]]] = {}
    for program, own in zip(programs, steady, strict=True):
        for step in program.steps:
            packable = [at for at in step.factors if step.tensors[at][0] in own and not step.sizes]
            steps.setdefault(step.script, []).append((step, packable))
    traced = {symbol: own[0] for program in programs for symbol, own in program.ranges.items()}
    points = points_of(programs)
    kernels = []
    for number, (script, calls) in enumerate(steps.items()):
        first = calls[0][0]
        output = "x".join(str(n) if isinstance(n, int) else f"({n})" for n in first.tensors[-1][1])
        free = [at for at in calls[0][1] if all(at in own for _, own in calls)]
        marked = script.replace(_ATTRIBUTES, f'{_ATTRIBUTES}, "{LAYOUT_FREE}": {free}') if free else None
        kernel = Kernel((f"fused_{first.name}{number}",), len(calls), output, script, packable=marked)
        own_steps = [step for step, _ in calls]
        sized = [
            _at(kernel, own_steps, point, at) for at, point in enumerate(points if first.sizes else [traced])
        ]
        kernels += [k for k in sized if not k.problem] or [
            _at(kernel, own_steps, traced, 0) if first.sizes else sized[0]
        ]
    return kernels


def points_of(programs: Sequence[Program]) -> list[Point]:
    """The sizes of their symbols that kernels are tuned at."""
    ranges = {symbol: own for program in programs for symbol, own in program.ranges.items()}
    return list(_points(ranges, [step for program in programs for step in program.steps]))[:_POINTS]


def _at(kernel: Kernel, steps: Sequence[Step], point: Point, number: int) -> Kernel:
    step = max(steps, key=lambda step: _seconds(step, point))
    shape = {name: value_at(size, point) for name, size in step.sizes.items()}
    try:
        read(prepare(kernel.script), shape)
    except BadInput as error:
        return replace(kernel, problem=error.cause)
    return replace(
        kernel, shape=shape, point=number, work=_seconds(step, point), effort=_ELSEWHERE if number else 1
    )


def _seconds(step: Step, point: Point) -> float:
    """A rough guess, for one core."""
    return 1e-6 + value_at(step.iterations, point) / 4e10 + value_at(step.bytes, point) / 2e10


def _points(ranges: Mapping[Any, tuple[int, float, float]], steps: Sequence[Step]) -> Iterator[Point]:
    """The rungs nearest to the traced sizes come first. Sizes mostly grow, so larger ones come next."""
    traced = {symbol: own[0] for symbol, own in ranges.items()}
    limit = max([_LONG_SECONDS, *(_LONGER * _seconds(step, traced) for step in steps)])
    seen = []
    for shift in (0, 1, 2, -1, -2):
        point = {symbol: _rung(*own, shift) for symbol, own in ranges.items()}
        if any(_seconds(step, point) > limit for step in steps):
            if shift:
                continue
            point = traced
        if point not in seen:
            seen.append(point)
            yield point


def _rung(size: int, least: float, most: float, shift: int) -> int:
    if size < 1:
        return size
    nearest = min(range(len(_LADDER)), key=lambda at: abs(math.log(_LADDER[at] / size)))
    return int(min(max(_LADDER[min(max(nearest + shift, 0), len(_LADDER) - 1)], least), most))
