"""Cuts a function without a normal form into runs of nests that have one, and the nests between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from tunery_core.ir import (
    LAYOUT_FREE,
    intermediates,
    sequence,
    stored_in,
    top_level,
    touched,
    with_root,
)
from tunery_core.nodes import Stmt, Var
from tunery_rules.analysis.function import Analysis, graph_of
from tunery_rules.analysis.regularity import is_regular


def sections_of(analysis: Analysis) -> list[Analysis]:
    """Each is a function of its own, whose parameters include what it shares with another."""
    statements = top_level(analysis.func)
    nests = [stmt for stmt in statements if not isinstance(stmt, tirx.AllocBuffer | tirx.Evaluate)]
    # A named value can't outlive its section.
    if any(isinstance(nest, tirx.Bind) for nest in nests) or len(runs := _runs(nests, analysis)) < 2:
        return [analysis]
    allocated = [stmt.buffer for stmt in statements if isinstance(stmt, tirx.AllocBuffer)]
    scratch = [*intermediates(analysis.func), *allocated]
    users = Counter(buffer for run in runs for buffer in touched(run))
    found = [_section(analysis, run, scratch, users) for run in runs]
    # A nest outside any block has no name.
    return [s if s.name else replace(s, label=f"nest{at}") for at, s in enumerate(found)]


def _runs(nests: Sequence[Stmt], analysis: Analysis) -> list[list[Stmt]]:
    runs: list[list[Stmt]] = []
    # What the last run uses, if a regular nest may join it.
    used: set[Var] | None = None
    for nest in nests:
        if not (stored := stored_in(nest)):
            continue
        regular = is_regular([nest], analysis.sizes)
        if not regular or used is None or stored & used:
            runs.append([])
            used = set()
        runs[-1].append(nest)
        used = used | set(touched(nest)) if regular else None
    return runs


def _section(analysis: Analysis, run: list[Stmt], scratch: Sequence[Var], users: Counter[Var]) -> Analysis:
    used = set(touched(run))
    own, shared = ([b for b in scratch if b in used and (users[b] == 1) == alone] for alone in (True, False))
    params = [*analysis.func.params, *shared]
    func = with_root(tirx.PrimFunc(params, sequence(run), attrs=analysis.func.attrs), run, own)
    if analysis.constants:
        # A parameter can be packed only for one kernel.
        alone = {param for param in analysis.constants & used if users[param] == 1}
        func = func.with_attr(LAYOUT_FREE, [at for at, param in enumerate(params) if param in alone])
    return graph_of(func, analysis.sizes)
