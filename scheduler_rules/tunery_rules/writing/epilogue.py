"""Writes a reduction's results out through the operations that follow it."""

from collections.abc import Mapping

from tvm import ir, tirx

from tunery_core.ir import dtype_of, rewrite, sequence
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.operation import Operation, Write


def written_through(epilogue: Mapping[Operation, Write], results: Mapping[Operation, Expr]) -> Stmt:
    """A value that the epilogue uses in several places gets a name."""
    held: dict[Var, Expr] = {}
    for reduction, result in results.items():
        last = reduction.writes[0]
        held[last.buffer] = value = result.astype(dtype_of(last.buffer))
    names: list[Stmt] = []
    for write in epilogue.values():
        if last.buffer not in held:
            names.append(tirx.Bind(tirx.Var(last.buffer.name, value.ty), value))
            held[last.buffer] = names[-1].var
        last, value = write, rewrite(write.value, ir.TensorLoad, lambda x: held.get(x.source, x))
    return sequence([*names, tirx.BufferStore(last.buffer, value, last.indices)])
