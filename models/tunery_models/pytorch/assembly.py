"""Makes a program of a graph's values: what is stored where, and which kernels run in which order.

It keeps eager's layouts. Every view then stays a view, and `cpu_planes` takes channels first as they lie.
"""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from tunery_models.pytorch import fakes
from tunery_models.pytorch.importer import Importer, aten, is_view
from tunery_models.pytorch.in_place import drop_copies
from tunery_models.pytorch.listing import Listing, Ref, mapped
from tunery_models.pytorch.loops.fusion import Plan
from tunery_models.pytorch.loops.scalars import Scalar
from tunery_models.pytorch.loops.sizes import tidy
from tunery_models.pytorch.loops.values import Kind, Unsupported, Value, copy
from tunery_models.pytorch.program import Input, Memory, Program, Step, View
from tunery_models.pytorch.steps import is_attention, step_of


def program_of(
    imported: Importer, outputs: Sequence[Any], *, in_place: bool = False, fresh: bool = False
) -> Program:
    """`in_place` says that no two inputs share memory. With `fresh` each output is a contiguous copy."""
    return _Assembly(imported, outputs, in_place, fresh).program()


class _Assembly:
    def __init__(self, imported: Importer, outputs: Sequence[Any], in_place: bool, fresh: bool) -> None:
        self._imported, self._outputs, self._fresh = imported, outputs, fresh
        self._inputs = tuple(self._input(at, node) for at, node in enumerate(imported.placeholders))
        # By the node that owns an output's memory, the value that fills it.
        self._owners: dict[fx.Node, Value] = {}
        for node in outputs:
            if isinstance(node, fx.Node) and isinstance(node.meta.get("val"), torch.Tensor):
                self._own(node if fresh else _base(node))
        self._writes = {at: _to_be_written(value) for at, value in imported.writes.items()}
        self._results = [x for x in (*self._owners.values(), *self._writes.values()) if x.size != 0]
        dense = [at for at, given in enumerate(self._inputs) if in_place and given and given.is_dense]
        drop_copies(
            self._results, {imported.inputs[at]: new for at, new in self._writes.items() if at in dense}
        )
        self._memories: dict[Value, int] = {}
        self._positions = {value: Ref(at) for at, value in imported.inputs.items()}
        self._refs: dict[Value, Ref] = {}
        for number, value in enumerate(imported.values.values()):
            while isinstance(value, Value):
                self._refs.setdefault(value, Ref(number))
                value = value.operands[0] if value.aligned and value.kind in (Kind.VIEW, Kind.COPY) else None

    def _input(self, position: int, node: fx.Node) -> Input | None:
        if (value := self._imported.inputs.get(position)) is None:
            return None
        shape, strides = fakes.like_of(node.meta["val"]).shape, fakes.strides(node.meta["val"])
        return Input(shape, strides, value.dtype, fakes.is_dense(value.shape, strides, value.layout))

    def _own(self, node: fx.Node) -> None:
        if node in self._owners or (node.op == "placeholder" and not self._fresh):
            return
        if not isinstance(value := self._imported.values[node], Value):
            raise Unsupported("one of its results is no tensor of Tunery's")
        order = tuple(range(value.rank)) if self._fresh else fakes.order_of(node.meta["val"])
        is_shared = value.kind in (Kind.GIVEN, Kind.VIEW) or value in self._owners.values()
        if is_shared or value.layout != order:
            value = replace(copy(value, order), origin=value.origin)
        self._owners[node] = value

    def program(self) -> Program:
        steps = self._steps()
        outputs = tuple(mapped(list(self._outputs), self._output))
        writes = {at: self._memory(value) for at, value in self._writes.items()}
        memories = tuple(Memory(x.shape, x.dtype, x.layout, self._source(x)) for x in self._memories)
        bound = self._symbols()
        program = Program(
            inputs=self._inputs,
            symbols={symbol: at for symbol, (at, _) in bound.items()},
            ranges={symbol: _range(symbol, size) for symbol, (_, size) in bound.items()},
            recipes=self._recipes(memories),
            memories=memories,
            steps=steps,
            outputs=outputs,
            writes=writes,
        )
        if unknown := set(_symbols_in(program)) - bound.keys():
            raise Unsupported(f"its size {min(map(str, unknown))} is no input's own")
        return program

    def _steps(self) -> tuple[Step, ...]:
        """What only looked like an attention is planned again."""
        refused: set[Value] = set()
        while True:
            plan = Plan(self._results, refused)
            self._memories.clear()
            steps = {group: step_of(group, plan.nests, self._memory, self._refs.get) for group in plan.groups}
            claimed = (group for group in steps if group.kind == "attention")
            if not (new := {group.values[0] for group in claimed if not is_attention(steps[group].script)}):
                return tuple(steps.values())
            refused |= new

    def _recipes(self, memories: Sequence[Memory]) -> Listing:
        """Those that no memory needs keep their numbers, and let go of their tensors."""
        whole = Listing(len(self._inputs), self._imported.recipes.calls)
        used = whole.sources([memory.source.number for memory in memories if memory.source])
        calls = enumerate(whole.calls, whole.inputs)
        return replace(whole, calls=[x if n in used else replace(x, args=(), kwargs={}) for n, x in calls])

    def _source(self, value: Value) -> Ref | None:
        return (self._positions.get(value) or value.recipe) if value.kind is Kind.GIVEN else None

    def _memory(self, value: Value) -> int:
        while value.kind is Kind.UPDATE:
            value = value.operands[0]
        return self._memories.setdefault(value, len(self._memories))

    def _symbols(self) -> dict[Any, tuple[tuple[int, int | None], Any]]:
        found: dict[Any, tuple[tuple[int, int | None], Any]] = {}
        for position, node in enumerate(self._imported.placeholders):
            fake = node.meta.get("val")
            for axis, size in enumerate(fake.shape) if position in self._imported.inputs else [(None, fake)]:
                for own in (size.node.expr, size.node._expr) if isinstance(size, torch.SymInt) else ():
                    if own.is_Symbol and size.node.has_hint():
                        found.setdefault(own, ((position, axis), size))
        return found

    def _output(self, node: Any) -> Any:
        if not isinstance(node, fx.Node):
            return node
        if not isinstance(fake := node.meta.get("val"), torch.Tensor):
            if isinstance(value := self._imported.values[node], Unsupported | Scalar | list):
                raise Unsupported("one of its results is neither a tensor nor a size")
            return value
        shape = fakes.like_of(fake).shape
        if self._fresh:
            return View(self._memory(self._owners[node]), shape, ())
        base = _base(node)
        if base.meta["val"].dtype != fake.dtype:
            raise Unsupported("one of its results is a view of another dtype's memory")
        offset = tidy(fakes.size_of(fake.storage_offset()) - fakes.size_of(base.meta["val"].storage_offset()))
        if base.op == "placeholder":
            return View(Ref(self._imported.placeholders.index(base)), shape, fakes.strides(fake), offset)
        value, strides = self._owners[base], fakes.strides(base.meta["val"])
        spread = None if value.size == 0 or fakes.is_dense(value.shape, strides, value.layout) else strides
        return View(self._memory(value), shape, fakes.strides(fake), offset, spread)


def _base(node: fx.Node) -> fx.Node:
    """The node whose memory it is a view of."""
    while True:
        is_part = node.target is operator.getitem and is_view(node.args[0].target)
        if not (is_part or is_view(node.target) or node.target is aten.copy_.default):
            return node
        node = node.args[0]


def _to_be_written(value: Value) -> Value:
    """An input's new value, in memory that no other write changes."""
    while value.kind is Kind.COPY:
        value = value.operands[0]
    return copy(value) if value.kind in (Kind.GIVEN, Kind.VIEW) else value


def _range(symbol: Any, size: Any) -> tuple[int, float, float]:
    known = size.node.shape_env.var_to_range.get(symbol)
    return fakes.guess(size), *((float(known.lower), float(known.upper)) if known else (0.0, float("inf")))


def _symbols_in(program: Program) -> Iterator[Any]:
    shapes = [memory.shape for memory in program.memories]
    shapes += [(*step.numbers, *(n for _, shape in step.tensors for n in shape)) for step in program.steps]
    for x in program.outputs:
        shapes.append((*x.shape, *x.strides, x.offset, *(x.spread or ())) if isinstance(x, View) else (x,))
    return (s for shape in shapes for n in shape if isinstance(n, sympy.Expr) for s in n.free_symbols)
