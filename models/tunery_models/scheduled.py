"""Puts results' scripts into a module, in the form that TVM's own build takes."""

from collections.abc import Mapping, Sequence

import tvm

from tunery_backends.dispatch import dispatching
from tunery_backends.interface import MENDED
from tunery_backends.registry import BACKENDS, backend_of
from tunery_core.nodes import PrimFunc
from tunery_core.packing import without_packers
from tunery_core.script.guards import as_tuned
from tunery_core.script.parse import canonical_function, scheduled_function
from tunery_core.wire import Json, Result
from tunery_models.gpu_kernels import with_own_loops
from tunery_models.graph import Module
from tunery_models.kernels import Kernel
from tunery_models.lowering import OPAQUE
from tunery_models.packing import Packer, packers_of, with_packed_weights
from tunery_models.scans import with_unscheduled_as_operators
from tunery_rules.empty_case import empty_case

# Otherwise TVM's build for a GPU would schedule and fuse it again.
FINISHED = {"tirx.is_scheduled": True, "op_pattern": OPAQUE, MENDED: True}


def with_schedules(mod: Module, results: Mapping[Kernel, Result], default: Json | None = None) -> Module:
    """Its target is one that the results were verified with, and the `default` only if there are none.

    With neither, it is for a GPU that is not known yet. A function with results at several sizes picks
    among them when it runs.
    """
    target = max((result.target for result in results.values()), key=_reach, default=default)
    mod, present = mod.clone(), {str(name.name_hint) for name in mod.get_global_vars()}
    packers: dict[str, list[Packer]] = {}
    by_function: dict[tuple[str, ...], dict[str, Result]] = {}
    for kernel, result in sorted(results.items(), key=lambda pair: tuple(pair[1].shape.values())):
        by_function.setdefault(kernel.functions, {})[result.id] = result
    for functions, found in by_function.items():
        if not (names := sorted(present.intersection(functions))):
            continue
        only = _finished(*found.values()) if len(found) == 1 else None
        for name in names:
            func, packers[name] = only or (_picking(mod[name], list(found.values())), [])
            symbol = mod[name].attrs.get("global_symbol")
            mod.update_func(
                mod.get_global_var(name), func.with_attr("global_symbol", symbol) if symbol else func
            )
    mod = with_packed_weights(mod, packers)
    for backend in [backend_of(target)] if target else [b for b in BACKENDS.values() if not b.on_host]:
        if not backend.on_host:
            mod = with_own_loops(with_unscheduled_as_operators(mod), backend.kind)
        mod = backend.models.marked(mod, target)
    return mod.with_attr("target", tvm.target.Target(target)) if target else mod


def _picking(func: PrimFunc, results: Sequence[Result]) -> PrimFunc:
    return dispatching(func, results)[0].with_attrs(FINISHED)


def _finished(result: Result) -> tuple[PrimFunc, list[Packer]]:
    """With what packs its weights."""
    func, backend, packers = scheduled_function(result), backend_of(result.target), []
    definition = result.definition if result.shape else None
    tuned = tuple(result.shape.values())
    if definition and (
        case := empty_case(as_tuned(canonical_function(result.workload, definition), func, tuned))
    ):
        # The script's own loops read the weights as they are.
        func = case.beside(func, backend.kind)
    elif packers := packers_of(func, result.target):
        func = without_packers(func, [packer.pack for packer in packers])
    return backend.models.for_model(func, result).with_attrs(FINISHED).without_attr("global_symbol"), packers


def _reach(target: Json) -> tuple[str, int, int]:
    """One device's results may have several targets. sm_90a compiles all that sm_90 does, and more.

    So does a CPU's with its dot products.
    """
    return target.get("arch", ""), target.get("max_shared_memory_per_block", 0), len(target.get("mattr", ()))
