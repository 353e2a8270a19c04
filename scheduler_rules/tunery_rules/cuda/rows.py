"""What is known of a thread's rows: values that earlier steps left in registers."""

from collections.abc import Sequence

from tvm import ir

from tunery_core.ir import rewrite
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.operation import Operation, Write
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.thread_slice import Span, ThreadSlice
from tunery_rules.writing.code import Code


class Rows:
    """Where several threads hold the same rows, `writer` is true for the one that stores them."""

    def __init__(self, code: Code, stage: Stage, *spans: Span, writer: Sequence[Expr] = ()) -> None:
        self._code = code
        self._kept, self._writer = stage.kept, writer
        self._values: dict[Var, Expr] = {}
        self.slice = ThreadSlice(code, *spans)

    def known(self, expr: Expr) -> Expr:
        return rewrite(expr, ir.TensorLoad, lambda load: self._values.get(load.source, load))

    def compute(self, operation: Operation) -> None:
        self.set(operation.writes, [write.value for write in operation.writes])

    def finish(self, stage: Stage, *totals: Expr) -> None:
        """From the totals of a product's sums, to the end of the stage."""
        for step, total in zip(stage.steps[: stage.sums], totals, strict=True):
            assert step.reducer is not None
            self.set(step.operation.writes, step.reducer.finished([total.astype(step.reducer.dtypes[0])]))
        for step in stage.steps[stage.sums :]:
            self.compute(step.operation)

    def set(self, writes: Sequence[Write], values: Sequence[Expr]) -> None:
        registers = self.slice.evaluated(writes, [self.known(value) for value in values])
        for write, register in zip(writes, registers, strict=True):
            self._values[write.buffer] = register
            if write.buffer in self._kept:
                with self._code.when(*self._writer):
                    self.slice.store(write.buffer, write.indices, register)
