"""A Relax module's kernels on a CPU. Those that TVM writes get the mends and index checks of tuned ones."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, tirx
from tvm.target import codegen

from tunery_backends.cpu.compiler import for_cpu, intrinsics_of, source_of
from tunery_backends.interface import MENDED
from tunery_core.devices import INSTRUCTION_SETS, local_cpu, runs_here, target_for
from tunery_core.errors import BadInput, Error
from tunery_core.ir import find, same
from tunery_core.nodes import PrimFunc
from tunery_core.wire import Json, Result

# An attribute of a function: as JSON, the target that it was tuned for.
_TUNED_FOR = "tunery.target"
# An attribute of a function: its neighbours are not to be built for that target.
_APART = "tunery.apart"


def for_model(func: PrimFunc, result: Result) -> PrimFunc:
    return for_cpu(func).with_attr(_TUNED_FOR, json.dumps(result.target))


def build_options(func: PrimFunc, result: Result) -> object:
    return result.pass_config


def among_others(func: PrimFunc, results: Sequence[Result], in_model: bool) -> PrimFunc:
    """Relax finds a function in a module's imports too. A module of PrimFuncs alone must stay one."""
    wrap_build()
    target = target_for(intrinsics_of(func), _widest(result.target for result in results))
    # Or a build for a GPU would hand it that GPU's addresses.
    func = func.with_attrs({_TUNED_FOR: json.dumps(target), "tirx.is_host_func": True})
    return func.with_attr(_APART, True) if in_model else func


def unscheduled(func: PrimFunc) -> PrimFunc:
    if MENDED in func.attrs or same(mended := for_cpu(func), func):
        return func
    return mended.with_attr(MENDED, True)


def marked(mod: Any, target: Json | None) -> Any:
    """First writes out the kernels that TVM's build would add."""
    wrap_build()
    steps = [
        relax.backend.DispatchSampling(),
        relax.backend.DispatchSortScan(),
        relax.transform.LegalizeOps(skip_ops=["relax.reshape"]),
    ]
    with tvm.target.Target(target):
        mod = tvm.transform.Sequential(steps)(mod.clone())
    for name, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc):
            mod[name] = unscheduled(func)
    return mod


def where_to_run(target: Any, functions: Iterable[Any] = ()) -> tuple[Any, Any] | None:
    """Where this machine lacks its instructions, it is built for those it has, unless it names one."""
    if _runs_here(target.attrs):
        return target, tvm.cpu()
    if _named_instructions(functions):
        return None
    try:
        return tvm.target.Target(local_cpu().target), tvm.cpu()
    except BadInput:
        # A server's client may be on any system.
        return tvm.target.Target("llvm"), tvm.cpu()


def export(tuned: Any, path: Path) -> str:
    built = relax.build(tuned, tuned.attrs["target"]).mod
    built.export_library(str(path))
    return "".join(source_of(code) for code in built.imports if code.kind == "llvm")


def _named_instructions(functions: Iterable[Any]) -> list[str]:
    called = " ".join(intrinsics_of(func) for func in functions if isinstance(func, tirx.PrimFunc))
    return re.findall(r"llvm\.(?:x86|aarch64)\.\S+", called)


def _runs_here(target: Json) -> bool:
    with contextlib.suppress(BadInput):
        return runs_here(target)
    return False


def _has_features(target: Any, own: Json) -> bool:
    """Those of its level that say what can be selected, and those that it adds."""
    level = next(level for level in INSTRUCTION_SETS.values() if level.mcpu == own["mcpu"])
    added = [name[1:] for name in own["mattr"] if name.startswith("+")]
    return all(codegen.target_has_features(name, target) for name in [level.llvm_feature, *added])


def _widest(targets: Iterable[Json]) -> Json:
    return max(targets, key=lambda one: len(one.get("mattr", ())), default={})


def _can_be_apart(mod: Any, tuned: Sequence[PrimFunc]) -> bool:
    """A Relax function that is compiled calls kernels by symbol, which LLVM finds only in its own module."""
    rest = [func.body for func in mod.functions.values() if _TUNED_FOR not in func.attrs]
    if not rest or not all(_APART in func.attrs for func in tuned):
        return False
    named = (call.args[0] for call in find(rest, ir.Call) if call.args)
    called = {str(name.value).removeprefix("__tvm_ffi_") for name in named if isinstance(name, ir.StringImm)}
    return called.isdisjoint(str(f.attrs["global_symbol"]).removeprefix("__tvm_ffi_") for f in tuned)


@functools.cache
def wrap_build() -> None:
    """TVM compiles all of a module for one target, and plain "llvm" has only the narrowest vectors."""
    stock = tvm_ffi.get_global_func("target.build.llvm")

    def build(mod: Any, target: Any) -> Any:
        tuned = [func for func in mod.functions.values() if _TUNED_FOR in func.attrs]
        given, own = dict(target.export()), _widest(json.loads(func.attrs[_TUNED_FOR]) for func in tuned)
        machines = {str(one.get("mtriple")).partition("-")[0] for one in (given, own)}
        if not {"mcpu", "mattr"} & given.keys() and len(machines) == 1 and _runs_here(own):
            wide = tvm.target.Target(given | {"mcpu": own["mcpu"], "mattr": own["mattr"]})
            if not _can_be_apart(mod, tuned):
                return stock(mod, wide)
            rest = stock(tirx.transform.Filter(lambda func: _APART not in func.attrs)(mod.clone()), target)
            rest.import_module(stock(tirx.transform.Filter(lambda func: _APART in func.attrs)(mod), wide))
            return rest
        elif (named := _named_instructions(tuned)) and not _has_features(target, own):
            # LLVM would end the process.
            raise Error(f'the module calls {named[0]}; build it for its own `attrs["target"]`')
        return stock(mod, target)

    tvm_ffi.register_global_func("target.build.llvm", build, override=True)
