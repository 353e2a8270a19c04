"""What follows from weights and constants alone, as calls that PyTorch makes ahead of the graph's."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import sympy

from tunery_core.ir import itemsize
from tunery_models.pytorch.listing import Call, Ref, mapped
from tunery_models.pytorch.loops.scalars import Scalar
from tunery_models.pytorch.loops.sizes import count
from tunery_models.pytorch.loops.values import Like, Value

# A result is held beside its operands if it is no larger than they are, or than this.
_MOST_BYTES = 2**24


class Recipes:
    """Their numbers follow those of the graph's `inputs`, among which are the `weights`."""

    def __init__(self, inputs: int, weights: Collection[int]) -> None:
        self.calls: list[Call] = []
        self._inputs, self._of_data = inputs, set(map(Ref, weights))

    def needs_data(self, recipe: Ref | None) -> bool:
        """Any other could also be a formula, which takes no memory."""
        return recipe in self._of_data

    def of_constant(self, tensor: Any, is_data: bool) -> Ref:
        return self._recorded(Call(None, (tensor,), {}), is_data)

    def of_part(self, whole: Ref, at: int) -> Ref:
        return self._recorded(Call(operator.getitem, (whole, at), {}), self.needs_data(whole))

    def of_call(
        self, target: Any, args: Any, kwargs: Any, results: Sequence[Like], is_view: bool
    ) -> Ref | None:
        leaves: list[Any] = []
        mapped((args, kwargs), leaves.append)
        operands = [x for x in leaves if isinstance(x, Value)]
        if any(x.recipe is None for x in operands):
            return None
        extents = [n for shape in [x.shape for x in operands] + [x.shape for x in results] for n in shape]
        if any(isinstance(x, sympy.Basic | Scalar) for x in (*leaves, *extents)):
            return None
        if not is_view and _bytes(results) > max(_bytes(operands), _MOST_BYTES):
            return None
        args, kwargs = mapped((args, kwargs), lambda x: x.recipe if isinstance(x, Value) else x)
        return self._recorded(Call.of(target, args, kwargs), any(self.needs_data(x.recipe) for x in operands))

    def _recorded(self, call: Call, needs_data: bool) -> Ref:
        recipe = Ref(self._inputs + len(self.calls))
        self.calls.append(call)
        if needs_data:
            self._of_data.add(recipe)
        return recipe


def _bytes(tensors: Sequence[Like | Value]) -> int:
    return sum(count(x.shape) * itemsize(x.dtype) for x in tensors)
