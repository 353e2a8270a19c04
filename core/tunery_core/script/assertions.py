"""What a function asserts of its numbers. A call's guard tests that, so no rule meets an assertion."""

from tvm import tirx

from tunery_core.errors import BadInput
from tunery_core.ir import dtype_of, find, intermediates, line_of, loads, scalars, top_level, with_root
from tunery_core.nodes import Expr, PrimFunc


def check_assertions(func: PrimFunc) -> None:
    outermost = set(top_level(func))
    given = {*func.params, *scalars([list(p.shape) for p in func.params if tirx.is_buffer_var(p)])}
    for assertion in find(func.body, tirx.AssertStmt):
        used = scalars(assertion.condition)
        of_integers = all(var in given and dtype_of(var) in ("int32", "int64") for var in used)
        if assertion not in outermost or loads(assertion.condition) or not of_integers:
            raise BadInput(
                "an assertion must stand outside all loops, and test only sizes and integer parameters",
                line_of(assertion),
            )


def asserted(func: PrimFunc) -> list[Expr]:
    return [stmt.condition for stmt in top_level(func) if isinstance(stmt, tirx.AssertStmt)]


def without_assertions(func: PrimFunc) -> PrimFunc:
    if not asserted(func):
        return func
    rest = [stmt for stmt in top_level(func) if not isinstance(stmt, tirx.AssertStmt)]
    return with_root(func, rest, intermediates(func))
