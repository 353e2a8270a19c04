"""A CPU's function as a library."""

import ctypes
import functools
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tvm.runtime import load_module
from tvm.support import cc
from tvm_ffi import libinfo

from tunery_backends.cpu.compiler import library_of, source_of
from tunery_backends.guard.entry import UNCHECKED, Guard
from tunery_backends.interface import LINK_OPTIONS
from tunery_core.devices import requirements_of
from tunery_core.nodes import PrimFunc
from tunery_core.wire import Json, Result

# The pointer through which a library starts a parallel loop.
_LAUNCH = "__TVMBackendParallelLaunch"
_OPENMP, _RAISE = (
    ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"),
    "TVMFFIErrorSetRaisedFromCStr",
)
# An instruction that the CPU lacks would end the process.
_CHECK = """
from tvm.runtime import load_module

flags = {flags!r}
if set(flags.split()) - set(Path("/proc/cpuinfo").read_text().split()):
    raise ImportError({refusal!r})
"""


def write_library(result: Result, func: PrimFunc, guard: Guard, path: Path) -> str:
    kernel = library_of(func, result.target, result.pass_config, UNCHECKED)
    library = guard.for_library("cpu", result.target)
    library.import_module(kernel)
    library.export_library(str(path), options=LINK_OPTIONS)
    return source_of(kernel)


def load_library(path: Path, openmp: Any) -> Any:
    """A second pool would spin on the cores that the first one needs, and TVM's would pin the caller."""
    module, library = load_module(str(path)), ctypes.CDLL(str(path))
    if hasattr(library, _LAUNCH) and hasattr(openmp, _OPENMP[0]):
        _point(library, _LAUNCH, _launcher(openmp).tunery_launch)
    return module


@functools.cache
def _launcher(openmp: Any) -> Any:
    with TemporaryDirectory() as folder:
        cc.create_shared(f"{folder}/launch.so", [str(Path(__file__).with_name("openmp.c"))], ["-O2"])
        launcher = ctypes.CDLL(f"{folder}/launch.so")
    for name in _OPENMP:
        _point(launcher, f"tunery_{name}", getattr(openmp, name))
    _point(launcher, f"tunery_{_RAISE}", getattr(ctypes.CDLL(libinfo.find_libtvm_ffi()), _RAISE))
    return launcher


def _point(library: Any, pointer: str, function: Any) -> None:
    ctypes.c_void_p.in_dll(library, pointer).value = ctypes.cast(function, ctypes.c_void_p).value


def machine_check(target: Json, refusal: str) -> str:
    needed = requirements_of(target)
    assert needed is not None
    name, flags = needed
    return _CHECK.format(flags=" ".join(sorted(flags)), refusal=f"{refusal} a CPU with {name}")
