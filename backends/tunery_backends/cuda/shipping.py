"""A GPU function as a library for TVM's CUDA runtime, around the verified source's machine code."""

import functools
import json
import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
from tvm import ir, tirx
from tvm.libinfo import package_lib_paths
from tvm.tirx.build import codegen_build
from tvm_ffi.libinfo import load_lib_ctypes

from tunery_backends.cuda.repeatable import repeatable_cubin
from tunery_backends.cuda.stock_build import cubin_of
from tunery_backends.guard.entry import UNCHECKED, Guard
from tunery_backends.interface import LINK_OPTIONS
from tunery_core.bounds.integers import int64
from tunery_core.bounds.stops import in_turn, when
from tunery_core.cuda.packed_code import Whole, lower_whole
from tunery_core.errors import Error
from tunery_core.gpus import arch_of
from tunery_core.ir import dtype_of, find, rewrite, scalars, substitute
from tunery_core.limits import DEVICE_ALIGNMENT
from tunery_core.nodes import PrimFunc, Stmt, Var
from tunery_core.wire import Json, Result

_WORKSPACES = Path(__file__).with_name("workspaces.c")
_CUDA, _WORKSPACE_ALIGNMENT = 2, 256
_CHECK = """
from tvm.libinfo import package_lib_paths
from tvm.runtime import cuda, load_module
from tvm_ffi.libinfo import load_lib_ctypes

# TVM says nothing if this fails, and doesn't try with TVM_USE_RUNTIME_LIB=1.
load_lib_ctypes("tvm", "tvm_runtime_cuda", "RTLD_LOCAL", extra_lib_paths=package_lib_paths())
if not any(cuda(n).exist and cuda(n).compute_version == {capability!r} for n in range(32)):
    raise ImportError({refusal!r})
"""


def machine_check(target: Json, refusal: str) -> str:
    capability = capability_of(target)
    return _CHECK.format(capability=capability, refusal=f"{refusal} a GPU of compute capability {capability}")


def capability_of(target: Json) -> str:
    return f"{arch_of(target) / 10:.1f}"


def load_library(path: Path, openmp: Any) -> Any:
    load_lib_ctypes("tvm", "tvm_runtime_cuda", "RTLD_LOCAL", extra_lib_paths=package_lib_paths())
    return tvm.runtime.load_module(str(path))


def write_library(result: Result, func: PrimFunc, guard: Guard, path: Path) -> str:
    """Returns the source. TVM would store that, and compile it with fast math wherever it is loaded."""
    whole = lower_whole(func, result.target, result.pass_config)
    cubin = repeatable_cubin(whole.source, result.target["arch"])
    target = tvm.target.Target(result.target, host="llvm")
    _, finish_host, _ = tirx.get_tir_pipeline("s_tir")
    host = _host_function(whole).with_attr({"global_symbol": UNCHECKED, "target": target})
    packed = tirx.transform.MakePackedAPI()(ir.IRModule({UNCHECKED: host}))
    stored = tirx.transform.FP8StorageLegalize()(tirx.transform.BF16StorageLegalize()(packed))
    (function,) = stored.functions.values()
    kept = _with_workspaces_kept(function)
    launches = codegen_build(finish_host()(ir.IRModule({UNCHECKED: kept})), target.host)
    launches.import_module(whole.lowered.kernels)
    library = guard.for_library("cuda", {"kind": "llvm"})
    library.import_module(launches)
    addons = [] if kept.same_as(function) else [str(_WORKSPACES)]
    packing = _packing({str(whole.lowered.kernels.inspect_source()): cubin})
    library.export_library(str(path), fpack_imports=packing, addons=addons, options=LINK_OPTIONS)
    return whole.source


@functools.cache
def export_machine_code() -> None:
    """From now on, `export_library` stores a tuned model's machine code. Any other module is as before.

    Where there is no driver, TVM would store the source, and compile it with fast math where it is loaded.
    """
    stock = tvm.runtime.Module.export_library

    @functools.wraps(stock)
    def export_library(module: Any, *arguments: Any, **options: Any) -> Any:
        cubins = {source: cubin for source in gpu_sources(module) if (cubin := cubin_of(source))}
        if cubins and not options.get("fpack_imports"):
            options["fpack_imports"] = _packing(cubins)
        return stock(module, *arguments, **options)

    tvm.runtime.Module.export_library = export_library


def gpu_sources(module: Any) -> list[str]:
    own = [str(module.inspect_source())] if module.kind == "cuda" else []
    return own + [source for imported in module.imports for source in gpu_sources(imported)]


def _packing(cubins: Mapping[str, bytes]) -> Any:
    """For `export_library`: puts machine code in the place of these sources of GPU modules."""

    def pack_imports(module: Any, _: bool, prefix: str, folder: str) -> str:
        stored = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
        blob, file = Path(folder, "imports.bin"), Path(folder, "imports.s")
        for source, cubin in cubins.items():
            stored = _with_cubin(stored, source.encode(), cubin)
        blob.write_bytes(stored)
        # It may hold a model's weights, which a compiler would take minutes to read as an array.
        symbol = tvm.get_global_func("runtime.ModuleImportsBlobName")()
        included = json.dumps(str(blob), ensure_ascii=False)
        lines = [".section .rodata", ".balign 64", f".globl {symbol}", f"{symbol}: .incbin {included}"]
        file.write_text("\n".join([*lines, '.section .note.GNU-stack,""', ""]), "utf-8")
        return str(file)

    return pack_imports


def _host_function(whole: Whole) -> PrimFunc:
    """Takes the function's own parameters, and allocates its workspaces."""
    lowered, count = whole.lowered, len(whole.params)
    params = [
        tirx.decl_buffer(param.shape, param.dtype, param.name, data_alignment=DEVICE_ALIGNMENT)
        if tirx.is_buffer_var(param)
        else tirx.Var(
            param.name, "float32" if dtype_of(param) in ("float16", "bfloat16") else dtype_of(param)
        )
        for param in whole.params
    ]
    workspaces = [*lowered.params[count:], *lowered.workspaces]
    symbols = scalars([extent for param in params if tirx.is_buffer_var(param) for extent in param.shape])
    # By name, since lowering makes the parameters anew.
    named: dict[str, Var] = {var.name: var for var in [*params, *symbols]}
    # A flat view may have its parameter's name.
    views = {view.buffer for view in find(lowered.host, tirx.DeclBuffer)}

    def own(code: Any) -> Any:
        outer = (var for var in find(code, ir.Var) if var.name in named and var not in views)
        return substitute(code, {var: named[var.name] for var in outer})

    params = [own(param) for param in params]
    for workspace in workspaces:
        shape = [own(extent) for extent in workspace.shape]
        named[workspace.name] = tirx.decl_buffer(shape, workspace.dtype, workspace.name)
    allocations = [tirx.AllocBuffer(named[workspace.name]) for workspace in workspaces]
    return tirx.PrimFunc(
        params, tirx.SeqStmt([*allocations, own(lowered.host)]) if allocations else own(lowered.host)
    )


def _with_workspaces_kept(func: PrimFunc) -> PrimFunc:
    """All lie in the one block that `workspaces.c` keeps for the stream. A block that is outgrown stays."""
    allocations = [stmt for stmt in find(func.body, tirx.AllocBuffer) if stmt.buffer.scope() == "global"]
    if not allocations:
        return func
    (device,) = (stmt.value for stmt in find(func.body, tirx.AttrStmt) if stmt.attr_key == "device_id")
    starts, total = {}, int64(0)
    for buffer in (allocation.buffer for allocation in allocations):
        size = math.prod(
            (extent.astype("int64") for extent in buffer.shape),
            start=int64(tvm.DataType(dtype_of(buffer)).itemsize),
        )
        starts[buffer], total = total, total + tirx.ceildiv(size, _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
    kept = tirx.decl_buffer([2], "int64", "kept")
    address, capacity = kept[0], kept[1]
    # At least doubling, so that the outgrown blocks together are smaller than the last.
    grown = tirx.Max(total, capacity * 2)
    block = tirx.op.TVMBackendAllocWorkspace(_CUDA, device, grown.astype("uint64"), 0, 8)
    reserve = [
        tirx.DeclBuffer(kept, data=tirx.call_extern(kept.data.ty, "tunery_kept_workspace", _CUDA, device)),
        when(
            capacity < total,
            tirx.BufferStore(kept, tirx.reinterpret("uint64", block).astype("int64"), [0]),
            tirx.BufferStore(kept, grown, [1]),
        ),
    ]

    def placed(allocation: Stmt) -> Stmt:
        if (buffer := allocation.buffer) not in starts:
            return allocation
        data = tirx.reinterpret(buffer.data.ty, (address + starts[buffer]).astype("uint64"))
        return in_turn(*reserve * allocation.same_as(allocations[0]), tirx.DeclBuffer(buffer, data=data))

    return func.with_body(rewrite(func.body, tirx.AllocBuffer, placed))


def _with_cubin(stored: bytes, source: bytes, cubin: bytes) -> bytes:
    """TVM stores a GPU module as its kind, and then in one field its format, kernels' names and code."""
    kind = _field(b"cuda")
    before, found, after = stored[8:].rpartition(_field(source))
    for start in re.finditer(b"(?=%b.{8}%b)" % (kind, kind), before, re.DOTALL):
        head, module = before[: start.start() + len(kind)], before[start.start() + len(kind) :] + found
        if module == _field(module[8:]):
            table = module[8 + len(kind) : -len(found)]
            return _field(head + _field(_field(b"cubin") + table + _field(cubin)) + after)
    # With a driver, it has been compiled already.
    if _field(b"cubin") in stored and not found:
        return stored
    raise Error(f"TVM {tvm.__version__} stores a GPU module in a form that Tunery doesn't know")


def _field(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data
