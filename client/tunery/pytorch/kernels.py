"""Gets a graph's kernels from the team's server or from this machine, and loads them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tunery.backend import Backend, default_backend
from tunery.models.record import Record
from tunery.models.report import ModelReport
from tunery.models.search import look_up, search
from tunery.models.tally import Tally
from tunery.pins.pinned import Pinned
from tunery.pytorch.libraries import Loaded, load
from tunery.pytorch.options import Request
from tunery_backends.targets import local_devices
from tunery_core.devices import Device, physical_cores, runs_here
from tunery_core.errors import BadInput, Error, NotFound
from tunery_core.wire import JobRequest, Question
from tunery_models.kernels import Kernel
from tunery_models.pytorch.program import Program
from tunery_models.pytorch.workloads import points_of


@dataclass(frozen=True)
class Found:
    report: ModelReport
    # By script: what is ready to run, and why any other is not.
    loaded: dict[str, Loaded]
    problems: dict[str, str]


def backend_for_pytorch() -> Backend:
    return default_backend(_threads())


def _threads() -> int:
    """A CPU's kernels are for as many as PyTorch has."""
    return min(torch.get_num_threads(), physical_cores())


def find(
    kernels: Sequence[Kernel], programs: Sequence[Program], request: Request, device: Any, record: Record
) -> Found:
    """The kernels are those of `programs`. Nothing is loaded for an emulated GPU."""
    options, backend, tally = request.options, request.pinned or backend_for_pytorch(), Tally(kernels)
    start = time.monotonic()
    if kernels:
        question = Question(target=options.target or _target(backend, device), emulate=options.emulate)
        if options.tune and not isinstance(backend, Pinned):
            limits = {"trials": options.trials, "seconds": request.seconds_left, "project": options.project}
            asked = JobRequest(
                script="", **question.question(), **limits, retune=options.retune, priority=options.priority
            )
            shapes = [{str(symbol): size for symbol, size in point.items()} for point in points_of(programs)]
            record.follow(backend, tally, shapes, options.project)
            search(backend, tally, asked, rivals=False, tick=record.tick)
        else:
            look_up(backend, tally, question)
    request.spent += time.monotonic() - start
    results: dict[str, list[Any]] = {}
    for kernel, result in tally.results.items():
        results.setdefault(kernel.script, []).append(result)
    problems = {k.script: why for k, why in tally.problems.items() if k.script not in results}
    if options.emulate:
        return Found(tally.report(), {}, problems)
    for result in tally.results.values():
        if not _runs_on(result.target, device):
            raise Error(
                f"its kernels are for {result.device}, and its tensors are on this machine's {device}"
            )
    return Found(tally.report(), {script: load(own) for script, own in results.items()}, problems)


def _target(backend: Backend | Pinned, device: Any) -> str:
    """This very device, if the server or the lock knows it. Otherwise any that is like it."""
    own = _own(local_devices(device.type, _threads(), lambda target: None), device)
    try:
        return backend.lookup_device(Question(target=own.name)).name
    except (BadInput, NotFound):
        return (own.gpu and own.gpu.family) or str(device.type)


def _own(devices: Sequence[Device], device: Any) -> Device:
    if device.type == "cpu":
        return devices[0]
    return next((own for own in devices if _has_architecture(device, own.isa)), devices[0])


def _runs_on(target: Any, device: Any) -> bool:
    return runs_here(target) if device.type == "cpu" else _has_architecture(device, str(target.get("arch")))


def _has_architecture(gpu: Any, name: str) -> bool:
    return name.removeprefix("sm_").rstrip("a") == "".join(map(str, torch.cuda.get_device_capability(gpu)))
