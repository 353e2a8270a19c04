"""Groups operations that one kernel can compute, because each row needs only that row of those before."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tunery_core.ir import LAYOUT_FREE, dtype_of, roles, same, scalars, sources, substitute
from tunery_core.nodes import Var
from tunery_rules.analysis.access import Access, Axes, Iterator, counterparts, dominant, in_memory_order, size
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.gated import Gated, gated_products
from tunery_rules.analysis.inlining import can_inline, fold, inlined, stays_small
from tunery_rules.analysis.operation import Operation, remembered
from tunery_rules.analysis.product import Operand, Product, matrix_product_of, narrowest
from tunery_rules.analysis.quantized import quantized_of, quantized_products
from tunery_rules.analysis.reducers import Reducer, reducer_of
from tunery_rules.cuda.grouped import Grouped, grouped_of
from tunery_rules.hints import NotApplicable, require_normal_form

# Positions are int32, and a block may reach this far past the end.
_POSITIONS = 2**31 - 2**26
_STEPS = 12


@dataclass(frozen=True, eq=False)
class Step:
    """Over a row's `columns`, it reduces or else writes one element for each. With none it is per row."""

    operation: Operation
    columns: Axes = ()
    reducer: Reducer | None = None
    # Of a quantised product.
    grouped: Grouped | None = None

    @property
    def inner(self) -> Grouped | None:
        """Where each term has a sum within one group. That stands in the term as `quantized.dot`."""
        return self.grouped if self.grouped and self.grouped.quantized.inner else None

    @property
    def inner_operands(self) -> tuple[Operand, ...]:
        return self.inner.gemm.operands if self.inner else ()

    @property
    def reads(self) -> list[Access]:
        return [*(read for operand in self.inner_operands for read in operand.reads), *self.operation.reads]


@dataclass(frozen=True, eq=False)
class Stage:
    """Axes are in the order of the first step's dominant access, the contiguous one last."""

    rows: Axes
    steps: tuple[Step, ...]
    # What must reach global memory: parameters, and what later stages read.
    kept: frozenset[Var] = frozenset()
    # Parameters that the function marks as free in layout, and that no other stage uses.
    constants: frozenset[Var] = frozenset()
    # In a gated product, the first two steps are the sums, and this is the second one's `b`.
    second_b: Operand | None = None

    @property
    def is_gated(self) -> bool:
        return self.second_b is not None

    @property
    def sums(self) -> int:
        """For each element of a product's output."""
        return 1 + self.is_gated

    @functools.cached_property
    def apart(self) -> list["Stage"]:
        """A gated product as two plain ones, with the first one's result in memory."""
        one, other = (Stage(self.rows, steps) for steps in (self.steps[:1], self.steps[1:]))
        constants = self.constants - (one.sources & other.sources)
        return with_kept([replace(half, constants=constants) for half in (one, other)], set(self.kept))

    @property
    def first(self) -> Operation:
        return self.steps[0].operation

    @property
    def columns(self) -> Axes:
        return self.steps[0].columns

    @property
    def regular(self) -> bool:
        """If not, it is one operation, for the general rule."""
        fits = max(size(self.rows), size(self.columns)) < _POSITIONS
        return fits and self.first.irregular is None and bool(self.steps[0].reducer or not self.first.reduced)

    @property
    def reducer(self) -> Reducer:
        """Of a stage that begins with a reduction."""
        assert self.steps[0].reducer is not None
        return self.steps[0].reducer

    @property
    def following(self) -> int:
        """The instructions of one point of the later steps."""
        return sum(step.operation.instructions for step in self.steps[self.sums :])

    @functools.cached_property
    def gemm(self) -> Product:
        """Raises NotApplicable."""
        product, name = matrix_product_of(self.first), f"block {self.first.name}"
        if self.steps[0].inner:
            raise NotApplicable(f"{name} scales a sum for each group")
        if (reducer := self.steps[0].reducer) is None or reducer.name != "sum":
            raise NotApplicable(f"{name} is not a sum")
        if any(step.columns for step in self.steps[self.sums :]):
            raise NotApplicable(f"{name} is followed by more work along its rows")
        whole = {axis.var for axis in self.rows} <= set(scalars(reducer.terms))
        if not (product and whole):
            raise NotApplicable(f"{name} doesn't combine two matrices that each lack an axis, as in a GEMV")
        return product

    @functools.cached_property
    def dominant(self) -> Access:
        inner = self.steps[0].inner
        return inner.gemm.operands[inner.side].dominant if inner else _dominant(self.first)

    @property
    def sources(self) -> set[Var]:
        own = sources([operand.value for operand in self.steps[0].inner_operands])
        return own | {load.source for step in self.steps for load in step.operation.loads}

    @property
    def written(self) -> set[Var]:
        return {buffer for step in self.steps for buffer in step.operation.written}

    @functools.cached_property
    def bytes(self) -> int:
        """The least traffic to global memory."""
        inside = {buffer.name for buffer in self.written - self.first.written}
        inside |= {buffer.name for buffer in self.first.written} if self.first.reduced else set()
        read: dict[str, int] = {}
        for access in (a for step in self.steps for a in step.reads if a.buffer not in inside):
            touched = min(access.bytes, size(list(access.strides)) * access.itemsize)
            read[access.buffer] = max(read.get(access.buffer, 0), touched)
        kept = {buffer.name for buffer in self.kept}
        stores = [access for step in self.steps for access in step.operation.stores if access.buffer in kept]
        return sum(read.values()) + sum(access.bytes for access in stores)


def groups_of(analysis: Analysis) -> list[Analysis]:
    """One for each stage, with the blocks that it computes on the way."""
    named, groups = {block.name: block for block in analysis.blocks}, []
    for stage in _stages(analysis):
        names = (name for step in stage.steps for name, _ in step.operation.nests)
        group = analysis.group((named[name] for name in names if name in named), stage.kept)
        free = [position for position, param in enumerate(analysis.func.params) if param in stage.constants]
        func = group.func.with_attr(LAYOUT_FREE, free)
        # The general rule would store what is inlined.
        groups.append(replace(group, func=func if stage.regular else func.with_body(stage.first.loops())))
    return groups


def only_stage(analysis: Analysis) -> Stage:
    """Raises NotApplicable."""
    require_normal_form(analysis)
    stage, *others = _stages(analysis)
    if others:
        raise NotApplicable("it takes one group at a time")
    if not stage.regular:
        raise NotApplicable(f"block {stage.first.name} can only be computed in the order given")
    return stage


@remembered
def _stages(analysis: Analysis) -> list[Stage]:
    """A GPU has arithmetic to spare, so all that is recomputable is worked out on the way."""
    stages: list[Stage] = []
    cheap = [block.name for block in analysis.blocks if block.name in analysis.recomputable]
    folded = replace(analysis, blocks=tuple(fold(analysis.blocks, cheap)))
    gated = {found: stage for found in gated_products(folded) if (stage := _gated(folded, found))}
    owners = {block: found for found in gated for block in found.blocks}
    quantized = {block: grouped_of(found) for block, found in quantized_products(folded).items()}
    summed = {block: own for block, own in quantized.items() if own.quantized.inner}
    both = {own.quantized.inner for own in summed.values() if own.takes_both_sums}
    for operation in (operation for operation in folded.blocks if operation not in both):
        if found := owners.get(operation):
            stages += [gated[found]] * (operation is found.second)
        elif operation in summed and summed[operation].takes_both_sums:
            stages.append(_both_sums(summed[operation]))
        elif (step := _joining(stages[-1], operation) if stages else None) is None:
            stages.append(_alone(operation, None if operation in summed else quantized.get(operation)))
        else:
            stages[-1] = replace(stages[-1], steps=(*stages[-1].steps, step))
    func = analysis.func
    free = {func.params[int(position)] for position in func.attrs.get(LAYOUT_FREE, [])} - roles(func)[1]
    free = {param for param in free if sum(param in stage.sources for stage in stages) == 1}
    return with_kept([replace(stage, constants=frozenset(free)) for stage in stages], set(func.params))


def _alone(operation: Operation, grouped: Grouped | None = None) -> Stage:
    if operation.irregular is not None:
        return Stage(operation.spatial, (Step(operation),))
    rows, columns = (in_memory_order(x, _dominant(operation)) for x in (operation.spatial, operation.reduced))
    product = matrix_product_of(operation)
    reducer = product.reducer if product else reducer_of(operation)
    return Stage(rows, (Step(operation, columns, reducer, grouped),))


def _both_sums(grouped: Grouped) -> Stage:
    gemm, found = grouped.gemm, grouped.quantized
    assert found.inner is not None
    (write,), nests = found.block.writes, tuple(dict(found.inner.nests + found.block.nests).items())
    total = tirx.BufferLoad(write.buffer, list(write.indices)) + found.scaled.astype(dtype_of(write.buffer))
    operation = replace(found.block, writes=(replace(write, value=total),), nests=nests)
    step = Step(operation, found.groups, replace(found.reducer, terms=(found.scaled,)), grouped)
    return Stage(gemm.batch + gemm.m + gemm.n, (step,))


def _gated(analysis: Analysis, found: Gated) -> Stage | None:
    """The two `b` share one tile, so they must be alike. Otherwise each product gets a hint of its own."""
    pairs = zip(found.products, (found.first, found.second), strict=True)
    kinds = {(p.b.along_k, dtype_of(narrowest(p.b.value)), dtype_of(o.writes[0].buffer)) for p, o in pairs}
    if len(kinds) > 1:
        return None
    each = (quantized_of(replace(analysis, blocks=(own,)), own) for own in (found.first, found.aligned))
    first, second = (grouped_of(quantized) if quantized else None for quantized in each)
    stage, other = _alone(found.first, first), found.products[1]
    steps = (*stage.steps, Step(found.aligned, stage.columns, other.reducer, second))
    stage = replace(stage, steps=steps, second_b=other.b)
    for operation in found.epilogue:
        if (step := _joining(stage, operation)) is None:
            return None
        stage = replace(stage, steps=(*stage.steps, step))
    return stage


def with_kept(stages: Sequence[Stage], wanted: set[Var]) -> list[Stage]:
    found: list[Stage] = []
    for stage in reversed(stages):
        found.insert(0, replace(stage, kept=frozenset(stage.written & wanted)))
        wanted |= stage.sources
    return found


def _dominant(operation: Operation) -> Access:
    """A reduction's dominant read; otherwise the write."""
    reads = operation.reads if operation.reduced else []
    return dominant(reads or operation.stores[:1])


def _joining(stage: Stage, operation: Operation) -> Step | None:
    if not stage.regular or not _alone(operation).regular:
        return None
    # A row's elements are spread over threads, so one that is needed again is worked out again.
    for step in reversed(stage.steps):
        if step.columns and not step.reducer:
            if not can_inline(step.operation) or not stays_small(step.operation, operation):
                return None
            operation = inlined(step.operation, operation)
    rows = _row_axes(stage, operation)
    if rows is None or len(stage.steps) >= _STEPS or matrix_product_of(operation):
        return None
    rest = [axis for axis in operation.spatial if axis not in rows]
    columns = in_memory_order(rest or operation.reduced, _dominant(operation))
    is_product = stage.steps[0].inner or matrix_product_of(stage.first)
    if (rest and operation.reduced) or (columns and (not stage.columns or is_product)):
        return None
    # One thread of a row would update the buffer while the others still read it.
    if columns and any(step.operation.in_place for step in stage.steps):
        return None
    # Few rows of a short reduction would leave most of the card idle during a long epilogue.
    if size(columns) > 8 * max(size(stage.columns), 128):
        return None
    alike = len(columns) == len(stage.columns) and all(map(Iterator.same_extent, columns, stage.columns))
    own = (replace(axis, position=-1 - at, kind="R") for at, axis in enumerate(columns))
    axes = rows | dict(zip(columns, stage.columns if alike else own, strict=True))
    renamed = operation.changed(lambda e: substitute(e, {old.var: new.var for old, new in axes.items()}))
    spatial, reduced, columns = (
        tuple(map(axes.__getitem__, x)) for x in (renamed.spatial, renamed.reduced, columns)
    )
    renamed = replace(renamed, spatial=spatial, reduced=reduced)
    places = {w.buffer: list(w.indices) for step in stage.steps for w in step.operation.writes}
    if not all(same(list(x.indices), places[x.source]) for x in renamed.loads if x.source in places):
        return None
    return Step(renamed, columns, reducer_of(renamed))


def _row_axes(stage: Stage, operation: Operation) -> dict[Iterator, Iterator] | None:
    """The operation's axis for each of the stage's rows, from a buffer that both index by them."""
    known = [(w.buffer, w.indices) for step in stage.steps for w in step.operation.writes]
    known += [(load.source, load.indices) for load in stage.first.loads]
    uses = (
        (x.indices, place) for buffer, place in known for x in operation.loads if x.source.same_as(buffer)
    )
    found = (counterparts(own, operation.spatial, place, stage.rows) for own, place in uses)
    return next((axes for axes in found if len(set(axes.values())) == len(axes) == len(stage.rows)), None)
