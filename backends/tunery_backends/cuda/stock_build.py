"""Makes `tvm.compile` compile a marked module or function as a trial does. Any other is built as before.

TVM's build takes no options from a module, and compiles CUDA with fast math. So three of its steps are
wrapped: the pipeline of passes, the printing of CUDA, and the call of the compiler.

In another's pipeline, tuned kernels get a target of their own. TVM makes one source for each target, so the
other kernels keep their fast math.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import ir
from tvm.tirx import compilation_pipeline

from tunery_backends.cuda.repeatable import repeatable_cubin
from tunery_backends.interface import MENDED
from tunery_backends.registry import HOST
from tunery_core.cuda.lowering import lowering_context, mended, with_mended_kernels, without_stop
from tunery_core.cuda.nvrtc import OLDEST_ARCH
from tunery_core.cuda.unpacking import with_definitions
from tunery_core.errors import Error
from tunery_core.global_functions import replaced
from tunery_core.gpus import arch_of
from tunery_core.nodes import PrimFunc
from tunery_core.wire import Json

# An attribute of a function: as JSON, its result's `pass_config`.
OPTIONS = "tunery.pass_config"
# An attribute of a function whose neighbours are not Tunery's: as JSON, the target that it was verified for.
TUNED_FOR = "tunery.cuda_target"
# An attribute of a module, or a key of a target. TVM makes a source of its own for each target.
MARK = "tunery.exact_arithmetic"
_POSTPROCESS = "tvm_callback_cuda_postproc"
_HEADING = "// Tunery: compile for {arch} with --fmad=false, and without fast math.\n"


def widest(targets: Iterable[Json]) -> Json:
    """Of one device's. sm_90a compiles all that sm_90 does, and more."""
    return max(targets, key=lambda target: (target["arch"], target.get("max_shared_memory_per_block", 0)))


def cubin_of(source: str) -> bytes | None:
    """None unless the source was printed for a marked module."""
    heading = re.match(_HEADING.format(arch=r"(sm_\w+)"), source)
    return heading and repeatable_cubin(source, heading[1])


@functools.cache
def wrap_build() -> None:
    passes = compilation_pipeline.PIPELINE_MAP["s_tir"]
    compilation_pipeline.register_tir_pipeline("s_tir", functools.partial(_passes, passes))
    for name, wrapper in (("target.build.cuda", _generate), ("tvm_callback_cuda_compile", _compile)):
        stock = tvm_ffi.get_global_func(name)
        tvm_ffi.register_global_func(name, functools.partial(wrapper, stock), override=True)


def _passes(stock: Any, **options: Any) -> tuple[Any, Any, Any]:
    pipeline, finish_host, finish_device = stock(**options)

    def lower(mod: ir.IRModule, _: Any) -> ir.IRModule:
        if _is_marked(mod):
            verified = {name: func for name, func in mod.functions_items() if OPTIONS in func.attrs}
            return _lowered(mod, verified, _with_mends, pipeline)
        verified = _on_their_own_target(mod)
        return _lowered(mod, verified, lambda func: func, pipeline) if verified else pipeline(mod)

    def finish(kernels: ir.IRModule, _: Any) -> ir.IRModule:
        return finish_device()(with_mended_kernels(kernels) if _is_marked(kernels) else kernels)

    return (
        tvm.transform.module_pass(lower, opt_level=0, name="Lower"),
        finish_host,
        lambda: tvm.transform.module_pass(finish, opt_level=0, name="Finish"),
    )


def _on_their_own_target(mod: ir.IRModule) -> dict[ir.GlobalVar, PrimFunc]:
    """The functions that are marked. TVM also tries a function on the CPU, to work out a constant."""
    tuned = {
        name: func
        for name, func in mod.functions_items()
        if TUNED_FOR in func.attrs and func.attrs["target"].kind.name == "cuda"
    }
    if not tuned:
        return {}
    own = widest(json.loads(func.attrs[TUNED_FOR]) for func in tuned.values())
    for name, func in tuned.items():
        given = func.attrs["target"]
        # Where none is given, TVM makes up an old architecture.
        if OLDEST_ARCH <= arch_of(given.attrs) != arch_of(own):
            raise Error(f"{name.name_hint} was tuned for {own['arch']}, and this is {given.attrs['arch']}")
        tuned[name] = func.with_attr("target", tvm.target.Target(own | {"keys": [MARK]}, host=given.host))
    return tuned


def _lowered(
    mod: ir.IRModule,
    verified: Mapping[ir.GlobalVar, PrimFunc],
    prepared: Callable[[PrimFunc], PrimFunc],
    pipeline: Any,
) -> ir.IRModule:
    """Each verified function under its own options. The rest stay together: one may call another."""
    rest = {name: prepared(func) for name, func in mod.functions_items() if name not in verified}
    whole = pipeline(ir.IRModule(rest, mod.attrs))
    for name, func in verified.items():
        with lowering_context(func, json.loads(func.attrs[OPTIONS])):
            alone = pipeline(ir.IRModule({name: without_stop(func)}))
        for part, code in alone.functions_items():
            whole[part] = code.without_attr("tirx.is_entry_func") if len(mod.functions) > 1 else code
    return whole


def _with_mends(func: PrimFunc) -> PrimFunc:
    target = func.attrs["target"]
    if MENDED in func.attrs:
        return func
    return (
        mended(func, arch_of(target.attrs)) if target.kind.name == "cuda" else HOST.models.unscheduled(func)
    )


def _generate(stock: Any, kernels: ir.IRModule, target: Any) -> Any:
    if not _is_marked(kernels):
        return stock(kernels, target)
    callers = tvm_ffi.get_global_func(_POSTPROCESS, allow_missing=True) or (lambda source, _: source)
    heading = _HEADING.format(arch=target.attrs["arch"])
    with replaced(_POSTPROCESS, lambda source, _: heading + with_definitions(str(callers(source, target)))):
        return stock(kernels, target)


def _compile(stock: Any, source: str, *options: Any) -> Any:
    cubin = cubin_of(str(source))
    return stock(source, *options) if cubin is None else bytearray(cubin)


def _is_marked(mod: ir.IRModule) -> bool:
    """Or all of it has a marked target, as the kernels of marked functions do."""
    targets = [func.attrs.get("target") for func in mod.functions.values()]
    has_own_target = bool(targets) and all(target is not None and MARK in target.keys for target in targets)
    return has_own_target or (bool(mod.attrs) and MARK in mod.attrs)
