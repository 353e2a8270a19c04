"""Makes a program of a graph's values: what is stored where, and which kernels run in which order."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from tunery_core.errors import BadInput
from tunery_core.ir import itemsize, symbols
from tunery_core.script.parse import canonical_function
from tunery_core.script.read import workload_of
from tunery_core.script.source import prepare
from tunery_models.pytorch import fakes
from tunery_models.pytorch.importer import Importer, aten, is_view
from tunery_models.pytorch.listing import Listing, Ref, mapped
from tunery_models.pytorch.loops.fusion import Group, Plan, needed
from tunery_models.pytorch.loops.nests import nests_of
from tunery_models.pytorch.loops.script import script_of
from tunery_models.pytorch.loops.sizes import count, tidy
from tunery_models.pytorch.loops.values import Kind, Unsupported, Value, copy
from tunery_models.pytorch.program import Input, Memory, Program, Step, View
from tunery_rules.analysis.attention import whole_attention
from tunery_rules.analysis.function import analyze

# The graph of a function depends a little on its sizes, and its kernels are the same for all.
_TYPICAL_SIZE = 128
# With fewer rows than this, a product reads its weights hardly more than once.
_FEWEST_ROWS = 4
_NAMED_OPERATORS = 5


def program_of(
    imported: Importer, outputs: Sequence[Any], *, in_place: bool = False, fresh: bool = False
) -> Program:
    """`in_place` says that no two inputs share memory. With `fresh` each output is contiguous, and its own."""
    return _Assembly(imported, outputs, in_place, fresh).program()


class _Assembly:
    def __init__(self, imported: Importer, outputs: Sequence[Any], in_place: bool, fresh: bool) -> None:
        self._imported, self._outputs = imported, outputs
        self._inputs = tuple(self._input(at, node) for at, node in enumerate(imported.placeholders))
        # By the node that owns an output's memory, the value that fills it.
        self._owners: dict[fx.Node, Value] = {}
        for node in (
            x for x in outputs if isinstance(x, fx.Node) and isinstance(x.meta.get("val"), torch.Tensor)
        ):
            self._own(node if fresh else _base(node), fresh)
        self._fresh = fresh
        self._writes = {at: _original(value) for at, value in imported.writes.items()}
        self._writes |= {at: copy(x) for at, x in self._writes.items() if x.kind in (Kind.GIVEN, Kind.VIEW)}
        self._results = [x for x in (*self._owners.values(), *self._writes.values()) if x.size != 0]
        self._without_copies(in_place)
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

    def _own(self, node: fx.Node, fresh: bool) -> None:
        if node in self._owners or (node.op == "placeholder" and not fresh):
            return
        if not isinstance(value := self._imported.values[node], Value):
            raise Unsupported("one of its results is no tensor of Tunery's")
        order = tuple(range(value.rank)) if fresh else fakes.order_of(node.meta["val"])
        is_shared = value.kind in (Kind.GIVEN, Kind.VIEW) or value in self._owners.values()
        self._owners[node] = (
            replace(copy(value, order), origin=value.origin) if is_shared or value.layout != order else value
        )

    def _without_copies(self, in_place: bool) -> None:
        """An update needs no copy of what nothing else reads: an earlier update, or an input that it replaces."""
        values = needed(self._results)
        uses = Counter(x for value in values for x in set(value.operands)) + Counter(self._results)

        def source(update: Value) -> Value | None:
            value = update.operands[0]
            while value.kind is Kind.COPY and uses[value] == 1:
                value = value.operands[0]
            return value if uses[value] == 1 and value.kind in (Kind.UPDATE, Kind.GIVEN) else None

        replaced = {}
        for position, value in self._writes.items():
            given, chain = self._inputs[position], [value]
            while chain[-1].kind is Kind.UPDATE and (earlier := source(chain[-1])):
                chain.append(earlier)
            is_whole = given and given.is_dense and chain[-1] is self._imported.inputs[position]
            if in_place and is_whole and self._results.count(value) == 1:
                replaced |= dict.fromkeys(chain, chain[-1].order)
        for update in (value for value in values if value.kind is Kind.UPDATE):
            earlier = source(update)
            if earlier and (
                earlier in replaced or (earlier.kind is Kind.UPDATE and earlier.layout == update.layout)
            ):
                update.operands, update.order = (earlier, *update.operands[1:]), earlier.order
            else:
                update.operands[0].order = update.order

    def program(self) -> Program:
        refused: set[Value] = set()
        while True:
            plan = Plan(self._results, refused)
            self._memories.clear()
            steps = [self._step(group, plan) for group in plan.groups]
            pairs = zip(plan.groups, steps, strict=True)
            new = {
                group.values[0]
                for group, step in pairs
                if group.kind == "attention" and not _is_attention(step.script)
            }
            if not new:
                break
            refused |= new
        outputs = tuple(mapped(list(self._outputs), self._output))
        writes = {at: self._memory(value) for at, value in self._writes.items()}
        memories = tuple(Memory(x.shape, x.dtype, x.layout, self._source(x)) for x in self._memories)
        bound = self._symbols()
        recipes = Listing(len(self._inputs), self._imported.recipes)
        used = recipes.sources([memory.source.number for memory in memories if memory.source])
        calls = [
            call if n in used else replace(call, args=(), kwargs={})
            for n, call in enumerate(recipes.calls, recipes.inputs)
        ]
        program = Program(
            self._inputs,
            {s: at for s, (at, _) in bound.items()},
            {s: _range(s, n) for s, (_, n) in bound.items()},
            replace(recipes, calls=calls),
            memories,
            tuple(steps),
            outputs,
            writes,
        )
        if unknown := set(_symbols_in(program)) - bound.keys():
            raise Unsupported(f"its size {min(map(str, unknown))} is no input's own")
        return program

    def _source(self, value: Value) -> Ref | None:
        return self._positions.get(value) or value.recipe if value.kind is Kind.GIVEN else None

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
            if isinstance(value := self._imported.values[node], Unsupported | list):
                raise Unsupported("one of its results is neither a tensor nor a size")
            return value
        shape = fakes.like_of(fake).shape
        if self._fresh:
            return View(self._memory(self._owners[node]), shape, ())
        base = _base(node)
        offset = tidy(fakes.size_of(fake.storage_offset()) - fakes.size_of(base.meta["val"].storage_offset()))
        if base.op == "placeholder":
            return View(Ref(self._imported.placeholders.index(base)), shape, fakes.strides(fake), offset)
        value, strides = self._owners[base], fakes.strides(base.meta["val"])
        spread = None if value.size == 0 or fakes.is_dense(value.shape, strides, value.layout) else strides
        return View(self._memory(value), shape, fakes.strides(fake), offset, spread)

    def _step(self, group: Group, plan: Plan) -> Step:
        last = group.values[-1]
        if last.routine:
            return self._routine(group)
        nests, computed = nests_of(group.values, plan.nests)
        operators = tuple(dict.fromkeys(x.origin for x in computed if x.origin))
        busy = [x.origin for x in computed if x.origin and x.kind not in (Kind.VIEW, Kind.COPY)]
        words = [
            re.sub(r"\W|^_|native_|_with_indices|_legit.*", "", x.split()[0]) for x in dict.fromkeys(busy)
        ]
        name = (
            "attention"
            if group.kind == "attention"
            else "_".join(list(dict.fromkeys(words))[:_NAMED_OPERATORS])
        )
        script = script_of(f"fused_{name or 'copy'}", nests)
        reused = {
            access.value
            for nest in nests
            if group.kind == "product" and nest.value.extents
            for access in nest.accesses()[1:]
            if isinstance(times := count(a.extent for a in nest.axes if a not in _axes_of(access)), int)
            and times >= _FEWEST_ROWS
        }
        return Step(
            name or "copy",
            script.text,
            tuple((self._memory(value), shape) for value, shape in script.tensors),
            1,
            script.numbers,
            script.sizes,
            tidy(sum(count(axis.extent for axis in nest.axes) for nest in nests)),
            tidy(sum(_touched(value, nests) * itemsize(value.dtype) for value, _ in script.tensors)),
            tuple(
                at
                for at, (value, _) in enumerate(script.tensors)
                if value in reused and value.recipe and value.kind is Kind.GIVEN
            ),
            operators,
            self._refs.get(last),
        )

    def _routine(self, group: Group) -> Step:
        first = group.values[0]
        assert first.routine
        routine, own = first.routine[0], {x.routine[1]: x for x in group.values if x.routine}
        results = [own.get(n) or replace(first, dtype=dtype) for n, dtype in enumerate(routine.dtypes)]
        tensors = zip([first.operands[0], *results], routine.shapes, strict=True)
        sizes = {f"n{axis}": n for axis, n in enumerate(routine.shapes[0]) if not isinstance(n, int)}
        size = first.operands[0].size
        return Step(
            routine.name,
            routine.script,
            tuple((self._memory(value), shape) for value, shape in tensors),
            len(results),
            (),
            sizes,
            size,
            tidy(size * itemsize(first.operands[0].dtype)),
            (),
            (first.origin,),
            self._refs.get(results[-1]),
        )


def _touched(value: Value, nests: Any) -> Any:
    """A gather reads only a part of its table, and an update writes only a part of its tensor."""
    steps = count(axis.extent for axis in nests[-1].axes)
    is_part = any(
        index.bounds is None
        for nest in nests
        for x in nest.accesses()
        if x.value is value
        for index in x.indices
    )
    return steps if is_part else value.size


def _axes_of(access: Any) -> set[Any]:
    return {atom for index in access.indices for atom, _ in index.terms}


def _base(node: fx.Node) -> fx.Node:
    """The node whose memory it is a view of."""
    while True:
        is_part = node.target is operator.getitem and is_view(node.args[0].target)
        if not (is_part or is_view(node.target) or node.target is aten.copy_.default):
            return node
        node = node.args[0]


def _original(value: Value) -> Value:
    while value.kind is Kind.COPY:
        value = value.operands[0]
    return value


def _range(symbol: Any, size: Any) -> tuple[int, float, float]:
    known = size.node.shape_env.var_to_range.get(symbol)
    return fakes.guess(size), *((float(known.lower), float(known.upper)) if known else (0.0, float("inf")))


def _symbols_in(program: Program) -> Iterator[Any]:
    shapes = [memory.shape for memory in program.memories]
    shapes += [(*step.numbers, *(n for _, shape in step.tensors for n in shape)) for step in program.steps]
    shapes += [(*x.shape, *x.strides, x.offset) if isinstance(x, View) else (x,) for x in program.outputs]
    return (s for shape in shapes for n in shape if isinstance(n, sympy.Expr) for s in n.free_symbols)


@functools.lru_cache(256)
def _is_attention(script: str) -> bool:
    try:
        workload = workload_of(prepare(script))
    except BadInput:
        return False
    func = canonical_function(workload.key, workload.script)
    return whole_attention(analyze(func, [_TYPICAL_SIZE] * len(symbols(func)))) is not None
