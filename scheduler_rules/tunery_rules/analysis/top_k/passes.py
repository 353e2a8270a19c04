"""One pass for each pick. Each is shown to end as if it had met only the best element that is left."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from tunery_core.ir import find, loads, rewrite, same, scalars, sequence, serial, sources, stored_in
from tunery_core.nodes import Stmt, Var
from tunery_rules.analysis.rows import Unrecognised
from tunery_rules.analysis.top_k.interpreter import SPOILED, Cell, Cells, Interpreter
from tunery_rules.analysis.top_k.order import Element, Key, Position, Ties, winner
from tunery_rules.analysis.top_k.selection import MOST_PICKS, Keys, TopK


def by_passes(keys: Keys, greatest: bool, ties: Ties) -> TopK:
    run = _Passes(keys, greatest, ties)
    machine, scratch = run.machine, set(keys.rows.scratch)
    machine.statement(keys.rows.body)()
    if not run.count:
        raise Unrecognised("no pass picks an element")
    if any(x is SPOILED and machine.buffers[cell[0]] not in scratch for cell, x in machine.cells.items()):
        raise Unrecognised("its results depend on more than the top k")

    def finish(values: Var, positions: Var) -> Stmt:
        done = tirx.decl_buffer([1], "int32", "passes", scope="local")

        def shortened(loop: Stmt) -> Stmt:
            if loop.loop_var in run.passes:
                value = values[done[0]] if sources(keys.value).isdisjoint(stored_in(keys.rows.body)) else None
                once = keys.iteration(loop, value, positions[done[0]])
                return sequence([once, tirx.BufferStore(done, done[0] + 1, [0])])
            if loop.loop_var not in run.fills or not scratch.issuperset(stored_in(loop)):
                return loop
            rank = tirx.Var("rank", "int32")
            return serial(rank, tirx.const(run.count), keys.iteration(loop, values[rank], positions[rank]))

        return sequence(
            [tirx.BufferStore(done, tirx.const(0), [0]), rewrite(keys.rows.body, tirx.For, shortened)]
        )

    return TopK(keys, run.count, machine.order, ties, finish)


class _Passes:
    def __init__(self, keys: Keys, greatest: bool, ties: Ties) -> None:
        self.machine = Interpreter(keys.rows, keys.value, keys.position, greatest)
        self.machine.along_row = self._along_row
        self.count, self.passes, self.fills = 0, set[Var](), set[Var]()
        self._keys, self._ties = keys, ties
        if sources(keys.value) & stored_in(keys.rows.body):
            load = keys.value
            axes = (
                self.machine.axes(load.source, list(load.indices)) if isinstance(load, ir.TensorLoad) else []
            )
            if not same([load.indices[axis] for axis in axes], [keys.position]):
                raise Unrecognised("it changes what its keys are worked out from")
            self.machine.filled[self.machine.number(keys.value.source)] = Key

    def _along_row(self, loop: Stmt) -> Callable[[], None] | None:
        var, stores = loop.loop_var, find(loop.body, tirx.BufferStore)
        indexed = var in set(scalars([list(access.indices) for access in (*loads(loop.body), *stores)]))
        if not indexed or not same(loop.extent, self._keys.length):
            return None
        is_fill = all(any(index.same_as(var) for index in store.indices) for store in stores)
        (self.fills if is_fill else self.passes).add(var)
        step = functools.partial(self._fill if is_fill else self._pass, self.machine.visitor(loop))

        def run() -> None:
            if self.machine.is_visiting or self.machine.undecided:
                raise Unrecognised("a pass along the row lies in another, or under a test of data")
            step()

        return run

    def _fill(self, visit: Callable[[Element], Cells]) -> None:
        element = Element("any", 0)
        for (number, place), value in self.machine.undo(visit(element)).items():
            is_plain = value == Key(element) or isinstance(value, int | float)
            if self.count or place != (Position(element),) or not is_plain or number in self.machine.filled:
                raise Unrecognised("it fills an array along the row with more than the keys or a constant")
            self.machine.filled[number] = Key if isinstance(value, Key) else value

    def _pass(self, visit: Callable[[Element], Cells]) -> None:
        machine, rank, ties = self.machine, self.count, self._ties
        if rank == MOST_PICKS:
            raise Unrecognised(f"it keeps more than {MOST_PICKS} elements")
        best = winner(rank, ties, position=0)
        # An equal may lie only on the side that loses a tie.
        before, after = (
            [
                Element("other", best.level - (0 if ties == side else 0.5), rank + 0.5, "outsider", position),
                *(winner(earlier, ties, position) for earlier in range(rank)),
            ]
            for side, position in (("last", -1), ("first", 1))
        )
        alone = machine.undo(visit(best))
        changed = self._settled(visit, before) | set(visit(best)) | self._settled(visit, after)
        for cell in changed | set(alone):
            value = machine.cells.get(cell)
            is_known = isinstance(value, int | float) or (
                isinstance(value, Key | Position) and value.element.kind == "winner"
            )
            if any(isinstance(index, Position) for index in cell[1]):
                raise Unrecognised("a pass changes an array along the row")
            machine.cells[cell] = _unplaced(value) if is_known and value == alone.get(cell) else SPOILED
        self.count += 1

    def _settled(self, visit: Callable[[Element], Cells], elements: Sequence[Element]) -> set[Cell]:
        """Takes in any number of these, in any order. Gives the cells that they may change."""
        machine, changed, idle = self.machine, set[Cell](), 0
        for element in itertools.cycle(elements):
            idle += 1
            for cell, value in machine.undo(visit(element)).items():
                machine.is_visiting = True
                old, machine.is_visiting = machine.read(cell), False
                new = machine.order.either(old, _nameless(value))
                if type(new) is not type(old) or new != old:
                    machine.cells[cell], idle = new, 0
                    changed.add(cell)
                elif new is None:
                    changed.add(cell)
            if idle == len(elements):
                break
        return changed


def _nameless(value: Any) -> Any:
    """The next outsider is another one."""
    if not isinstance(value, Key | Position) or value.element.kind != "outsider":
        return None if value != value else value
    return Key(replace(value.element, name=None, position=None)) if isinstance(value, Key) else None


def _unplaced(value: Any) -> Any:
    """Positions were told from this pass's pick."""
    return type(value)(replace(value.element, position=None)) if isinstance(value, Key | Position) else value
