"""Fits a cost model's constants to timings. It sees counts, and runs no rule."""

import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from tunery_core.cost import CostModel
from tunery_core.upkeep import Constant, Fit

Floats = NDArray[np.float64]

# As natural logarithms. How far a typical constant is from the truth, usually and at most.
_PRIOR, _FARTHEST = 1.0, 3.0
# Estimates that differ by this much are as good as level; and what a first-ranked hint may lose unnoticed.
_LEVEL, _REGRET = 0.025, 0.001
_LEAST_NOISE = 0.01
_MOST_STEPS = 60


@dataclass(frozen=True)
class Timing:
    """Those of one `workload` are ranked against each other."""

    workload: Hashable
    counts: Sequence[Any]
    seconds: float


def fit(typical: CostModel, timings: Sequence[Timing]) -> Fit:
    """Only the constants that the timings move, and none if that gains nothing."""
    values, slopes = _Problem(typical, timings).solve()
    uncertainties = np.exp(np.sqrt(np.diag(np.linalg.inv(slopes.T @ slopes))))
    constants = {
        name: Constant(typical=usual, fitted=values[name], uncertainty=uncertainty)
        for (name, usual), uncertainty in zip(typical.constants.items(), uncertainties.tolist(), strict=True)
        # One may have moved so far that it no longer matters, which makes it uncertain too.
        if abs(math.log(values[name] / usual)) > 0.001
    }
    fitted = with_constants(typical, {name: constant.fitted for name, constant in constants.items()})
    errors = error(typical, timings), error(fitted, timings)
    firsts = first_ranked(typical, timings), first_ranked(fitted, timings)
    if errors[1] >= errors[0] and firsts[1] <= firsts[0]:
        return Fit(device=typical.device.name, timings=len(timings), constants={})
    return Fit(
        device=typical.device.name,
        timings=len(timings),
        constants=constants,
        error=errors,
        first_ranked=firsts,
    )


def with_constants(model: CostModel, values: dict[str, Any]) -> CostModel:
    return replace(model, **values)


def estimates(model: CostModel, timings: Sequence[Timing]) -> Floats:
    return _estimator(timings)(model)


def _estimator(timings: Sequence[Timing]) -> Callable[[CostModel], Floats]:
    """Each kind of counts is stacked into one of arrays, so that a model takes them all at once."""
    owned = [(number, counts) for number, timing in enumerate(timings) for counts in timing.counts]
    stacks = []
    for kind in {type(counts) for _, counts in owned}:
        owners, rows = zip(
            *((number, vars(c).values()) for number, c in owned if type(c) is kind), strict=True
        )
        stacks.append((np.array(owners), kind(*map(np.array, zip(*rows, strict=True)))))
    return lambda model: np.sum(
        [np.bincount(own, model.seconds(stack), len(timings)) for own, stack in stacks], axis=0
    )


def error(model: CostModel, timings: Sequence[Timing]) -> float:
    ratios = estimates(model, timings) / [timing.seconds for timing in timings]
    return math.exp(np.abs(np.log(ratios)).mean())


def first_ranked(model: CostModel, timings: Sequence[Timing]) -> float:
    rivals: dict[Hashable, list[tuple[float, float]]] = {}
    for timing, estimate in zip(timings, estimates(model, timings).tolist(), strict=True):
        rivals.setdefault(timing.workload, []).append((estimate, timing.seconds))
    # Of equal estimates the first is taken, and not the one that turned out faster.
    return statistics.geometric_mean(
        min(seconds for _, seconds in own) / min(own, key=lambda pair: pair[0])[1] for own in rivals.values()
    )


class _Problem:
    """Least squares, by the logarithms of the ratios. An outlier counts for less."""

    def __init__(self, typical: CostModel, timings: Sequence[Timing]) -> None:
        self._typical, self._estimated = typical, _estimator(timings)
        numbers = {workload: n for n, workload in enumerate({t.workload: None for t in timings})}
        self._workloads = np.array([numbers[timing.workload] for timing in timings])
        self._measured = np.log([timing.seconds for timing in timings])
        self._lost = self._above_the_least(self._measured)
        # To tell the slow from the very slow gains a search nothing.
        self._weights, self._least_regrets = np.exp(-self._lost), self._regrets(self._measured)
        # The ranking alone has many false floors, so the timings lead the way. That also tells their noise.
        self._shifts, self._noise = np.zeros(len(typical.constants)), [0.1, 0.1, math.inf]
        for _ in range(2):
            errors = self._errors(with_constants(typical, self.solve()[0]))
            apart, common = (max(_LEAST_NOISE, math.sqrt(np.square(e).mean())) for e in errors[:2])
            # One workload's timings err alike, so each tells less than it seems to.
            self._noise[:2] = 2 * apart, common
        self._noise[2] = _REGRET

    def solve(self) -> tuple[dict[str, float], Floats]:
        """From the last solution on. Returns the constants, and the slopes of the residuals there."""

        def constants(shifts: Floats) -> dict[str, float]:
            pairs = zip(self._typical.constants.items(), shifts, strict=True)
            return {name: usual * math.exp(shift) for (name, usual), shift in pairs}

        def residuals(shifts: Floats) -> Floats:
            errors = self._errors(with_constants(self._typical, constants(shifts)))
            return np.concatenate([*map(np.divide, errors, self._noise), shifts / _PRIOR])

        found = least_squares(
            residuals,
            self._shifts,
            bounds=(-_FARTHEST, _FARTHEST),
            loss="soft_l1",
            max_nfev=_MOST_STEPS,
            ftol=1e-4,
        )
        self._shifts = found.x
        return constants(found.x), found.jac

    def _errors(self, model: CostModel) -> list[Floats]:
        """Of each timing among its workload's; of each workload's together; and of each one's ranking."""
        errors = (estimated := np.log(self._estimated(model))) - self._measured
        common = self._mean(errors, self._weights)
        apart = self._weights * (errors - common[self._workloads])
        return [apart, common, self._regrets(estimated) - self._least_regrets]

    def _regrets(self, estimated: Floats) -> Floats:
        """For each workload, what a search would lose by taking any hint that is level with the first."""
        return self._mean(self._lost, np.exp(-self._above_the_least(estimated) / _LEVEL))

    def _mean(self, values: Floats, weights: Floats) -> Floats:
        return np.bincount(self._workloads, weights * values) / np.bincount(self._workloads, weights)

    def _above_the_least(self, values: Floats) -> Floats:
        least = np.full(len(values), np.inf)
        np.minimum.at(least, self._workloads, values)
        return values - least[self._workloads]
