"""Gives sums of 16-bit floats a float32 accumulator, before TVM's primitives reorder their terms.

Partial sums of every eighth term may overflow float16 where the script's running sum does not. A float16
maximum or minimum gets one too, which spares a conversion there and back for each term.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tvm import tirx

from tunery_core.halves import HALVES
from tunery_core.ir import dtype_of, intermediates, top_level, with_root
from tunery_core.nodes import Stmt, Var
from tunery_rules.analysis.function import Analysis, graph_of
from tunery_rules.analysis.operation import Write, remembered
from tunery_rules.analysis.product import narrowest
from tunery_rules.analysis.reading import as_nest, operation_of
from tunery_rules.analysis.reducers import reducer_of
from tunery_rules.hints import Rule
from tunery_rules.passes.widening import unrounded


def summing_in_float32(rule: Rule[Any]) -> Rule[Any]:
    def wide(step: Callable[..., Any]) -> Callable[..., Any]:
        return lambda analysis, *others: step(_widened(analysis) or analysis, *others)

    return replace(
        rule, propose=wide(rule.propose), estimate=wide(rule.estimate), schedule=wide(rule.schedule)
    )


@remembered
def _widened(analysis: Analysis) -> Analysis | None:
    """None if it has no such sum."""
    nests, allocated = list[Stmt](), list[Var]()
    for nest in () if analysis.no_normal_form else top_level(analysis.func):
        operation = operation_of(nest, analysis.sizes)
        writes, roundings = list(operation.writes), []
        reducer = reducer_of(operation)
        for at, write in enumerate(writes):
            dtype = dtype_of(write.buffer)
            sums = dtype in HALVES and isinstance(write.value, tirx.Add | tirx.Sub)
            # TVM holds bfloat16 in float32 by itself; and an argmax's own comparisons read its maximum.
            picks = dtype == "float16" and isinstance(write.value, tirx.Max | tirx.Min) and len(writes) == 1
            if (sums or picks) and reducer and write.start is not None:
                allocated.append(tirx.decl_buffer(write.buffer.shape, "float32", f"{write.buffer.name}_sum"))
                total = tirx.BufferLoad(allocated[-1], write.indices)
                start, name = write.start.astype("float32"), f"{write.buffer.name}_rounded"
                term = reducer.terms[at]
                value = type(write.value)(total, term) if picks else total + unrounded(narrowest(term))
                writes[at] = Write(allocated[-1], write.indices, value, start)
                rounding = Write(write.buffer, write.indices, total.astype(dtype))
                roundings.append(replace(operation, name=name, reduced=(), writes=(rounding,)))
        nests += map(as_nest, [replace(operation, writes=tuple(writes)), *roundings]) if roundings else [nest]
    func = with_root(analysis.func, nests, [*intermediates(analysis.func), *allocated])
    return graph_of(func, analysis.sizes) if allocated else None
