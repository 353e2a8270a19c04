"""Runs a compiled reference, whole or on one slice, for what an output should hold. It needs no TVM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunery_backends.interface import Runner
from tunery_core import boxes
from tunery_core.boxes import Box
from tunery_core.tensors import Array
from tunery_core.wire import Frozen
from tunery_worker.verify.compare import Expected
from tunery_worker.verify.inputs import Recipe


class Slice(Frozen):
    """One call of a sliced reference, which gives the `box` of one output."""

    output: int
    box: Box
    # By position: the part of each output that the call holds.
    windows: dict[int, Box]
    # Its further arguments.
    numbers: tuple[int, ...]
    iterations: int

    def windowed(self, arguments: Sequence[Any]) -> list[Any]:
        return [a[boxes.index(self.windows[p])] if p in self.windows else a for p, a in enumerate(arguments)]


class Signature(Frozen):
    """The function's parameters, some widened; a slice's numbers; and a bound for each of `bounded`."""

    dtypes: tuple[str, ...]
    bounded: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class CompiledReference:
    module: Any
    signature: Signature
    runner: Runner

    def whole(self, recipe: Recipe, arguments: Sequence[Any]) -> dict[int, Expected]:
        return self._run(recipe, arguments, ())

    def of_slice(self, recipe: Recipe, arguments: Sequence[Any], piece: Slice) -> Expected:
        found = self._run(recipe, piece.windowed(arguments), piece.numbers)
        return found[piece.output].part(boxes.index(piece.box, piece.windows[piece.output]))

    def in_slices(
        self, recipe: Recipe, arguments: Sequence[Any], slices: Sequence[Slice]
    ) -> dict[int, Expected]:
        outputs: dict[int, Expected] = {}
        for piece in slices:
            part, like = self.of_slice(recipe, arguments, piece), arguments[piece.output]
            if piece.output not in outputs:
                bound = None if part.bound is None else np.empty(like.shape, part.bound.dtype)
                outputs[piece.output] = Expected(np.empty(like.shape, like.dtype), bound)
            target = outputs[piece.output].part(boxes.index(piece.box))
            target.values[...] = part.values
            if target.bound is not None:
                target.bound[...] = part.bound
        return outputs

    def in_place(self, values: Array, dtype: str) -> Array:
        """As `dtype`, and on a CPU in an array that needs no further copy."""
        if not self.runner.in_place:
            return values.astype(dtype, order="C", copy=False)
        array = self.runner.zeros(values.shape, dtype)
        np.copyto(array, values, "unsafe")
        return array

    def _run(self, recipe: Recipe, arguments: Sequence[Any], numbers: Sequence[int]) -> dict[int, Expected]:
        dtypes, bounded = self.signature.dtypes, self.signature.bounded
        zeros = self.runner.zeros
        # Any other runner uses its arrays again.
        copy = not self.runner.in_place
        with np.errstate(all="ignore"):
            widened = [
                self.in_place(value, wide) if param.written else value
                for value, param, wide in zip(arguments, recipe.parameters, dtypes, strict=False)
            ]
            bounds = [zeros(arguments[position].shape, dtypes[-1]) for position in bounded]
            after: list[Any] = self.runner.run(self.module, [*widened, *numbers, *bounds])
            left = after[len(after) - len(bounds) :]
            bound_of = {p: bound.copy() if copy else bound for p, bound in zip(bounded, left, strict=True)}
            return {
                position: Expected(after[position].astype(param.dtype, copy=copy), bound_of.get(position))
                for position, param in enumerate(recipe.parameters)
                if param.written
            }
