"""A product or a pooling as the tiled rules see it: two factors of the sum's dtype, and a write-out."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tvm import ir

from tunery_core.ir import loads, scalars, sources, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.access import Access, Axes, dominant, in_memory_order, size
from tunery_rules.analysis.epilogue import epilogue_of, prologue_of
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.gated import Gated
from tunery_rules.analysis.inlining import computed
from tunery_rules.analysis.operation import Operation, Write, instructions
from tunery_rules.analysis.product import output_order, product_of
from tunery_rules.analysis.reducers import Reducer, reducer_of
from tunery_rules.writing.epilogue import written_through

Point = Mapping[Var, Expr]


@dataclass(frozen=True, eq=False)
class Tiled:
    """`out[batch, m, n] = reduce over k of a[batch, m, k] * b[batch, k, n]`. A pooling has no `a`.

    The output is contiguous along the last of `n`, and vectors run that way.
    """

    block: Operation
    # The blocks that are folded into it.
    producers: tuple[Operation, ...]
    epilogue: Mapping[Operation, Write]
    # As they load from their producers' buffers.
    plain_a: Expr | None
    plain_b: Expr
    batch: Axes
    m: Axes
    n: Axes
    k: Axes
    reducer: Reducer
    # A gated product's other sum, over the same axes and with the same `a`. The epilogue reads both.
    second: "Tiled | None" = None
    # In that one, the graph's own block, whose axes `block` has exchanged for those.
    original: Operation | None = None

    @property
    def sums(self) -> tuple["Tiled", ...]:
        return (self, self.second) if self.second else (self,)

    @functools.cached_property
    def a(self) -> Expr | None:
        return None if self.plain_a is None else _folded(self.producers, self.plain_a)

    @functools.cached_property
    def b(self) -> Expr:
        return _folded(self.producers, self.plain_b)

    @functools.cached_property
    def dtype(self) -> str:
        return self.reducer.dtypes[0]

    @functools.cached_property
    def a_is_plain(self) -> bool:
        """Can it be broadcast from where it lies, at no cost?"""
        return self.a is None or isinstance(self.a, ir.TensorLoad)

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        return tuple(map(size, (self.batch, self.m, self.n, self.k)))

    @functools.cached_property
    def with_a_apart(self) -> "Tiled":
        """With the producers of `a` left as blocks of their own, so that each element is worked out once."""
        in_a, in_b = sources([self.plain_a]), sources(self.plain_b)
        kept = tuple(block for block in self.producers if block.written & in_b)
        return self if any(block.written & in_a for block in kept) else replace(self, producers=kept)

    @property
    def blocks(self) -> tuple[Operation, ...]:
        others = self.second.blocks if self.second else ()
        return self.original or self.block, *self.producers, *others, *self.epilogue

    def written(self, point: Point, *totals: Expr) -> Stmt:
        """From a total for each of `sums`."""
        sums = {own.block: own.reducer.finished([x])[0] for own, x in zip(self.sums, totals, strict=True)}
        return substitute(written_through(self.epilogue, sums), point)

    @functools.cached_property
    def a_read(self) -> Access:
        return dominant([self.block.describe(load.source, load.indices) for load in loads(self.a)])

    @functools.cached_property
    def b_read(self) -> Access:
        return dominant([self.block.describe(load.source, load.indices) for load in loads(self.b)])

    @functools.cached_property
    def a_cycles(self) -> float:
        """To pack one vector."""
        return 2 + instructions([] if self.a is None else [self.a]) / 2

    @functools.cached_property
    def b_instructions(self) -> int:
        """To work out one vector as it is packed, such as from its codes."""
        return instructions([self.b])

    @functools.cached_property
    def b_is_one_run(self) -> bool:
        """Does it lie in memory as rows of columns, in the order of `k`, with no gap?"""
        axes = (*self.k, self.n[-1])
        dense = (self.b_read.step(axis) == size(axes[at + 1 :]) for at, axis in enumerate(axes))
        return len(loads(self.b)) == 1 and all(dense)

    @functools.cached_property
    def a_is_rows(self) -> bool:
        return len(loads(self.a)) == len(self.k) == self.a_read.step(self.k[-1]) == 1 and self.a_read.affine

    @property
    def b_step(self) -> float:
        """Elements between the lanes of a vector."""
        return self.b_read.step(self.n[-1])

    def b_is_whole_vectors(self, vector: int) -> bool:
        """Can it be read where it lies?"""
        return self.b_step == 1 and not self.n[-1].symbolic and self.n[-1].extent % vector == 0

    @property
    def lies_along_k(self) -> bool:
        """Is `b` transposed as it is packed?"""
        return 0 < self.b_read.step(self.k[-1]) <= 1 < self.b_step


def tiled_of(analysis: Analysis, block: Operation) -> Tiled | None:
    reducer, product, spatial = reducer_of(block), product_of(block), output_order(block)
    if reducer is None or len(block.writes) != 1 or not spatial:
        return None
    if product and product.multiplies:
        a, b = (operand.value.astype(reducer.dtypes[0]) for operand in (product.a, product.b))
        reducer, m, n, k = product.reducer, product.m, product.n, product.k
    else:
        a, (b,) = None, reducer.terms
        m, n = (), tuple(axis for axis in spatial if axis.var in set(scalars(b)))
        k = in_memory_order(block.reduced, block.dominant)
    # What the scale reads is not folded into a factor, so it has to stay in memory.
    producers = tuple(
        p for p in prologue_of(analysis, block) if not p.written & sources(list(reducer.scales))
    )
    batch = tuple(axis for axis in spatial if axis not in m + n)
    found = Tiled(block, producers, epilogue_of(analysis, block), a, b, batch, m, n, k, reducer)
    return found if n[-1:] == spatial[-1:] and loads(found.b) and (a is None or loads(found.a)) else None


def tiled_pair(gated: Gated, first: Tiled, second: Tiled) -> Tiled:
    """From the two products, each as it would be alone."""
    product = gated.products[1]
    b, reducer = product.b.value.astype(first.dtype), product.reducer
    aligned = replace(first, block=gated.aligned, producers=second.producers, plain_b=b, reducer=reducer)
    return replace(
        first, epilogue=gated.epilogue, second=replace(aligned, epilogue={}, original=gated.second)
    )


def _folded(producers: Sequence[Operation], factor: Expr) -> Expr:
    return functools.reduce(lambda value, producer: computed(producer, value), producers, factor)
