"""Programs as Relax's calls of kernels."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
from tvm import relax, tirx

from tunery_core.arrays import as_array
from tunery_core.ir import same
from tunery_core.nodes import Expr
from tunery_core.script.parse import parse
from tunery_core.script.source import prepare
from tunery_models.gpu_kernels import marked_if_irregular
from tunery_models.graph import constant, dimensions
from tunery_models.lowering import OPAQUE
from tunery_models.pytorch.loops.sizes import Shape
from tunery_models.pytorch.loops.values import Unsupported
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


class Calls:
    """Emits a function's programs. They share its symbols, kernels and constants."""

    def __init__(self, builder: Any, symbols: Mapping[str, Expr]) -> None:
        self._builder, self._symbols = builder, symbols
        self._kernels: dict[str, Expr] = {}
        self._constants: dict[tuple[str, bytes], Expr] = {}

    def emit(self, program: Program, inputs: Mapping[int, Expr]) -> list[Expr]:
        """`inputs` are by position. Returns the outputs."""
        memories, recipes = program.memories, program.recipes
        folded = [own.source for own in memories if own.source and own.source.number not in inputs]
        needed = recipes.sources([source.number for source in folded])
        values = dict(zip(folded, recipes.run({}, folded, needed), strict=True))
        sources = {number: own.source.number for number, own in enumerate(memories) if own.source}
        tensors = {number: inputs[at] for number, at in sources.items() if at in inputs}
        writes = [number for step in program.steps for number, _ in step.tensors[-step.outputs :]]

        def tensor(number: Any, shape: Shape) -> Expr:
            memory = memories[number]
            if memory.source in values:
                array = as_array(values[memory.source].permute(memory.order))
                tensors[number] = self._constant(array, memory.dtype, shape)
            elif number not in tensors:
                allocate = relax.op.builtin.alloc_tensor
                return self._builder.emit(allocate(relax.ShapeExpr(self._shape(shape)), memory.dtype, 0))
            return self.viewed(tensors[number], shape)

        for step in program.steps:
            read, written = step.tensors[: -step.outputs], step.tensors[-step.outputs :]
            operands = [*(tensor(*own) for own in read), *map(self.size, step.numbers)]
            types = [self.type(shape, memories[number].dtype) for number, shape in written]
            # The copy that an update changes is written in place too. TVM could otherwise make it a view
            # of an input, or a constant, or one with another copy.
            if writes.count(written[0][0]) > 1:
                given = [*operands, tensor(*written[0])]
                call = relax.call_tir_inplace(self._kernel(step), given, len(operands), types[0])
            else:
                call = relax.call_tir(self._kernel(step), operands, types if len(types) > 1 else types[0])
            result = self._builder.emit(call)
            for at, (number, _) in enumerate(written):
                tensors[number] = self._builder.emit(result[at]) if len(written) > 1 else result
        return [tensor(x.base, x.shape) if isinstance(x, View) else self._number(x) for x in program.outputs]

    def _constant(self, array: Any, dtype: str, shape: Shape) -> Expr:
        """Equal elements are held once, in the shape in which they are first read."""
        flat = np.ascontiguousarray(array).reshape(-1)
        key = dtype, hashlib.sha256(flat.view(np.uint8).data).digest()
        if key not in self._constants:
            self._constants[key] = constant(flat.reshape(shape), dtype)
        return self._constants[key]

    def _kernel(self, step: Step) -> Expr:
        if step.script not in self._kernels:
            func = parse(prepare(step.script).text).without_attr("global_symbol")
            # Relax passes the outputs last.
            params, end = list(func.params), len(step.tensors)
            params = [*params[: end - step.outputs], *params[end:], *params[end - step.outputs : end]]
            func = tirx.PrimFunc(params, func.body, attrs=func.attrs).with_attr("op_pattern", OPAQUE)
            self._kernels[step.script] = self._builder.add_func(
                marked_if_irregular(func), f"fused_{step.name}"
            )
        return self._kernels[step.script]

    def _number(self, value: Any) -> Expr:
        if value is None:
            return relax.op.null_value()
        if isinstance(value, bool):
            return constant(value, "bool")
        return relax.prim_value(self.size(value) if isinstance(value, sympy.Expr) else value)

    def viewed(self, x: Expr, shape: Shape) -> Expr:
        """A `reshape` would be a copy where it is an output, and a second constant where it is of one."""
        if same(dimensions(x), extents := self._shape(shape)):
            return x
        return self._builder.emit(relax.op.memory.view(x, relax.ShapeExpr(extents)))

    def type(self, shape: Shape, dtype: str) -> Any:
        return relax.TensorType(self._shape(shape), dtype)

    def _shape(self, shape: Sequence[Any]) -> list[Expr]:
        return [self.size(size) for size in shape]

    def size(self, size: Any) -> Expr:
        if isinstance(size, int | sympy.Integer):
            return tirx.IntImm("int64", int(size))
        if isinstance(size, sympy.Symbol) and size.name in self._symbols:
            return self._symbols[size.name]
        if isinstance(size, sympy.Pow) and size.exp.is_Integer and size.exp > 0:
            return functools.reduce(_SIZES["Mul"], [self.size(size.base)] * int(size.exp))
        if type(size).__name__ not in _SIZES:
            raise Unsupported(f"{size} is no integer arithmetic on the sizes of its inputs")
        return functools.reduce(_SIZES[type(size).__name__], map(self.size, size.args))
