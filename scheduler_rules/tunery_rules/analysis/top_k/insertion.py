"""One pass that keeps the best so far in order. Each step is shown to be an insertion, wherever it falls."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tvm import tirx

from tunery_core.ir import dtype_of, find, sequence, serial, sources, stored_in
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.rows import Unrecognised, steps_of
from tunery_rules.analysis.top_k.interpreter import SPOILED, Cell, Cells, Interpreter
from tunery_rules.analysis.top_k.order import TIES, Element, Key, Position, Ties, winner
from tunery_rules.analysis.top_k.selection import MOST_PICKS, Keys, TopK

# For each cell of the sorted list: its rank, and whether it holds a `Key` or a `Position`.
_Slots = dict[Cell, tuple[int, Any]]
# The list, a new element, and the list after it.
_Case = tuple[list[Element], Element, list[Element]]

_OUTSIDER = Element(None, -2 * MOST_PICKS, kind="outsider")
# Ties that follow no rule take a case for each length of the list, too.
_MOST_WITHOUT_TIES = 64


def by_insertion(keys: Keys, greatest: bool) -> TopK:
    parts = steps_of(keys.rows.body)
    at = next(
        (n for n, x in enumerate(parts) if isinstance(x, tirx.For) and x.loop_var.same_as(keys.position)),
        None,
    )
    if at is None or not sources(keys.value).isdisjoint(stored_in(parts)):
        raise Unrecognised("it is not one pass along the row")
    before, loop, after = parts[:at], parts[at], parts[at + 1 :]
    machine = Interpreter(keys.rows, keys.value, keys.position, greatest)
    machine.statement(sequence(before))()
    first, visit, stored = (
        dict(machine.cells),
        machine.visitor(loop),
        set(map(machine.number, stored_in(loop))),
    )
    count, found = _slots(machine, visit)
    fixed = {cell: value for cell, value in first.items() if cell[0] not in stored}
    refusal = Unrecognised("a step doesn't insert its element into a sorted list")
    for ties in TIES[: 2 + (count <= _MOST_WITHOUT_TIES)]:
        if (proved := _kept(machine, visit, fixed, found, count, ties)) is None:
            continue
        slots, spoiled = proved
        try:
            _check_unused(machine, keys, fixed, spoiled, after)
            break
        except Unrecognised as reason:
            refusal = reason
    else:
        raise refusal
    starts = {first.get(cell) for cell, (_, kind) in slots.items() if kind is Key}
    if len(starts) != 1 or not machine.order.is_floor(starts.pop()):
        raise Unrecognised("its list doesn't start from one value that the best elements beat")

    def finish(values: Var, positions: Var) -> Stmt:
        return sequence([*before, *_stores(machine, loop, slots, values, positions), *after])

    return TopK(keys, count, machine.order, ties, finish)


def _check_unused(
    machine: Interpreter, keys: Keys, fixed: Cells, spoiled: set[Cell], after: list[Stmt]
) -> None:
    lost = {machine.buffers[number] for number, _ in spoiled}
    if not lost <= set(keys.rows.scratch):
        raise Unrecognised("its results depend on more than the top k")
    if lost & sources(after):
        machine.cells = fixed | dict.fromkeys(spoiled, SPOILED)
        machine.statement(sequence(after))()


def _slots(machine: Interpreter, visit: Callable[[Element], Cells]) -> tuple[int, _Slots]:
    """A guess, from where ever worse elements come to lie."""
    for rank in range(MOST_PICKS + 2):
        visit(winner(rank, None))
        held = {cell: x for cell, x in machine.cells.items() if isinstance(x, Key | Position)}
        if rank and Key(winner(rank - 1, None)) not in held.values():
            ranks = {
                cell: (x.element.name, type(x)) for cell, x in held.items() if x.element.kind == "winner"
            }
            if rank == 1 or any(type(index) is not int for _, place in ranks for index in place):
                raise Unrecognised("no list holds on to the best element so far")
            return rank - 1, {
                cell: (n, kind) for cell, (n, kind) in ranks.items() if isinstance(n, int) and n < rank - 1
            }
    raise Unrecognised(f"it keeps more than {MOST_PICKS} elements")


def _cases(count: int, ties: Ties) -> Iterator[_Case]:
    if ties is None:
        for filled in range(count + 1):
            held = [winner(2 * rank + 1, None) for rank in range(filled)] + [_OUTSIDER] * (count - filled)
            yield held, Element("new", _OUTSIDER.level, kind="outsider"), held
            for place in range(filled + 1) if filled < count else ():
                yield held, (new := winner(2 * place, None)), [*held[:place], new, *held[place:-1]]
        return
    for place in range(count + 1):
        # The new one may equal those on one side, and differs from those on the other.
        held = [Element(rank, rank < place, rank) for rank in range(count)]
        new = Element("new", ties == "first", place - 0.5)
        yield held, new, [*held[:place], new, *held[place:]][:count]


def _kept(
    machine: Interpreter,
    visit: Callable[[Element], Cells],
    fixed: Cells,
    slots: _Slots,
    count: int,
    ties: Ties,
) -> tuple[_Slots, set[Cell]] | None:
    """The slots that stay right in every case, and the other cells that a step may change."""

    def content(kind: Any, element: Element) -> Any:
        return None if element is _OUTSIDER and kind is Position else kind(element)

    while {rank for rank, kind in slots.values() if kind is Key} == set(range(count)):
        changed, wrong = set[Cell](), set[Cell]()
        for held, new, wanted in _cases(count, ties):
            machine.cells = fixed | {cell: content(kind, held[rank]) for cell, (rank, kind) in slots.items()}
            try:
                changed.update(visit(new))
            except Unrecognised:
                machine.is_visiting, machine.undecided = False, 0
                return None
            for cell, (rank, kind) in slots.items():
                now = machine.cells[cell]
                if wanted[rank] is not _OUTSIDER:
                    wrong.update([cell] * (now != kind(wanted[rank])))
                elif kind is Key and not (isinstance(now, Key) and now.element.kind == "outsider"):
                    wrong.add(cell)
            if wrong:
                break
        else:
            return slots, changed - set(slots)
        slots = {cell: slot for cell, slot in slots.items() if cell not in wrong}
    return None


def _stores(machine: Interpreter, loop: Stmt, slots: _Slots, values: Var, positions: Var) -> Iterator[Stmt]:
    """A buffer that holds the list from its first element on gets a loop."""
    models = {machine.number(store.buffer): store for store in find(loop, tirx.BufferStore)}

    def store(number: int, place: list[Expr], kind: Any, rank: Expr) -> Stmt:
        model, indices = models[number], list(models[number].indices)
        for axis, index in zip(machine.axes(model.buffer, indices), place, strict=True):
            indices[axis] = index.astype(dtype_of(indices[axis]))
        value = (values if kind is Key else positions)[rank].astype(dtype_of(model.buffer))
        return tirx.BufferStore(model.buffer, value, indices)

    for number, group in itertools.groupby(sorted(slots), lambda cell: cell[0]):
        own = [(cell[1], *slots[cell]) for cell in group]
        (start, _, kind), rank = own[0], tirx.Var("rank", "int32")
        for axis in range(len(start)):
            if own == [((*start[:axis], n, *start[axis + 1 :]), n, kind) for n in range(len(own))]:
                place = [rank if other == axis else tirx.const(index) for other, index in enumerate(start)]
                yield serial(rank, tirx.const(len(own)), store(number, place, kind, rank))
                break
        else:
            yield from (store(number, list(map(tirx.const, at)), kind, tirx.const(n)) for at, n, kind in own)
