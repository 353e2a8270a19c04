"""Constant operands that are laid out once, ahead of the calls, in the order in which a kernel reads them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvm import tirx

from tunery_core.ir import PACKS, scalars, sources
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_rules.analysis.access import Axes
from tunery_rules.analysis.function import Analysis
from tunery_rules.cpu.tiled.vectors import pieces, transpose
from tunery_rules.hints import InvalidHint
from tunery_rules.writing.code import Code, function_of


@dataclass(frozen=True, eq=False)
class Packer:
    """`loop` fills the packed form of `param`."""

    param: Var
    loop: Stmt


def constant_of(analysis: Analysis, value: Expr, axes: Axes, others: Sequence[Expr]) -> Var | None:
    """The parameter from which alone `value` can be worked out ahead, if none of the `others` needs it."""
    read, fixed = sources(value), {axis.var for axis in axes if not axis.symbolic}
    if len(read) != 1 or not read <= analysis.constants - sources(list(others)):
        return None
    (param,) = read
    return param if fixed >= {*scalars(value), *scalars(list(param.shape))} else None


def axes_of(value: Expr | list[Expr], axes: Axes) -> Axes:
    """Those that it uses."""
    return tuple(axis for axis in axes if axis.var in set(scalars(value)))


def packed_buffer(param: Var, length: int, dtype: str) -> Var:
    if length >= 2**31 - 2**20:
        raise InvalidHint(f"{param.name} can't be packed: it would have {length} elements")
    return tirx.decl_buffer([length], dtype, f"{param.name}_packed")


def with_packers(func: PrimFunc, packers: Sequence[Packer], loops: Stmt) -> PrimFunc:
    positions: Mapping[Var, int] = {param: position for position, param in enumerate(func.params)}
    marked = func.with_attr(PACKS, [positions[packer.param] for packer in packers]) if packers else func
    return function_of(marked, [*(packer.loop for packer in packers), loops], {})


def transposed(
    code: Code,
    extents: tuple[Expr | int, Expr | int],
    vector: int,
    dtype: str,
    read: Callable[[Var, Expr, Expr, Expr, int], None],
    write: Callable[[Expr, Expr, Expr], None],
) -> None:
    """Copies columns that are contiguous along k to a panel, by squares that are transposed in registers.

    `read(to, at, column, k, count)` loads a run of a column, and `write(column, k, value)` stores an element.
    """
    square = code.array("square", vector * vector, dtype)
    for first, count in pieces(code, extents[0], vector):
        for start, deep in pieces(code, extents[1], vector):
            with code.unrolled("column", count) as column:
                read(square, column * vector, first + column, start, deep)
            if min(count, deep) < vector:
                with code.loop("k", deep) as place, code.loop("column", count) as column:
                    write(first + column, start + place, square[column * vector + place])
                continue
            transpose(code, square, vector)
            with code.unrolled("k", vector) as place, code.vectorized(vector) as lane:
                write(first + lane, start + place, square[place * vector + lane])
