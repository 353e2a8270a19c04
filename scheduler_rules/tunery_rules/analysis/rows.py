"""A function without a normal form, as serial code that runs for each of its independent rows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvm import ir, sym, tirx

from tunery_core.errors import Error
from tunery_core.evaluate import Undecidable, size_of
from tunery_core.extremes import with_nan_in_argmaxes
from tunery_core.ir import (
    Access,
    accesses,
    constant,
    dtype_of,
    find,
    is_constant,
    loads,
    nest_of,
    relocated,
    rewrite,
    same,
    scalars,
    sequence,
    serial,
    slope,
    statements,
    stored_in,
    substitute,
)
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_rules.analysis.fused_loops import with_plain_indices
from tunery_rules.analysis.loops import with_inlined_names, within
from tunery_rules.passes.compaction import without_blocks

_MOST_NESTS = 6


class Unrecognised(Error):
    """The code is not of the pattern. The message says why."""


@dataclass(frozen=True, eq=False)
class Rows:
    """`body` has plain loops, and uses the variables of `loops`, which count from 0."""

    loops: tuple[Stmt, ...]
    body: Stmt
    # What each row has for itself. No value passes through it from one row to the next.
    scratch: tuple[Var, ...]
    func: PrimFunc
    sizes: Mapping[Var, int]

    @property
    def variables(self) -> list[Var]:
        return [loop.loop_var for loop in self.loops]

    @property
    def extents(self) -> list[Expr]:
        return [
            loop.extent.astype("int32")
            if analyzer_of(self.func).can_prove(loop.extent >= 0)
            else tirx.max(loop.extent.astype("int32"), 0)
            for loop in self.loops
        ]

    def at(self, places: Sequence[Expr]) -> dict[Var, Expr]:
        return {var: at.astype(dtype_of(var)) for var, at in zip(self.variables, places, strict=True)}

    def size(self, extent: Expr) -> int:
        return max(1, size_of(extent, self.sizes))

    def stride(self, code: Expr | Sequence[object], var: Var) -> int:
        """How far a step of `var` moves the access to a parameter that it moves most, with its sign."""
        places = [(x.source, x.indices) for x in loads(code)]
        places += [(x.buffer, x.indices) for x in find(code, tirx.BufferStore)]
        steps = [0]
        for buffer, indices in (place for place in places if place[0] not in set(self.scratch)):
            steps.append(0)
            for index, extent in zip(indices, buffer.shape, strict=True):
                own = slope(index, var) if var in set(scalars(index)) else 0
                steps[-1] = steps[-1] * self.size(extent) + (own or 0)
        return max(steps, key=abs)


def rows_of(func: PrimFunc, sizes: Mapping[Var, int]) -> Rows:
    """Several nests over the same rows become one. Raises Unrecognised."""
    body = without_blocks(with_nan_in_argmaxes(func)).body
    body = with_inlined_names(rewrite(body, (tirx.AllocBuffer, tirx.Evaluate), lambda _: tirx.Evaluate(0)))
    scratch = [buffer for buffer in stored_in(body) if buffer not in set(func.params)]
    analyzer = analyzer_of(func)
    nests = [with_plain_indices(rewrite(nest, tirx.For, _plain), analyzer) for nest in steps_of(body)]
    found = [_row_loops(nest, scratch, analyzer) for nest in nests[:_MOST_NESTS]]
    loops = min(found, key=len, default=[]) if len(nests) <= _MOST_NESTS else []
    parts = [_for_row(nest, own, loops) for nest, own in zip(nests, found, strict=False)] if loops else nests
    body = _with_starts_first(sequence(parts), analyzer)
    if not all(_is_row(loop.loop_var, body, scratch) for loop in loops):
        raise Unrecognised("its loop nests don't work on the same rows")
    # What all rows share passes from one nest's last row to the next nest, so each must set it for itself.
    shared = [x for x in scratch if not _row_axes(_uses(body, x), {loop.loop_var for loop in loops})]
    for buffer, part in itertools.product(shared, parts if loops else [body]):
        if (uses := _uses(_with_starts_first(part, analyzer), buffer)) and not _is_set_before_use(uses):
            raise Unrecognised(f"an element of {buffer.name} may be read before its row has set it")
    try:
        for extent in (loop.extent for loop in loops):
            size_of(extent, sizes)
    except Undecidable:
        raise Unrecognised("the number of rows is not known ahead") from None
    own = []
    for buffer in scratch:
        body, private = _for_one_row(body, buffer, {loop.loop_var for loop in loops})
        own.append(private)
    return Rows(tuple(loops), body, tuple(own), func, sizes)


def analyzer_of(func: PrimFunc) -> sym.Analyzer:
    """No schedule runs where a dimension is 0."""
    analyzer = sym.Analyzer()
    shapes = (extent for param in func.params if tirx.is_buffer_var(param) for extent in param.shape)
    for var in {extent for extent in shapes if isinstance(extent, ir.Var)}:
        analyzer.bind(var, ir.Range(tirx.const(1, dtype_of(var)), tirx.const(2**31 - 1, dtype_of(var))))
    return analyzer


def steps_of(stmt: Stmt) -> list[Stmt]:
    return [step for step in statements(stmt) if not isinstance(step, tirx.Evaluate)]


def _plain(loop: Stmt) -> Stmt:
    var, body = loop.loop_var, sequence(steps_of(loop.body))
    if is_constant(loop.extent, 1):
        return substitute(body, {var: loop.min})
    return serial(
        var, loop.extent, body if is_constant(loop.min, 0) else substitute(body, {var: var + loop.min})
    )


def _with_starts_first(body: Stmt, analyzer: sym.Analyzer) -> Stmt:
    """What a loop begins with in its first iteration alone goes before it, as a `T.init` does."""

    def hoisted(loop: Stmt) -> Stmt:
        first, *rest = steps_of(loop.body) or [loop.body]
        var, zero = loop.loop_var, tirx.const(0, dtype_of(loop.loop_var))
        if not rest or not isinstance(first, tirx.IfThenElse) or first.else_case is not None:
            return loop
        if not same(first.condition, tirx.EQ(var, zero)) or not analyzer.can_prove(loop.extent > 0):
            return loop
        return sequence([substitute(first.then_case, {var: zero}), serial(var, loop.extent, sequence(rest))])

    return rewrite(body, tirx.For, hoisted)


def _without_loops(nest: Stmt, taken: Sequence[Stmt]) -> Stmt:
    loops, body = nest_of(nest)
    return within([loop for loop in loops if not any(loop.same_as(other) for other in taken)], body)


def _row_loops(nest: Stmt, scratch: Sequence[Var], analyzer: sym.Analyzer) -> list[Stmt]:
    loops, found = nest_of(nest)[0], list[Stmt]()
    variables = {loop.loop_var for loop in loops}
    for loop in itertools.takewhile(lambda x: not loads(x.extent), loops):
        if variables & set(scalars(loop.extent)):
            break
        if _is_row(
            loop.loop_var, _with_starts_first(_without_loops(nest, [*found, loop]), analyzer), scratch
        ):
            found.append(loop)
    return found


def _for_row(nest: Stmt, own: Sequence[Stmt], loops: Sequence[Stmt]) -> Stmt:
    left, taken = list(own), []
    for loop in loops:
        at = next((at for at, other in enumerate(left) if same(other.extent, loop.extent)), None)
        if at is None:
            raise Unrecognised("its loop nests don't work on the same rows")
        taken.append(left.pop(at))
    names = {old.loop_var: new.loop_var for old, new in zip(taken, loops, strict=True)}
    return substitute(_without_loops(nest, taken), names)


def _uses(body: Stmt, buffer: Var) -> list[Access]:
    return [use for use in accesses(body) if use.buffer.same_as(buffer)]


def _is_row(var: Var, body: Stmt, scratch: Sequence[Var]) -> bool:
    found = accesses(body)
    for buffer in stored_in(body):
        uses = [use for use in found if use.buffer.same_as(buffer)]
        is_apart = _row_axes(uses, {var}) or (buffer not in set(scratch) and _is_flat_row(uses, var))
        if not is_apart and not (buffer in set(scratch) and _is_set_before_use(uses)):
            return False
    return True


def _is_flat_row(uses: Sequence[Access], var: Var) -> bool:
    """Is the first index always `var * width` and something in `range(width)`?"""
    width = slope(uses[0].indices[0], var) if uses[0].indices else None
    if not width:
        return False
    for use in uses:
        analyzer = sym.Analyzer()
        for loop in use.loops:
            analyzer.bind(loop.var, ir.Range.from_min_extent(loop.start, loop.extent))
        rest = analyzer.simplify(use.indices[0] - var * width)
        if loads(rest) or not analyzer.can_prove(tirx.all(rest >= 0, rest < width)):
            return False
    return True


def _row_axes(uses: Sequence[Access], variables: set[Var]) -> list[int]:
    """Those on which every access has the variable of a row."""
    return [
        axis
        for axis, index in enumerate(uses[0].indices)
        if isinstance(index, ir.Var)
        and index in variables
        and all(same(x.indices[axis], index) for x in uses)
    ]


def _is_set_before_use(uses: Sequence[Access]) -> bool:
    """Is each load preceded by stores to all elements, in whatever branch and loops it shares with them?"""
    shape = list(uses[0].buffer.shape)
    for at, load in enumerate(uses):
        if load.value is not None:
            continue
        shared, cells = {loop.var for loop in load.loops}, set()
        stores = (x for x in uses[:at] if x.value is not None)
        for store in (x for x in stores if same(list(x.guards), list(load.guards[: len(x.guards)]))):
            own = {loop.var: loop.extent for loop in store.loops if loop.var not in shared}
            if not own and not loads(list(store.indices)) and same(store.indices, load.indices):
                break
            spans = [own.pop(x, None) if isinstance(x, ir.Var) else x + 1 for x in store.indices]
            moving = (x for x in store.indices if not isinstance(x, ir.Var) and not is_constant(x, 0))
            if not own and not list(moving) and all(map(_spans, spans, shape)):
                break
            if len(shape) == 1 and shared.issuperset(loop.var for loop in store.loops):
                cells.add(constant(store.indices[0]))
        else:
            if len(shape) != 1 or not cells.issuperset(range(constant(shape[0]) or 1 << 62)):
                return False
    return True


def _spans(extent: Expr | None, length: Expr) -> bool:
    return extent is not None and same(extent.astype("int64"), length.astype("int64"))


def _for_one_row(body: Stmt, buffer: Var, variables: set[Var]) -> tuple[Stmt, Var]:
    dropped = _row_axes(_uses(body, buffer), variables)

    def kept(parts: Sequence[Expr], otherwise: int) -> list[Expr]:
        return [part for axis, part in enumerate(parts) if axis not in dropped] or [tirx.const(otherwise)]

    own = tirx.decl_buffer(kept(buffer.shape, 1), buffer.dtype, buffer.name, scope="local")

    return relocated(
        body, lambda x, indices: (own, kept(indices, 0)) if x.same_as(buffer) else (x, indices)
    ), own
