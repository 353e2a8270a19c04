"""What the top-k kernels of all devices share: how keys are read, and how a row ends."""

from collections.abc import Callable

from tvm import tirx

from tunery_core.extremes import is_nan
from tunery_core.ir import is_float, substitute, touched
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.scan import extreme
from tunery_rules.analysis.top_k.recognition import top_k_of
from tunery_rules.analysis.top_k.selection import TopK
from tunery_rules.hints import NotApplicable
from tunery_rules.writing.code import Code


def required_top_k(analysis: Analysis) -> TopK:
    if isinstance(found := top_k_of(analysis), str):
        raise NotApplicable(found)
    return found


def worst(top: TopK) -> Expr:
    return extreme(top.keys.dtype, not top.greatest)


def best(top: TopK) -> Expr:
    return extreme(top.keys.dtype, top.greatest)


def position_of(top: TopK, turn: Expr) -> Expr:
    """Of equal keys, the one whose turn is earlier wins."""
    return top.keys.length.astype("int32") - 1 - turn if top.ties == "last" else turn


def without_nan(top: TopK, key: Expr) -> Expr:
    """A NaN counts as the best of keys, where `finish_row` sees it."""
    return tirx.Select(is_nan(key), best(top), key) if is_float(top.keys.dtype) else key


def finish_row(code: Code, top: TopK, placed: Callable[[Stmt], Stmt], values: Var, positions: Var) -> None:
    """From the sorted picks. `placed` puts the row's code into this kernel."""
    tests = [top.beats(values[top.count - 1], worst(top)), *top.tests(values)]
    tests += [top.beats(best(top), values[0])] * is_float(top.keys.dtype)
    if top.ties is None:
        code.store(apart := code.array("apart", 1, "int32"), 0, tirx.const(1))
        with code.loop("rank", top.count) as rank:
            code.store(
                apart, 0, tirx.Select(top.beats(values[rank], values[rank + 1]), apart[0], tirx.const(0))
            )
        tests.append(apart[0] > 0)
    finish = top.finish(values, positions)
    known = {values, positions, *touched(top.keys.rows.body)}
    own = {x: code.array(x.name, list(x.shape), str(x.dtype)) for x in touched(finish) if x not in known}
    with code.when(*tests):
        code.add(placed(substitute(finish, own)))
    with code.otherwise():
        code.add(placed(top.keys.rows.body))
