"""Recognises a product whose weights are small integers, with scales and zero points for each group of k.

It may be one sum over dequantised operands, or a sum within each group and then a sum over the groups.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tvm import ir, sym, tirx

from tunery_core.ir import (
    call_name,
    constant,
    dtype_of,
    find,
    is_float,
    loads,
    replaced,
    rewrite,
    scalars,
    sources,
    substitute,
)
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis import access
from tunery_rules.analysis.access import Axes, counterparts, size
from tunery_rules.analysis.codes import Codes, as_integer, codes_within, integer_codes, range_of
from tunery_rules.analysis.epilogue import epilogue_of, prologue_of
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.inlining import computed
from tunery_rules.analysis.operation import Operation, Write, remembered
from tunery_rules.analysis.product import Product, holds, product_of
from tunery_rules.analysis.reducers import Reducer, reducer_of

# In a `Quantized`'s formulas: a weight's code, and a group's sum.
CODE = tirx.Var("code", "int32")
INTEGER_DOT, FLOAT_DOT = tirx.Var("dot", "int32"), tirx.Var("dot", "float32")

_NARROWEST_GROUP = 4
_DIVISIONS = (tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod, tirx.RShift)


@dataclass(frozen=True, eq=False)
class Quantized:
    """`out[batch, m, n] = sum over groups of scaled(sum over k of a * weight)`.

    Where `a` is `Codes`, a group's sum is `INTEGER_DOT`, and the weight is `b.code + b.offset`.
    Otherwise it is `FLOAT_DOT`, and the weight is `weight`. Only `a`, or its code, and `b.code` use `k`.
    """

    # The last reduction. `batch`, `m` and `n` are its axes, and `reducer` is its own.
    block: Operation
    reducer: Reducer
    batch: Axes
    m: Axes
    n: Axes
    groups: Axes
    k: Axes
    # How much of `k` the last group has.
    last: int
    a: Codes | Expr
    b: Codes
    # What a group adds to the total.
    scaled: Expr
    # A float32, from `CODE`.
    weight: Expr | None = None
    # The reduction within a group, where the script has one.
    inner: Operation | None = None
    # The blocks that are folded into its operands.
    producers: tuple[Operation, ...] = ()
    epilogue: Mapping[Operation, Write] = field(default_factory=dict)

    @property
    def blocks(self) -> tuple[Operation, ...]:
        return self.block, *([self.inner] if self.inner else []), *self.producers, *self.epilogue

    @property
    def dot(self) -> Var:
        return INTEGER_DOT if isinstance(self.a, Codes) else FLOAT_DOT

    @functools.cached_property
    def with_scales_apart(self) -> "Quantized":
        """With the factors of `weight` that a group shares in `scaled`, if the rest can't overflow a sum."""
        if self.weight is None:
            return self
        own, shared = _factors(self.weight, [CODE])
        if len(own) != 1 or not shared or as_integer(substitute(own[0], {CODE: _wide(self.b.code)})) is None:
            return self
        scaled = substitute(self.scaled, {FLOAT_DOT: FLOAT_DOT * _times(shared)})
        return replace(self, weight=own[0].astype("float32"), scaled=scaled)


@remembered
def quantized_products(analysis: Analysis) -> dict[Operation, Quantized]:
    """By their last reductions."""
    found: dict[Operation, Quantized] = {}
    for block in () if analysis.no_normal_form else analysis.blocks:
        if block.reduced and (own := _two_sums(analysis, block) or _one_sum(analysis, block)):
            found[block] = replace(own, epilogue=epilogue_of(analysis, block))
    inners = {own.inner for own in found.values()}
    return {block: own for block, own in found.items() if block not in inners}


def quantized_of(analysis: Analysis, block: Operation) -> Quantized | None:
    return quantized_products(analysis).get(block)


def _one_sum(analysis: Analysis, block: Operation) -> Quantized | None:
    if (read := _operands(analysis, block)) is None:
        return None
    product, producers, values = read
    groupings = _groupings(block, product.k, values)
    readings = (_read(analysis, block, product, g, k, last, *map(at, values)) for g, k, last, at in groupings)
    # In groups that are too wide for the weights' scales, integer activations pass for the codes.
    found = min(filter(None, readings), key=lambda own: not isinstance(own.a, Codes), default=None)
    return found and replace(found, producers=producers)


def _two_sums(analysis: Analysis, block: Operation) -> Quantized | None:
    reducer, inners = reducer_of(block), [p for p in analysis.producers(block) if p.reduced]
    if reducer is None or reducer.name != "sum" or any(axis.symbolic for axis in block.reduced):
        return None
    for inner in (p for p in inners if analysis.consumers(p) == [block] and not analysis.is_output(p)):
        uses = [load for load in block.loads if load.source in inner.written]
        if len(uses) > 1 or inner.written & sources(list(reducer.starts or ())):
            continue
        axes = counterparts(inner.writes[0].indices, inner.spatial, uses[0].indices, block.iterators)
        read = _operands(analysis, inner)
        if read is None or not len(set(axes.values())) == len(inner.spatial) == len(block.iterators):
            continue
        (product, producers, values), names = read, {own.var: theirs.var for own, theirs in axes.items()}
        found = _read(analysis, inner, product, (), product.k, size(product.k), *substitute(values, names))
        if found is None or any(axes[axis].kind == "R" for axis in found.m + found.n):
            continue
        total = substitute(product.reducer.finished([found.scaled])[0], names).astype(dtype_of(uses[0]))
        scaled = replaced(reducer.terms[0], uses[0], total)
        batch, m, n = (tuple(axes[axis] for axis in part) for part in (found.batch, found.m, found.n))
        if not _is_conditional(scaled):
            found = replace(found, batch=tuple(axis for axis in batch if axis.kind == "S"), m=m, n=n)
            found = replace(found, block=block, reducer=reducer, groups=block.reduced, scaled=scaled)
            return replace(found, inner=inner, producers=producers)
    return None


def _operands(
    analysis: Analysis, block: Operation
) -> tuple[Product, tuple[Operation, ...], list[Expr]] | None:
    """With the producers that fold into them."""
    product = product_of(block)
    if not (product and product.multiplies) or any(axis.symbolic for axis in product.k):
        return None
    # What the scale reads has to stay in memory.
    kept = sources(list(product.reducer.scales))
    producers = tuple(p for p in prologue_of(analysis, block) if not p.written & kept)
    values = [operand.value for operand in product.operands]
    for producer in producers:
        values = [computed(producer, value) for value in values]
    return product, producers, values


def _groupings(
    block: Operation, k: Axes, values: Sequence[Expr]
) -> Iterator[tuple[Axes, Axes, int, Callable[[Expr], Expr]]]:
    """The widest groups first: their axes, the axes within one, the last one's size, and the way there."""
    for at in range(len(k)):
        if not at or size(k[at:]) >= _NARROWEST_GROUP:
            yield k[:at], k[at:], size(k[at:]), lambda value: value
    whole = k[-1]
    divisions = [node for node in find(list(values), _DIVISIONS) if whole.var in set(scalars(node.a))]
    widths = {
        1 << min(by, 30) if isinstance(node, tirx.RShift) else by
        for node in divisions
        if not loads(node) and (by := constant(node.b) or 0) > 0
    }
    widths |= {math.gcd(one, other) for one in widths for other in widths}
    for width in sorted((w for w in widths if _NARROWEST_GROUP <= w < whole.extent), reverse=True):
        if len(k) == 1 or whole.extent % width == 0:
            count, dtype = math.ceil(whole.extent / width), dtype_of(whole.var)
            group, place = (
                access.Iterator(position, "R", extent, tirx.Var(name, dtype), tirx.const(extent, dtype))
                for position, (name, extent) in enumerate(
                    (("group", count), ("place", width)), 1 + max(axis.position for axis in block.iterators)
                )
            )
            split = functools.partial(_split, whole=whole, group=group, place=place)
            yield (*k[:-1], group), (place,), whole.extent - (count - 1) * width, split


def _split(value: Expr, whole: access.Iterator, group: access.Iterator, place: access.Iterator) -> Expr:
    analyzer = sym.Analyzer()
    for axis in (group, place):
        analyzer.bind(axis.var, ir.Range(tirx.const(0, dtype_of(axis.var)), axis.declared))
    value = substitute(value, {whole.var: group.var * place.extent + place.var})
    return rewrite(value, _DIVISIONS, lambda node: node if loads(node) else analyzer.simplify(node, steps=3))


def _read(
    analysis: Analysis, block: Operation, product: Product, groups: Axes, k: Axes, last: int, a: Expr, b: Expr
) -> Quantized | None:
    fine, dtype = [axis.var for axis in k], product.reducer.dtypes[0]

    def found(
        a: Codes | Expr, b: Codes, swapped: bool, scaled: Expr, weight: Expr | None
    ) -> Quantized | None:
        m, n = (product.n, product.m) if swapped else (product.m, product.n)
        shared = [scaled, b.offset, weight, a.offset if isinstance(a, Codes) else None]
        if not n or _is_conditional([part for part in shared if part is not None]):
            return None
        return Quantized(block, product.reducer, product.batch, m, n, groups, k, last, a, b, scaled, weight)

    if integers := _integers(a, b, fine, dtype, size(k)):
        first, second, scaled = integers
        # The weights are the narrower operand, or else the one that may be packed.
        ranks = [(x.bits, not sources(x.code) <= analysis.constants) for x in (first, second)]
        swapped = ranks[0] < ranks[1] and bool(product.m)
        return found(*((second, first) if swapped else (first, second)), swapped, scaled, None)
    for swapped, other, own in ((False, a, b), (True, b, a)) if dtype == "float32" else ():
        if codes := codes_within(own, fine):
            weight = replaced(own, codes.code, CODE.astype(dtype_of(codes.code))).astype(dtype)
            if _tables_hold(weight, codes):
                return found(other.astype(dtype), codes, swapped, FLOAT_DOT, weight)
    return None


def _integers(
    a: Expr, b: Expr, fine: Sequence[Var], dtype: str, depth: int
) -> tuple[Codes, Codes, Expr] | None:
    """Both operands as integers, and what becomes of their sum."""
    found, scales, largest = list[Codes](), list[Expr](), depth
    for value in (a, b):
        whole: Expr | None = value
        if is_float(dtype_of(value)):
            own, shared = _factors(value, fine)
            whole, scales = as_integer(own[0]) if len(own) == 1 else None, scales + shared
        if whole is None or "int" not in dtype_of(whole) or not (codes := integer_codes(whole, fine)):
            return None
        found.append(codes)
        largest *= max(map(abs, range_of(whole)))
    # A sum of 32 bits wraps as the script's does.
    if dtype not in ("int32", "uint32") and largest >= 2**31:
        return None
    if dtype == "float64" and scales:
        return None
    total = INTEGER_DOT.astype(dtype)
    return found[0], found[1], total * _times(scales) if scales else total


def _factors(value: Expr, varying: Sequence[Var]) -> tuple[list[Expr], list[Expr]]:
    """Of a float: those that use the variables, and the others."""
    if set(varying).isdisjoint(scalars(value)):
        return [], [value]
    if isinstance(value, tirx.Cast) and is_float(dtype_of(value.value)):
        if holds(dtype_of(value), dtype_of(value.value)):
            return _factors(value.value, varying)
    elif isinstance(value, tirx.Mul):
        (own, shared), (more, others) = _factors(value.a, varying), _factors(value.b, varying)
        return own + more, shared + others
    return [value], []


def _times(factors: Sequence[Expr]) -> Expr:
    return functools.reduce(tirx.Mul, (factor.astype("float32") for factor in factors))


def _wide(code: Expr) -> Expr:
    return code.astype("int32")


def _is_conditional(formulas: Expr | list[Expr]) -> bool:
    """A load under a condition can't be made ahead of it."""
    calls = [call for call in find(formulas, ir.Call) if call_name(call) == "if_then_else"]
    return any(loads(list(call.args[1:])) for call in calls) or any(
        loads([node.true_value, node.false_value]) for node in find(formulas, tirx.Select)
    )


def _tables_hold(weight: Expr, codes: Codes) -> bool:
    """Is every code, and not only those in the data, within each table that it looks up?"""
    for load in loads(weight):
        for index, extent in zip(load.indices, load.source.shape, strict=True):
            if CODE in set(scalars(index)):
                low, high = range_of(substitute(index, {CODE: _wide(codes.code)}))
                if low < 0 or high >= (constant(extent) or 0):
                    return False
    return True
