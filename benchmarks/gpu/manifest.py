"""What a bundle holds: for each workload, its checks and its contestants, compiled."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from benchmarks.gpu.calls import Verdict
from tunery_core.cuda.program import Binary, CudaModule, Program
from tunery_core.wire import Frozen, Json, Resources
from tunery_worker.verify.judge import Checklist

_MANIFEST = "manifest.json"
Side = Literal[
    "tunery", "no_swizzle", "no_async", "dlight", "eager", "compile", "triton", "flash", "cudnn", "copy"
]
ABLATIONS: tuple[Side, ...] = ("no_swizzle", "no_async")
# PyTorch's attention, held to one of its kernels.
ATTENTIONS: tuple[Side, ...] = ("flash", "cudnn")
PEERS: tuple[Side, ...] = ("dlight", "eager", "compile", "triton", *ATTENTIONS)


def signature(arguments: Sequence[Any]) -> str:
    """All that a call's launches depend on."""
    return json.dumps([getattr(argument, "shape", argument) for argument in arguments])


class Stored(Frozen):
    """A module in a folder. Working out a program takes TVM, so there is one for each call to be made."""

    digest: str
    resources: dict[str, Resources]
    programs: dict[str, Program]

    @classmethod
    def save(cls, folder: Path, module: CudaModule, calls: Sequence[Sequence[Any]]) -> "Stored":
        digest = hashlib.sha256(module.binary.cubin).hexdigest()[:20]
        programs = {signature(call): module.program(call) for call in calls}
        (folder / "kernels").mkdir(exist_ok=True)
        (folder / f"kernels/{digest}.cu").write_text(module.source)
        (folder / f"kernels/{digest}.cubin").write_bytes(module.binary.cubin)
        return cls(digest=digest, resources=module.binary.resources, programs=programs)

    def load(self, folder: Path) -> CudaModule:
        return CudaModule(
            (folder / f"kernels/{self.digest}.cu").read_text(),
            Binary((folder / f"kernels/{self.digest}.cubin").read_bytes(), self.resources),
            lambda arguments: self.programs[signature(arguments)],
        )


class Contestant(Frozen):
    """PyTorch, Triton and the copy have no module. Nor has one that got its verdict while packing."""

    side: Side
    hint: Json | None = None
    estimated_ms: float | None = None
    # Of an ablation: the position of the candidate that it was made from.
    control: int | None = None
    module: Stored | None = None
    verdict: Verdict | None = None


class Entry(Frozen):
    """A workload at one shape. Tunery's candidates come in the policy's order."""

    name: str
    shape: dict[str, int]
    pattern: str
    for_tensor_cores: bool
    flops: int
    bytes: int
    checklist: Checklist
    reference: Stored
    contestants: list[Contestant]


class Manifest(Frozen):
    planned_for: str
    arch: int
    versions: dict[str, str]
    flush: Stored
    entries: list[Entry]
    # By file name, why it has no entry.
    left_out: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return cls.model_validate_json((folder / _MANIFEST).read_bytes())

    def write(self, folder: Path) -> None:
        (folder / _MANIFEST).write_text(self.model_dump_json())
