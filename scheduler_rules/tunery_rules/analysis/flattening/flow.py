"""Follows each value from its store to its loads, and makes an operation of every one that is needed.

A scratch array that each iteration fills anew becomes an array over the loops, and an element that a loop
updates becomes a reduction. Nothing is overwritten any more, so the operations may run one after the other.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import ir, tirx

from tunery_core.ir import (
    constant,
    dtype_of,
    find,
    is_float,
    loads,
    rewrite,
    same,
    scalars,
    sources,
    statements,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.flattening.loops import Loop, NotFlat, Run, separates
from tunery_rules.analysis.flattening.updates import as_reductions, only_adds
from tunery_rules.analysis.operation import Write, costly

# An index or a condition of up to this many nodes is written out where it is used.
_SMALL = 60
_MOST_NODES = 4000

# A name, a buffer, or one element of a scratch array whose indices are all constants.
Cell = tuple[Var, tuple[int | None, ...]]


@dataclass(frozen=True, eq=False)
class Step:
    """What will be one block."""

    name: str
    spatial: tuple[Loop, ...]
    reduced: tuple[Loop, ...]
    writes: tuple[Write, ...]


@dataclass(frozen=True, eq=False)
class _Version:
    """What a cell holds at `place`, over the variables of `loops`. Without a place, it holds so anywhere."""

    loops: tuple[Loop, ...]
    place: tuple[Expr, ...] | None
    # None where it can't be known outside its own run.
    value: Expr | None
    # It is complete only after these.
    reduced: tuple[Loop, ...] = ()


@dataclass(frozen=True, eq=False)
class _Accumulator:
    var: Var
    place: tuple[Expr, ...]
    reduced: tuple[Loop, ...]
    start: Expr


_Pending = dict[Cell, tuple[tuple[Expr, ...], Expr]]


class Flow:
    """`outputs` are the written buffers that outlive the runs. Raises NotFlat."""

    def __init__(self, runs: Sequence[Run], outputs: Collection[Var]) -> None:
        self.steps: list[Step] = []
        # Does a step store an element's old value, where the script stores nothing?
        self.stores_unchanged = False
        # Stand-ins for what each output held at first.
        self.before = {buffer: tirx.decl_buffer(buffer.shape, buffer.dtype, "before") for buffer in outputs}
        self._runs = runs
        code = [stmt for run in runs for stmt in run.body]
        uses = [(x.source, x.indices) for x in loads(code)]
        uses += [(x.buffer, x.indices) for x in find(code, tirx.BufferStore)]
        self._written = {store.buffer for run in runs for store in run.stores}
        self._by_element = self._written - set(outputs)
        self._by_element -= {buffer for buffer, place in uses if None in map(constant, place)}
        self._names = {bind.var for bind in find(code, tirx.Bind)}
        self._last = {
            store.buffer: run for run in runs for store in run.stores if store.buffer in self.before
        }
        self._versions: dict[Cell, _Version] = {}
        self._allocated: dict[Var, tuple[Loop, ...]] = {}
        self._overwritten: list[tuple[Var, _Version]] = []
        for self._position, self._run in enumerate(runs):
            self._accumulators: dict[Cell, _Accumulator] = {}
            self._finish(self._under_guards())
        for buffer, earlier in self._overwritten:
            self._mapping(buffer, self._versions[buffer, ()], earlier.place or (), earlier.loops)

    def _under_guards(self) -> _Pending:
        pending: _Pending = {}
        self._guards = [self._value(guard, pending) for guard in self._run.guards]
        self._execute(self._run.body, pending)
        for guard in reversed(self._guards):
            pending = self._merged(guard, pending, {}, {})
        return pending

    def _execute(self, body: Sequence[Stmt], pending: _Pending) -> None:
        for stmt in body:
            if isinstance(stmt, tirx.Bind):
                value = self._held(self._value(stmt.value, pending), stmt.var.name)
                self._versions[stmt.var, ()] = _Version(self._run.loops, (), value)
            elif isinstance(stmt, tirx.BufferStore):
                place = tuple(self._value(index, pending) for index in stmt.indices)
                cell, value = self._cell(stmt.buffer, stmt.indices), self._value(stmt.value, pending)
                if loads(list(place)) or not same(list(place), list(pending.get(cell, (place,))[0])):
                    raise NotFlat
                pending[cell] = place, value
            elif isinstance(stmt, tirx.IfThenElse):
                condition = self._held(self._value(stmt.condition, pending), "holds")
                yes = self._branch(condition, stmt.then_case, pending)
                no = self._branch(tirx.Not(condition), stmt.else_case, pending)
                pending.update(self._merged(condition, yes, no, pending))
            elif isinstance(stmt, tirx.AllocBuffer):
                self._allocated[stmt.buffer] = self._run.loops
            elif not isinstance(stmt, tirx.Evaluate):
                raise NotFlat

    def _branch(self, guard: Expr, body: Stmt | None, pending: _Pending) -> _Pending:
        """What it stores."""
        own = dict(pending)
        self._guards.append(guard)
        self._execute([] if body is None else statements(body), own)
        self._guards.pop()
        stored = {
            self._cell(s.buffer, s.indices) for s in ([] if body is None else find(body, tirx.BufferStore))
        }
        return {cell: held for cell, held in own.items() if cell in stored}

    def _merged(self, condition: Expr, yes: _Pending, no: _Pending, earlier: _Pending) -> _Pending:
        merged: _Pending = {}
        for cell, (place, _) in (no | yes).items():
            sides = []
            for side in (yes, no):
                if (held := side.get(cell) or earlier.get(cell)) is None:
                    if cell[0] in self.before and cell not in self._versions:
                        # The condition may be all that keeps the place within the output.
                        if not self._walks_whole(cell[0], place):
                            raise NotFlat
                        self.stores_unchanged = True
                    held = place, self._read(cell, place, anywhere=True)
                if not same(list(held[0]), list(place)):
                    raise NotFlat
                sides.append(held[1])
            merged[cell] = place, tirx.if_then_else(condition, *sides)
        return merged

    def _walks_whole(self, buffer: Var, place: Sequence[Expr]) -> bool:
        extents = {loop.var: loop.extent for loop in self._run.loops}
        return all(
            isinstance(index, ir.Var) and index in extents and same(extents[index], length)
            for index, length in zip(place, buffer.shape, strict=True)
        )

    def _cell(self, buffer: Var, indices: Sequence[Expr]) -> Cell:
        return buffer, tuple(map(constant, indices)) if buffer in self._by_element else ()

    def _value(self, expr: Expr, pending: _Pending) -> Expr:
        named = {var: self._named(var) for var in scalars(expr) if var in self._names}

        def loaded(load: Expr) -> Expr:
            if load.source not in self._written:
                return load
            cell, place = self._cell(load.source, load.indices), tuple(substitute(list(load.indices), named))
            if cell not in pending:
                return self._read(cell, place)
            if not same(list(pending[cell][0]), list(place)):
                raise NotFlat
            if not self._guards:
                pending[cell] = place, self._held(pending[cell][1], load.source.name)
            return pending[cell][1]

        # Names go in last, since the loads in their values have been followed already.
        value = substitute(rewrite(expr, ir.TensorLoad, loaded), named)
        if len(find(value, ir.Expr)) > _MOST_NODES:
            raise NotFlat
        return value

    def _named(self, var: Var) -> Expr:
        if (version := self._versions.get((var, ()))) is None or version.value is None:
            raise NotFlat
        if self._run.loops[: len(version.loops)] != version.loops:
            raise NotFlat
        return version.value

    def _read(self, cell: Cell, place: tuple[Expr, ...], anywhere: bool = False) -> Expr:
        """With `anywhere`, the value may be worked out where the script would not have loaded it."""
        buffer, loops = cell[0], self._run.loops
        version = self._versions.get(cell) or _Version(self._allocated.get(buffer, ()), None, None)
        carrying = loops[_shared(version.loops, loops) :]
        carried = [
            (run, loop)
            for run in self._runs[self._position :]
            for store in run.stores
            if self._cell(store.buffer, store.indices) == cell
            for loop in carrying
            if loop in run.loops and not separates(loop, place, store.indices)
        ]
        if not carried:
            return self._at(buffer, version, place, anywhere)
        reduced = tuple(loop for loop in carrying if any(loop is own for _, own in carried))
        if any(run is not self._run for run, _ in carried) or {x.var for x in reduced} & set(
            scalars(list(place))
        ):
            raise NotFlat
        if cell not in self._accumulators:
            start = self._at(buffer, version, place, anywhere=True)
            self._accumulators[cell] = _Accumulator(
                tirx.Var("total", dtype_of(buffer)), place, reduced, start
            )
        if not same(list(self._accumulators[cell].place), list(place)):
            raise NotFlat
        return self._accumulators[cell].var

    def _at(self, buffer: Var, version: _Version, place: tuple[Expr, ...], anywhere: bool) -> Expr:
        if version.place is None:
            # The script leaves open what a new scratch array holds.
            first = self.before.get(buffer)
            return tirx.const(0, dtype_of(buffer)) if first is None else tirx.BufferLoad(first, list(place))
        if version.value is None or set(version.reduced) & set(self._run.loops):
            raise NotFlat
        # A later iteration of a loop that has ended may have stored over it, by an earlier statement.
        ended = set(version.loops) - set(self._run.loops) - set(version.reduced)
        for run in self._runs:
            others = [store.indices for store in run.stores if store.buffer.same_as(buffer)]
            if not all(separates(x, version.place, own) for x in ended & set(run.loops) for own in others):
                raise NotFlat
        return substitute(version.value, self._mapping(buffer, version, place, self._run.loops, anywhere))

    def _mapping(
        self,
        buffer: Var,
        version: _Version,
        place: Sequence[Expr],
        loops: Sequence[Loop],
        anywhere: bool = False,
    ) -> dict[Var, Expr]:
        """The iteration of the version's own loops that stored this place."""
        inner = version.loops[_shared(version.loops, loops) :]
        own = {loop.var: loop.extent for loop in inner if loop not in version.reduced}
        extents, found = {loop.var: loop.extent for loop in loops}, dict[Var, Expr]()
        for stored, index, length in zip(version.place or (), place, buffer.shape, strict=True):
            if isinstance(stored, ir.Var) and stored in own and stored not in found:
                walks = isinstance(index, ir.Var) and index in extents and same(extents[index], own[stored])
                if not walks and (anywhere or not same(own[stored], length)):
                    raise NotFlat
                found[stored] = index.astype(dtype_of(stored))
            elif not same(stored, index):
                raise NotFlat
        if found.keys() != own.keys():
            raise NotFlat
        return found

    def _varies(self, value: Expr) -> bool:
        """Does it depend on the running value of a reduction?"""
        return not {held.var for held in self._accumulators.values()}.isdisjoint(scalars(value))

    def _is_local(self, value: Expr) -> bool:
        """Can it be worked out only by the step that updates what it reads?"""
        return self._varies(value) or not sources(value).isdisjoint(self.before.values())

    def _held(self, value: Expr, name: str) -> Expr:
        """A load from an array of its own, unless it must be or is better written out where it is used."""
        if self._is_local(value):
            return value
        bare = value.value if isinstance(value, tirx.Cast) else value
        cheap = not (is_float(dtype_of(value)) and loads(value)) or isinstance(bare, ir.TensorLoad)
        if (cheap or self._guards) and len(find(value, ir.Expr)) <= _SMALL and not costly([value]):
            return value
        if any(map(self._is_local, self._guards)):
            return value
        # One by one, since a condition may load what only those before it keep in bounds.
        for guard in reversed(self._guards):
            value = tirx.if_then_else(guard, value, tirx.const(0, dtype_of(value)))
        spatial = tuple(loop for loop in self._run.loops if loop.var in set(scalars(value)))
        element = _element(name, dtype_of(value), spatial)
        self.steps.append(
            Step(self._run.name, spatial, (), (Write(element.source, tuple(element.indices), value),))
        )
        return element

    def _finish(self, pending: _Pending) -> None:
        loops, self._guards = self._run.loops, []
        for cell, version in self._versions.items():
            if cell[0] in self._names and version.value is not None and self._varies(version.value):
                self._versions[cell] = replace(version, value=None)
        for cells in self._together(pending):
            self._reduce(cells, pending)
        for cell, (place, value) in pending.items():
            if cell not in self._accumulators:
                self._store(cell, _Version(loops, place, None if self._varies(value) else value))

    def _store(self, cell: Cell, version: _Version) -> None:
        buffer, place, value = cell[0], version.place or (), version.value
        if self._last.get(buffer) is self._run:
            if value is None:
                raise NotFlat
            if not same(value, whole := tirx.BufferLoad(buffer, list(place))):
                spatial = tuple(loop for loop in version.loops if loop not in version.reduced)
                self.steps.append(Step(self._run.name, spatial, (), (Write(buffer, place, value),)))
            value = whole
        elif value is not None:
            value = self._held(value, buffer.name)
            self._overwritten += [(buffer, version)] * (buffer in self.before)
        elif buffer in self.before:
            raise NotFlat
        self._versions[cell] = replace(version, value=value)

    def _together(self, pending: _Pending) -> Iterator[list[Cell]]:
        """The accumulators, in sets that don't read each other."""
        cells = {held.var: cell for cell, held in self._accumulators.items()}
        sets: list[set[Cell]] = []
        for cell, held in self._accumulators.items():
            if cell not in pending or not same(list(pending[cell][0]), list(held.place)):
                raise NotFlat
            own = {cell, *(cells[var] for var in scalars(pending[cell][1]) if var in cells)}
            sets = [*(s for s in sets if not s & own), own.union(*(s for s in sets if s & own))]
        return ([cell for cell in self._accumulators if cell in found] for found in sets)

    def _reduce(self, cells: Sequence[Cell], pending: _Pending) -> None:
        held = [self._accumulators[cell] for cell in cells]
        reduced = held[0].reduced
        if any(other.reduced != reduced for other in held):
            raise NotFlat
        spatial = tuple(loop for loop in self._run.loops if loop not in reduced)
        updates, steps = [pending[cell][1] for cell in cells], [loop.var for loop in reduced]
        values = as_reductions([h.var for h in held], [h.start for h in held], updates, steps)
        totals, starts, results = list[Expr](), list[Expr](), list[Expr]()
        for (buffer, _), own, value in zip(cells, held, values, strict=True):
            # A sum onto what the output held is made apart, and added to that in place.
            in_place = self.before.get(buffer) in sources(own.start)
            apart = in_place and len(held) == 1 and only_adds(own.var, value)
            final = self._last.get(buffer) is self._run and not in_place
            scratch = _element(buffer.name, dtype_of(buffer), spatial)
            totals.append(tirx.BufferLoad(buffer, list(own.place)) if final else scratch)
            starts.append(tirx.const(0, dtype_of(buffer)) if apart else own.start)
            results.append(own.start + totals[-1] if apart else totals[-1])
        named: Mapping[Var, Expr] = {own.var: total for own, total in zip(held, totals, strict=True)}
        parts = zip(totals, substitute(values, named), starts, strict=True)
        writes = tuple(
            Write(total.source, tuple(total.indices), value, start) for total, value, start in parts
        )
        self.steps.append(Step(self._run.name, spatial, reduced, writes))
        for cell, own, result in zip(cells, held, results, strict=True):
            self._store(cell, _Version(self._run.loops, own.place, result, reduced))


def _shared(one: Sequence[Loop], other: Sequence[Loop]) -> int:
    """How many outer loops they have in common."""
    return sum(a is b for a, b in zip(one, other, strict=False))


def _element(name: str, dtype: str, loops: Sequence[Loop]) -> Expr:
    """Of a new array with an axis for each loop."""
    return tirx.BufferLoad(tirx.decl_buffer([x.extent for x in loops], dtype, name), [x.var for x in loops])
