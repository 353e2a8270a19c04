"""Recognises attention: a product, any function of each score, a softmax along the keys, and a product."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tvm import ir, sym, tirx

from tunery_core.ir import (
    constant,
    dtype_of,
    find,
    is_float,
    itemsize,
    loads,
    rewrite,
    same,
    scalars,
    sources,
    substitute,
)
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.access import Axes, size
from tunery_rules.analysis.access import Iterator as Axis
from tunery_rules.analysis.epilogue import epilogue_of
from tunery_rules.analysis.inlining import can_inline
from tunery_rules.analysis.masks import Mask, assuming, hiding_tests, mask_of
from tunery_rules.analysis.operation import Operation, Write, distinct, remembered
from tunery_rules.analysis.product import Product, narrowest, product_of
from tunery_rules.analysis.reducers import Reducer, reducer_of
from tunery_rules.analysis.softmax import Softmax, softmax_of, uncast, unless_zero

if TYPE_CHECKING:
    from tunery_rules.analysis.function import Analysis

# A query times a key; and for a whole row, the sums of `power * value` and of the powers alone.
DOT, MIXED, TOTAL = (tirx.Var(name, "float32") for name in ("dot", "mixed", "total"))
# Of a head. A row of the output has to fit into a few threads' registers.
MOST_WIDTH = 256
_MOST_BLOCKS, _MOST_EPILOGUE, _MOST_NODES = 32, 4, 4000
_POSITIONS = 2**30


@dataclass(frozen=True, eq=False)
class Attention:
    """`out[batch, rows, column] = softmax over key of score(q[batch, rows] · k[batch, key]) @ v[batch]`.

    All rows of a batch share their keys and values, so the heads of a group are among the rows. The axis on
    which the mask depends is their first.
    """

    blocks: tuple[Operation, ...]
    # The second product.
    mixing: Operation
    batch: Axes
    rows: Axes
    key: Axis
    depth: Axis
    column: Axis
    # Without the casts that only widen them.
    q: Expr
    k: Expr
    v: Expr
    # In float32, of DOT.
    score: Expr
    softmax: Softmax
    # What the script rounds its weights to.
    weight_dtype: str
    # Of MIXED and TOTAL.
    output: Write

    @functools.cached_property
    def mask(self) -> Mask:
        return mask_of(self.score, self.key, self.rows)

    @functools.cached_property
    def extents(self) -> tuple[int, ...]:
        """The batches, rows and keys, and the widths of a key and of a value."""
        return size(self.batch), size(self.rows), self.key.extent, self.depth.extent, self.column.extent

    @functools.cached_property
    def gain(self) -> float | None:
        """Where the score of a key within the mask's limits is DOT times a positive constant."""
        score, gain = self.mask.within, 1.0
        while isinstance(score, tirx.Mul | tirx.Div):
            turned = isinstance(score, tirx.Mul) and isinstance(score.a, tirx.FloatImm)
            score, factor, divides = *(score.a, score.b)[:: -1 if turned else 1], isinstance(score, tirx.Div)
            if not isinstance(factor, tirx.FloatImm) or not 2**-16 < factor.value < 2**16:
                return None
            gain *= 1 / factor.value if divides else factor.value
        return gain if score.same_as(DOT) else None


@remembered
def attentions_of(analysis: "Analysis") -> list[Attention]:
    """In the order in which they run. No two share a block."""
    found: list[Attention] = []
    has_softmax = not analysis.no_normal_form and any("exp" in b.functions for b in analysis.blocks)
    for dots in (block for block in analysis.blocks if has_softmax and _product(block)):
        attention = _attention_from(analysis, dots)
        if attention and all(set(attention.blocks).isdisjoint(other.blocks) for other in found):
            found.append(attention)
    return sorted(found, key=lambda attention: analysis.position[attention.mixing])


def whole_attention(analysis: "Analysis") -> Attention | None:
    """If the function is nothing else."""
    return next((a for a in attentions_of(analysis) if len(a.blocks) == len(analysis.blocks)), None)


def _product(block: Operation) -> Product | None:
    product = product_of(block) if block.reduced else None
    dtype = dtype_of(block.writes[0].buffer) if product else ""
    return product if product and product.multiplies and is_float(dtype) and itemsize(dtype) <= 4 else None


def _attention_from(analysis: "Analysis", dots: Operation) -> Attention | None:
    chain, waiting = [dots], set(analysis.consumers(dots))
    mixing, epilogue = None, dict[Operation, Write]()
    while waiting := waiting - {*chain, mixing, *epilogue}:
        block = min(waiting, key=analysis.position.__getitem__)
        if mixing is None and _product(block):
            mixing = block
            # A script that divides last may also add up its weights only after it has used them.
            late = [b for b in waiting - {block} if _is_total(analysis, b, chain)]
            chain += sorted(late, key=analysis.position.__getitem__)
            waiting.update(user for total in late for user in analysis.consumers(total))
            epilogue = epilogue_of(_ahead_of(analysis, late, block), block, _MOST_EPILOGUE)
        elif mixing or len(chain) > _MOST_BLOCKS or not (can_inline(block) or reducer_of(block)):
            return None
        else:
            chain.append(block)
            waiting.update(analysis.consumers(block))
    if mixing is None or any(map(analysis.is_output, chain)):
        return None
    own = {*chain, mixing}
    for block in reversed(analysis.blocks[: analysis.position[mixing]]):
        if block.name in analysis.recomputable and own.issuperset(analysis.consumers(block)):
            own.add(block)
    blocks = tuple(sorted(own | set(epilogue), key=analysis.position.__getitem__))
    readings = (_Reading(blocks, dots, mixing, epilogue, side).attention() for side in (0, 1))
    return next(filter(None, readings), None)


def _is_total(analysis: "Analysis", block: Operation, chain: list[Operation]) -> bool:
    return bool(reducer_of(block)) and not _product(block) and {*analysis.producers(block)} <= {*chain}


def _ahead_of(analysis: "Analysis", moved: list[Operation], block: Operation) -> "Analysis":
    others = [other for other in analysis.blocks if other not in moved]
    place = others.index(block)
    return replace(analysis, blocks=(*others[:place], *moved, *others[place:])) if moved else analysis


class _Reading:
    """Writes all the blocks out over the axes of the second product, whose operand `side` is the weights."""

    def __init__(
        self,
        blocks: tuple[Operation, ...],
        dots: Operation,
        mixing: Operation,
        epilogue: Mapping[Operation, Write],
        side: int,
    ) -> None:
        self._blocks, self._dots, self._mixing, self._epilogue = blocks, dots, mixing, epilogue
        first, second = _product(dots), _product(mixing)
        assert first and second
        self._first, self._second, self._analyzer = first, second, sym.Analyzer()
        self._weights, self._values = second.operands[side], second.operands[1 - side]
        self._writers = {b.writes[0].buffer: b for b in blocks if len(b.writes) == 1}
        self._written = {buffer for block in blocks for buffer in block.written}
        self._key, self._column = self._axis("key", mixing.reduced), self._axis("column", self._values.axes)
        self._depth = self._axis("depth", first.k)
        own = {axis: self._axis(axis.var.name, [axis]) for axis in mixing.spatial}
        self._outer = [new for axis, new in own.items() if axis not in self._values.axes]
        self._places = {axis.var: new.var.astype(dtype_of(axis.var)) for axis, new in own.items()}
        self._places |= _unraveled(self._key, mixing.reduced) | _unraveled(self._column, self._values.axes)

    def attention(self) -> Attention | None:
        widths = self._depth, self._column
        if any(axis.symbolic or not 1 < axis.extent <= MOST_WIDTH for axis in widths):
            return None
        weight, v = (self._expanded(substitute(x.value, self._places)) for x in (self._weights, self._values))
        gate, weight = self._without_gate(weight)
        if (softmax := softmax_of(weight, self._along_row)) is None:
            return None
        used = distinct([load for load in loads(softmax.score) if load.source in self._dots.written])
        if len(used) != 1 or (point := _point(self._dots, used[0])) is None:
            return None
        point |= _unraveled(self._depth, self._first.k)
        operands = (self._expanded(substitute(operand.value, point)) for operand in self._first.operands)
        q, k = sorted(operands, key=lambda operand: self._key.var in set(scalars(operand)))
        (q, of_q), (k, of_k) = _unscaled(q), _unscaled(k)
        scaled = DOT if of_q * of_k == 1 else DOT * tirx.const(of_q * of_k, "float32")
        dot = substitute(self._first.reducer.finished([scaled])[0], point).astype(dtype_of(used[0]))
        score = rewrite(
            softmax.score, ir.TensorLoad, lambda x: self._expanded(dot) if same(x, used[0]) else x
        )
        output = self._output(softmax, gate)
        inside = sources([q, k, v, score, output.value]) & self._written
        if (
            inside
            or self._key.var in set(scalars(q))
            or max(size(self._outer), self._key.extent) > _POSITIONS
        ):
            return None
        batch, rows, places = self._grouped([k, v])
        q, k, v, score, value, *indices = (
            self._tidied(substitute(x, places)) for x in (q, k, v, score, output.value, *output.indices)
        )
        masked = set(scalars([test for test, *_ in hiding_tests(score, self._key)]))
        rows.sort(key=lambda axis: axis.var not in masked)
        return Attention(
            self._blocks, self._mixing, tuple(batch), tuple(rows), self._key, self._depth, self._column,
            narrowest(q), narrowest(k), narrowest(v), score.astype("float32"), softmax,
            dtype_of(narrowest(weight)), Write(output.buffer, tuple(indices), value),
        )  # fmt: skip

    def _without_gate(self, weight: Expr) -> tuple[Expr, Expr]:
        """Whether the row has weights, and those. ONNX's operator tells the first from its mask alone."""
        test, shown, rest = unless_zero(uncast(weight))
        if test is None or self._key.var in set(scalars(test)) or sources(test) & self._written:
            return tirx.const(True), weight
        return test if shown else tirx.Not(test), rest.astype(dtype_of(narrowest(weight)))

    def _output(self, softmax: Softmax, gate: Expr) -> Write:
        mixed = MIXED / TOTAL if softmax.normalised else MIXED
        if softmax.zeroed == "masked":
            mixed = tirx.Select(tirx.EQ(TOTAL, tirx.const(0.0)), MIXED, mixed)
        elif softmax.zeroed:
            mixed = tirx.Select(tirx.const(0.0) < TOTAL, mixed, tirx.const(0.0))
        if constant(assuming(gate, [])) != 1:
            mixed = tirx.Select(gate, mixed, tirx.const(0.0))
        last, held = self._mixing.writes[0], dict[Var, Expr]()
        value = self._second.reducer.finished([mixed])[0].astype(dtype_of(last.buffer))
        for write in self._epilogue.values():
            held[last.buffer] = value
            last, value = write, rewrite(write.value, ir.TensorLoad, lambda x: held.get(x.source, x))

        def total(load: Expr) -> Expr:
            return TOTAL.astype(dtype_of(load)) if softmax.is_sum(load, self._along_row) else load

        value = rewrite(self._expanded(substitute(value, self._places)), ir.TensorLoad, total)
        return Write(last.buffer, tuple(substitute(list(last.indices), self._places)), value)

    def _grouped(self, shared: list[Expr]) -> tuple[list[Axis], list[Axis], dict[Var, Expr]]:
        """Tells the axes on which keys and values depend from the rows. That of grouped heads is both."""
        batch, rows, places = [], [], {}
        for axis in self._outer:
            if axis.var not in set(scalars(shared)):
                rows.append(axis)
                continue
            for group, member, place in self._splits(axis, shared):
                if member.var not in set(scalars(self._tidied(substitute(shared, {axis.var: place})))):
                    rows.append(member)
                    places[axis.var], axis = place, group
                    break
            batch.append(axis)
        return batch, rows, places

    def _splits(self, axis: Axis, shared: list[Expr]) -> Iterator[tuple[Axis, Axis, Expr]]:
        for node in distinct(find(shared, (tirx.FloorDiv, tirx.FloorMod))):
            by = node.b.value if isinstance(node.b, tirx.IntImm) else 0
            if not axis.symbolic and 1 < by <= axis.extent and axis.extent % by == 0:
                slow, fast = (self._fresh(axis.var.name, tirx.const(n), n) for n in (axis.extent // by, by))
                pair = (slow, fast) if isinstance(node, tirx.FloorDiv) else (fast, slow)
                yield *pair, slow.var * by + fast.var

    def _along_row(self, load: Expr) -> Reducer | None:
        block = self._writers.get(load.source) if isinstance(load, ir.TensorLoad) else None
        if block is None or (reducer := reducer_of(block)) is None or (point := _point(block, load)) is None:
            return None
        keys = self._analyzer.simplify(_extent(block.reduced))
        if not same(keys, self._key.declared) or {self._key.var, self._column.var} & set(scalars(load)):
            return None
        point |= _unraveled(self._key, block.reduced)
        return replace(reducer, terms=(self._expanded(substitute(reducer.terms[0], point)),))

    def _expanded(self, expr: Expr) -> Expr:
        """With its own elementwise blocks written out. One that has grown too large is left."""

        def value_of(load: Expr) -> Expr:
            block = self._writers.get(load.source)
            if block is None or not can_inline(block) or (point := _point(block, load)) is None:
                return load
            return substitute(block.writes[0].value, point)

        expr = self._tidied(expr)
        while len(find(expr, ir.Expr)) < _MOST_NODES:
            if (further := rewrite(expr, ir.TensorLoad, value_of)).same_as(expr):
                break
            expr = self._tidied(further)
        return expr

    def _tidied(self, root: Any) -> Any:
        def simplified(node: Expr) -> Expr:
            return node if is_float(dtype_of(node)) or loads(node) else self._analyzer.simplify(node, steps=3)

        return rewrite(
            root, (tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv, tirx.FloorMod, tirx.Cast), simplified
        )

    def _axis(self, name: str, axes: Sequence[Axis]) -> Axis:
        return self._fresh(name, self._analyzer.simplify(_extent(axes)), size(axes))

    def _fresh(self, name: str, declared: Expr, extent: int) -> Axis:
        var = tirx.Var(name, "int32")
        self._analyzer.bind(var, ir.Range(0, declared))
        return Axis(next(self._positions), "S", extent, var, declared)

    @functools.cached_property
    def _positions(self) -> Iterator[int]:
        return iter(range(_POSITIONS))


def _unscaled(factor: Expr) -> tuple[Expr, float]:
    """PyTorch widens 16-bit queries and keys, and scales each. Without the constant they stay narrow."""
    if isinstance(factor, tirx.Mul) and dtype_of(factor) == "float32":
        for value, by in ((factor.a, factor.b), (factor.b, factor.a)):
            if isinstance(by, tirx.FloatImm) and 2**-8 < by.value < 2**8 and itemsize(narrowest(value)) < 4:
                return value, float(by.value)
    return factor, 1.0


def _extent(axes: Sequence[Axis]) -> Expr:
    return math.prod((axis.declared.astype("int32") for axis in axes), start=tirx.const(1))


def _unraveled(flat: Axis, axes: Sequence[Axis]) -> dict[Var, Expr]:
    places = {}
    for position, axis in enumerate(axes):
        place = flat.var // _extent(axes[position + 1 :])
        places[axis.var] = (place % _extent([axis]) if position else place).astype(dtype_of(axis.var))
    return places


def _point(block: Operation, load: Expr) -> dict[Var, Expr] | None:
    """Where the block writes the element, if its indices are its iterators."""
    pairs = zip(block.writes[0].indices, load.indices, strict=True)
    point = {var: at.astype(dtype_of(var)) for var, at in pairs if isinstance(var, ir.Var)}
    return point if point.keys() == {axis.var for axis in block.spatial} else None
