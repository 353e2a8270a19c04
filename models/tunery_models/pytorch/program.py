"""A graph as calls of kernels on pieces of memory. It is plain data, and is kept on disk."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunery_models.pytorch.listing import Listing, Ref
from tunery_models.pytorch.loops.sizes import Shape, Size, strides_of


@dataclass(frozen=True)
class Memory:
    """A dense tensor."""

    shape: Shape
    dtype: str
    # Its axes, the outermost first.
    order: tuple[int, ...]
    # Where it comes from, unless a kernel fills it: an input, or one of the program's `recipes`.
    source: Ref | None = None

    @property
    def strides(self) -> Shape:
        return strides_of(self.shape, self.order)


@dataclass(frozen=True)
class Input:
    """A tensor, as it was traced."""

    shape: Shape
    strides: Shape
    dtype: str
    # Whether it is its `Memory` as it lies, but for axes along which it repeats.
    is_dense: bool


@dataclass(frozen=True)
class View:
    """Of a memory, or of an input as it was given."""

    base: int | Ref
    shape: Shape
    strides: Shape
    offset: Size = 0
    # Where PyTorch leaves gaps in the memory, the strides that it is first copied to.
    spread: Shape | None = None


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    script: str
    # Each memory, in the shape in which the kernel takes it. The last `outputs` are written.
    tensors: tuple[tuple[int, Shape], ...]
    outputs: int
    numbers: tuple[Size, ...]
    # By the script's name for it, each size that it is tuned for.
    sizes: Mapping[str, Size]
    # The steps of its loops, and the bytes of its tensors.
    iterations: Size
    bytes: Size
    # The positions of the tensors that a product reads many times, and could take in a layout of its own.
    factors: tuple[int, ...]
    # The labels of the operators that it stands for.
    operators: tuple[str, ...]
    # In the graph's listing, the call whose result it writes, if it is one's.
    result: Ref | None


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Input | None, ...]
    # For each of PyTorch's symbols: an input's position and, unless that is a number, one of its axes.
    symbols: Mapping[Any, tuple[int, int | None]]
    # For each of them, its value when the graph was traced, and the least and the greatest that it may have.
    ranges: Mapping[Any, tuple[int, float, float]]
    recipes: Listing
    memories: tuple[Memory, ...]
    steps: tuple[Step, ...]
    # Views, sizes and constants.
    outputs: tuple[Any, ...]
    # By the position of each input that the graph writes to, the memory with its new value.
    writes: Mapping[int, int]
