"""From a scheduled function to machine code, by TVM and LLVM."""

from collections.abc import Callable, Mapping
from typing import Any

import tvm
from tvm import ir, tirx
from tvm.target import codegen

from tunery_backends.cpu.runner import Prepacked
from tunery_core.bounds.checks import with_index_checks
from tunery_core.cpu.arithmetic import STACK, with_true_arithmetic, without_bfloat16_names
from tunery_core.cpu.wrapping import with_wrapping_loops_scalar
from tunery_core.devices import Device, target_for
from tunery_core.ir import call_name, dtype_of, find, numpy_dtype, substitute
from tunery_core.names import with_large_names_held, with_scaled_ranges_held
from tunery_core.nodes import PrimFunc, Var
from tunery_core.packing import packs_of, without_packers
from tunery_core.quotients import with_safe_quotients
from tunery_core.wire import Footprint, Json

PASS_CONFIG: Json = {}
PARALLEL_LOOP = "T.parallel({length})"


def lowered(func: PrimFunc, target: Json, pass_config: Json, emulated: bool = False) -> Callable[[], Any]:
    def compiled(own: PrimFunc) -> Any:
        module = library_of(own, target, pass_config, "main")
        # LLVM makes machine code at the first lookup, and that is no part of a run.
        module.get_function("main")
        return module

    if packs := packs_of(func):
        main = without_packers(func, packs)
        return lambda: Prepacked(compiled(main), {pack: compiled(pack.function) for pack in packs})
    return lambda: compiled(func)


def library_of(func: PrimFunc, target: Json, pass_config: Json, symbol: str) -> Any:
    """A TVM module. It may be for another machine, as long as nothing is looked up in it."""
    mod = ir.IRModule({symbol: at_any_address(for_cpu(func)).with_attr("global_symbol", symbol)})
    with tvm.transform.PassContext(config=pass_config):
        return tirx.build(mod, tvm.target.Target(target_for(intrinsics_of(func), target)))


def intrinsics_of(func: PrimFunc) -> str:
    calls = (call for call in find(func.body, ir.Call) if call_name(call) == "call_llvm_pure_intrin")
    return " ".join(map(codegen.llvm_get_intrinsic_name, {call.args[0].value for call in calls}))


def for_cpu(func: PrimFunc) -> PrimFunc:
    """What TVM is given to build, alone or in a model."""
    return mended_for_cpu(with_index_checks(func, on_gpu=False))


def mended_for_cpu(func: PrimFunc) -> PrimFunc:
    """The same function, respelled where TVM or LLVM would miscompile it."""
    func = with_large_names_held(with_true_arithmetic(with_safe_quotients(func)), STACK)
    return with_wrapping_loops_scalar(with_scaled_ranges_held(func, STACK))


def stock_tvm_miscompiles(func: PrimFunc) -> bool:
    """Might stock TVM get its indices or its named values wrong? Its arithmetic is its own in any case."""
    named = with_scaled_ranges_held(with_large_names_held(with_safe_quotients(func)))
    mended = with_wrapping_loops_scalar(named)
    return not without_bfloat16_names(mended.body).same_as(func.body)


def at_any_address(func: PrimFunc) -> PrimFunc:
    """TVM assumes 64-byte alignment, which NumPy doesn't give, so each call would have to copy."""
    unaligned = {
        param: tirx.decl_buffer(
            param.shape, param.dtype, param.name, data_alignment=numpy_dtype(dtype_of(param)).itemsize
        )
        for param in func.params
        if tirx.is_buffer_var(param)
    }
    return substitute(func, unaligned)


def source_of(module: Any) -> str:
    return str((module.main if isinstance(module, Prepacked) else module).inspect_source("asm"))


def footprint(module: Any, func: PrimFunc, sizes: Mapping[Var, int]) -> Footprint:
    return Footprint()


def stock_target(device: Device, target: Json) -> Json:
    return target | {"num-cores": device.threads}
