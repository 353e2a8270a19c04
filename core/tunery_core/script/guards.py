"""Respells a workload so that it touches no memory that its author didn't mean it to.

The canonical script keeps the author's spelling, so that no key depends on a proof or on a size.
"""

from collections.abc import Mapping, Sequence

from tvm import s_tir, tirx

from tunery_core.bounds.claims import claims_on
from tunery_core.bounds.data import DataFlow
from tunery_core.bounds.integers import INT32_MAX, INT32_MIN, Widener
from tunery_core.errors import BadInput
from tunery_core.ir import (
    Access,
    accesses,
    dtype_of,
    find,
    guarded_loads,
    is_constant,
    loads,
    operands,
    relocated,
    rewrite,
    same,
    scalars,
    sources,
    substitute,
    symbols,
    touched,
)
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_core.script.assertions import without_assertions
from tunery_core.script.bounds import Unproved, check_every_point, unproved
from tunery_core.script.scratch import with_defined_scratch

# An attribute of a function whose choices were made lazy, and of its schedules. Older results lack it.
LAZY = "tunery.lazy"
_CHOICES = (tirx.Select, tirx.And, tirx.Or)


def guarded(func: PrimFunc, sizes: Mapping[Var, int]) -> PrimFunc:
    """Returns `func` itself if there is nothing to respell."""
    return _with_strays_checked(_with_lazy_choices(_defined(func, sizes), sizes), sizes)


def as_tuned(func: PrimFunc, scheduled: PrimFunc, tuned: Sequence[int]) -> PrimFunc:
    """The function that `scheduled` was made of, at the sizes `tuned`."""
    sizes = dict(zip(symbols(func), tuned, strict=True))
    return (
        guarded(func, sizes)
        if LAZY in scheduled.attrs
        else _with_strays_checked(_defined(func, sizes), sizes)
    )


def _defined(func: PrimFunc, sizes: Mapping[Var, int]) -> PrimFunc:
    return with_defined_scratch(without_assertions(func), DataFlow(func, sizes))


class _Apart:
    """A body in which each access has a buffer of its own, by which its `Access` leads back to its node."""

    def __init__(self, body: Stmt) -> None:
        self.buffers: dict[Var, Var] = {}
        self.body = relocated(body, lambda buffer, indices: (self._own(buffer), indices))

    def _own(self, buffer: Var) -> Var:
        own: Var = tirx.decl_buffer(buffer.shape, buffer.dtype, buffer.name)
        self.buffers[own] = buffer
        return own


def _with_lazy_choices(func: PrimFunc, sizes: Mapping[Var, int]) -> PrimFunc:
    """TVM works out all of a `T.Select`, an `and` or an `or`. That stays where it is safe at any size."""
    if not loads([operands(choice)[1:] for choice in find(func.body, _CHOICES)]):
        return func
    apart, flow, widen = _Apart(func.body), DataFlow(func, sizes), Widener()
    in_arms = sources([operands(choice)[1:] for choice in find(apart.body, _CHOICES)])
    dimensions = set(scalars([list(param.shape) for param in func.params if tirx.is_buffer_var(param)]))
    bounds = {widen(size): (1 if size in dimensions else INT32_MIN, INT32_MAX) for size in sizes}

    def may_stray(access: Access) -> bool:
        claims = (c for axis in range(len(access.indices)) for c in claims_on(access, axis, widen, flow))
        return flow.is_data(list(access.indices)) or not all(
            claim.always_holds(bounds) for claim in claims if claim.fault == "index"
        )

    risky = {a.buffer for a in accesses(apart.body) if a.buffer in in_arms and may_stray(a)}

    def lazy(choice: Expr) -> Expr:
        test, *arms = operands(choice)
        anyway = [[apart.buffers[a.buffer], a.indices] for a in guarded_loads(test) if not a.guards]
        wanted = ([x.source, list(x.indices)] for x in loads(arms) if x.source in risky)
        anyway = substitute(anyway, apart.buffers)
        if all(any(same(substitute(x, apart.buffers), done) for done in anyway) for x in wanted):
            return choice
        if isinstance(choice, tirx.And):
            arms = [*arms, tirx.const(False, "bool")]
        elif isinstance(choice, tirx.Or):
            arms = [tirx.const(True, "bool"), *arms]
        return tirx.if_then_else(test, *arms)

    if (body := rewrite(apart.body, _CHOICES, lazy)).same_as(apart.body):
        return func
    return func.with_body(substitute(body, apart.buffers)).with_attr(LAZY, True)


def _with_strays_checked(func: PrimFunc, sizes: Mapping[Var, int]) -> PrimFunc:
    """Of the indices that sizes decide, and that they don't keep inside: those that a call may get right."""
    flow, found = DataFlow(func, sizes), accesses(func.body)
    scratch = {access.buffer for access in found} - set(func.params)
    cells = {buffer for buffer in scratch if all(is_constant(extent, 1) for extent in buffer.shape)}
    cells -= {a.buffer for a in found if a.value is not None and scalars(list(a.indices))}

    def strays(body: Stmt, whole: Mapping[Var, Var]) -> dict[tuple[Var, int], Access]:
        optional, stray = _under_data(body, flow), {}
        for access in accesses(body):
            is_cell = whole.get(access.buffer, access.buffer) in cells and bool(scalars(list(access.indices)))
            excused = is_cell or access.buffer in optional
            for axis in range(len(access.indices)) if excused or access.value is not None else ():
                if _may_leave(access, axis, flow, sizes, excused):
                    stray[access.buffer, axis] = access
        return stray

    if not strays(func.body, {}):
        return func
    apart = _Apart(func.body)
    stray = strays(apart.body, apart.buffers)

    def mended(buffer: Var, indices: Sequence[Expr]) -> list[Expr]:
        own = list(indices)
        for axis, index in enumerate(indices):
            if (access := stray.get((buffer, axis))) is None:
                continue
            if apart.buffers[buffer] in cells and scalars(index):
                # LLVM reads an array of one element as that element, and TVM's own attention relies on it.
                own[axis] = tirx.const(0, dtype_of(index))
            else:
                behind = flow.arguments_behind(substitute(list(access.guards), apart.buffers))
                arrays = filter(tirx.is_buffer_var, [*(func.params[at] for at in behind), *func.params])
                own[axis] = _as_data(index, buffer.shape[axis], next(arrays))
        return own

    body = relocated(apart.body, lambda buffer, indices: (buffer, mended(buffer, indices)))
    return func.with_body(substitute(body, apart.buffers))


def _under_data(body: Stmt, flow: DataFlow) -> set[Var]:
    """The buffers of the statements that run only if data says so."""
    branches = [[s.then_case, s.else_case] for s in find(body, tirx.IfThenElse) if flow.is_data(s.condition)]
    blocks = [realize.block for realize in find(body, s_tir.SBlockRealize) if flow.is_data(realize.predicate)]
    return set(touched([branches, blocks]))


def _may_leave(access: Access, axis: int, flow: DataFlow, sizes: Mapping[Var, int], excused: bool) -> bool:
    """One that is known to leave counts only if it is `excused`. Any other is for the reader to refuse."""
    widen = Widener()
    claims = [claim for claim in claims_on(access, axis, widen, flow) if claim.fault == "index"]
    try:
        for claim in unproved(claims, widen, sizes):
            check_every_point(claim, widen)
    except BadInput as refusal:
        return excused or isinstance(refusal, Unproved)
    return False


def _as_data(index: Expr, size: Expr, array: Var) -> Expr:
    """The same index where it is inside, and outside elsewhere. It now loads, so the kernel checks it."""
    index = index.astype("int64") if dtype_of(index) != "int32" else index
    inside = tirx.And(index >= 0, index < size.astype(dtype_of(index)))
    first = tirx.BufferLoad(array, [0] * len(array.shape)).astype("float32")
    # The array may have nothing to do with the access, so a call in which it is empty must not load it.
    if filled := [extent > 0 for extent in array.shape if scalars(extent)]:
        first = tirx.if_then_else(tirx.all(*filled), first, tirx.const(0, "float32"))
    usual = first != tirx.const(2.0**100, "float32")
    return tirx.Select(tirx.Or(inside, usual), index, tirx.const(-INT32_MAX, dtype_of(index)))
