"""The distinct kernels that a lowered module calls, and the size of each."""

import math
import re
from collections.abc import Iterator, Mapping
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
from tunery_models.graph import Module, bindings, dimensions, op_name, relax_functions
from tunery_models.lowering import LEFT_TO_TVM
from tunery_models.packing import Weights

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

    @property
    def name(self) -> str:
        return self.functions[0]


def kernels_of(mod: Module, shape: Mapping[str, int], pack: bool = False) -> list[Kernel]:
    """In the order of their first calls. `shape` gives the symbolic dimensions of the model's inputs."""
    _check_shape(mod, shape)
    distinct: dict[Any, Kernel] = {}
    weights = Weights(mod) if pack else None
    for name, calls in call_sites(mod).items():
        key, kernel = _described(mod, Kernel((name,), len(calls), output_of(calls[0])), calls, shape, weights)
        if known := distinct.get(key):
            kernel = replace(known, functions=(*known.functions, name), calls=known.calls + kernel.calls)
        distinct[key] = kernel
    return list(distinct.values())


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
    mod: Module, kernel: Kernel, calls: list[Expr], shape: Mapping[str, int], weights: Weights | None
) -> tuple[Any, Kernel]:
    if op_name(calls[0]) in LEFT_TO_TVM:
        return kernel.name, replace(kernel, problem="TVM writes this operator itself, for each target")
    if is_scheduled(func := mod[kernel.name]):
        return kernel.name, replace(kernel, problem="it has a schedule already")
    try:
        sizes = max((_sizes(func, call, shape) for call in calls), key=lambda s: math.prod(s.values()))
        # A lookup has one shape for all its scripts, so a name must stand for one size.
        named = {old: tirx.Var(f"n{n}_{size}", old.ty) for n, (old, size) in enumerate(sizes.items())}
        own = {str(named[symbol].name): size for symbol, size in sizes.items()}
        spelled = "kernel_" * (not kernel.name[0].isalpha()) + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)
        func = substitute(func, named).with_attr("global_symbol", spelled[:100])
        script = str(func.script())
        # What a server would refuse is known here, so that it can't spoil the others' request.
        workload, _ = read(prepare(script), own)
    except BadInput as error:
        return kernel.name, replace(kernel, problem=error.cause)
    free = weights.packable(kernel.name, calls) if weights else []
    packable = str(func.with_attr(LAYOUT_FREE, free).script()) if free else None
    return (workload.key, tuple(free), *own.values()), replace(
        kernel, script=script, shape=own, packable=packable
    )


def passed_sizes(func: PrimFunc, call: Expr) -> dict[Expr, Expr]:
    """What a call gives each of the function's scalars and dimensions."""
    given: dict[Expr, Expr] = {}
    for param, actual in zip(func.params, _actuals(call), strict=False):
        if not tirx.is_buffer_var(param):
            given[param] = actual
        elif isinstance(actual, list):
            given.update(zip(param.shape, actual, strict=False))
    return given


def _sizes(func: PrimFunc, call: Expr, shape: Mapping[str, int]) -> dict[Var, int]:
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
    text = ", ".join("x".join(f"({e})" if scalars(e) else str(int(e)) for e in shape) for shape in shapes)
    return re.sub(r"T\.int\d+\((\d+)\)", r"\1", text)


def _check_shape(mod: Module, shape: Mapping[str, int]) -> None:
    params = (param for _, func in relax_functions(mod) for param in func.params)
    found = (var for p in params for var in relax.analysis.definable_tir_vars_in_type(p.ty))
    names = list(dict.fromkeys(str(var.name) for var in found))
    if unknown := [name for name in shape if name not in names]:
        known = f"its symbolic dimensions are {', '.join(names)}" if names else "its shapes are all fixed"
        raise BadInput(f"shape names {', '.join(unknown)}, which the model does not have; {known}")
    if missing := [name for name in names if name not in shape]:
        example = dict.fromkeys(missing, 16)
        raise BadInput(f"the model has symbolic dimensions; give the shape to tune for, such as {example}")
