"""Constant masks as arithmetic on indices, from which a kernel can tell which tiles to skip."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from tunery_core.nodes import Expr
from tunery_core.tensors import Array


@dataclass(frozen=True)
class Band:
    """Matrices that hold `inside` where `first <= column - row < stop`. None is no limit."""

    inside: Any
    outside: Any
    first: int | None = None
    stop: int | None = None

    def tensor(self, shape: list[Expr], dtype: str) -> Any:
        def element(*place: Expr) -> Expr:
            tests = [] if self.first is None else [place[-2] + self.first <= place[-1]]
            tests += [] if self.stop is None else [place[-1] < place[-2] + self.stop]
            inside, outside = (_number(value, dtype) for value in (self.inside, self.outside))
            return tirx.Select(tirx.all(*tests), inside, outside) if tests else inside

        return te.compute(shape, element, name="band")


def band_of(constant: Expr) -> Band | None:
    return band_in(constant.value.numpy())


def band_in(array: Array) -> Band | None:
    """A causal mask or a sliding window is one, and so is one number throughout."""
    if not array.size or array.itemsize not in (1, 2, 4, 8):
        return None
    # As bits, which tell the two zeros apart.
    bits = array.view(f"u{array.itemsize}")
    if (bits == bits.flat[0]).all():
        return Band(array.flat[0].item(), array.flat[0].item())
    if array.ndim < 2 or min(array.shape[-2:]) < 2:
        return None
    matrix = bits[(0,) * (array.ndim - 2)]
    if not ((matrix[1:, 1:] == matrix[:-1, :-1]).all() and (bits == matrix).all()):
        return None
    diagonals = np.concatenate([matrix[:0:-1, 0], matrix[0]])
    steps = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    values, limits = diagonals.view(array.dtype), (steps - (len(matrix) - 1)).tolist()
    if len(steps) == 1:
        return Band(values[0].item(), values[-1].item(), None, *limits)
    if len(steps) == 2 and diagonals[0] == diagonals[-1]:
        return Band(values[steps[0]].item(), values[0].item(), *limits)
    return None


def _number(value: Any, dtype: str) -> Expr:
    return tirx.FloatImm(dtype, value) if isinstance(value, float) else tirx.const(value, dtype)
