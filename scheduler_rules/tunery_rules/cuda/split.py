"""Splits a reduction among blocks: each leaves a partial result in a workspace, and a kernel merges them.

Atomics would save that kernel, but would make a sum differ from run to run.
"""

import functools
from dataclasses import replace

from tvm import tirx

from tunery_rules.analysis.access import Iterator
from tunery_rules.analysis.operation import Write
from tunery_rules.cuda.stages import Stage, Step, with_kept
from tunery_rules.writing.code import integer

# Stands for the number of the block's part, in the index of a partial result.
PART = tirx.Var("part", "int32")


@functools.lru_cache(64)
def split_stages(stage: Stage, parts: int) -> list[tuple[Stage, bool]]:
    """Each sweep along the rows is a stage of its own. With each: does it merge partial results?"""
    groups: list[list[Step]] = []
    merging: list[int] = []
    for step in stage.steps:
        if step.reducer:
            groups += [[half] for half in _halves(stage, step, parts)]
            merging.append(len(groups) - 1)
        elif step.columns:
            groups.append([step])
        else:
            groups[merging[-1]].append(step)
    stages = with_kept([Stage(stage.rows, tuple(steps)) for steps in groups], set(stage.kept))
    return [(part, position in merging) for position, part in enumerate(stages)]


def _halves(stage: Stage, step: Step, parts: int) -> tuple[Step, Step]:
    operation, reducer = step.operation, step.reducer
    assert reducer is not None
    place = [axis.var for axis in stage.rows]
    shape = [parts, *(axis.declared for axis in stage.rows)]
    typed = zip(operation.writes, reducer.dtypes, strict=True)
    workspaces = [tirx.decl_buffer(shape, dtype, f"{write.buffer.name}_parts") for write, dtype in typed]
    leave = tuple(Write(to, (PART, *place), term) for to, term in zip(workspaces, reducer.terms, strict=True))
    axis = Iterator(-100, "R", parts, tirx.Var("part", "int32"), integer(parts))
    terms = tuple(tirx.BufferLoad(workspace, [axis.var, *place]) for workspace in workspaces)
    merge = tuple(replace(write, value=term) for write, term in zip(operation.writes, terms, strict=True))
    return (
        replace(
            step, operation=replace(operation, writes=leave), reducer=replace(reducer, starts=None, scales=())
        ),
        Step(replace(operation, reduced=(axis,), writes=merge), (axis,), replace(reducer, terms=terms)),
    )
