"""Runs a result's function behind its guard: on the CPU, on a GPU, or in the emulator."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import tvm_ffi

import tunery_emulator
from tunery.calling import as_argument
from tunery.guard.entry import Guard
from tunery.verified import Verified
from tunery_core.bounds.data import listed
from tunery_core.compile import compile_function, compile_lowered
from tunery_core.cuda.cards import local_cards
from tunery_core.cuda.driver import DeviceError
from tunery_core.cuda.launcher import Launcher
from tunery_core.cuda.packed_code import lower_whole
from tunery_core.cuda.program import CudaCode, Program
from tunery_core.devices import INSTRUCTION_SETS, local_instruction_sets, physical_cores
from tunery_core.errors import BadInput, Error
from tunery_core.gpus import arch_of
from tunery_core.ir import PrimFunc, dtype_of, numpy_dtype
from tunery_core.targets import local_gpus, why_no_gpu
from tunery_core.wire import Result

_PROGRAMS_KEPT = 256


class Executor(Protocol):
    """Calling `run` checks the arguments, and then runs the function."""

    @property
    def run(self) -> Callable[..., Any]: ...


def executor_for(result: Result, verified: Verified) -> Executor:
    if result.target["kind"] != "cuda":
        return OnCpu(result, verified.scheduled, verified.guard)
    code = lower_whole(verified.scheduled, result.target, result.pass_config)
    return cuda_executor(result, code, verified.guard)


def cuda_executor(result: Result, code: CudaCode, guard: Guard) -> Executor:
    return (InEmulator if result.verified_on == "emulator" else OnGpu)(result, code, guard)


class OnCpu:
    def __init__(self, result: Result, func: PrimFunc, guard: Guard) -> None:
        if result.target["mcpu"] not in (INSTRUCTION_SETS[name].mcpu for name in local_instruction_sets()):
            raise Error(f"result {result.id} is for {result.device}, whose instructions this machine lacks")
        # Left alone, TVM takes half of the logical cores, which is not what a device counts.
        if not {"TVM_NUM_THREADS", "OMP_NUM_THREADS"} & os.environ.keys():
            os.environ["TVM_NUM_THREADS"] = str(physical_cores())
        self._kernel = compile_function(func, result.target, result.pass_config)["main"]
        self.run = guard.around(self._kernel)


class InEmulator:
    def __init__(self, result: Result, code: CudaCode, guard: Guard) -> None:
        self._code, self._guard = code, guard
        self._has_work = guard.standing_alone(["cpu"])
        self._arch = arch_of(result.target)
        tunery_emulator.prepare(code.source, self._arch)

    def run(self, *given: Any) -> None:
        if not self._has_work(*given):
            return
        arrays = list(map(_on_host, _values(self._guard, given)))
        try:
            tunery_emulator.emulate(self._code.source, self._code.program(arrays), arrays, self._arch)
        except tunery_emulator.KernelFault as fault:
            if fault.kind == "assertion":
                raise _stopped(self._code, self._guard, fault) from None
            raise


class OnGpu:
    """Arrays on the host are copied there and back. Arrays on a GPU are used in place, without waiting."""

    def __init__(self, result: Result, code: CudaCode, guard: Guard) -> None:
        arch = arch_of(result.target)
        self._needs = f"result {result.id} is for {result.device} and needs a GPU of sm_{arch}"
        if not (gpus := local_gpus()):
            raise Error(f"{self._needs}, but {why_no_gpu()}")
        self._ordinals = [card.ordinal for card in local_cards() if card.gpu.arch == arch]
        if not self._ordinals:
            names = ", ".join(sorted({f"{gpu.name} ({gpu.isa})" for gpu in gpus.values()}))
            raise Error(f"{self._needs}, but this machine has only {names}")
        self._module = compile_lowered(code, result.target)
        self._code, self._guard = code, guard
        self._has_work = guard.standing_alone(["cpu", "cuda"])
        self._launchers: dict[int, Launcher] = {}
        self._programs: dict[tuple[Any, ...], Program] = {}

    def run(self, *given: Any) -> None:
        if not self._has_work(*given):
            return
        values = _values(self._guard, given)
        device, program = next(value.device for value in values if _is_tensor(value)), self._program(values)
        if device.type != "cpu":
            pointers = [value.data_ptr() if _is_tensor(value) else None for value in values]
            self._launcher(device.index).on_device(program, pointers, _stream(device, given))
            return
        launcher = self._launcher(self._ordinals[0])
        try:
            launcher.on_host(program, list(map(_on_host, values)), self._guard.written)
        except DeviceError as error:
            if re.search(r"CUDA_ERROR_(ASSERT|LAUNCH_FAILED)", str(error)):
                raise _stopped(self._code, self._guard, error) from None
            raise

    def _launcher(self, ordinal: int) -> Launcher:
        if ordinal not in self._ordinals:
            raise BadInput(f"{self._needs}, and the arrays are on cuda:{ordinal}, which is of another kind")
        if ordinal not in self._launchers:
            self._launchers[ordinal] = Launcher(self._module, ordinal)
        return self._launchers[ordinal]

    def _program(self, values: list[Any]) -> Program:
        """Working one out takes far longer than a launch does."""
        # A number's repr tells 0.0 from -0.0.
        key = tuple(tuple(value.shape) if _is_tensor(value) else repr(value) for value in values)
        if (program := self._programs.get(key)) is None:
            program = self._module.program(values)
            self._programs = dict([*self._programs.items(), (key, program)][-_PROGRAMS_KEPT:])
        return program


def _values(guard: Guard, given: Sequence[Any]) -> list[Any]:
    """TVM tensors, and numbers of their parameters' own kinds."""
    kinds = guard.number_types
    return [kinds[p](value) if p in kinds else as_argument(value) for p, value in enumerate(given)]


def _stopped(code: CudaCode, guard: Guard, error: Error) -> Exception:
    """A card prints which check has failed, and tells only that one has."""
    told = re.search(r"stops the kernel: (argument .*)", str(error))
    if told is None and not re.search(r"\b(__assertfail|__trap)\(", code.source):
        return error
    suspects = [p for p, param in enumerate(guard.params) if "int" in dtype_of(param)]
    return IndexError(
        told[1] if told else f"{listed(suspects)} gives an index that is out of bounds ({error})"
    )


def _is_tensor(value: Any) -> bool:
    return isinstance(value, tvm_ffi.Tensor)


def _on_host(value: Any) -> Any:
    """A tensor's own memory as an array. NumPy's DLPack would refuse bfloat16."""
    if not _is_tensor(value):
        return value
    dtype, shape = numpy_dtype(str(value.dtype)), tuple(value.shape)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(value.data_ptr())
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def _stream(device: Any, given: Sequence[Any]) -> int:
    """PyTorch's current stream for its tensors, and else TVM's: the default one, unless it was set."""
    torch = sys.modules.get("torch")
    if torch and any(isinstance(argument, torch.Tensor) for argument in given):
        return int(torch.cuda.current_stream(device.index).cuda_stream)
    return int(tvm_ffi.get_raw_stream(device) or 0)
