"""A group of values as the call of a kernel."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tunery_core.errors import BadInput
from tunery_core.ir import itemsize, symbols
from tunery_core.script.parse import canonical_function
from tunery_core.script.read import workload_of
from tunery_core.script.source import prepare
from tunery_models.pytorch.listing import Ref
from tunery_models.pytorch.loops.fusion import Group
from tunery_models.pytorch.loops.nests import Nest, nests_of
from tunery_models.pytorch.loops.script import script_of
from tunery_models.pytorch.loops.sizes import Size, count, tidy
from tunery_models.pytorch.loops.values import Kind, Value
from tunery_models.pytorch.program import Step
from tunery_rules.analysis.attention import whole_attention
from tunery_rules.analysis.function import analyze

# The graph of a function depends a little on its sizes, and its kernels are the same for all.
_TYPICAL_SIZE = 128
# With fewer rows than this, a product reads its weights hardly more than once.
_FEWEST_ROWS = 4
_NAMED_OPERATORS = 5

# Give the number of a value's memory, and the call in the graph's listing whose result it is.
MemoryOf = Callable[[Value], int]
RefOf = Callable[[Value], Ref | None]


def step_of(group: Group, in_memory: Collection[Value], memory_of: MemoryOf, ref_of: RefOf) -> Step:
    if group.values[-1].routine:
        return _routine(group, memory_of, ref_of)
    nests, computed = nests_of(group.values, in_memory)
    name = "attention" if group.kind == "attention" else _name(computed)
    script = script_of(f"fused_{name}", nests)
    reused = _reused(nests) if group.kind == "product" else set()
    tensors = [value for value, _ in script.tensors]
    return Step(
        name=name,
        script=script.text,
        tensors=tuple((memory_of(value), shape) for value, shape in script.tensors),
        outputs=1,
        numbers=script.numbers,
        sizes=script.sizes,
        iterations=tidy(sum(map(_iterations, nests))),
        bytes=tidy(sum(_touched(value, nests) * itemsize(value.dtype) for value in tensors)),
        factors=tuple(
            at for at, x in enumerate(tensors) if x in reused and x.recipe and x.kind is Kind.GIVEN
        ),
        operators=tuple(dict.fromkeys(x.origin for x in computed if x.origin)),
        result=ref_of(group.values[-1]),
    )


@functools.lru_cache(256)
def is_attention(script: str) -> bool:
    try:
        workload = workload_of(prepare(script))
    except BadInput:
        return False
    func = canonical_function(workload.key, workload.script)
    return whole_attention(analyze(func, [_TYPICAL_SIZE] * len(symbols(func)))) is not None


def _routine(group: Group, memory_of: MemoryOf, ref_of: RefOf) -> Step:
    first = group.values[0]
    assert first.routine
    routine, (source,) = first.routine[0], first.operands
    needed = {x.routine[1]: x for x in group.values if x.routine}
    results = [needed.get(n) or replace(first, dtype=dtype) for n, dtype in enumerate(routine.dtypes)]
    return Step(
        name=routine.name,
        script=routine.script,
        tensors=tuple(zip(map(memory_of, [source, *results]), routine.shapes, strict=True)),
        outputs=len(results),
        numbers=(),
        sizes={f"n{axis}": n for axis, n in enumerate(routine.shapes[0]) if not isinstance(n, int)},
        iterations=source.size,
        bytes=tidy(source.size * itemsize(source.dtype)),
        factors=(),
        operators=tuple(x.origin for x in (first, source) if x.origin)[:1],
        result=ref_of(results[-1]),
    )


def _name(computed: Sequence[Value]) -> str:
    labels = (x.origin for x in computed if x.origin and x.kind not in (Kind.VIEW, Kind.COPY))
    words = (re.sub(r"\W|^_|native_|_with_indices|_legit.*", "", label.split()[0]) for label in labels)
    return "_".join(list(dict.fromkeys(words))[:_NAMED_OPERATORS]) or "copy"


def _iterations(nest: Nest) -> Size:
    return count(axis.extent for axis in nest.axes)


def _reused(nests: Sequence[Nest]) -> set[Value]:
    """What a reduction reads many times over."""
    found = set()
    for nest in (own for own in nests if own.value.extents):
        for access in nest.accesses()[1:]:
            used = {atom for index in access.indices for atom, _ in index.terms}
            times = count(axis.extent for axis in nest.axes if axis not in used)
            if isinstance(times, int) and times >= _FEWEST_ROWS:
                found.add(access.value)
    return found


def _touched(value: Value, nests: Sequence[Nest]) -> Size:
    """A gather reads only a part of its table, and an update writes only a part of its tensor."""
    accesses = (access for nest in nests for access in nest.accesses() if access.value is value)
    is_part = any(index.bounds is None for access in accesses for index in access.indices)
    return _iterations(nests[-1]) if is_part else value.size
