"""Runs a row's code on what `order.py` knows. Where a test could go either way, both ways are taken."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir, tirx

from tunery_core.extremes import choice_of
from tunery_core.ir import (
    call_name,
    dtype_of,
    is_constant,
    is_float,
    numpy_dtype,
    same,
    scalars,
    sources,
    stored_in,
    substitute,
)
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.rows import Rows, Unrecognised, steps_of
from tunery_rules.analysis.top_k.order import Count, Element, Key, Order, Position

# A buffer's number, and the indices that don't choose the row.
Cell = tuple[int, tuple[Any, ...]]
Cells = dict[Cell, Any]
# In a cell whose content depends on the elements that lost.
SPOILED = object()

_TESTS = {
    **{tirx.LT: operator.lt, tirx.LE: operator.le, tirx.GT: operator.gt, tirx.GE: operator.ge},
    **{tirx.EQ: operator.eq, tirx.NE: operator.ne},
}
_ARITHMETIC = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}
_MOST_STEPS = 1_000_000
_ABSENT = object()


def holds_all(source: str, dtype: str) -> bool:
    """Does a cast keep every value?"""
    if source == dtype or is_float(source) != is_float(dtype):
        return source == dtype
    return numpy_dtype(source).itemsize < numpy_dtype(dtype).itemsize and (
        dtype[0] != "u" or source[0] == "u"
    )


class Interpreter:
    """A value is a number, a `Key`, a `Position`, a `Count`, or None for any."""

    def __init__(self, rows: Rows, key: Expr, position: Var, greatest: bool) -> None:
        self.order, self.cells = Order(greatest), Cells()
        # For each cell that is stored to, what it held before.
        self.changes = Cells()
        # What an array along the row holds where `cells` doesn't say: a number, or `Key` for the element's.
        self.filled: dict[int, Any] = {}
        self.buffers: list[Var] = []
        # Runs a loop along the row, or gives None for any other.
        self.along_row: Callable[[Stmt], Callable[[], None] | None] = lambda _: None
        self.is_visiting = False
        # How many of the tests around the present statement could go either way.
        self.undecided = 0
        self._stored = stored_in(rows.body)
        self._rows, self._key, self._position = set(rows.variables), key, position
        self._names: dict[Var, list[Any]] = {}
        self._by_position: dict[int, bool] = {}
        self._steps = 0

    def number(self, buffer: Var) -> int:
        if buffer not in set(self.buffers):
            self.buffers.append(buffer)
        return next(at for at, other in enumerate(self.buffers) if other.same_as(buffer))

    def axes(self, buffer: Var, indices: list[Expr]) -> list[int]:
        """Those that don't choose the row."""
        return [
            at
            for at, index in enumerate(indices)
            if not (isinstance(index, ir.Var) and index in self._rows)
            and not is_constant(buffer.shape[at], 1)
        ]

    def place(self, var: Var, element: Element) -> None:
        self._name(var)[0] = Position(element)

    def visitor(self, loop: Stmt) -> Callable[[Element], Cells]:
        """One iteration of a loop along the row. It gives the `changes`."""
        body, own = self.statement(loop.body), self._name(loop.loop_var)

        def visit(element: Element) -> Cells:
            own[0], self.is_visiting, self.changes = Position(element), True, {}
            body()
            self.is_visiting = False
            return self.changes

        return visit

    def undo(self, changes: Cells) -> Cells:
        """Gives what the cells held until now."""
        now = {cell: self.cells[cell] for cell in changes}
        self.cells.update(changes)
        for cell in (cell for cell, old in changes.items() if old is _ABSENT):
            del self.cells[cell]
        return now

    def read(self, cell: Cell) -> Any:
        if (value := self.cells.get(cell, _ABSENT)) is _ABSENT:
            value = self.filled.get(cell[0])
            if value is Key and not isinstance(cell[1][0], Position):
                raise Unrecognised(f"{self.buffers[cell[0]].name} is read at a fixed place")
            return Key(cell[1][0].element) if value is Key else value
        if value is SPOILED and not self.is_visiting:
            raise Unrecognised(f"what {self.buffers[cell[0]].name} holds depends on more than the top k")
        return None if value is SPOILED else value

    def write(self, cell: Cell, value: Any) -> None:
        self.changes.setdefault(cell, self.cells.get(cell, _ABSENT))
        self.cells[cell] = value

    def statement(self, stmt: Stmt) -> Callable[[], None]:
        if isinstance(stmt, tirx.BufferStore):
            cell, value = self.cell(stmt.buffer, list(stmt.indices)), self.expression(stmt.value)
            return lambda: self.write(cell(), value())
        if isinstance(stmt, tirx.Bind):
            name, value = self._name(stmt.var), self.expression(stmt.value)
            return lambda: name.__setitem__(0, value())
        if isinstance(stmt, tirx.IfThenElse):
            return self._branch(stmt)
        if isinstance(stmt, tirx.For):
            return self.along_row(stmt) or self._loop(stmt)
        if not isinstance(stmt, tirx.SeqStmt | tirx.Evaluate):
            raise Unrecognised("it has more than loops, tests and stores")
        parts = list(map(self.statement, steps_of(stmt)))

        def in_turn() -> None:
            for part in parts:
                part()

        return in_turn

    def cell(self, buffer: Var, indices: list[Expr]) -> Callable[[], Cell]:
        number, parts = (
            self.number(buffer),
            [self.expression(indices[at]) for at in self.axes(buffer, indices)],
        )

        def found() -> Cell:
            place = tuple([part() for part in parts])
            by_position = len(place) == 1 and type(place[0]) is Position
            known = by_position or all(type(index) is int for index in place)
            if known and self._by_position.setdefault(number, by_position) == by_position:
                if by_position and place[0].element.position is not None:
                    own = place[0].element
                    place = (Position(Element(own.name, own.level, own.order, own.kind)),)
                return number, place
            raise Unrecognised(f"it can't be told which element of {buffer.name} is used")

        return found

    def expression(self, expr: Expr) -> Callable[[], Any]:
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            with np.errstate(over="ignore"):
                number = (
                    float(np.asarray(expr.value).astype(numpy_dtype(dtype_of(expr))))
                    if is_float(dtype_of(expr))
                    else int(expr.value)
                )
            return lambda: number
        if isinstance(expr, ir.Var):
            name = self._name(expr)
            return lambda: name[0]
        if (own := self._key_position(expr)) is not None:
            return lambda: Key(own[0].element) if type(own[0]) is Position else None
        if isinstance(expr, ir.TensorLoad):
            return self._load(expr)
        if choice := choice_of(expr):
            test, yes, no = map(self.expression, choice)
            return lambda: (
                self.order.either(yes(), no()) if (taken := test()) is None else yes() if taken else no()
            )
        if isinstance(expr, tirx.Cast):
            return self._cast(expr)
        if isinstance(expr, ir.Call | tirx.Not | tirx.BitwiseNot):
            operands = list(map(self.expression, expr.args if isinstance(expr, ir.Call) else [expr.a]))
            unary = (
                _not if isinstance(expr, tirx.Not) else _is_nan if call_name(expr) == "isnan" else _anything
            )
            return lambda: unary(*[operand() for operand in operands])
        a, b, binary = self.expression(expr.a), self.expression(expr.b), self._binary(expr)
        return lambda: binary(a(), b())

    def _name(self, var: Var) -> list[Any]:
        return self._names.setdefault(var, [None])

    def _key_position(self, expr: Expr) -> list[Any] | None:
        if type(expr) is type(self._key) and self._stored.isdisjoint(sources(expr)):
            for var in scalars(expr):
                if dtype_of(var) == dtype_of(self._position) and same(
                    expr, substitute(self._key, {self._position: var})
                ):
                    return self._name(var)
        return None

    def _load(self, load: Expr) -> Callable[[], Any]:
        if load.source not in self._stored:
            indices = list(map(self.expression, load.indices))
            return lambda: _anything(*[index() for index in indices])
        cell = self.cell(load.source, list(load.indices))
        return lambda: self.read(cell())

    def _cast(self, cast: Expr) -> Callable[[], Any]:
        value, dtype = self.expression(cast.value), dtype_of(cast)
        keeps_keys, keeps_positions = (
            holds_all(dtype_of(self._key), dtype),
            dtype in ("int32", "int64", "uint32"),
        )

        widens = holds_all(dtype_of(cast.value), dtype)

        def converted() -> Any:
            if isinstance(own := value(), Key | Position | Count):
                if not isinstance(own, Key):
                    return own if keeps_positions else None
                # Any other may be a starting value, which the keys' dtype doesn't hold.
                return own if widens or (keeps_keys and own.element.is_in_row) else None
            if own is None or (is_float(dtype_of(cast.value)) and not is_float(dtype)):
                return None
            with np.errstate(all="ignore"):
                number = np.asarray(own).astype(numpy_dtype(dtype))
            return float(number) if is_float(dtype) else int(number)

        return converted

    def _binary(self, expr: Expr) -> Callable[[Any, Any], Any]:
        kind, dtype = type(expr), dtype_of(expr)

        def compared(a: Any, b: Any) -> int | None:
            if isinstance(a, int | float) and isinstance(b, int | float):
                return int(test(a, b))
            if a != a or b != b:
                return None
            outcomes = {test(sign, 0) for sign in self.order.signs(a, b)}
            return int(outcomes.pop()) if len(outcomes) == 1 else None

        def extreme(a: Any, b: Any) -> Any:
            if a != a or b != b:
                return None
            return a if compared(a, b) else b if compared(b, a) else self.order.either(a, b)

        def logical(a: Any, b: Any) -> int | None:
            return decisive if decisive in (a, b) else None if a is None or b is None else 1 - decisive

        def arithmetic(a: Any, b: Any) -> Any:
            if kind is tirx.Add and {type(a), type(b)} == {Count, int}:
                return Count(a.more + b if isinstance(a, Count) else b.more + a)
            if type(a) is int and type(b) is int and kind in _ARITHMETIC and dtype in ("int32", "int64"):
                return found if abs(found := _ARITHMETIC[kind](a, b)) < 2**31 else None
            return None

        if kind in _TESTS or kind in (tirx.Max, tirx.Min):
            test = _TESTS.get(kind, operator.ge if kind is tirx.Max else operator.le)
            return compared if kind in _TESTS else extreme
        decisive = int(kind in (tirx.Or, tirx.BitwiseOr))
        is_logical = dtype == "bool" and kind in (tirx.Or, tirx.And, tirx.BitwiseOr, tirx.BitwiseAnd)
        return logical if is_logical else arithmetic

    def _branch(self, stmt: Stmt) -> Callable[[], None]:
        test = self.expression(stmt.condition)
        arms = [self.statement(arm or tirx.Evaluate(0)) for arm in (stmt.else_case, stmt.then_case)]

        def branch() -> None:
            if (taken := test()) is not None:
                return arms[bool(taken)]()
            outer, outcomes = self.changes, []
            self.undecided += 1
            for arm in arms:
                self.changes = {}
                arm()
                outcomes.append(self.undo(self.changes))
            self.changes = outer
            self.undecided -= 1
            for cell in outcomes[0] | outcomes[1]:
                self.write(
                    cell, self.order.either(*(x[cell] if cell in x else self.read(cell) for x in outcomes))
                )
            return None

        return branch

    def _loop(self, loop: Stmt) -> Callable[[], None]:
        name, extent, body = (
            self._name(loop.loop_var),
            self.expression(loop.extent),
            self.statement(loop.body),
        )

        def run() -> None:
            if type(length := extent()) is not int:
                raise Unrecognised("the length of one of its loops can't be told")
            self._steps += max(length, 0)
            if self._steps > _MOST_STEPS:
                raise Unrecognised("it takes too long to follow")
            for name[0] in range(length):
                body()

        return run


def _not(value: Any) -> int | None:
    return None if value is None else int(not value)


def _is_nan(value: Any) -> int | None:
    """A row with a NaN takes the script's own way."""
    return 0 if isinstance(value, Key) else int(value != value) if isinstance(value, float) else None


def _anything(*_: Any) -> None:
    return None
