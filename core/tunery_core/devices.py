"""What a device is, and which one this machine has.

VNNI and `sdot` are no part of a name, so stored results keep their device, and a float kernel runs on any CPU
of its level.
"""

import os
import platform
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from tunery_core.errors import BadInput
from tunery_core.wire import Frozen, Json


@dataclass(frozen=True)
class DotProduct:
    """It sums four products of bytes into each 32-bit lane. Only some CPUs of a level have it."""

    name: str
    # As Linux names it, as a target's `mattr` does, and as a script calls it.
    flag: str
    mattr: str
    intrinsic: str


@dataclass(frozen=True)
class InstructionSet:
    machine: str
    mcpu: str
    vector_bytes: int
    vector_registers: int
    # As Linux names them in /proc/cpuinfo, and as LLVM names the one that tells this set apart.
    flags: frozenset[str]
    llvm_feature: str
    mattr: tuple[str, ...] = ()
    dot: DotProduct | None = None


_SSE4 = frozenset({"sse4_2", "popcnt"})
_AVX2 = _SSE4 | {"avx2", "fma", "f16c", "bmi2", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_VNNI_512 = DotProduct("AVX-512 VNNI", "avx512_vnni", "+avx512vnni", "llvm.x86.avx512.vpdpbusd.512")
_VNNI_256 = DotProduct("AVX-VNNI", "avx_vnni", "+avxvnni", "llvm.x86.avx512.vpdpbusd.256")
_SDOT = DotProduct("sdot", "asimddp", "+dotprod", "llvm.aarch64.neon.sdot")

# Best first. Kernels are compiled for a level and not for a model, so that they use nothing that a
# virtual machine has masked, and run on any CPU of that level.
INSTRUCTION_SETS = {
    "avx512": InstructionSet(
        "x86_64", "x86-64-v4", 64, 32, _AVX512, "avx512bw", ("-prefer-256-bit",), _VNNI_512
    ),
    "avx2": InstructionSet("x86_64", "x86-64-v3", 32, 16, _AVX2, "avx2", dot=_VNNI_256),
    "sse4": InstructionSet("x86_64", "x86-64-v2", 16, 16, _SSE4, "sse4.2"),
    "neon": InstructionSet("aarch64", "generic", 16, 32, frozenset({"asimd"}), "neon", dot=_SDOT),
}


# Ends the name of a GPU that is only emulated, so that its results never mix with a real card's.
EMULATED = "-emulated"


class Gpu(Frozen):
    """A GPU's limits and peak rates. `family` is the catalogue name that it answers to, if any."""

    model: str
    family: str | None = None
    reports_as: tuple[str, ...] = ()
    # The compute capability: 90 for 9.0.
    arch: int
    multiprocessors: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    registers_per_multiprocessor: int = 65536
    shared_bytes_per_multiprocessor: int
    shared_bytes_per_block: int
    l2_bytes: int
    memory_gb: int
    bandwidth_gbs: float
    fp32_tflops: float
    # As published. `tunery_core.rates` has them for any card.
    tensor_tflops: float | None = None
    int8_tops: float | None = None
    source: str


class Device(Frozen):
    """Hardware whose timings can be compared. `name` is its identity."""

    name: str
    kind: Literal["cpu", "cuda"]
    model: str
    isa: str
    threads: int
    target: Json
    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    # Does it have its level's `DotProduct`? Only the targets of the kernels that use it ask for it.
    dot_product: bool = False
    max_threads_per_block: int | None = None
    shared_bytes_per_block: int | None = None
    gpu: Gpu | None = None
    # Constants of its cost model that were fitted to its timings.
    costs: dict[str, Annotated[float, Field(gt=1e-15, lt=1e15)]] | None = None

    @property
    def emulated(self) -> bool:
        return self.name.endswith(EMULATED)

    @property
    def card(self) -> Gpu:
        """For code that only a GPU reaches."""
        assert self.gpu is not None
        return self.gpu


class Roster(NamedTuple):
    """A server's devices; and by name those with a live worker, each kind's default, and the retired."""

    known: Sequence[Device]
    live: Collection[str] = ()
    defaults: Collection[str] = ()
    retired: Collection[str] = ()


def cpu_device(
    model: str,
    isa: str,
    threads: int,
    l1_bytes: int = 32 << 10,
    l2_bytes: int = 1 << 20,
    *,
    dot_product: bool = False,
) -> Device:
    level = INSTRUCTION_SETS[isa]
    slug = "-".join(re.findall(r"[a-z0-9.]+", re.sub(r"\((r|tm)\)|@.*|\bcpu\b|processor", "", model.lower())))
    return Device(
        name=f"{slug}-{isa}-{threads}t",
        kind="cpu",
        model=model,
        isa=isa,
        threads=threads,
        target={
            "kind": "llvm",
            "mtriple": f"{level.machine}-linux-gnu",
            "mcpu": level.mcpu,
            "mattr": list(level.mattr),
        },
        vector_bytes=level.vector_bytes,
        vector_registers=level.vector_registers,
        l1_bytes=l1_bytes,
        l2_bytes=l2_bytes,
        dot_product=dot_product,
    )


def target_for(script: str, target: Json) -> Json:
    """With the instructions that a scheduled script calls beyond its level."""
    called = [
        dot.mattr for level in INSTRUCTION_SETS.values() if (dot := level.dot) and dot.intrinsic in script
    ]
    return target | {"mattr": list(dict.fromkeys([*target.get("mattr", []), *called]))} if called else target


def requirements_of(target: Json) -> tuple[str, frozenset[str]] | None:
    """What a CPU needs to run code for one of Tunery's targets: in words, and as Linux's flags."""
    for name, level in INSTRUCTION_SETS.items():
        if level.mcpu == target.get("mcpu"):
            if level.dot and level.dot.mattr in target.get("mattr", ()):
                return f"{name} and {level.dot.name}", level.flags | {level.dot.flag}
            return name, level.flags
    return None


def runs_here(target: Json) -> bool:
    return (needed := requirements_of(target)) is not None and needed[1] <= _local_flags()


def local_instruction_sets() -> list[str]:
    """The levels that this machine can run, best first."""
    flags = _local_flags()
    return [
        name
        for name, level in INSTRUCTION_SETS.items()
        if level.machine == platform.machine() and level.flags <= flags
    ]


def local_cpu(threads: int | None = None, isa: str | None = None) -> Device:
    """This machine's CPU; by default with its best instructions and a thread per physical core."""
    supported = local_instruction_sets()
    if not supported or (isa and isa not in supported):
        raise BadInput(f"this machine's CPU lacks {isa or 'each of ' + ', '.join(INSTRUCTION_SETS)}")
    info = _cpuinfo()
    # Clouds give several generations one name, such as "AMD EPYC".
    numbers = [
        info[field] for field in ("cpu family", "model", "CPU implementer", "CPU part") if field in info
    ]
    model = f"{info.get('model name', platform.machine()).split('@')[0].strip()} {'.'.join(numbers)}"
    isa = isa or supported[0]
    has_dot = (dot := INSTRUCTION_SETS[isa].dot) is not None and dot.flag in _local_flags()
    return cpu_device(model, isa, threads or physical_cores(), **_cache_sizes(), dot_product=has_dot)


def physical_cores() -> int:
    folders = {core: _SYSFS / f"cpu{core}/topology/thread_siblings_list" for core in os.sched_getaffinity(0)}
    return len({path.read_text() if path.exists() else core for core, path in folders.items()})


_SYSFS = Path("/sys/devices/system/cpu")


def _cpuinfo() -> dict[str, str]:
    if platform.system() != "Linux":
        raise BadInput("Tunery tunes and runs kernels on Linux only; elsewhere, set TUNERY_SERVER")
    first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    return dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))


def _local_flags() -> set[str]:
    info = _cpuinfo()
    return set((info.get("flags") or info.get("Features", "")).split())


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for size in _SYSFS.glob("cpu0/cache/index*/size"):
        level, kind = (size.with_name(name).read_text().strip() for name in ("level", "type"))
        if level in ("1", "2") and kind != "Instruction":
            sizes[f"l{level}_bytes"] = int(size.read_text().strip().removesuffix("K")) << 10
    return sizes
