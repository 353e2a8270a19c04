"""Writes a program as a Python function, which allocates with PyTorch and calls the kernels in turn.

In its text `a0` is an input, `m0` a memory, `c0` a constant, and `g0` a kernel or any other object.

Unlike a Relax machine's, its outputs are ordinary tensors, and a GPU's memory follows its stream. TVM's pool
would also keep a block for each length of a growing cache.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from tunery.pytorch import allocation
from tunery.pytorch.constants import Constants
from tunery.pytorch.libraries import Loaded
from tunery.pytorch.weights import Folded
from tunery_core.ir import itemsize
from tunery_core.limits import DEVICE_ALIGNMENT
from tunery_models.pytorch.eager import restrided
from tunery_models.pytorch.listing import Ref
from tunery_models.pytorch.loops.sizes import Shape, Size, count, strides_of
from tunery_models.pytorch.program import Input, Program, Step, View

# Takes a step that has just run, and the tensor that it wrote last.
Observer = Callable[[Step, Any], object]


class Executor:
    """`run` takes the graph's inputs. The `untrusted` may have other strides than they were traced with."""

    def __init__(
        self,
        program: Program,
        kernels: Mapping[str, Loaded],
        device: Any,
        untrusted: Collection[int] = (),
        observer: Observer | None = None,
    ) -> None:
        self._program, self._kernels, self._on_host = program, kernels, device.type == "cpu"
        self._untrusted, self._observer, self._constants = untrusted, observer, Constants(program)
        self._names: dict[str, Any] = {
            **dict(zip(("empty", "empty_large"), allocation.allocators(device), strict=True)),
            "math": math,
            "torch": torch,
            "view": allocation.view,
            "restrided": restrided,
            "written": torch.autograd.graph.increment_version,
        }
        # What each memory is called, and the contiguous shape that it has there, if it has one.
        self._held: dict[int, tuple[str, Shape | None]] = {}
        body = [*self._steps(), *self._writes(), *self._results()]
        self.folded = Folded(self._constants.derived)
        heading = f"def run({', '.join(f'a{at}' for at in range(len(program.inputs)))}):"
        self.source = "\n    ".join([heading, *self._beginning(), *body])
        exec(compile(self.source, "<tunery>", "exec"), self._names)
        self.run: Callable[..., Any] = self._names["run"]

    def _named(self, value: Any) -> str:
        self._names[name := f"g{len(self._names)}"] = value
        return name

    def _beginning(self) -> Iterator[str]:
        for symbol, (position, axis) in self._program.symbols.items():
            yield f"{symbol} = a{position}" + ("" if axis is None else f".size({axis})")
        if derived := self._constants.derived:
            values = "".join(f"c{number}, " for number in range(len(derived)))
            weights = ", ".join(f"a{at}" for at in self._constants.weights)
            yield f"{values}= {self._named(self.folded)}({weights})"

    def _steps(self) -> Iterator[str]:
        program = self._program
        kept = {*program.writes.values(), *(x.base for x in program.outputs if isinstance(x, View))}
        kept |= {number for number, memory in enumerate(program.memories) if memory.source}
        last_use = {memory: step for step in program.steps for memory, _ in step.tensors}
        for step in program.steps:
            kernel, arguments = self._kernels[step.script], []
            for position, (memory, shape) in enumerate(step.tensors):
                if packer := kernel.packers.get(position):
                    arguments.append(f"c{self._constants.number(memory, shape, packer)}")
                else:
                    yield from self._ready(memory, shape)
                    arguments.append(self._shaped(memory, shape))
            yield f"{self._named(kernel.run)}({', '.join([*arguments, *map(_text, step.numbers)])})"
            if self._observer:
                yield f"{self._named(self._observer)}({self._named(step)}, {self._whole(memory)})"
            for dead in sorted({own for own, _ in step.tensors if last_use[own] is step} - kept):
                yield f"del m{dead}"

    def _ready(self, number: int, shape: Shape) -> Iterator[str]:
        """Gives a memory its name, when it is first needed."""
        if number in self._held:
            return
        memory = self._program.memories[number]
        if memory.source is None:
            empty = _allocator(count(shape) * itemsize(memory.dtype))
            yield f"m{number} = {empty}({_tuple(shape)}, {_tuple(strides_of(shape))}, torch.{memory.dtype})"
            self._held[number] = f"m{number}", shape
        elif memory.source.number >= len(self._program.inputs):
            self._held[number] = f"c{self._constants.number(number, shape)}", shape
        else:
            yield from self._input(number, memory.source.number)

    def _input(self, number: int, position: int) -> Iterator[str]:
        memory, given, name = self._program.memories[number], self._given(position), f"a{position}"
        conditions = [f"{name}.stride() == {_tuple(given.strides)}"] * (position in self._untrusted)
        conditions += [f"not {name}.const_data_ptr() % {DEVICE_ALIGNMENT}"] * (not self._on_host)
        if given.is_dense and not conditions:
            self._held[number] = name, given.shape if given.strides == strides_of(given.shape) else None
            return
        distinct = "".join(
            ":, " if m == n else ":1, " for m, n in zip(memory.shape, given.shape, strict=True)
        )
        unless = f"{name} if {' and '.join(conditions)} else " * given.is_dense
        yield f"m{number} = {unless}restrided({name}[{distinct or '()'}], {_tuple(memory.strides)})"
        self._held[number] = f"m{number}", None

    def _given(self, position: int) -> Input:
        given = self._program.inputs[position]
        assert given
        return given

    def _shaped(self, memory: int, shape: Shape, strides: Shape | None = None, offset: Size = 0) -> str:
        name, own = self._held[memory]
        strides = strides_of(shape) if strides is None else strides
        if (own, strides_of(shape), 0) == (shape, strides, offset):
            return name
        return f"view({name}, {_tuple(shape)}, {_tuple(strides)}, {_text(offset)})"

    def _whole(self, number: int) -> str:
        memory = self._program.memories[number]
        return self._shaped(number, memory.shape, memory.strides)

    def _writes(self) -> Iterator[str]:
        in_place = []
        for position, number in self._program.writes.items():
            memory = self._program.memories[number]
            yield from self._ready(number, memory.shape)
            if memory.source != Ref(position):
                yield f"a{position}.detach().copy_({self._whole(number)})"
                continue
            in_place.append(f"a{position}")
            if self._held[number][0] != f"a{position}":
                yield f"if m{number} is not a{position}: a{position}.detach().copy_(m{number})"
        if in_place:
            yield f"written(({', '.join(in_place)},))"

    def _results(self) -> Iterator[str]:
        results, spread = [], set()
        for output in self._program.outputs:
            if not isinstance(output, View):
                results.append(_text(output) if hasattr(output, "free_symbols") else self._named(output))
            elif isinstance(output.base, Ref):
                yield from self._view_of_input(output, output.base.number, name := f"r{len(results)}")
                results.append(name)
            else:
                yield from self._ready(output.base, self._program.memories[output.base].shape)
                if output.spread and output.base not in spread:
                    yield f"m{output.base} = restrided({self._whole(output.base)}, {_tuple(output.spread)})"
                    self._held[output.base] = f"m{output.base}", None
                    spread.add(output.base)
                results.append(self._shaped(output.base, output.shape, output.strides, output.offset))
        yield f"return [{', '.join(results)}]"

    def _view_of_input(self, output: View, position: int, name: str) -> Iterator[str]:
        given = self._given(position)
        yield f"{name} = a{position}"
        if (output.shape, output.strides, output.offset) == (given.shape, given.strides, 0):
            return
        if position in self._untrusted:
            strides = _tuple(given.strides)
            yield f"if {name}.stride() != {strides}: {name} = restrided({name}, {strides})"
        start = f"{name}.storage_offset() + {_text(output.offset)}"
        yield f"{name} = {name}.as_strided({_tuple(output.shape)}, {_tuple(output.strides)}, {start})"


def _allocator(size: Size) -> str:
    if isinstance(size, int):
        return "empty" if size < allocation.LARGE_BYTES else "empty_large"
    return f"(empty if {_text(size)} < {allocation.LARGE_BYTES} else empty_large)"


def _text(size: Size) -> str:
    return str(size) if isinstance(size, int) else f"({PythonPrinter().doprint(size)})"


def _tuple(sizes: Shape) -> str:
    return f"({''.join(f'{_text(size)}, ' for size in sizes)})"
