"""Puts the code of one row into a kernel."""

import math
from collections.abc import Sequence

from tvm import tirx

from tunery_core.ir import Nodes, constant, dtype_of, find, relocated, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.rows import Rows
from tunery_rules.analysis.scan import Scan, scan_of
from tunery_rules.hints import NotApplicable
from tunery_rules.writing.code import Code, product, unravel

# A GPU's driver sets aside a thread's local memory for every thread that the card can hold.
_LOCAL_ELEMENTS = 1024


class TaskCode(Code):
    """For one task on a CPU, where TVM puts only small arrays of global scope on the stack."""

    def array(self, name: str, shape: int | Sequence[Expr | int], dtype: str, scope: str = "global") -> Var:
        return super().array(name, shape, dtype, scope)


class Row:
    """The row of this `number`, with scratch arrays of its own."""

    def __init__(self, code: Code, rows: Rows, number: Expr | list[Expr]) -> None:
        self._code, self._rows = code, rows
        places = number if isinstance(number, list) else unravel(number, rows.extents)
        if not isinstance(number, list):
            places = [code.named("row", at, extent) for at, extent in zip(places, rows.extents, strict=True)]
        self._places, self._values = places, rows.at(places)
        self._arrays: dict[Var, tuple[Var, list[Expr]]] = {}

    def __call__(self, root: Nodes) -> Nodes:
        """Each time with new variables for its loops and names."""
        own = [x.loop_var for x in find(root, tirx.For)] + [x.var for x in find(root, tirx.Bind)]
        root = substitute(root, {var: tirx.Var(var.name, var.ty) for var in own} | self._values)
        return relocated(root, self._element)

    def _element(self, buffer: Var, indices: list[Expr]) -> tuple[Var, list[Expr]]:
        if buffer not in set(self._rows.scratch):
            return buffer, indices
        if buffer not in self._arrays:
            shape, dtype = list(buffer.shape), dtype_of(buffer)
            if (constant(product(shape)) or math.inf) <= _LOCAL_ELEMENTS:
                self._arrays[buffer] = self._code.array(f"{buffer.name}_", shape, dtype), []
            else:
                whole = tirx.decl_buffer([*self._rows.extents, *shape], dtype, f"{buffer.name}_rows")
                self._arrays[buffer] = whole, self._places
        own, leading = self._arrays[buffer]
        return own, [*leading, *indices]


def required_scan(analysis: Analysis) -> Scan:
    if isinstance(scan := scan_of(analysis), str):
        raise NotApplicable(scan)
    return scan
