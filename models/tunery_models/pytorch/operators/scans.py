"""Running sums, products and extremes, top-k and short sorts, which have kernels of their own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tunery_core.ir import is_float
from tunery_core.nodes import PrimFunc
from tunery_core.script.parse import parse
from tunery_core.script.source import prepare
from tunery_models.pytorch.loops.sizes import count
from tunery_models.pytorch.loops.values import Kind, Like, Routine, Unsupported, Value, cast, copy, full
from tunery_models.pytorch.operators.reductions import widened
from tunery_models.pytorch.operators.table import converts
from tunery_models.scan_kernels import scan_kernel, top_k_kernel
from tunery_rules.analysis.top_k.selection import MOST_PICKS


def _results(
    name: str, write: Callable[..., PrimFunc], x: Value, axis: int, results: Sequence[Like]
) -> list[Value]:
    """`write` takes a shape and an axis."""
    axis %= max(x.rank, 1)

    def rows(shape: Sequence[Any]) -> tuple[Any, ...]:
        inner = count(shape[axis + 1 :])
        return count(shape[:axis]), count(shape[axis : axis + 1]), *[inner] * (inner != 1)

    shape = rows(x.shape)
    func = write([n if isinstance(n, int) else tirx.Var("n", "int64") for n in shape], axis=1)
    routine = Routine(
        name,
        str(func.with_attr("global_symbol", name).script()),
        (shape, *(rows(own.shape) for own in results)),
        tuple(own.dtype for own in results),
    )
    is_ready = x.kind is not Kind.VIEW and x.parts is None and x.layout == tuple(range(x.rank))
    source = x if is_ready else copy(x)
    source.stored, source.parts = True, None
    return [
        Value(Kind.ROUTINE, own.shape, own.dtype, (source,), routine=(routine, number), stored=True)
        for number, own in enumerate(results)
    ]


def _scan(product: bool, out: Like, x: Value, axis: int, **options: Any) -> Value:
    if x.size == 0:
        return full(out.shape, out.dtype, 0)
    terms = widened(cast(x, out.dtype))
    write = functools.partial(scan_kernel, dtype=terms.dtype, product=product)
    return cast(_results("scan", write, terms, axis, [Like(out.shape, terms.dtype)])[0], out.dtype)


converts("cumsum")(functools.partial(_scan, False))
converts("cumprod")(functools.partial(_scan, True))


def _running_extreme_kernel(shape: Sequence[Any], axis: int, dtype: str, beats: str) -> PrimFunc:
    """Of equal elements the last wins, and so does any NaN."""
    names = [str(n) if isinstance(n, int) else f"n{at}" for at, n in enumerate(shape)]
    rows, length, *inner = (f"T.int64({n})" if n.isdigit() else n for n in names)
    here, before = (f"[i, {j}{', k' * len(inner)}]" for j in ("j", "T.max(j - 1, 0)"))
    wins = f"j == 0 or x{here} {beats} y{before}" + f" or T.isnan(x{here})" * is_float(dtype)
    tensor = f"T.Buffer(({', '.join(names)}), "
    lines = [
        *(f'{n} = TypeVar("{n}")' for n in names if not n.isdigit()),
        "@T.prim_func(s_tir=True)",
        f'def main(x: {tensor}"{dtype}"), y: {tensor}"{dtype}"), at: {tensor}"int64")):',
        '    T.func_attr({"tirx.noalias": True})',
        f"    for i, j{', k' * len(inner)} in T.grid({', '.join([rows, length, *inner])}):",
        f"        if {wins}:",
        f"            y{here} = x{here}",
        f"            at{here} = j",
        "        else:",
        f"            y{here} = y{before}",
        f"            at{here} = at{before}",
    ]
    return parse(prepare("\n".join(lines)).text)


def _running_extreme(beats: str, outs: Sequence[Like], x: Value, axis: int) -> list[Value]:
    if x.size == 0:
        return [full(out.shape, out.dtype, 0) for out in outs]
    keys = cast(x, "uint8") if x.dtype == "bool" else widened(x)
    write = functools.partial(_running_extreme_kernel, dtype=keys.dtype, beats=beats)
    values, places = _results("running_extreme", write, keys, axis, [Like(x.shape, keys.dtype), outs[1]])
    return [cast(values, x.dtype), places]


converts("cummax.default")(functools.partial(_running_extreme, ">="))
converts("cummin.default")(functools.partial(_running_extreme, "<="))


@converts("topk")
def _top_k(outs: Sequence[Like], x: Value, k: Any, axis: int, largest: bool, *is_sorted: bool) -> list[Value]:
    if not isinstance(k, int) or k > MOST_PICKS or x.dtype == "bool":
        raise Unsupported(f"it sorts bools, or may keep more than {MOST_PICKS} elements of a row")
    if count(outs[0].shape) == 0:
        return [full(out.shape, out.dtype, 0) for out in outs]
    keys = widened(x)
    write = functools.partial(top_k_kernel, dtype=keys.dtype, k=k, largest=largest)
    values, places = _results("top_k", write, keys, axis, [Like(outs[0].shape, keys.dtype), outs[1]])
    return [cast(values, x.dtype), places]


@converts("sort")
def _sorted(
    outs: Sequence[Like], x: Value, dim: int = -1, descending: bool = False, **options: Any
) -> list[Value]:
    return _top_k(outs, x, x.shape[dim] if x.rank else 1, dim, descending)
