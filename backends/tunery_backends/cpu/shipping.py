"""A CPU's function as a library."""

from pathlib import Path

from tunery_backends.cpu.compiler import library_of, source_of
from tunery_backends.guard.entry import UNCHECKED
from tunery_backends.interface import LINK_OPTIONS
from tunery_backends.verified import Verified
from tunery_core.devices import requirements_of
from tunery_core.wire import Json, Result

# An instruction that the CPU lacks would end the process.
_CHECK = """
from tvm.runtime import load_module

flags = {flags!r}
if set(flags.split()) - set(Path("/proc/cpuinfo").read_text().split()):
    raise ImportError({refusal!r})
"""


def write_library(result: Result, verified: Verified, path: Path) -> str:
    kernel = library_of(verified.scheduled, result.target, result.pass_config, UNCHECKED)
    library = verified.guard.for_library("cpu", result.target)
    library.import_module(kernel)
    library.export_library(str(path), options=LINK_OPTIONS)
    return source_of(kernel)


def machine_check(target: Json, refusal: str) -> str:
    needed = requirements_of(target)
    assert needed is not None
    name, flags = needed
    return _CHECK.format(flags=" ".join(sorted(flags)), refusal=f"{refusal} a CPU with {name}")
