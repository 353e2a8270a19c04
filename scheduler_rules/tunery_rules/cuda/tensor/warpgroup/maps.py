"""An operand as TMA sees it: a matrix of evenly spaced rows, once for each batch."""

import functools
from dataclasses import dataclass

from tvm import ir, sym, tirx

from tunery_core.cuda.program import L2_PROMOTION_BYTES, SWIZZLE_BYTES
from tunery_core.ir import constant, dtype_of, itemsize, substitute
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.access import Axes
from tunery_rules.analysis.product import Operand
from tunery_rules.writing.code import VECTOR_BYTES, Code, alignment, extent_of, integer

# A tile is staged in slabs whose rows are as wide as the swizzle.
ROW_BYTES = 128
# Of a box.
MOST_ROWS = 256
_MOST_AXES = 5


def slab_of(elements: Var | str) -> int:
    """How many of them a slab's row holds."""
    return ROW_BYTES // itemsize(elements)


@dataclass(frozen=True, eq=False)
class Matrix:
    """The contiguous axis is first, and has no stride. The others' are in elements."""

    buffer: Var
    extents: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    def encoded(self, name: str, rows: int) -> tuple[Var, list[Stmt]]:
        """A tensor map whose box is a slab of `rows`, and the host's statements that make it."""
        room, rank = tirx.op.tvm_stack_alloca("tensormap", 1), len(self.extents)
        var, size = tirx.Var(name, room.ty), itemsize(self.buffer)
        call = tirx.tensormap_encode_tiled(
            *(var, self.buffer.data, *self.extents),
            *(stride.astype("int64") * size for stride in self.strides),
            *(slab_of(self.buffer), rows, *[1] * (rank - 2), *[1] * rank),
            # The driver has one type for all bytes.
            descriptor_dtype="uint8" if size == 1 else dtype_of(self.buffer),
            rank=rank,
            swizzle=SWIZZLE_BYTES.index(ROW_BYTES),
            l2_promotion=L2_PROMOTION_BYTES.index(256),
        )
        return var, [tirx.Bind(var, room), tirx.Evaluate(call)]


@functools.lru_cache(64)
def matrix_of(operand: Operand, k: Axes, batch: Axes, dtype: str) -> Matrix | str:
    """Or why it is none."""
    load, name = operand.value, operand.dominant.buffer
    if not isinstance(load, ir.TensorLoad) or dtype_of(load) != dtype or len(operand.reads) > 1:
        return f"{name} is padded, gathered or converted on the way"
    if itemsize(dtype) == 1 and not operand.along_k:
        return f"{name} doesn't run along k, so its bytes must be transposed on the way"
    groups = [*((k, operand.axes) if operand.along_k else (operand.axes, k))]
    groups += [(axis,) for axis in reversed(batch)]
    index, analyzer = Code({}).flat(load.source, load.indices), sym.Analyzer()
    zeros = {axis.var: integer(0) for group in groups for axis in group}
    strides, rebuilt = [], integer(0)
    for group in groups:
        strides.append(step := analyzer.simplify(substitute(index, zeros | {group[-1].var: integer(1)})))
        for axis in reversed(group):
            rebuilt, step = rebuilt + axis.var * step, step * axis.declared
    even = constant(strides[0]) == 1 and constant(analyzer.simplify(index - rebuilt, steps=3)) == 0
    overlaps = any(index.kind == "window" for index in operand.dominant.indices)
    if not even or overlaps or len(groups) > _MOST_AXES or any(constant(s) == 0 for s in strides):
        return f"{name} is not read as plain matrices, from its first element"
    if any(alignment(stride) * itemsize(dtype) % VECTOR_BYTES for stride in strides[1:]):
        return f"the rows of {name} are not a multiple of {VECTOR_BYTES} B apart at every shape"
    return Matrix(load.source, tuple(analyzer.simplify(extent_of(g)) for g in groups), tuple(strides[1:]))
