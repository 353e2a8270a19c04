"""Whether a model's outputs are its peer's, but for rounding.

Most are within a few roundings of their dtype. But a model can magnify a rounding without limit: by its
depth, at a tie, or where it quantises. So the peer is then run again with noise in every operator's result,
and the outputs may be as far off as that moves them.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from tunery_core.ir import is_float
from tunery_core.tensors import Array
from tunery_models.checking.rounding import seeded_noise, typical
from tunery_models.source import Noise

# By a dtype's bytes, the error that needs no explanation, in units of its epsilon.
_EPSILONS = {1: 0, 2: 2, 4: 2**8, 8: 2**12}
# Runs with noise come in mirrored pairs, so that one of each breaks a tie the other way.
_PAIRS = 4
_MARGIN = 2
_PIECE = 2**14


class Peer(Protocol):
    """A `Source` is one."""

    @property
    def peer(self) -> str: ...

    def run(self, arguments: Sequence[Any], noise: Noise | None = None) -> list[Array]: ...


class Expectation:
    """What the source gives for one set of arguments."""

    def __init__(self, source: Peer, arguments: Sequence[Any]) -> None:
        self.arguments, self._source = arguments, source
        self._noisy_runs: list[list[Array] | None] = []
        with np.errstate(all="ignore"):
            self.outputs = source.run(arguments)

    def difference(self, outputs: Sequence[Array]) -> str | None:
        """None if they agree."""
        if len(outputs) != len(self.outputs):
            return f"there are {len(outputs)} outputs, where {self._source.peer} has {len(self.outputs)}"
        with np.errstate(all="ignore"):
            return next(filter(None, (self.of_output(*pair) for pair in enumerate(outputs))), None)

    @property
    def has_needed_noise(self) -> bool:
        return bool(self._noisy_runs)

    def drowns_in_noise(self, outputs: Sequence[Array]) -> bool:
        """Whether `outputs` agree only because rounding alone could make them anything."""
        with np.errstate(all="ignore"):
            return bool(outputs) and all(
                (_distance(got, want) > _allowance(want)).any()
                and is_float(want.dtype.name)
                and _norm(self._spreads(number, len(self._noisy_runs) // 2).min(0))
                > _norm(want.astype(np.float64))
                > 0
                for number, (got, want) in enumerate(zip(outputs, self.outputs, strict=True))
            )

    @np.errstate(all="ignore")
    def of_output(self, number: int, got: Array) -> str | None:
        want, peer = self.outputs[number], self._source.peer
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"it is {got.dtype}{list(got.shape)}, where {peer} gives {want.dtype}{list(want.shape)}"
        if _is_near(got, want):
            return None
        error, allowance = _distance(got, want), _allowance(want)
        # More runs only widen what is allowed, so the first that explain every element are enough.
        for pairs in range(1, _PAIRS + 1):
            spreads = self._spreads(number, pairs)
            excess = np.where(error > allowance + _MARGIN * spreads.max(0), error, 0)
            if not excess.any() and _is_small(error, allowance, spreads):
                return None
        if _is_small(error, allowance, spreads) and _strays_like_noise(error, allowance, spreads):
            return None
        place = np.unravel_index(np.argmax(excess if excess.any() else error), error.shape)
        where = f" at {list(map(int, place))}" * bool(place)
        return f"it is {got[place]!s}{where}, where {peer} gives {want[place]!s}"

    def _spreads(self, number: int, pairs: int) -> Array:
        """For each pair of runs with noise, how far it moves each element of an output."""
        for seed in range(len(self._noisy_runs) // 2, pairs):
            self._noisy_runs += [self._with_noise(seed, sign) for sign in (1, -1)]
        want = self.outputs[number]
        moves = [
            _distance(run[number], want) if run and run[number].shape == want.shape else np.zeros(want.shape)
            for run in self._noisy_runs[: 2 * pairs]
        ]
        return np.maximum(moves[0::2], moves[1::2])

    def _with_noise(self, seed: int, sign: int) -> list[Array] | None:
        try:
            return self._source.run(self.arguments, seeded_noise(seed, sign))
        except Exception:
            # The noise has pushed an index out of range, say. Such a run excuses nothing.
            return None


def _is_small(error: Array, allowance: Array, spreads: Array) -> bool:
    """Taken as a whole. A slight fault in every element shows here."""
    return _norm(np.maximum(error - allowance, 0)) <= _norm(spreads.max(0))


def _strays_like_noise(error: Array, allowance: Array, spreads: Array) -> bool:
    """A few runs can't show all that noise does, so it is held to what each pair does beyond the others."""

    def strays(moves: Array, others: Array) -> Array:
        return moves > allowance + _MARGIN * others.max(0)

    most = max(strays(spreads[pair], np.delete(spreads, pair, 0)).sum() for pair in range(len(spreads)))
    stray, largest = strays(error, spreads), spreads[np.isfinite(spreads)].max(initial=0)
    return bool(stray.sum() <= most and not (stray & (error > allowance + _MARGIN * largest)).any())


def _is_near(got: Array, want: Array) -> bool:
    """Piece by piece, so that a large output needs no large temporaries."""
    got, want = got.ravel(), want.ravel()
    usual = typical(want) if is_float(want.dtype.name) else 0
    pieces = (slice(start, start + _PIECE) for start in range(0, want.size, _PIECE))
    pairs = ((got[piece], want[piece]) for piece in pieces)
    return all(np.array_equal(a, b) or (_distance(a, b) <= _allowance(b, usual)).all() for a, b in pairs)


def _allowance(want: Array, usual: float | None = None) -> Array:
    if not is_float(want.dtype.name):
        return np.zeros(want.shape)
    limits, wide = ml_dtypes.finfo(want.dtype), want.astype(np.float64)
    sizes = np.where(np.isfinite(wide), np.abs(wide), 0)
    least_step = float(limits.smallest_subnormal) / float(limits.eps)
    return (
        _EPSILONS[want.itemsize]
        * float(limits.eps)
        * (sizes + max(typical(wide) if usual is None else usual, least_step))
    )


def _distance(got: Array, want: Array) -> Array:
    """Infinite where only one is a number."""
    a, b = got.astype(np.float64), want.astype(np.float64)
    # A float64 can't tell large integers apart.
    apart = np.abs(a - b) if is_float(want.dtype.name) else np.maximum(np.abs(a - b), 1)
    return np.where((got == want) | (np.isnan(a) & np.isnan(b)), 0, np.where(np.isnan(apart), np.inf, apart))


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values[np.isfinite(values)]))
