"""Finds what data can make go wrong in a statement: an index out of bounds, or a division that traps."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tvm import ir, s_tir, sym, tirx

from tunery_core.bounds.data import DataFlow, listed
from tunery_core.bounds.integers import DIVISIONS, INT32_MAX, SUMS_AND_PRODUCTS, int64
from tunery_core.errors import Error
from tunery_core.ir import call_name, dtype_of, find, is_float, operands, same, scalars
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var

STATEMENTS = (tirx.BufferStore, tirx.Evaluate, tirx.Bind, tirx.IfThenElse, tirx.For, s_tir.SBlockRealize)
_GROWING = (*SUMS_AND_PRODUCTS, tirx.LShift)
_REMAINDERS = (tirx.Mod, tirx.FloorMod, tirx.BitwiseAnd)


@dataclass(frozen=True, eq=False)
class Fault:
    """`kind` names a Python exception. `template` has a `%lld` for each figure; `summary` has none."""

    happens: Expr
    kind: str
    summary: str
    template: str
    figures: tuple[Expr, ...] = ()

    def only_if(self, condition: Expr) -> "Fault":
        return replace(self, happens=tirx.if_then_else(condition, self.happens, tirx.const(False, "bool")))


class FaultFinder:
    def __init__(self, func: PrimFunc, on_gpu: bool) -> None:
        self._func, self._on_gpu = func, on_gpu
        self._flow = DataFlow(func)
        self._positions = {param: position for position, param in enumerate(func.params)}
        self._analyzer = sym.Analyzer()
        for size in scalars([list(param.shape) for param in func.params if tirx.is_buffer_var(param)]):
            self._analyzer.update(size, sym.ConstIntBound(1, INT32_MAX))

    def finds_any(self) -> bool:
        body = self._func.body
        places = [list(access.indices) for access in find(body, (ir.TensorLoad, tirx.BufferStore))]
        ranges = [[loop.min, loop.extent] for loop in find(body, tirx.For)]
        # This is far quicker than to ask for each statement.
        may = self._flow.is_data([places, ranges]) or any(map(self._may_trap, find(body, DIVISIONS)))
        return may and any(map(self.before, find(body, STATEMENTS)))

    def before(self, stmt: Stmt) -> list[Fault]:
        """Without those of the statements inside it. Each can be tested safely if none before it happens."""
        if isinstance(stmt, tirx.BufferStore):
            faults = self._within([stmt.value], as_value=True) + self._within(stmt.indices)
            faults += self._of_access(stmt.buffer, stmt.indices)
        elif isinstance(stmt, tirx.For):
            ends = [stmt.min, stmt.extent]
            casts = [cast for end in ends if self._flow.is_data(end) for cast in _widened(end)[1]]
            faults = self._within(ends) + [self._of_cast(cast) for cast in casts]
        elif isinstance(stmt, s_tir.SBlockRealize):
            faults = self._within([stmt.predicate])
            faults += [fault.only_if(stmt.predicate) for fault in self._within(stmt.iter_values)]
        else:
            faults = self._within([stmt.condition if isinstance(stmt, tirx.IfThenElse) else stmt.value])
        return [f for n, f in enumerate(faults) if not any(same(f.happens, e.happens) for e in faults[:n])]

    def _within(self, exprs: Iterable[Expr], as_value: bool = False) -> list[Fault]:
        """Where sizes alone decide an index, its divisors are tested before the call."""
        faults: list[Fault] = []
        for expr in exprs:
            if call_name(expr) == "if_then_else":
                condition, yes, no = expr.args
                faults += self._within([condition])
                faults += [fault.only_if(condition) for fault in self._within([yes], as_value)]
                faults += [fault.only_if(tirx.Not(condition)) for fault in self._within([no], as_value)]
                continue
            faults += self._within(operands(expr), as_value and not isinstance(expr, ir.TensorLoad))
            if isinstance(expr, ir.TensorLoad):
                faults += self._of_access(expr.source, expr.indices)
            elif (
                isinstance(expr, DIVISIONS)
                and (as_value or self._flow.is_data(expr))
                and self._may_trap(expr)
            ):
                faults += self._of_division(expr)
        return faults

    def _of_access(self, buffer: Var, indices: Sequence[Expr]) -> list[Fault]:
        faults, whole = [], self._flow.whole(buffer)
        for axis, (index, extent) in enumerate(zip(indices, buffer.shape, strict=True)):
            if not self._flow.is_data(index):
                continue
            inside = self._is_inside(index, extent)
            faults += self._overflows(index, outermost=not inside)
            if inside:
                continue
            (wide, casts), size, cause = _widened(index), extent.astype("int64"), self._cause(index)
            place = self._place(whole, axis)
            outside = Fault(
                _bits(wide) >= size.astype("uint64"),
                "IndexError",
                f"{cause} gives an index that is out of bounds for {place}",
                f"{cause} gives the index %lld, which is out of bounds for {place}, of size %lld",
                (wide, size),
            )
            faults += [*map(self._of_cast, casts), outside]
            if len(whole.shape) > len(buffer.shape):
                faults += self._of_inner_axes(index, whole)
        return faults

    def _overflows(self, expr: Expr, outermost: bool = False) -> list[Fault]:
        """TVM and the compilers assume that there is none, and would drop a clamp or a check on that ground.

        The outermost sums are checked in 64 bits, and what a remainder is taken of may wrap, as a hash does.
        """
        if isinstance(expr, (ir.TensorLoad, *_REMAINDERS)) or not self._flow.is_data(expr):
            return []
        if call_name(expr) == "if_then_else":
            condition, yes, no = expr.args
            branches = ((condition, yes), (tirx.Not(condition), no))
            return [fault.only_if(holds) for holds, branch in branches for fault in self._overflows(branch)]
        outermost &= isinstance(expr, SUMS_AND_PRODUCTS)
        faults = [fault for operand in operands(expr) for fault in self._overflows(operand, outermost)]
        if outermost or not isinstance(expr, _GROWING) or dtype_of(expr) not in ("int32", "int64"):
            return faults
        if dtype_of(expr) == "int32":
            wide = type(expr)(expr.a.astype("int64"), expr.b.astype("int64"))
            happens = _exceeds_32_bits(wide)
        else:
            a, b = expr.a.astype("float64"), expr.b.astype("float64")
            rough = a * tirx.exp2(b) if isinstance(expr, tirx.LShift) else type(expr)(a, b)
            happens = tirx.abs(rough) >= tirx.const(2.0**63 * 0.999, "float64")
        told = f"{self._cause(expr)} gives an index that overflows on its way"
        return [*faults, Fault(happens, "IndexError", told, told)]

    def _is_inside(self, index: Expr, extent: Expr) -> bool:
        """By its form, as a masked or a clamped index is. TVM takes every cast to keep its value."""
        if dtype_of(index) not in ("int32", "int64"):
            return False
        if isinstance(index, tirx.BitwiseAnd) and isinstance(index.b, tirx.IntImm) and index.b.value >= 0:
            return self._proves(index.b < extent)
        values = _outside_loads(index)
        wraps = [node for v in values if isinstance(v, _REMAINDERS) for node in _outside_loads(v)]
        wraps += [v for v in values if dtype_of(v) not in ("int32", "int64")]
        if any(isinstance(v, _GROWING) and self._flow.is_data(v) for v in wraps):
            return False
        if not all(_keeps_its_value(value) for value in values if isinstance(value, tirx.Cast)):
            return False
        size = extent.astype(dtype_of(index))
        return bool(self._analyzer.can_prove(index >= 0) and self._analyzer.can_prove(index < size))

    def _of_inner_axes(self, index: Expr, whole: Var) -> list[Fault]:
        """In a flat view: an index has left an inner axis if its terms carry into the axis before it."""
        strides = [
            math.prod(whole.shape[axis + 1 :], start=tirx.const(1, "int32"))
            for axis in range(len(whole.shape))
        ]
        by_axis: dict[int, list[Expr]] = {}
        for term in filter(self._flow.is_data, terms := _terms(index)):
            by_axis.setdefault(
                next(n for n, s in enumerate(strides) if self._proves(term % s == 0)), []
            ).append(term)
        by_axis.pop(0, None)
        rest = sum((term for term in terms if not self._flow.is_data(term)), tirx.const(0, "int32"))
        if by_axis and any(isinstance(term, tirx.Sub) or self._proves(term < 0) for term in terms):
            raise Error(
                f"this schedule hides an index of {whole.name} where it can't be checked; tune it again"
            )
        faults = []
        for axis, own in by_axis.items():
            row, moved = strides[axis - 1].astype("int64"), _widened(sum(own, rest))[0]
            told = f"{self._cause(own)} gives an index that is out of bounds for {self._place(whole, axis)}"
            faults.append(
                Fault(
                    _bits(moved - _widened(rest)[0] // row * row) >= row.astype("uint64"),
                    "IndexError",
                    told,
                    told,
                )
            )
        return faults

    def _proves(self, condition: Expr) -> bool:
        return bool(self._analyzer.can_prove(condition, sym.ProofStrength.SYMBOLIC_BOUND))

    def _place(self, buffer: Var, axis: int) -> str:
        position = self._positions.get(buffer)
        return "an intermediate buffer" if position is None else f"axis {axis} of argument {position}"

    def _of_cast(self, cast: Expr) -> Fault:
        cause = self._cause(cast)
        return Fault(
            _exceeds_32_bits(cast.value),
            "IndexError",
            f"{cause} gives an index that is out of bounds",
            f"{cause} gives the index %lld, which is out of bounds",
            (cast.value,),
        )

    def _may_trap(self, division: Expr) -> bool:
        """A GPU's division never does."""
        if self._on_gpu or is_float(dtype_of(division)) or isinstance(division.b, tirx.IntImm):
            return False
        return self._flow.is_data(division.b) or not self._analyzer.can_prove(division.b > 0)

    def _of_division(self, division: Expr) -> list[Fault]:
        dtype, cause = dtype_of(division), self._cause(division.b)
        zero, overflow = f"{cause} gives an integer divisor of 0", f"{cause} divides the least {dtype} by -1"
        faults = [Fault(tirx.EQ(division.b, tirx.const(0, dtype)), "ZeroDivisionError", zero, zero)]
        if dtype.startswith("int"):
            least = tirx.const(2**64 + tirx.min_value(dtype).value, "uint64")
            worst = tirx.And(division.b == tirx.const(-1, dtype), _bits(division.a) == least)
            faults.append(Fault(worst, "OverflowError", overflow, overflow))
        return faults

    def _cause(self, value: Expr | list[Expr]) -> str:
        return listed(self._flow.arguments_behind(value))


def _bits(value: Expr) -> Expr:
    """As uint64. TVM would take a plain cast for one that keeps the value, and so drop a test of its sign."""
    return ~(~value.astype("int64")).astype("uint64")


def _exceeds_32_bits(value: Expr) -> Expr:
    """Without a sum, which LLVM takes never to wrap, even if it is unsigned."""
    wide = value.astype("int64")
    return tirx.NE((wide >> int64(31)) ^ (wide >> int64(63)), int64(0))


def _outside_loads(expr: Expr) -> list[Expr]:
    """Its nodes, but for those in the indices of its loads."""
    inner = [] if isinstance(expr, ir.TensorLoad) else operands(expr)
    return [expr, *(node for operand in inner for node in _outside_loads(operand))]


def _keeps_its_value(cast: Expr) -> bool:
    before, after = dtype_of(cast.value), dtype_of(cast)
    wider = cast.ty.dtype.bits > cast.value.ty.dtype.bits
    return wider and not is_float(before) and (after.startswith("int") or before.startswith("uint"))


def _widened(index: Expr) -> tuple[Expr, list[Expr]]:
    """Its sums and products in int64, and the casts among them that may have dropped bits."""
    if isinstance(index, SUMS_AND_PRODUCTS) and dtype_of(index) == "int32":
        (a, left), (b, right) = _widened(index.a), _widened(index.b)
        return type(index)(a, b), left + right
    narrows = isinstance(index, tirx.Cast) and dtype_of(index) == "int32" and "int64" in dtype_of(index.value)
    return index.astype("int64"), [index] * narrows


def _terms(index: Expr) -> list[Expr]:
    return _terms(index.a) + _terms(index.b) if isinstance(index, tirx.Add) else [index]
