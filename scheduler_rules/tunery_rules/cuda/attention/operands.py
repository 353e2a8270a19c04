"""Queries, keys and values: how they lie in memory, and their way to shared memory or to fragments."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from tunery_core.ir import dtype_of, itemsize, loads
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.access import Axes, describe_access, dominant
from tunery_rules.analysis.access import Iterator as Axis
from tunery_rules.analysis.attention import Attention
from tunery_rules.analysis.operation import remembered
from tunery_rules.analysis.product import Operand, holds
from tunery_rules.cuda.attention.place import Place
from tunery_rules.cuda.attention.softmax import Layout, OnlineSoftmax
from tunery_rules.cuda.staging import Copy, zero_filled
from tunery_rules.cuda.tensor.feeds import copy_async
from tunery_rules.cuda.tensor.product import copyable_lanes, guarded_load
from tunery_rules.cuda.tensor.ptx import pointer, statement
from tunery_rules.cuda.tensor.tiling import SQUARE
from tunery_rules.cuda.thread_slice import Span, ThreadSlice, most_lanes
from tunery_rules.cuda.tiles import Side, spread
from tunery_rules.hints import NotApplicable
from tunery_rules.writing.code import VECTOR_BYTES, Code, integer

_LEAST_ASYNC_BYTES = 4


@dataclass(frozen=True, eq=False)
class Matrix:
    """One operand. Its `k` is the axis of a head's width, and its own axes are the queries or the keys."""

    operand: Operand
    width: Axis
    batch: Axes

    @property
    def by_rows(self) -> bool:
        """Is it contiguous along the width?"""
        return self.operand.along_k

    def is_async(self, dtype: str) -> bool:
        """Can `cp.async` fill a tile of this dtype?"""
        return dtype == dtype_of(self.operand.value) and bool(self.async_lanes)

    @functools.cached_property
    def async_lanes(self) -> int:
        """The elements that one `cp.async` moves; 0 if none can."""
        own, width = self.operand.axes, (self.width,)
        along, across = (width, own) if self.by_rows else (own, width)
        lanes = copyable_lanes(self.operand, along, self.batch + across, gathered=True)
        return lanes if lanes * itemsize(self.operand.value) >= _LEAST_ASYNC_BYTES else 0


@remembered
def matrices_of(attention: Attention) -> tuple[Matrix, Matrix, Matrix]:
    def matrix(value: Expr, own: Axes, width: Axis) -> Matrix:
        axes, sizes = (*attention.batch, *own, width), attention.mixing.sizes
        reads = tuple(describe_access(load.source, load.indices, axes, sizes) for load in loads(value))
        turned = (
            own == (attention.key,)
            and reads
            and dominant(reads).step(width) > dominant(reads).step(own[0]) == 1
        )
        gathered = any(loads(list(load.indices)) for load in loads(value))
        return Matrix(Operand(value, own, reads, gathered or not turned), width, attention.batch)

    keys = (attention.key,)
    q, k = matrix(attention.q, attention.rows, attention.depth), matrix(attention.k, keys, attention.depth)
    return q, k, matrix(attention.v, keys, attention.column)


def tensor_dtype(attention: Attention) -> tuple[str, int]:
    """What the tensor cores multiply, and how many numbers of that dtype add up to a weight.

    Raises NotApplicable.
    """
    dtypes = [dtype_of(value) for value in (attention.q, attention.k, attention.v)]
    for half, terms in (("float16", 2), ("bfloat16", 3)):
        if all(holds(half, dtype) for dtype in dtypes):
            rounds = attention.weight_dtype in (half, "bfloat16")
            return half, 1 if rounds else terms
    raise NotApplicable(f"its operands are {', '.join(dtypes)}, and tensor cores take only 16-bit floats")


def stage(
    code: Code,
    place: Place,
    matrix: Matrix,
    threads: tuple[Expr, int],
    own: Side,
    width: int,
    tile: Var,
    indices: Callable[[Expr, Expr], list[Expr]],
    use_async: bool,
    by_rows: bool,
) -> None:
    """Copies a tile, with zeros past its edges. `indices` takes a row and a column of it."""
    dtype, across = dtype_of(tile), Side((matrix.width,), integer(0), width)
    sides = (own, across) if matrix.by_rows else (across, own)
    is_async = use_async and matrix.is_async(dtype)
    widest = min(most_lanes(sides[1].axes[-1:]), VECTOR_BYTES // itemsize(matrix.operand.value), 8)
    points = spread(code, *threads, *sides, matrix.async_lanes if is_async else min(widest, sides[1].length))
    copy, turned = (
        Copy(code, matrix.operand.value.astype(dtype), place.batch, points),
        by_rows != matrix.by_rows,
    )
    at = indices(*(points.line, points.column)[:: -1 if turned else 1])
    if is_async and not turned:
        found = guarded_load(matrix.operand.value)
        gathered = found is not None and bool(loads([*found[0].indices, *found[1]]))
        copy_async(code, copy, tile, at, gathered)
    else:
        copy.start().finish(tile, at, not turned)


def load_queries(
    code: Code, attention: Attention, layout: Layout, batch: Expr, first_row: Expr, to: Var
) -> None:
    """From global memory, as the fragments of operand a: by band of 16 rows, and then along the depth."""
    depth, steps = attention.depth, int(to.shape[0]) // 4 // layout.rows
    lanes = 2 - depth.extent % 2
    with code.grid(band=layout.rows // 2, piece=2 // lanes) as (band, piece):
        rows = Span(code, attention.rows, first_row + layout.first_row + band * SQUARE, 8, 2)
        words = Span(code, (depth,), layout.peer * (2 // lanes) + piece, 8 // lanes, 2 * steps, lanes)
        own = ThreadSlice(code, Span(code, attention.batch, batch), rows, words)
        value = zero_filled(code, own, own.fetch([attention.q.astype(dtype_of(to))])[0])
        with own.each(inside=False) as at:
            code.store(
                to, at(band * steps * 8 + words.chunk * 4 + rows.chunk * 2 + piece + words.lane), at(value)
            )


def round_weights(code: Code, softmax: OnlineSoftmax, to: Var) -> None:
    """The sums of one product lie as operand a of the next does. Each further term has what is left over."""
    count, dtype = int(softmax.scores.shape[0]), dtype_of(to)
    kind, terms = "bf16" if dtype == "bfloat16" else "f16", int(to.shape[0]) // count
    body = f'asm("cvt.rn.{kind}x2.f32 %0, %1, %2;" : "=r"(*(unsigned*)pair) : "f"(high), "f"(low));'
    for term in range(terms):
        with code.unrolled("pair", count // 2) as pair:
            first, values = term * count + 2 * pair, [softmax.scores[2 * pair + i] for i in (0, 1)]
            code.add(
                statement(
                    f"round_{kind}(void* pair, float low, float high)", body, pointer(to, first), *values
                )
            )
            for i in (0, 1) if term < terms - 1 else ():
                code.store(
                    softmax.scores, 2 * pair + i, values[i] - values[i].astype(dtype).astype("float32")
                )
