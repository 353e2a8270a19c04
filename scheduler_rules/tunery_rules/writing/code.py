"""Writes one kernel, statement by statement."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from tvm import ir, s_tir, sym, tirx

from tunery_core.ir import (
    PACKS,
    constant,
    find,
    intermediates,
    loads,
    sequence,
    substitute,
    top_level,
    touched,
    with_root,
)
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_rules.analysis.access import Axes

WARP = 32
VECTOR_BYTES = 16


def integer(value: Expr | int) -> Expr:
    return tirx.IntImm("int32", value) if isinstance(value, int) else value


def ceil_div(extent: Expr | int, part: int) -> Expr:
    """For an extent of at least 1. It can't overflow."""
    return (integer(extent) - 1) // part + 1 if part > 1 else integer(extent)


def product(extents: Sequence[Expr]) -> Expr:
    return math.prod(extents, start=integer(1))


def extent_of(axes: Axes) -> Expr:
    return product([axis.declared for axis in axes])


def unravel(flat: Expr, extents: Sequence[Expr | int]) -> list[Expr]:
    """The last extent varies fastest."""
    places = []
    for extent in reversed(extents[1:]):
        places.append(flat % extent)
        flat = flat // extent
    return [flat, *reversed(places)] if extents else []


def point_of(axes: Axes, flat: Expr) -> dict[Var, Expr]:
    places = unravel(flat, [axis.declared for axis in axes])
    return {axis.var: place for axis, place in zip(axes, places, strict=True)}


def flattened(places: Sequence[Expr | int], extents: Sequence[Expr | int]) -> Expr:
    """The way back from `unravel`."""
    index = integer(0)
    for place, extent in zip(places, extents, strict=True):
        index = index * extent + place
    return index


def alignment(index: Expr) -> int:
    """A number that divides every value of the index; 0 if that is always 0."""
    found = sym.Analyzer().modular_set(index)
    return math.gcd(found.coeff, found.base)


@contextlib.contextmanager
def _all_of(loops: Iterable[contextlib.AbstractContextManager[Expr]]) -> Iterator[list[Expr]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(loop) for loop in loops]


class Code:
    """`views` has a one-dimensional view of each global buffer, and is shared by a function's kernels."""

    def __init__(self, views: dict[Var, Var]) -> None:
        self._views = views
        self._analyzer = sym.Analyzer()
        self._threads: list[tuple[Var, Expr, str]] = []
        self._arrays: list[Stmt] = []
        self._open: list[list[Stmt]] = [[]]
        self._numbers = itertools.count()

    def simplify(self, index: Expr) -> Expr:
        return self._analyzer.simplify(index, steps=3)

    def variable(self, name: str, extent: Expr | int) -> Var:
        """Known to lie in `range(extent)`."""
        var = tirx.Var(name, "int32")
        # A variable that is bound to one value would be simplified away.
        self._analyzer.bind(var, ir.Range(0, max(constant(extent) or 2**31 - 1, 2)))
        return var

    def named(self, name: str, value: Expr, extent: Expr | int) -> Expr:
        """Worked out here and once, and known to lie in `range(extent)`."""
        value = value if loads(value) else self.simplify(value)
        if constant(extent := self.simplify(integer(extent))) == 1 or constant(value) is not None:
            return integer(constant(value) or 0)
        # TVM may divide by zero as it simplifies with a name that has only one value.
        if not loads(value) and (bound := self._analyzer.const_int_bound(value)).min_value == bound.max_value:
            return integer(int(bound.min_value))
        self.add(tirx.Bind(var := self.variable(name, extent), value))
        return var

    def bind(self, tag: str, extent: Expr | int) -> Expr:
        """The index of a block or a thread, such as "threadIdx.x"."""
        var = self.variable(tag[0] + tag[-1], extent)
        self._threads.append((var, self.simplify(integer(extent)), tag))
        return integer(0) if constant(extent) == 1 else var

    def global_thread(self, count: Expr | int, threads: int) -> Expr:
        """The thread's number, in a grid of at least `count`."""
        return self.bind("blockIdx.x", ceil_div(count, threads)) * threads + self.bind("threadIdx.x", threads)

    def array(self, name: str, shape: int | Sequence[Expr | int], dtype: str, scope: str = "local") -> Var:
        buffer = tirx.decl_buffer(shape, dtype, f"{name}{next(self._numbers)}", scope=scope)
        self._arrays.append(tirx.AllocBuffer(buffer))
        return buffer

    def declare(self, view: Var, of: Var) -> Var:
        """Another shape or dtype for an array's memory."""
        self._arrays.append(tirx.DeclBuffer(view, data=of.data))
        return view

    def view(self, buffer: Var) -> Var:
        if len(buffer.shape) == 1:
            return buffer
        if buffer not in self._views:
            shape = (product(list(buffer.shape)),)
            # With a layout, TVM prints a store to a view of one element as an assignment to its name.
            layout = None if constant(shape[0]) == 1 else "default"
            self._views[buffer] = tirx.decl_buffer(shape, buffer.dtype, f"{buffer.name}_flat", layout=layout)
        return self._views[buffer]

    def flat(self, buffer: Var, indices: Sequence[Expr]) -> Expr:
        """The index into the buffer's view."""
        return self.simplify(flattened([place.astype("int32") for place in indices], buffer.shape))

    def add(self, stmt: Stmt) -> None:
        self._open[-1].append(stmt)

    def call(self, call: Expr) -> None:
        self.add(tirx.Evaluate(call))

    def store(self, buffer: Var, place: Expr | int | list[Expr], value: Expr) -> None:
        self.add(tirx.BufferStore(buffer, value, place if isinstance(place, list) else [integer(place)]))

    def barrier(self) -> None:
        self.call(tirx.op.tvm_storage_sync("shared"))

    @contextlib.contextmanager
    def within(self, wrap: Callable[[Stmt], Stmt]) -> Iterator[None]:
        """Adds the statement that `wrap` makes of those written inside."""
        self._open.append([])
        yield
        self.add(wrap(sequence(self._open.pop())))

    @contextlib.contextmanager
    def loop(self, name: str, extent: Expr | int, kind: int = tirx.ForKind.SERIAL) -> Iterator[Expr]:
        extent = self.simplify(integer(extent))
        if constant(extent) == 1:
            yield integer(0)
            return
        var = self.variable(name, extent)
        with self.within(lambda body: tirx.For(var, 0, extent, kind, body)):
            yield var

    def nested(
        self, name: str, extents: Sequence[Expr | int]
    ) -> contextlib.AbstractContextManager[list[Expr]]:
        return _all_of(self.loop(name, extent) for extent in extents)

    def grid(self, **extents: int) -> contextlib.AbstractContextManager[list[Expr]]:
        """Unrolled loops, the last one innermost."""
        return _all_of(self.unrolled(name, extent) for name, extent in extents.items())

    def unrolled(self, name: str, extent: int) -> contextlib.AbstractContextManager[Expr]:
        return self.loop(name, extent, tirx.ForKind.UNROLLED)

    def vectorized(self, extent: int) -> contextlib.AbstractContextManager[Expr]:
        return self.loop("lane", extent, tirx.ForKind.VECTORIZED)

    def undecided(self, conditions: Sequence[Expr]) -> list[Expr]:
        """Those that may be false."""
        # The simplifier takes floats for real numbers, so a test of data is left as it is.
        return [c for c in (c if loads(c) else self.simplify(c) for c in conditions) if constant(c) != 1]

    @contextlib.contextmanager
    def when(self, *conditions: Expr) -> Iterator[None]:
        self._open.append([])
        yield
        body = self._open.pop()
        if body and (tests := self.undecided(conditions)):
            body = [tirx.IfThenElse(functools.reduce(tirx.And, tests), sequence(body), None)]
        self._open[-1] += body

    def otherwise(self) -> contextlib.AbstractContextManager[None]:
        """Straight after a `when` that may be false."""
        taken = self._open[-1].pop()
        return self.within(lambda body: tirx.IfThenElse(taken.condition, taken.then_case, body))

    def kernel(self, unrolled_by_nvrtc: bool = False) -> Stmt:
        """NVRTC unrolls much faster than TVM, but simplifies the indices of each copy less well."""
        body = sequence([*self._arrays, *self._open[0]])
        for var, extent, tag in sorted(self._threads, key=lambda thread: (thread[2][0] == "b", thread[2])):
            binding = tirx.IterVar(None, var, tirx.IterVar.ThreadIndex, tag)
            notes = {"pragma_unroll_explicit": 0} if unrolled_by_nvrtc and tag == "blockIdx.x" else {}
            body = tirx.For(var, 0, extent, tirx.ForKind.THREAD_BINDING, body, binding, notes)
        return body


def function_of(
    original: PrimFunc, kernels: Sequence[Stmt], views: dict[Var, Var], allocated: Sequence[Var] = ()
) -> PrimFunc:
    """The kernels in turn. Each global buffer that nothing else provides becomes a workspace."""
    viewed = {view: buffer for buffer, view in views.items()}
    whole = dict.fromkeys(
        viewed.get(buffer, buffer) for buffer in touched(kernels) if buffer.scope() == "global"
    )
    provided = {*original.params, *allocated, *(stmt.buffer for stmt in find(kernels, tirx.AllocBuffer))}
    heads = [tirx.AllocBuffer(buffer) for buffer in whole if buffer not in provided]
    heads += [tirx.DeclBuffer(views[buffer], data=buffer.data) for buffer in whole if buffer in views]
    return with_root(original, [*heads, *kernels], allocated)


def joined(original: PrimFunc, parts: Sequence[PrimFunc]) -> PrimFunc:
    """The scheduled functions of its groups, as one. Packers come first, for a caller to run them once."""
    views: dict[Var, Var] = {}
    packers, kernels, positions = list[Stmt](), list[Stmt](), list[int]()
    for part in parts:
        buffers = (s for s in top_level(part) if isinstance(s, tirx.AllocBuffer | tirx.DeclBuffer))
        heads = [stmt for stmt in buffers if stmt.buffer.scope() == "global"]
        declared = {stmt.buffer: stmt.data.args[0] for stmt in find(heads, tirx.DeclBuffer)}
        first = {view: views.setdefault(buffer, view) for view, buffer in declared.items()}
        own = [substitute(s, first) for s in top_level(part) if not any(s.same_as(head) for head in heads)]
        packed = list(part.attrs.get(PACKS, []))
        packers += own[: len(packed)]
        kernels += own[len(packed) :]
        positions += packed
    # TVM shrinks only what a block allocates.
    used = set(touched(kernels)) if find(kernels, s_tir.SBlock) else set()
    allocated = dict.fromkeys(b for func in (original, *parts) for b in intermediates(func) if b in used)
    whole = original.with_attr(PACKS, positions) if positions else original
    return function_of(whole, packers + kernels, views, list(allocated))
