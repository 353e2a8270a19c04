"""Writes a program as a Python function, which allocates with PyTorch and calls the kernels in turn."""

import ctypes
import math
import mmap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo import guards
from torch.utils._sympy.printers import PythonPrinter

from tunery.pytorch.libraries import Loaded, Packer
from tunery.pytorch.weights import Derived, Folded
from tunery_core.ir import itemsize
from tunery_core.limits import DEVICE_ALIGNMENT
from tunery_models.pytorch.eager import restrided
from tunery_models.pytorch.listing import Ref
from tunery_models.pytorch.loops.sizes import Shape, count, strides_of
from tunery_models.pytorch.program import Memory, Program, Step, View

# As in NumPy, memory from this size on asks for huge pages, which take far fewer faults.
_LARGE_BYTES = 2**22
_LIBC = ctypes.CDLL(None)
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
        self._program, self._kernels, self._device = program, kernels, device
        self._untrusted, self._observer = untrusted, observer
        self._names: dict[str, Any] = {
            "math": math,
            "torch": torch,
            "view": guards._reinterpret_tensor,
            "empty": guards._empty_strided_cpu if device.type == "cpu" else self._on_device,
            "empty_large": _with_huge_pages if device.type == "cpu" else self._on_device,
            "restrided": restrided,
            "written": torch.autograd.graph.increment_version,
        }
        # What each memory is called, and the contiguous shape that it has there, if it has one.
        self._held: dict[int, tuple[str, Shape | None]] = {}
        self._weights: list[int] = []
        self._derived: dict[Any, Derived] = {}
        self.folded = Folded(derived := list[Derived]())
        body = [*self._steps(), *self._ending()]
        derived += self._derived.values()
        lines = [*self._beginning(), *body]
        self.source = (
            f"def run({', '.join(f'a{n}' for n in range(len(program.inputs)))}):\n    " + "\n    ".join(lines)
        )
        exec(compile(self.source, "<tunery>", "exec"), self._names)
        self.run: Callable[..., Any] = self._names["run"]

    def _on_device(self, shape: Any, strides: Any, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def _named(self, value: Any) -> str:
        self._names[name := f"g{len(self._names)}"] = value
        return name

    def _beginning(self) -> Iterator[str]:
        for symbol, (position, axis) in self._program.symbols.items():
            yield f"{symbol} = a{position}" + ("" if axis is None else f".size({axis})")
        if self._derived:
            values = "".join(f"c{number}, " for number in range(len(self._derived)))
            yield f"{values}= {self._named(self.folded)}({', '.join(f'a{at}' for at in self._weights)})"

    def _steps(self) -> Iterator[str]:
        program = self._program
        kept = {*program.writes.values(), *(x.base for x in program.outputs if isinstance(x, View))}
        last_use = {memory: step for step in program.steps for memory, _ in step.tensors}
        for step in program.steps:
            kernel, arguments = self._kernels[step.script], []
            for position, (memory, shape) in enumerate(step.tensors):
                if packer := kernel.packers.get(position):
                    arguments.append(self._constant(memory, shape, packer))
                else:
                    yield from self._ready(memory, shape)
                    arguments.append(self._shaped(memory, shape))
            yield f"{self._named(kernel.run)}({', '.join([*arguments, *map(_text, step.numbers)])})"
            if self._observer:
                result = self._whole(step.tensors[-1][0])
                yield f"{self._named(self._observer)}({self._named(step)}, {result})"
            dead = {
                m
                for m, _ in step.tensors
                if last_use[m] is step and m not in kept and not program.memories[m].source
            }
            if dead:
                yield f"del {', '.join(f'm{memory}' for memory in sorted(dead))}"

    def _ready(self, number: int, shape: Shape) -> Iterator[str]:
        """Gives a memory its name, when it is first needed."""
        if number in self._held:
            return
        memory, name = self._program.memories[number], f"m{number}"
        if memory.source is None:
            size = count(shape) * itemsize(memory.dtype)
            maker = "empty" if isinstance(size, int) and size < _LARGE_BYTES else "empty_large"
            maker = (
                maker
                if isinstance(size, int)
                else f"(empty if {_text(size)} < {_LARGE_BYTES} else empty_large)"
            )
            yield f"{name} = {maker}({_tuple(shape)}, {_tuple(strides_of(shape))}, torch.{memory.dtype})"
            self._held[number] = name, shape
        elif (position := memory.source.number) >= len(self._program.inputs):
            self._held[number] = self._constant(number, shape), shape
        else:
            yield from self._input(number, memory, position)

    def _input(self, number: int, memory: Memory, position: int) -> Iterator[str]:
        given, name = self._program.inputs[position], f"a{position}"
        assert given
        if not given.is_dense or position in self._untrusted or self._device.type != "cpu":
            distinct = "".join(
                ":, " if m == n else ":1, " for m, n in zip(memory.shape, given.shape, strict=True)
            )
            copy = f"restrided({name}[{distinct or '()'}], {_tuple(memory.strides)})"
            fits = [f"{name}.stride() == {_tuple(given.strides)}"] * (position in self._untrusted)
            fits += [f"not {name}.const_data_ptr() % {DEVICE_ALIGNMENT}"] * (self._device.type != "cpu")
            yield f"m{number} = " + (
                f"{name} if {' and '.join(fits)} else {copy}" if given.is_dense else copy
            )
            self._held[number] = f"m{number}", None
        else:
            self._held[number] = name, given.shape if given.strides == strides_of(given.shape) else None

    def _shaped(self, memory: int, shape: Shape, strides: Shape | None = None, offset: Any = 0) -> str:
        name, own = self._held[memory]
        strides = strides_of(shape) if strides is None else strides
        if (own, strides_of(shape), 0) == (shape, strides, offset):
            return name
        return f"view({name}, {_tuple(shape)}, {_tuple(strides)}, {_text(offset)})"

    def _whole(self, number: int) -> str:
        memory = self._program.memories[number]
        return self._shaped(number, memory.shape, memory.strides)

    def _constant(self, number: int, shape: Shape, packer: Packer | None = None) -> str:
        """The name of a memory that follows from weights, in this shape or packed."""
        memory, recipes = self._program.memories[number], self._program.recipes
        assert memory.source
        source, needed = memory.source, recipes.sources([memory.source.number])
        positions = sorted(at for at in needed if at < recipes.inputs)
        self._weights += [at for at in positions if at not in self._weights]
        places = {position: self._weights.index(position) for position in positions}

        def make(weights: Sequence[Any]) -> Any:
            (value,) = recipes.run(
                {position: weights[at] for position, at in places.items()}, [source], needed
            )
            # A view would keep the weights' memory alive, and would not show their next write.
            is_usable = packer and value.stride() == memory.strides
            dense = guards._reinterpret_tensor(
                value if is_usable else restrided(value, memory.strides), shape, strides_of(shape), 0
            )
            if not packer:
                return dense
            packed = _with_huge_pages((packer.length,), (1,), getattr(torch, packer.dtype))
            packer.run(dense, packed)
            return packed

        self._derived.setdefault(key := (number, shape, packer), Derived(set(places.values()), make))
        return f"c{list(self._derived).index(key)}"

    def _ending(self) -> Iterator[str]:
        program = self._program
        for position, memory in program.writes.items():
            yield from self._ready(memory, program.memories[memory].shape)
            if self._held[memory][0] != f"a{position}":
                yield f"a{position}.detach().copy_({self._whole(memory)})"
        if in_place := [
            f"a{at}" for at, memory in program.writes.items() if self._held[memory][0] == f"a{at}"
        ]:
            yield f"written(({', '.join(in_place)},))"
        results, spread = [], set()
        for output in program.outputs:
            if not isinstance(output, View):
                results.append(_text(output) if hasattr(output, "free_symbols") else self._named(output))
            elif isinstance(output.base, Ref):
                results.append(self._of_input(output, output.base.number))
            else:
                yield from self._ready(output.base, program.memories[output.base].shape)
                if output.spread and output.base not in spread:
                    yield f"m{output.base} = restrided({self._whole(output.base)}, {_tuple(output.spread)})"
                    self._held[output.base] = f"m{output.base}", None
                    spread.add(output.base)
                results.append(self._shaped(output.base, output.shape, output.strides, output.offset))
        yield f"return [{', '.join(results)}]"

    def _of_input(self, output: View, position: int) -> str:
        name, given = f"a{position}", self._program.inputs[position]
        assert given
        if (output.shape, output.strides, output.offset) == (given.shape, given.strides, 0):
            return name
        if position in self._untrusted:
            strides = _tuple(given.strides)
            name = f"(given := {name} if {name}.stride() == {strides} else restrided({name}, {strides}))"
        start = (
            f"{'given' if position in self._untrusted else name}.storage_offset() + {_text(output.offset)}"
        )
        return f"{name}.as_strided({_tuple(output.shape)}, {_tuple(output.strides)}, {start})"


def _text(size: Any) -> str:
    return str(size) if isinstance(size, int) else f"({PythonPrinter().doprint(size)})"


def _tuple(sizes: Shape) -> str:
    return f"({''.join(f'{_text(size)}, ' for size in sizes)})"


def _with_huge_pages(shape: Any, strides: Any, dtype: Any) -> Any:
    tensor = guards._empty_strided_cpu(shape, strides, dtype)
    if (size := tensor.nbytes) >= _LARGE_BYTES:
        skipped = -(address := tensor.data_ptr()) % mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)
    return tensor
