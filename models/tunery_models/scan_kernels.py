"""The workloads of a cumulative sum or product and of a top-k. Each takes linear time as it stands."""

import math
from collections.abc import Callable, Sequence

from tvm import ir, s_tir, tirx

from tunery_core.bounds.stops import when
from tunery_core.extremes import beats, is_nan
from tunery_core.ir import dtype_of, is_float, sequence, serial, with_root
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_rules.analysis.scan import extreme
from tunery_rules.writing.code import unravel

# The indices of a row's element.
_Row = Callable[[Expr], list[Expr]]


def scan_kernel(
    shape: Sequence[Expr | int],
    dtype: str,
    axis: int | None,
    *,
    product: bool = False,
    exclusive: bool = False,
    result_dtype: str | None = None,
) -> PrimFunc:
    """Takes `x` and the result. Without an `axis` it runs over all of `x`, and the result is flat."""
    x = tirx.decl_buffer(_extents(shape), dtype, "x")
    flat = [math.prod(x.shape, start=_index(1))]
    y = tirx.decl_buffer(flat if axis is None else x.shape, result_dtype or dtype, "y")
    total, axis_of_y = _scalar("total", dtype_of(y)), (axis or 0) % len(y.shape)

    def one_row(row: _Row) -> list[Stmt]:
        def step(at: Expr) -> Stmt:
            term = x[*(unravel(at, list(x.shape)) if axis is None else row(at))].astype(dtype_of(y))
            update = tirx.BufferStore(total, (tirx.Mul if product else tirx.Add)(total[0], term), [0])
            return sequence([update, tirx.BufferStore(y, total[0], row(at))][:: -1 if exclusive else 1])

        start = tirx.BufferStore(total, tirx.const(int(product), dtype_of(y)), [0])
        return [start, _loop(y.shape[axis_of_y], step)]

    return _by_rows("scan", [x, y], axis_of_y, total, one_row)


def top_k_kernel(
    shape: Sequence[Expr | int],
    dtype: str,
    axis: int,
    k: int,
    *,
    largest: bool = True,
    index_dtype: str = "int64",
) -> PrimFunc:
    """Takes `x`, the values and the indices, best first. A NaN is greatest; of equals, the first wins."""
    x, axis = tirx.decl_buffer(_extents(shape), dtype, "x"), axis % len(shape)
    kept = [_index(k) if at == axis else extent for at, extent in enumerate(x.shape)]
    values, indices = tirx.decl_buffer(kept, dtype, "values"), tirx.decl_buffer(kept, index_dtype, "indices")
    filled, worst, last = _scalar("filled", "int32"), extreme(dtype, not largest), _index(k - 1)

    def one_row(row: _Row) -> list[Stmt]:
        def put(rank: Expr, value: Expr, index: Expr) -> Stmt:
            stores = ((values, value), (indices, index.astype(index_dtype)))
            return sequence([tirx.BufferStore(buffer, own, row(rank)) for buffer, own in stores])

        def if_ahead(at: Expr, rank: Expr, body: Stmt) -> Stmt:
            key, held = x[*row(at)], values[*row(rank)]
            return when(beats(key, held, True, tirx.const(False)) if largest else key < held, body)

        def inserted(at: Expr) -> Stmt:
            def moved(step: Expr) -> Stmt:
                rank = last - step
                down = when(step > 0, put(rank + 1, values[*row(rank)], indices[*row(rank)]))
                return if_ahead(at, rank, sequence([down] * (k > 1) + [put(rank, x[*row(at)], at)]))

            return if_ahead(at, last, _loop(_index(k), moved))

        def counted(amount: Expr) -> Stmt:
            return tirx.BufferStore(filled, filled[0] + amount.astype("int32"), [0])

        def appending(takes: Callable[[Expr], Expr]) -> Stmt:
            def appended(at: Expr) -> Stmt:
                body = sequence([put(filled[0].astype("int64"), x[*row(at)], at), counted(tirx.const(1))])
                return when(tirx.And(takes(x[*row(at)]), filled[0] < k), body)

            return _loop(x.shape[axis], appended)

        # The keys that beat no start come last.
        rest = [
            tirx.BufferStore(filled, tirx.const(0), [0]),
            _loop(_index(k), lambda rank: counted(tirx.NE(values[*row(rank)], worst))),
            appending(lambda key: tirx.EQ(key, worst)),
            *([appending(is_nan)] if is_float(dtype) and not largest else []),
            # A row of fewer than k keys has left this index out of range, so the call raises.
            tirx.BufferStore(values, x[*row(indices[*row(last)].astype("int64"))], row(last)),
        ]
        start, is_short = (
            _loop(_index(k), lambda rank: put(rank, worst, _index(-1))),
            tirx.EQ(values[*row(last)], worst),
        )
        return [start, _loop(x.shape[axis], inserted), when(is_short, sequence(rest))]

    return _by_rows("top_k", [x, values, indices], axis, filled, one_row)


def _by_rows(
    name: str, params: list[Var], axis: int, scratch: Var, one_row: Callable[[_Row], list[Stmt]]
) -> PrimFunc:
    extents = [extent for at, extent in enumerate(params[-1].shape) if at != axis]
    loops, rows = ([tirx.Var(f"{prefix}{at}", "int64") for at in range(len(extents))] for prefix in "iv")
    body = sequence(one_row(lambda at: [*rows[:axis], at, *rows[axis:]]))
    axes = [
        tirx.IterVar(ir.Range(_index(0), n), var, tirx.IterVar.DataPar)
        for var, n in zip(rows, extents, strict=True)
    ]
    whole = [tirx.BufferRegion(x, [ir.Range(_index(0), extent) for extent in x.shape]) for x in params]
    nest = s_tir.SBlockRealize(loops, True, s_tir.SBlock(axes, whole, whole[1:], name, body, None, [scratch]))
    for var, extent in reversed(list(zip(loops, extents, strict=True))):
        nest = serial(var, extent, nest)
    func = tirx.PrimFunc(params, nest).with_attrs({"tirx.noalias": True, "s_tir": True})
    return with_root(func, [nest])


def _extents(shape: Sequence[Expr | int]) -> list[Expr]:
    """A size that is no constant gets a variable of the function's own."""
    sizes = (size.value if isinstance(size, tirx.IntImm) else size for size in shape)
    return [_index(n) if isinstance(n, int) else tirx.Var(f"n{at}", "int64") for at, n in enumerate(sizes)]


def _scalar(name: str, dtype: str) -> Var:
    """With a layout, TVM prints its element as its name, and can't read that back."""
    return tirx.decl_buffer([1], dtype, name, layout=None)


def _index(value: int) -> Expr:
    return tirx.const(value, "int64")


def _loop(extent: Expr, body: Callable[[Expr], Stmt]) -> Stmt:
    return serial(var := tirx.Var("j", "int64"), extent, body(var))
