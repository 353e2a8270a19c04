"""Replaces the loop nests that can be flattened by blocks of the normal form."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from tvm import s_tir, tirx

from tunery_core.extremes import with_nan_in_argmaxes
from tunery_core.ir import (
    buffers,
    constant,
    find,
    intermediates,
    loads,
    same,
    sources,
    stored_in,
    substitute,
    top_level,
    touched,
    with_root,
)
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_rules.analysis import access
from tunery_rules.analysis.flattening.flow import Flow, Step
from tunery_rules.analysis.flattening.loops import NotFlat, runs_of
from tunery_rules.analysis.operation import Operation
from tunery_rules.analysis.reading import as_nest, operation_of
from tunery_rules.analysis.reducers import reducer_of
from tunery_rules.analysis.regularity import NoNormalForm, regular_operations

# The work grows with the square of the stores that are followed together.
_MOST_STORES = 200


def flattened(func: PrimFunc, sizes: Mapping[Var, int]) -> PrimFunc:
    """`func` itself, if no nest can be."""
    nests = [stmt for stmt in top_level(func) if not isinstance(stmt, tirx.AllocBuffer)]
    # A named value is no nest's own.
    if any(isinstance(nest, tirx.Bind) for nest in nests):
        return func
    flattener = _Flattener(func, nests, sizes)
    flat = [nest for span in _spans(nests) for nest in flattener.of_span(span)]
    if not flattener.changed:
        return func
    declared = [*intermediates(func), *(s.buffer for s in top_level(func) if isinstance(s, tirx.AllocBuffer))]
    used = set(touched(flat))
    return with_root(func, flat, [buffer for buffer in (*declared, *flattener.scratch) if buffer in used])


def _spans(nests: Sequence[Stmt]) -> Iterator[Sequence[Stmt]]:
    """Each reaches from a buffer's first writer to its last."""
    stored = [stored_in(nest) for nest in nests]
    last = {buffer: position for position, own in enumerate(stored) for buffer in own}
    first = end = 0
    for position, own in enumerate(stored):
        if (end := max([end, position, *(last[buffer] for buffer in own)])) == position:
            yield nests[first : position + 1]
            first = position + 1


class _Flattener:
    def __init__(self, func: PrimFunc, nests: Sequence[Stmt], sizes: Mapping[Var, int]) -> None:
        self.changed = False
        self.scratch: list[Var] = []
        self._sizes, self._params = sizes, set(func.params)
        self._users = Counter(buffer for nest in nests for buffer in touched(nest))
        self._lengths = [length for x in func.params if tirx.is_buffer_var(x) for length in x.shape]
        self._block_names = {str(block.name_hint) for block in find(nests, s_tir.SBlock)}
        self._buffer_names = {buffer.name for buffer in buffers(func)}

    def of_span(self, span: Sequence[Stmt]) -> Sequence[Stmt]:
        if len(find(span, tirx.BufferStore)) <= _MOST_STORES and not self._is_flat(span):
            with contextlib.suppress(NotFlat):
                return self._flat(span)
        return span if len(span) == 1 else [own for nest in span for own in self.of_span([nest])]

    def _is_flat(self, nests: Sequence[Stmt]) -> bool:
        try:
            return all(operation.irregular is None for operation in regular_operations(nests, self._sizes))
        except NoNormalForm:
            return False

    def _flat(self, span: Sequence[Stmt]) -> list[Stmt]:
        inside = Counter(buffer for nest in span for buffer in touched(nest))
        outputs = {x for x in stored_in(span) if x in self._params or self._users[x] > inside[x]}
        runs = runs_of(with_nan_in_argmaxes(list(span)))
        # A loop that may be empty leaves in place what a later one would overwrite, and a block's start out.
        if not all(self._is_never_empty(loop.extent) for run in runs for loop in run.loops):
            raise NotFlat
        flow = Flow(runs, outputs)
        steps = list(_in_place(_needed(flow.steps, outputs), flow.before))
        freed = {str(block.name_hint) for block in find(span, s_tir.SBlock)}
        blocks, names = self._block_names - freed, set(self._buffer_names)
        made = dict.fromkeys(w.buffer for step in steps for w in step.writes if w.buffer not in outputs)
        scratch = {x: tirx.decl_buffer(x.shape, x.dtype, _new_name(x.name, names)) for x in made}
        real = scratch | {first: output for output, first in flow.before.items()}
        nests = [substitute(self._nest(step, _new_name(step.name, blocks)), real) for step in steps]
        # What was no block keeps its own way with a NaN, and must not be mended as an argmax.
        if not (
            nests and all(self._is_flat([x]) for x in nests) and same(with_nan_in_argmaxes(nests), nests)
        ):
            raise NotFlat
        # The rules for updates do these in one pass, but have no way with a reduction.
        if (flow.stores_unchanged or not self._is_flat(nests)) and not any(step.reduced for step in steps):
            raise NotFlat
        for operation in (operation_of(nest, self._sizes) for nest in nests):
            if operation.reduced and reducer_of(operation) is None:
                raise NotFlat
        self.changed, self._block_names, self._buffer_names = True, blocks, names
        self.scratch += scratch.values()
        return nests

    def _is_never_empty(self, extent: Expr) -> bool:
        """Where an array is empty, the script's own loops run."""
        return (constant(extent) or 0) > 0 or (
            constant(extent) is None and any(same(extent, length) for length in self._lengths)
        )

    def _nest(self, step: Step, name: str) -> Stmt:
        spatial = [access.Iterator(0, "S", 0, loop.var, loop.extent) for loop in step.spatial]
        reduced = [access.Iterator(0, "R", 0, loop.var, loop.extent) for loop in step.reduced]
        return as_nest(Operation(name, tuple(spatial), tuple(reduced), step.writes, self._sizes))


def _new_name(wish: str, taken: set[str]) -> str:
    options = (f"{wish}_{number}" if number else wish for number in range(len(taken) + 1))
    taken.add(name := next(option for option in options if option not in taken))
    return name


def _formulas(step: Step) -> list[Expr]:
    return [part for write in step.writes for part in (write.value, write.start) if part is not None]


def _needed(steps: Sequence[Step], outputs: set[Var]) -> list[Step]:
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if any(write.buffer in needed for write in step.writes):
            needed |= sources(_formulas(step))
            kept.append(step)
    return kept[::-1]


def _in_place(steps: Sequence[Step], before: Mapping[Var, Var]) -> Iterator[Step]:
    """What an output held at first is there until its step, which may read only what it stores over."""
    overwritten: set[Var | None] = set()
    for step in steps:
        own = {before.get(write.buffer): list(write.indices) for write in step.writes}
        for load in loads(_formulas(step)):
            clashes = load.source in own and (step.reduced or not same(list(load.indices), own[load.source]))
            if clashes or load.source in overwritten:
                raise NotFlat
        overwritten |= own.keys()
        yield step
