"""CUDA source to machine code. It needs the `cuda` extra, and no GPU."""

import functools
import importlib.metadata
import re
from collections.abc import Iterable
from typing import Any

from tunery_core.cuda.program import TENSOR_MAP_BYTES, Binary
from tunery_core.errors import Error
from tunery_core.wire import Resources

INSTALL = "install Tunery with its cuda extra: pip install 'tunery[cuda]'"
OLDEST_ARCH = 75
_PACKAGES = ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cuda-cccl")
_SLOWDOWN = re.compile(r"\(C75\d\d\) (.*)")
_TYPE_TRAITS = re.compile(r"#include <cuda/std/type_traits>\s*namespace std \{[^{}]*\}")
# TVM names the type, which is in the driver's header. NVRTC can't read that one.
TENSOR_MAP = b"struct alignas(%d) CUtensorMap { unsigned long long opaque[16]; };" % TENSOR_MAP_BYTES
TENSOR_MAP_FILE = "map.h"


class CompileError(Error):
    """NVRTC refused the source."""


@functools.cache
def nvrtc_version() -> str | None:
    """None without the `cuda` extra."""
    try:
        return [importlib.metadata.version(package) for package in _PACKAGES][1]
    except importlib.metadata.PackageNotFoundError:
        return None


def header_folders() -> dict[str, str]:
    if nvrtc_version() is None:
        raise Error(f"compiling for a GPU needs NVRTC; {INSTALL}")
    from cuda.pathfinder import find_nvidia_header_directory

    return {library: find_nvidia_header_directory(library) for library in ("cudart", "cccl")}


def options_for(arch: str, folders: Iterable[str]) -> list[str]:
    """As written: no fast math, and no multiply is fused with an add."""
    options = [f"--gpu-architecture={arch}", "--std=c++17", "--ptxas-options=--verbose", "--no-cache"]
    options += ["--fmad=false", f"--pre-include={TENSOR_MAP_FILE}"]
    return options + [f"--include-path={folder}" for folder in folders]


@functools.lru_cache(128)
def compile_source(source: str, arch: str) -> Binary:
    """Threads may call it at once."""
    options = options_for(arch, header_folders().values())
    from cuda.bindings import nvrtc

    program = _checked(
        nvrtc.nvrtcCreateProgram(
            lean(source).encode(), b"kernel.cu", 1, [TENSOR_MAP], [TENSOR_MAP_FILE.encode()]
        )
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).decode(errors="replace")
        if status:
            errors = [line.strip() for line in log.splitlines() if "error" in line or "fatal" in line]
            raise CompileError(f"NVRTC: {'; '.join(errors[:3]) or status.name}")
        cubin = _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
        return Binary(cubin, _resources(log), tuple(_SLOWDOWN.findall(log)))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def lean(source: str) -> str:
    """TVM always includes the type traits and seldom uses them. They are nine tenths of a compile."""
    found = _TYPE_TRAITS.search(source)
    if found is None or "std::" in source[found.end() :]:
        return source
    # NVRTC's messages keep their line numbers.
    return source.replace(found[0], "\n" * found[0].count("\n"))


def _checked(reply: tuple[Any, Any]) -> Any:
    status, value = reply
    if status:
        raise CompileError(f"NVRTC: {status.name}")
    return value


def _fetch(size: Any, content: Any, program: Any) -> bytes:
    data = bytes(_checked(size(program)))
    content(program, data)
    return data


def _resources(log: str) -> dict[str, Resources]:
    """From what the assembler says of each kernel."""

    def number(pattern: str, report: str) -> int:
        return max(map(int, re.findall(pattern, report)), default=0)

    return {
        report.partition("'")[0]: Resources(
            registers=number(r"Used (\d+) registers", report),
            spill_bytes=number(r"(\d+) bytes spill stores", report),
            local_bytes=number(r"(\d+) bytes stack frame", report),
            shared_bytes=number(r"(\d+) bytes smem", report),
        )
        for report in log.split("Compiling entry function '")[1:]
    }
