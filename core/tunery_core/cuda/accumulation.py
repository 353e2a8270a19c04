"""Spells out the fused multiply-adds of sums of products. NVRTC fuses nothing of its own accord.

Left to itself it would fuse where the emulator can't know. In `exp(x * scale - m)` a fused product differs
from the rounded one whose maximum is `m`, so a checked softmax could give NaN on a card.
"""

from tvm import ir, s_tir, tirx

from tunery_core.ir import call_name, dtype_of, find, is_float, rewrite, same, scalars
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var

# Before it, CUDA has no fused multiply-add for bfloat16.
BFLOAT16_ARCH = 80
_FMA = {"float16": "__hfma", "bfloat16": "__hfma", "float32": "fmaf", "float64": "fma"}


def with_fused_accumulations(func: PrimFunc, arch: int) -> PrimFunc:
    """Wherever a loop adds a product to the same element again and again.

    Any other product is rounded, so that it has one value wherever it is used.
    """
    return func.with_body(rewrite(func.body, tirx.For, lambda loop: _Loop(loop, arch).fused()))


def with_thread_reductions_lowered(func: PrimFunc) -> PrimFunc:
    """TVM knows them only by their plain operators. This leaves each thread's own part as a loop."""
    if all(block.init is None for block in find(func.body, s_tir.SBlock)):
        return func
    mod = s_tir.transform.CanonicalizeLoop()(ir.IRModule({"main": func}))
    return s_tir.transform.LowerCrossThreadReduction()(mod)["main"]


def with_cuda_fma(body: Stmt) -> Stmt:
    """TVM has no spelling for `fma`. It vectorises no call of CUDA's, so this is best done late."""
    return rewrite(body, ir.Call, _fma)


def _fma(call: Expr) -> Expr:
    if call_name(call) != "fma":
        return call
    return tirx.call_pure_extern(call.ty, _FMA.get(_lane(call), "fmaf"), *call.args)


def _lane(expr: Expr) -> str:
    """The dtype of a scalar, or of a vector's elements."""
    return dtype_of(expr).partition("x")[0]


class _Loop:
    def __init__(self, loop: Stmt, arch: int) -> None:
        self._loop, self._arch = loop, arch
        self._moving = _moving(loop)
        # A step with several sums first works out each in a temporary, and then copies them back.
        self._copies = [
            store
            for store in find(loop.body, tirx.BufferStore)
            if isinstance(store.value, ir.Var | ir.TensorLoad) and is_float(dtype_of(store.buffer))
        ]

    def fused(self) -> Stmt:
        if self._loop.kind not in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED):
            return self._loop
        return rewrite(self._loop, (tirx.BufferStore, tirx.Bind), self._assignment)

    def _assignment(self, stmt: Stmt) -> Stmt:
        if not isinstance(stmt.value, tirx.Add | tirx.Sub) or not self._has_fma(_lane(stmt.value)):
            return stmt
        is_store = isinstance(stmt, tirx.BufferStore)
        assigned = _element(stmt) if is_store else stmt.var
        stores = [stmt] * is_store + [copy for copy in self._copies if _is(copy.value, assigned)]
        for store in stores:
            if self._moving.isdisjoint(scalars(list(store.indices))) and (
                (value := _fused(stmt.value, _element(store))) is not None
            ):
                return (
                    tirx.BufferStore(stmt.buffer, value, stmt.indices)
                    if is_store
                    else tirx.Bind(stmt.var, value)
                )
        return stmt

    def _has_fma(self, dtype: str) -> bool:
        return dtype in _FMA and (dtype != "bfloat16" or self._arch >= BFLOAT16_ARCH)


def _moving(loop: Stmt) -> set[Var]:
    """The variables that change with the loop's own."""
    definitions = [(bind.var, bind.value) for bind in find(loop.body, tirx.Bind)]
    for realize in find(loop.body, s_tir.SBlockRealize):
        definitions += zip((axis.var for axis in realize.block.iter_vars), realize.iter_values, strict=True)
    uses = {var: set(scalars(value)) for var, value in definitions}
    moving = {loop.loop_var}
    while more := {var for var, used in uses.items() if var not in moving and used & moving}:
        moving |= more
    return moving


def _element(store: Stmt) -> Expr:
    return tirx.BufferLoad(store.buffer, store.indices)


def _is(expr: Expr, place: Expr) -> bool:
    if isinstance(expr, ir.TensorLoad) and isinstance(place, ir.TensorLoad):
        return expr.source.same_as(place.source) and same(list(expr.indices), list(place.indices))
    return expr.same_as(place)


def _fused(total: Expr, accumulator: Expr) -> Expr | None:
    """None unless `total` is the accumulator with terms added to it, or taken from it, one by one."""
    if _is(total, accumulator):
        return total
    if not isinstance(total, tirx.Add | tirx.Sub):
        return None
    subtracts = isinstance(total, tirx.Sub)
    for before, term in [(total.a, total.b)] + [(total.b, total.a)] * (not subtracts):
        if (partial := _fused(before, accumulator)) is not None:
            factors = _factors(term, subtracts)
            if factors is None:
                return type(total)(partial, term)
            return tirx.call_intrin(total.ty, "tirx.fma", *factors, partial)
    return None


def _factors(term: Expr, negated: bool) -> tuple[Expr, Expr] | None:
    # The rules add `0 - product` where a script subtracts.
    if isinstance(term, tirx.Sub) and isinstance(term.a, tirx.FloatImm) and term.a.value == 0:
        return _factors(term.b, not negated)
    if not isinstance(term, tirx.Mul):
        return None
    return (-term.a if negated else term.a), term.b
