"""From a scheduled function to CUDA source and the launches that call it.

A packed array is lowered as a parameter. TVM uses a workspace again after its last read, which would
overwrite the caller's packed weights.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import ir, s_tir, tirx
from tvm.tirx.build import codegen_build, split_host_device_mods

from tunery_core.bounds.checks import with_index_checks
from tunery_core.bounds.stops import raising
from tunery_core.cuda.accumulation import BFLOAT16_ARCH, with_fused_accumulations
from tunery_core.cuda.arithmetic import after_lowering, before_lowering
from tunery_core.cuda.program import (
    L2_PROMOTION_BYTES,
    SWIZZLE_BYTES,
    Dim3,
    Launch,
    Operand,
    Program,
    Scalar,
    TensorMap,
)
from tunery_core.cuda.signature import with_wide_scalars, with_workspaces_as_parameters
from tunery_core.cuda.unpacking import with_definitions
from tunery_core.errors import Error
from tunery_core.evaluate import evaluate
from tunery_core.float8 import with_float8_as_bytes
from tunery_core.gpus import arch_of
from tunery_core.ir import call_name, dtype_of, find, intermediates, scalars, statements, top_level, with_root
from tunery_core.names import with_large_names_held, with_scaled_ranges_held
from tunery_core.nodes import Expr, PrimFunc, Stmt, Var
from tunery_core.quotients import with_safe_quotients
from tunery_core.wire import Json

# It would move arithmetic on scalar parameters to the host. NVRTC finds common subexpressions itself.
PASS_CONFIG: Json = {"tirx.disable_cse_tir": True}
_STOP = "tunery.stop"
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
# Below sm_80 TVM does bfloat16 by bit tricks, whose vectors don't compile. CUDA's header serves any card.
_BFLOAT16_HEADER = "#if !defined(__CUDA_ARCH__) || (__CUDA_ARCH__ >= 800)\n#include <cuda_bf16.h>"


@dataclass(frozen=True, eq=False)
class Lowered:
    source: str
    params: list[Var]
    workspaces: list[Var]
    host: Stmt
    # TVM's module, which holds the source and a table of its kernels.
    kernels: Any

    def program(self, arguments: Sequence[Any]) -> Program:
        """`arguments` are numbers, or have a `shape`."""
        host = _Host(self.params, arguments)
        for workspace in self.workspaces:
            host.allocate(workspace)
        host.run(self.host)
        return Program(launches=tuple(host.launches), workspaces=tuple(host.workspaces))


def lower(func: PrimFunc, target: Json, pass_config: Json, *, explicit_fma: bool = True) -> Lowered:
    """Without `explicit_fma`, the source is for a compiler that fuses multiplies and adds by itself."""
    lacks_bfloat16 = arch_of(target) < BFLOAT16_ARCH
    stands_in = lacks_bfloat16 and any(str(kind.dtype) == "bfloat16" for kind in find(func, ir.PrimType))
    device = tvm.target.Target(target | {"arch": f"sm_{BFLOAT16_ARCH}"} if stands_in else target, host="llvm")
    ready = mended(without_stop(func), arch_of(target) if explicit_fma else None, same_signature=False)
    whole = with_workspaces_as_parameters(with_wide_scalars(ready))
    pipeline, _, finish_device = tirx.get_tir_pipeline("s_tir")
    with lowering_context(func, pass_config), source_only():
        mod = tirx.transform.BindTarget(device)(
            ir.IRModule({"main": whole.with_attr("global_symbol", "main")})
        )
        host, kernels = split_host_device_mods(pipeline(mod))
        modules = [
            codegen_build(finish_device()(with_mended_kernels(part)), kind) for kind, part in kernels.items()
        ]
    if not modules:
        raise Error("the function has no GPU kernel")
    (compute,) = (stmt for stmt in find(host["main"].body, tirx.AttrStmt) if stmt.attr_key == "compute_scope")
    source = with_definitions(str(modules[0].inspect_source()))
    source = source.replace(_BFLOAT16_HEADER, "#if 1\n#include <cuda_bf16.h>") if stands_in else source
    return Lowered(
        source, list(func.params), list(whole.params)[len(func.params) :], compute.body, modules[0]
    )


def mended(func: PrimFunc, arch: int | None, *, same_signature: bool = True) -> PrimFunc:
    """What TVM is given to lower, alone or in a model. With an `arch`, sums of products are fused."""
    func = with_large_names_held(before_lowering(with_safe_quotients(with_index_checks(func, on_gpu=True))))
    func = with_float8_as_bytes(with_scaled_ranges_held(func), same_signature=same_signature)
    return func if arch is None else with_fused_accumulations(func, arch)


def with_stop(func: PrimFunc, message: str) -> PrimFunc:
    """Every call raises, unless it is Tunery that lowers the function."""
    stop = tirx.AttrStmt(0, _STOP, 0, raising("RuntimeError", message))
    return with_root(func, [stop, *top_level(func)], intermediates(func))


def without_stop(func: PrimFunc) -> PrimFunc:
    first, *rest = top_level(func)
    is_stop = isinstance(first, tirx.AttrStmt) and first.attr_key == _STOP
    return with_root(func, rest, intermediates(func)) if is_stop else func


def lowering_context(func: PrimFunc, pass_config: Json) -> Any:
    return tvm.transform.PassContext(config=PASS_CONFIG | pass_config, disabled_pass=harmful_passes(func))


def harmful_passes(func: PrimFunc) -> list[str]:
    """Code without blocks has sized its own arrays. TVM would drop their padding, or make a size symbolic."""
    blocks = find(func.body, s_tir.SBlock)
    explicit = len(blocks) <= 1 and not any(block.alloc_buffers for block in blocks)
    return [s_tir.transform.CompactBufferAllocation().info.name] * explicit


def with_mended_kernels(kernels: ir.IRModule) -> ir.IRModule:
    return ir.IRModule(
        {name: after_lowering(func) for name, func in kernels.functions.items()}, kernels.attrs
    )


@contextlib.contextmanager
def source_only() -> Iterator[None]:
    """Where it finds a driver, TVM would compile the source at once, with fast math."""
    added = _SOURCE_ONLY not in os.environ
    os.environ.setdefault(_SOURCE_ONLY, "1")
    try:
        yield
    finally:
        if added:
            del os.environ[_SOURCE_ONLY]


class _Host:
    """Follows the host's code: it only allocates, makes tensor maps, and launches kernels."""

    def __init__(self, params: list[Var], arguments: Sequence[Any]) -> None:
        self.launches: list[Launch] = []
        self.workspaces: list[int] = []
        self._count = len(params)
        # By name, since lowering makes the parameters anew.
        self._given: dict[str, Any] = {}
        self._values: dict[Var, Any] = {}
        self._maps: dict[Var, TensorMap] = {}
        for position, (param, argument) in enumerate(zip(params, arguments, strict=True)):
            if not tirx.is_buffer_var(param):
                self._given[param.name] = argument
                continue
            self._given[param.name] = position
            for extent, size in zip(param.shape, argument.shape, strict=True):
                if isinstance(extent, ir.Var):
                    self._given[extent.name] = int(size)

    def allocate(self, buffer: Var) -> None:
        self._values[buffer] = self._count + len(self.workspaces)
        self._given.setdefault(buffer.name, self._values[buffer])
        kind = tvm.DataType(dtype_of(buffer))
        self.workspaces.append(math.prod(map(self._value, buffer.shape)) * kind.itemsize)

    def run(self, body: Stmt) -> None:
        for stmt in statements(body):
            if isinstance(stmt, tirx.AttrStmt):
                self.run(stmt.body)
            elif isinstance(stmt, tirx.Bind):
                if call_name(stmt.value) != "tvm_stack_alloca":
                    self._values[stmt.var] = self._value(stmt.value)
            elif isinstance(stmt, tirx.DeclBuffer):
                self._values[stmt.buffer] = self._value(stmt.data)
            elif isinstance(stmt, tirx.AllocBuffer):
                self.allocate(stmt.buffer)
            elif isinstance(stmt, tirx.For):
                for step in range(self._value(stmt.extent)):
                    self._values[stmt.loop_var] = self._value(stmt.min) + step
                    self.run(stmt.body)
            elif isinstance(stmt, tirx.IfThenElse):
                if (taken := stmt.then_case if self._value(stmt.condition) else stmt.else_case) is not None:
                    self.run(taken)
            elif isinstance(stmt, tirx.Evaluate) and call_name(stmt.value) == "call_ffi_kernel":
                self._launch(stmt.value)
            elif isinstance(stmt, tirx.Evaluate) and call_name(stmt.value) == "tensormap_encode_tiled":
                self._encode(stmt.value)
            elif not (isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, tirx.IntImm)):
                raise Error(f"this statement is outside any GPU kernel: {str(stmt)[:200]}")

    def _launch(self, call: Expr) -> None:
        name, *arguments = call.args
        tags = list(call.attrs.launch_params)
        operands = arguments[: len(arguments) - len(tags)]
        sizes = dict(zip(tags, map(self._value, arguments[len(operands) :]), strict=True))

        def extents(index: str) -> Dim3:
            x, y, z = (sizes.pop(f"{index}.{axis}", 1) for axis in "xyz")
            return x, y, z

        launch = Launch(
            kernel=name.value,
            grid=extents("blockIdx"),
            block=extents("threadIdx"),
            dynamic_shared_bytes=sizes.pop("tirx.use_dyn_shared_memory", 0),
            operands=tuple(map(self._operand, operands)),
        )
        if sizes:
            raise Error(f"kernel {name.value} is launched with {', '.join(sizes)}, which is not supported")
        if min(launch.grid) > 0:
            self.launches.append(launch)

    def _encode(self, call: Expr) -> None:
        (name, *arguments), how, rank = call.args, call.attrs, call.attrs.rank
        buffer, *numbers = map(self._value, arguments)
        if how.interleave or how.oob_fill or how.force_cu_dtype >= 0 or set(numbers[-rank:]) != {1}:
            raise Error(f"tensor map {name.name} interleaves, skips or converts, which is not supported")
        self._maps[name] = TensorMap(
            buffer=buffer,
            dtype=str(how.descriptor_dtype),
            extents=tuple(numbers[:rank]),
            strides=tuple(numbers[rank : 2 * rank - 1]),
            box=tuple(numbers[2 * rank - 1 : -rank]),
            swizzle_bytes=SWIZZLE_BYTES[how.swizzle],
            l2_promotion_bytes=L2_PROMOTION_BYTES[how.l2_promotion],
        )

    def _operand(self, expr: Expr) -> Operand:
        if isinstance(expr, Var) and expr in self._maps:
            return self._maps[expr]
        value = self._value(expr)
        return Scalar(dtype=dtype_of(expr), value=value) if isinstance(expr.ty, ir.PrimType) else value

    def _value(self, expr: Expr) -> Any:
        if call_name(expr) == "buffer_data":
            expr = expr.args[0]
        if isinstance(expr, ir.Var):
            value = self._values[expr] if expr in self._values else self._given[expr.name]
        else:
            value = evaluate(expr, {var: self._value(var) for var in scalars(expr)})
        return np.asarray(value).item()
