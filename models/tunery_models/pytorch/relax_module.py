"""A program as a Relax module, whose kernels are fused already."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
from tvm import relax, tirx

from tunery_core.arrays import as_array
from tunery_core.nodes import Expr
from tunery_core.script.parse import parse
from tunery_core.script.source import prepare
from tunery_models.graph import Module, assertion, building, constant
from tunery_models.lowering import FUSED
from tunery_models.pytorch.listing import Ref
from tunery_models.pytorch.loops.sizes import Shape
from tunery_models.pytorch.program import Program, Step, View

_SIZES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), tirx.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), tirx.floormod),
    "Max": tirx.max,
    "Min": tirx.min,
    "Equality": tirx.EQ,
    "Unequality": tirx.NE,
    "StrictLessThan": tirx.LT,
    "LessThan": tirx.LE,
    "StrictGreaterThan": tirx.GT,
    "GreaterThan": tirx.GE,
    "And": tirx.And,
    "Or": tirx.Or,
}


def relax_module(program: Program, names: Mapping[int, str], guards: Mapping[Any, str]) -> Module:
    """`main` takes the inputs that have `names`, and returns a tuple. `guards` has a message for each."""
    return _Writer(program).module(names, guards)


class _Writer:
    def __init__(self, program: Program) -> None:
        self._program, self._builder = program, relax.BlockBuilder()
        self._symbols = {symbol.name: tirx.Var(symbol.name, "int64") for symbol in program.symbols}
        self._tensors: dict[int, Expr] = {}
        self._kernels: dict[str, Expr] = {}

    def module(self, names: Mapping[int, str], guards: Mapping[Any, str]) -> Module:
        program, builder = self._program, self._builder
        inputs = {at: given for at in names if (given := program.inputs[at])}
        params = {at: relax.Var(names[at], self._type(own.shape, own.dtype)) for at, own in inputs.items()}
        # The others are of sizes that data decides.
        known = {
            g: text for g, text in guards.items() if all(s.name in self._symbols for s in g.free_symbols)
        }
        with building(builder, list(params.values()), pure=not known):
            for guard, message in known.items():
                builder.emit(assertion(self._size(guard), message))
            with builder.dataflow():
                self._given(params)
                for step in program.steps:
                    self._call(step)
                results = builder.emit_output(relax.Tuple(list(map(self._output, program.outputs))))
            builder.emit_func_output(results)
        return builder.get()

    def _given(self, params: Mapping[int, Expr]) -> None:
        recipes, memories = self._program.recipes, self._program.memories
        folded = [own.source for own in memories if own.source and own.source.number not in params]
        values = dict(
            zip(folded, recipes.run({}, folded, recipes.sources([x.number for x in folded])), strict=True)
        )
        for number, memory in enumerate(memories):
            if memory.source in values:
                array = as_array(values[memory.source].permute(memory.order))
                self._tensors[number] = constant(array, memory.dtype)
            elif isinstance(memory.source, Ref):
                self._tensors[number] = params[memory.source.number]
            elif 0 in memory.shape:
                self._tensors[number] = relax.op.zeros(self._shape(memory.shape), memory.dtype)

    def _call(self, step: Step) -> None:
        if step.script not in self._kernels:
            func = parse(prepare(step.script).text).without_attr("global_symbol").with_attr(FUSED, True)
            self._kernels[step.script] = self._builder.add_func(func, f"fused_{step.name}")
        kernel, read, written = (
            self._kernels[step.script],
            step.tensors[: -step.outputs],
            step.tensors[-step.outputs :],
        )
        types = [self._type(shape, self._program.memories[number].dtype) for number, shape in written]
        numbers = [self._size(size) for size in step.numbers]
        if written[0][0] in self._tensors:
            tensors = [self._shaped(*tensor) for tensor in step.tensors]
            call = relax.call_tir_inplace(kernel, [*tensors, *numbers], len(read), types[0])
        else:
            tensors = [self._shaped(*tensor) for tensor in read]
            call = relax.call_tir(kernel, [*tensors, *numbers], types if len(types) > 1 else types[0])
        result = self._builder.emit(call)
        for at, (number, _) in enumerate(written):
            self._tensors[number] = self._builder.emit(result[at]) if len(written) > 1 else result

    def _output(self, output: Any) -> Expr:
        if isinstance(output, View):
            assert isinstance(output.base, int)
            return self._shaped(output.base, output.shape)
        if output is None:
            return relax.op.null_value()
        return relax.prim_value(self._size(output) if isinstance(output, sympy.Expr) else output)

    def _shaped(self, memory: int, shape: Shape) -> Expr:
        return self._builder.emit(relax.op.reshape(self._tensors[memory], self._shape(shape)))

    def _type(self, shape: Shape, dtype: str) -> Any:
        return relax.TensorType(self._shape(shape), dtype)

    def _shape(self, shape: Sequence[Any]) -> list[Expr]:
        return [self._size(size) for size in shape]

    def _size(self, size: Any) -> Expr:
        if isinstance(size, int | sympy.Integer):
            return tirx.IntImm("int64", int(size))
        if isinstance(size, sympy.Symbol):
            return self._symbols[size.name]
        if isinstance(size, sympy.Pow):
            return functools.reduce(_SIZES["Mul"], [self._size(size.base)] * int(size.exp))
        return functools.reduce(_SIZES[type(size).__name__], map(self._size, size.args))
