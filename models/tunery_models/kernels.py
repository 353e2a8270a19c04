"""The distinct kernels that a lowered module calls, and the size of each."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, relax, tirx

from tunery_core.errors import BadInput
from tunery_core.evaluate import Undecidable, size_of
from tunery_core.ir import LAYOUT_FREE, scalars, substitute, symbols
from tunery_core.nodes import Expr, PrimFunc, Var
from tunery_core.script.read import read
from tunery_core.script.source import prepare
from tunery_models.gpu_kernels import is_scheduled
from tunery_models.graph import Module, bindings, dimensions, extent_text, op_name, relax_functions
from tunery_models.lowering import LEFT_TO_TVM
from tunery_models.packing import Weights

Shape = Mapping[str, int]

_CALLS = ("call_tir", "call_tir_inplace", "call_tir_with_grad")


@dataclass(frozen=True, eq=False)
class Kernel:
    """One workload. `functions` are the module's names for it; with a `problem` it can't be submitted."""

    functions: tuple[str, ...]
    calls: int
    output: str
    script: str = ""
    shape: Mapping[str, int] | None = None
    problem: str | None = None
    # The same with its weights as `layout_free_buffers`, if it has any to pack. That is another workload.
    packable: str | None = None
    # Which of the model's tuned shapes it is for. A function has a Kernel at each, or one alone if its
    # sizes are the same at all.
    point: int = 0
    # A rough guess at one call's seconds, on any scale that the model's kernels share.
    work: float | None = None
    # The part of the full budget that it can earn. Less than all, at a size that no call has had yet.
    effort: float = 1

    @property
    def name(self) -> str:
        return self.functions[0]


def kernels_of(mod: Module, shape: Shape | Sequence[Shape], pack: bool = False) -> list[Kernel]:
    """In the order of their first calls.

    `shape` gives the symbolic dimensions of the model's inputs: once, or for each point to tune at.
    """
    points = [shape] if isinstance(shape, Mapping) else shape
    for point in points:
        _check_shape(mod, point)
    distinct: dict[Any, list[Kernel]] = {}
    weights = Weights(mod) if pack else None
    for name, calls in call_sites(mod).items():
        key, own = _described(mod, Kernel((name,), len(calls), output_of(calls[0])), calls, points, weights)
        if known := distinct.get(key):
            own = [replace(k, functions=(*k.functions, name), calls=k.calls + len(calls)) for k in known]
        distinct[key] = own
    return [kernel for own in distinct.values() for kernel in own]


def call_sites(mod: Module) -> dict[str, list[Expr]]:
    """By the name of each kernel that a Relax function calls."""
    sites: dict[str, list[Expr]] = {}
    for _, func in sorted(relax_functions(mod), key=lambda item: str(item[0].name_hint)):
        for call in (binding.value for binding in bindings(func)):
            if name := _callee(mod, call):
                sites.setdefault(name, []).append(call)
    return sites


def _callee(mod: Module, call: Expr) -> str | None:
    if op_name(call) in LEFT_TO_TVM:
        return op_name(call)
    callee = call.args[0] if op_name(call) in _CALLS else getattr(call, "op", None)
    is_kernel = isinstance(callee, ir.GlobalVar) and isinstance(mod[callee], tirx.PrimFunc)
    return str(callee.name_hint) if is_kernel and callee is not None else None


def _described(
    mod: Module, kernel: Kernel, calls: list[Expr], points: Sequence[Shape], weights: Weights | None
) -> tuple[Any, list[Kernel]]:
    """What tells it from other kernels, and the kernel at each point."""
    if op_name(calls[0]) in LEFT_TO_TVM:
        return kernel.name, [replace(kernel, problem="TVM writes this operator itself, for each target")]
    if is_scheduled(func := mod[kernel.name]):
        return kernel.name, [replace(kernel, problem="it has a schedule already")]
    try:
        each = [max((_sizes(func, call, point) for call in calls), key=_product) for point in points]
        # A lookup has one shape for all its scripts, so a name had better stand for one size.
        largest = max(each, key=_product)
        named = {old: tirx.Var(f"n{n}_{size}", old.ty) for n, (old, size) in enumerate(largest.items())}
        shapes = [{str(named[symbol].name): size for symbol, size in sizes.items()} for sizes in each]
        shapes = shapes[:1] if shapes.count(shapes[0]) == len(shapes) else shapes
        spelled = "kernel_" * (not kernel.name[0].isalpha()) + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)
        func = substitute(func, named).with_attr("global_symbol", spelled[:100])
        script = str(func.script())
    except BadInput as error:
        return kernel.name, [replace(kernel, problem=error.cause)]
    # Results for several sizes would each want the weights in a layout of their own.
    free = weights.packable(kernel.name, calls) if weights and len(shapes) == 1 else []
    packable = str(func.with_attr(LAYOUT_FREE, free).script()) if free else None
    key, kernels = kernel.name, []
    for point, shape in enumerate(shapes):
        try:
            # What a server would refuse is known here, so that it can't spoil the others' request.
            key = read(prepare(script), shape)[0].key
            kernels.append(replace(kernel, script=script, shape=shape, packable=packable, point=point))
        except BadInput as error:
            kernels.append(replace(kernel, problem=error.cause, point=point))
    return (key, tuple(free), *(tuple(shape.values()) for shape in shapes)), kernels


def _product(sizes: Mapping[Var, int]) -> int:
    return math.prod(sizes.values())


def passed_sizes(func: PrimFunc, call: Expr) -> dict[Expr, Expr]:
    """What a call gives each of the function's scalars and dimensions."""
    given: dict[Expr, Expr] = {}
    for param, actual in zip(func.params, _actuals(call), strict=False):
        if not tirx.is_buffer_var(param):
            given[param] = actual
        elif isinstance(actual, list):
            given.update(zip(param.shape, actual, strict=False))
    return given


def _sizes(func: PrimFunc, call: Expr, shape: Shape) -> dict[Var, int]:
    given, sizes = passed_sizes(func, call), {}
    for symbol in symbols(func):
        try:
            extent = given[symbol]
            sizes[symbol] = size_of(extent, {var: shape[var.name] for var in scalars(extent)})
        except (KeyError, Undecidable):
            raise BadInput(f"its dimension {symbol.name} is known only once the model runs") from None
    return sizes


def _actuals(call: Expr) -> Iterator[Any]:
    """For each parameter of the kernel: a tensor's dimensions, or a scalar."""
    through_relax = op_name(call) in _CALLS
    for argument in call.args[1].fields if through_relax else call.args:
        yield dimensions(argument) if isinstance(argument.ty, relax.TensorType) else argument
    yield from _results(call) if through_relax else ()


def _results(call: Expr) -> list[list[Expr] | None]:
    types = call.ty.fields if isinstance(call.ty, relax.TupleType) else [call.ty]
    return [dimensions(relax.Var("result", kind)) for kind in types]


def output_of(call: Expr) -> str:
    shapes = (extents for extents in _results(call) if extents)
    return ", ".join("x".join(map(_factor, shape)) for shape in shapes)


def _factor(extent: Expr) -> str:
    return f"({extent_text(extent)})" if scalars(extent) else str(int(extent))


def _check_shape(mod: Module, shape: Shape) -> None:
    params = (param for _, func in relax_functions(mod) for param in func.params)
    found = (var for p in params for var in relax.analysis.definable_tir_vars_in_type(p.ty))
    names = list(dict.fromkeys(str(var.name) for var in found))
    if unknown := [name for name in shape if name not in names]:
        known = f"its symbolic dimensions are {', '.join(names)}" if names else "its shapes are all fixed"
        raise BadInput(f"shape names {', '.join(unknown)}, which the model does not have; {known}")
    if missing := [name for name in names if name not in shape]:
        example = dict.fromkeys(missing, 16)
        raise BadInput(f"the model has symbolic dimensions; give the shape to tune for, such as {example}")
