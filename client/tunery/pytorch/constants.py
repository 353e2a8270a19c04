"""The tensors of a program that follow from its weights: how each is worked out, and packed."""

from collections.abc import Sequence
from typing import Any

import torch

from tunery.pytorch.allocation import view, with_huge_pages
from tunery.pytorch.libraries import Packer
from tunery.pytorch.weights import Derived
from tunery_models.pytorch.eager import restrided
from tunery_models.pytorch.loops.sizes import Shape, strides_of
from tunery_models.pytorch.program import Memory, Program


class Constants:
    def __init__(self, program: Program) -> None:
        self._program = program
        # The positions among the program's inputs of those that any of them needs.
        self.weights: list[int] = []
        self.derived: list[Derived] = []
        self._numbers: dict[tuple[int, Shape, Packer | None], int] = {}

    def number(self, memory: int, shape: Shape, packer: Packer | None = None) -> int:
        """In `derived`, of a memory in this shape, or packed from that."""
        if (key := (memory, shape, packer)) not in self._numbers:
            self._numbers[key] = len(self.derived)
            self.derived.append(self._derived(self._program.memories[memory], shape, packer))
        return self._numbers[key]

    def _derived(self, memory: Memory, shape: Shape, packer: Packer | None) -> Derived:
        assert memory.source
        recipes = self._program.recipes
        needed = recipes.sources([memory.source.number])
        positions = sorted(at for at in needed if at < recipes.inputs)
        self.weights += [at for at in positions if at not in self.weights]
        places = {position: self.weights.index(position) for position in positions}

        def make(weights: Sequence[Any]) -> Any:
            given = {position: weights[at] for position, at in places.items()}
            (value,) = recipes.run(given, [memory.source], needed)
            # One that is kept may not be a view, which would keep the weights' memory alive.
            if not packer or value.stride() != memory.strides:
                value = restrided(value, memory.strides)
            value = view(value, shape, strides_of(shape), 0)
            if not packer:
                return value
            packed = with_huge_pages((packer.length,), (1,), getattr(torch, packer.dtype))
            packer.run(value, packed)
            return packed

        return Derived(set(places.values()), make)
