"""The PrimFuncs of a module that another pipeline has lowered, each as the workload that it is."""

import itertools
import keyword
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tvm import ir, relax, tirx
from tvm.target import Target

from tunery_backends.registry import BACKENDS
from tunery_core import limits
from tunery_core.errors import BadInput
from tunery_core.evaluate import Undecidable, size_of
from tunery_core.ir import LAYOUT_FREE, find, scalars, substitute, symbols
from tunery_core.nodes import Expr, PrimFunc, Var
from tunery_core.script.read import read, workload_of
from tunery_core.script.source import prepare
from tunery_core.shapes import Sizes
from tunery_core.wire import Workload
from tunery_models.graph import Module, op_name, relax_functions
from tunery_models.kernels import call_sites, output_of, passed_sizes

# An attribute of a function that has been replaced: the ids of the results in it.
RESULTS = "tunery.results"
# The dimensions that are given no sizes go through these together.
USUAL_SIZES = (1, 16, 128)
# No function or dimension in a script can have these names.
_RESERVED = frozenset({*keyword.kwlist, "range", "T", "TypeVar"})


@dataclass(frozen=True, eq=False)
class Callee:
    """With a `problem` it can't be tuned. In `script` a dimension has the model's name for it, if any."""

    name: str
    calls: int
    output: str
    script: str = ""
    workload: Workload | None = None
    problem: str | None = None
    # For each way in which it is called: by the name of each dimension, what the model passes.
    passed: Sequence[Mapping[str, Expr]] = ()
    # The names of those that are scalar parameters.
    numbers: Sequence[str] = ()

    def refusal(self, shape: Mapping[str, int]) -> str | None:
        try:
            read(prepare(self.script), shape)
        except BadInput as error:
            return error.cause
        return None

    def missing(self, sizes: Mapping[str, Sequence[int]], tuned: Collection[Sizes]) -> list[dict[str, int]]:
        """The shapes to tune it at, for the model's `sizes`. Whoever names none is content with any."""
        variables = scalars([list(way.values()) for way in self.passed])
        if tuned and not any(var.name in sizes for var in variables):
            return []
        # An integer parameter may be a length, or an index that has to be below one.
        for index in (None, 1, 0) if self.numbers else (None,):
            wanted = self._shapes(
                sizes if index is None else {name: [index] for name in self.numbers} | dict(sizes)
            )
            if valid := {key: s for key, s in wanted.items() if key in tuned or not self.refusal(s)}:
                return [shape for key, shape in valid.items() if key not in tuned]
        # `tunery tune` will say why it is refused, and other sizes may mend that.
        return list(self._shapes(sizes).values())[:1] if variables and not tuned else []

    def _shapes(self, sizes: Mapping[str, Sequence[int]]) -> dict[Sizes, dict[str, int]]:
        found: dict[Sizes, dict[str, int]] = {}
        for passed in self.passed:
            variables = scalars(list(passed.values()))
            names = list(dict.fromkeys(var.name for var in variables if var.name in sizes))
            for *values, usual in itertools.product(*(sizes[name] for name in names), USUAL_SIZES):
                given = dict(zip(names, values, strict=True))
                at = {var: given.get(var.name, usual) for var in variables}
                shape = {name: _size(extent, at, usual) for name, extent in passed.items()}
                found[tuple(shape.values())] = shape
        return {key: found[key] for key in sorted(found)[: limits.SHAPES]}


def callees_of(mod: Module) -> list[Callee]:
    """Without those that have been replaced, and those that TVM's build makes views of."""
    sites = call_sites(mod)
    functions = {name: func for name, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)}
    subroutines = set(find([func.body for func in functions.values()], ir.GlobalVar))
    # The scripts share one file, in which no function may have a dimension's name.
    found, taken, dimensions = [], set(_RESERVED), set[str]()
    for var, func in sorted(functions.items(), key=lambda item: str(item[0].name_hint)):
        name = str(var.name_hint)
        calls = sites.get(name, [])
        if RESULTS in func.attrs or (calls and _is_view(func, calls)):
            continue
        known = name, len(calls), output_of(calls[0]) if calls else ""
        try:
            if var in subroutines:
                raise BadInput("another PrimFunc calls it")
            taken.add(spelled := _unused(_identifier(name, "kernel_")[:100], taken | dimensions))
            script, ways = _standing_alone(spelled, func, calls, taken)
            # TVM's printer has the last word on a name.
            dimensions.update(names := (workload := workload_of(prepare(script))).symbols)
            passed = [dict(zip(names, way, strict=True)) for way in ways]
            numbers = [own for own, x in zip(names, symbols(func), strict=True) if x in set(func.params)]
            found.append(Callee(*known, script, workload, None, passed, numbers))
        # Somebody else's function may be anything, and their build must go on.
        except Exception as error:
            found.append(Callee(*known, problem=getattr(error, "cause", f"it can't be read: {error!r}")))
    return found


def is_for(func: PrimFunc, device_kind: str) -> bool:
    """A GPU's module may have functions that run on the host. One with no target has the pipeline's."""
    backend, target = BACKENDS[device_kind], func.attrs.get("target", Target.current(allow_none=True))
    if func.attrs.get("tirx.is_host_func"):
        return backend.on_host
    return target is None or target.kind.name == backend.target_kind


def dimension_names(mod: Module, callees: Sequence[Callee]) -> list[str]:
    """The names that sizes may be given for."""
    params = (param for _, func in relax_functions(mod) for param in func.params)
    own = [var for param in params for var in relax.analysis.definable_tir_vars_in_type(param.ty)]
    own += scalars([list(passed.values()) for callee in callees for passed in callee.passed])
    return sorted({str(var.name) for var in own})


def _is_view(func: PrimFunc, calls: Sequence[Expr]) -> bool:
    through_relax = all(op_name(call) == "call_tir" for call in calls)
    return through_relax and bool(relax.analysis.has_reshape_pattern(func))


def _standing_alone(
    name: str, func: PrimFunc, calls: Sequence[Expr], taken: Collection[str]
) -> tuple[str, list[list[Expr]]]:
    own = symbols(func)
    ways = [{var: passed_sizes(func, call).get(var, var) for var in own} for call in calls]
    ways = ways or [{var: var for var in own}]
    names: dict[Var, str] = {}
    for var in own:
        theirs = Counter(str(way[var].name) for way in ways if isinstance(way[var], ir.Var))
        usual = max(theirs, key=theirs.__getitem__, default=str(var.name))
        names[var] = _unused(_identifier(usual, "n"), {*taken, *names.values()})
    alone = substitute(func, {var: tirx.Var(new, var.ty) for var, new in names.items()})
    # A pipeline's own attributes may be anything, and are no part of the key.
    for key in set(dict(func.attrs)) - {"s_tir", LAYOUT_FREE}:
        alone = alone.without_attr(key)
    passed = [[way[var] for var in own] for way in ways]
    return str(alone.with_attr("global_symbol", name).script()), passed


def _unused(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}_{number}" if number else name for number in itertools.count())
    return next(one for one in numbered if one not in taken)


def _identifier(name: str, prefix: str) -> str:
    return prefix * (not name[:1].isalpha()) + re.sub(r"\W", "_", name, flags=re.ASCII)


def _size(extent: Expr, values: Mapping[Var, int], otherwise: int) -> int:
    try:
        return size_of(extent, values)
    except Undecidable:
        return otherwise
