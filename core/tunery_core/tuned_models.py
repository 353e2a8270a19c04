"""The record of one tuning of a model. Its client sends it as it goes, and the server adds the times."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tunery_core import limits
from tunery_core.wire import Frozen, Input, Key, Project, Size

FrontEnd = Literal["onnx", "pytorch", "relax"]
ModelStatus = Literal["running", "succeeded", "failed", "cancelled"]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_CHARACTERS, pattern=r"^[^\x00]*$")]
Note = Annotated[str, Field(max_length=limits.NOTE_CHARACTERS, pattern=r"^[^\x00]*$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class ModelCheck(Input):
    """The client's word on how the whole model was compared with its source."""

    peer: Name
    # The rewritten graph alone, without schedules; or also the tuned model.
    compared: Literal["graph", "tuned"]
    inputs: Literal["seeded", "given"]
    fault: Note | None = None


class KernelRequest(Input):
    """A kernel at one of the model's `shapes`, which `point` counts from 0."""

    name: Name
    output: Note = ""
    calls: Count
    point: Count = 0
    job: Key | None = None
    result: Key | None = None
    # Why it has no result.
    problem: Note | None = None
    trials: Count = 0


class LeftOperator(Input):
    """One that stays in the model's own framework."""

    name: Name
    why: Note


class ModelDescription(Input):
    name: Name
    front_end: FrontEnd
    # Any digest that is the same wherever the same kernels are tuned at the same shapes.
    graph: Key
    device: Name
    inputs: list[Note] = Field(default_factory=list, max_length=limits.PAGE_SIZE)
    shapes: list[dict[Name, Size]] = Field(default=[{}], min_length=1, max_length=limits.SHAPES)
    status: ModelStatus = "running"
    error: Note | None = None
    check: ModelCheck | None = None
    trials: Count = 0
    left: list[LeftOperator] = Field(default_factory=list, max_length=limits.MODEL_KERNELS)

    def check_points(self, kernels: Sequence[KernelRequest]) -> None:
        if any(kernel.point >= len(self.shapes) for kernel in kernels):
            raise ValueError("a kernel's point is the position of one of the shapes")


class ModelRequest(ModelDescription):
    project: Project | None = None
    kernels: list[KernelRequest] = Field(max_length=limits.MODEL_KERNELS)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.check_points(self.kernels)
        return self


class StoredKernel(KernelRequest):
    """With what its result, or else its job, was at the time."""

    workload: Key | None = None
    sizes: list[Size] = Field(default_factory=list)
    pack: bool = False
    tvm_version: Name | None = None
    rule: Note | None = None
    latency_ms: Annotated[float, Field(ge=0)] | None = None
    estimated_ms: Annotated[float, Field(ge=0)] | None = None
    verified_on: Literal["device", "emulator"] | None = None
    coverage: Annotated[float, Field(gt=0, le=1)] | None = None
    contended: bool = False

    @property
    def ms(self) -> float:
        """One call's latency or, for an emulated device, its estimate."""
        return self.latency_ms or self.estimated_ms or 0


class ModelKernel(StoredKernel):
    # Of the time that the kernels with a result take at its shape.
    share: float | None = None


class ListedModel(Frozen):
    """The counts and `total_ms` are at its first shape. That sums the kernels' calls, and is no whole run."""

    id: str
    project: str
    name: str
    front_end: FrontEnd
    graph: str
    device: str
    shapes: list[dict[str, int]]
    status: ModelStatus
    error: str | None
    check: ModelCheck | None
    sender: str
    trials: int
    kernel_count: int
    tuned_count: int
    # Null unless its kernels were timed.
    total_ms: float | None
    # No later tuning has its project, name, graph and device.
    latest: bool
    created_at: datetime
    updated_at: datetime


class Model(ListedModel):
    inputs: list[str]
    # By shape, and then the largest share first.
    kernels: list[ModelKernel]
    left: list[LeftOperator]


def shares(kernels: Sequence[StoredKernel], times: Sequence[float]) -> list[float | None]:
    """From each one's time for a call, or 0."""
    totals: dict[int, float] = {}
    for kernel, ms in zip(kernels, times, strict=True):
        totals[kernel.point] = totals.get(kernel.point, 0) + kernel.calls * ms
    return [
        kernel.calls * ms / totals[kernel.point] if kernel.calls * ms else None
        for kernel, ms in zip(kernels, times, strict=True)
    ]
