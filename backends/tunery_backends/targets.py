"""From what a user calls a target to one device."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NoReturn

from tunery_backends.registry import BACKENDS
from tunery_core.devices import EMULATED, Device, Roster, local_cpu
from tunery_core.errors import BadInput
from tunery_core.gpus import card_device, catalogue, catalogue_device, emulated_device
from tunery_core.wire import Frozen, Target

_GPUS = BACKENDS["cuda"]


class NoGpu(BadInput):
    """A target asks for a GPU, and none fits."""

    def __init__(self, why: str) -> None:
        super().__init__(
            f"{why}. Use a server that has a worker with such a GPU (TUNERY_SERVER); or add --emulate, to "
            f"check kernels for one of {', '.join(catalogue())} without timing them; or use the target cpu"
        )


class UnusableGpu(BadInput):
    """`auto` would mean a GPU, if only it worked."""

    def __init__(self, why: str) -> None:
        super().__init__(
            f"the target auto means this machine's GPU, which can't be used: {why}. "
            "Mend that, or pass the target cpu"
        )


class Wanted(Frozen):
    """What a target asks of a device. None is anything."""

    kind: Literal["cpu", "cuda"] | None = None
    isa: str | None = None
    threads: int | None = None
    family: str | None = None

    def fits(self, device: Device) -> bool:
        # A card may have been described before the catalogue listed its family.
        gpu = device.gpu if device.gpu is None or device.gpu.family else card_device(device.gpu).gpu
        has = {**dict(device), "family": gpu and gpu.family}
        return not device.emulated and all(has[field] == value for field, value in self if value is not None)


# Only TVM can read its tags and target dicts, so that is asked of a child process.
AskTvm = Callable[[Target], Wanted | None]


def choose_device(target: Target, roster: Roster, ask: AskTvm, unusable: str | None = None) -> Device:
    """The one real device that `target` means among a server's: a default, or else one with a live worker.

    `unusable` says why the server's own GPU has no worker.
    """
    known = [device for device in roster.known if not device.emulated]
    for device in known:
        if device.name == target:
            return device
    known = [device for device in known if device.name not in roster.retired]
    wanted = wanted_by(target, ask) or _refuse(target, known)
    fitting = [d for d in known if wanted.fits(d)]
    fitting = [d for d in fitting if d.name in roster.live or d.name in roster.defaults] or fitting
    if wanted.kind is None:
        gpus = [d for d in fitting if d.kind == "cuda"]
        if unusable and not gpus:
            raise UnusableGpu(unusable)
        fitting = gpus or fitting
    fitting = [d for d in fitting if d.name in roster.defaults] or fitting
    if len(fitting) > 1:
        raise BadInput(
            f"several devices fit the target {_shown(target)}; name one of {_names(fitting)}. "
            "An admin can choose one for good: tunery device default NAME"
        )
    if not fitting:
        choices = f"its devices are {_names(known)}" if known else "start one with `tunery worker`"
        cause = f"no worker of this server fits the target {_shown(target)}; {choices}"
        raise NoGpu(cause) if wanted.kind == "cuda" else BadInput(cause)
    return fitting[0]


def local_devices(target: Target, threads: int | None, ask: AskTvm) -> list[Device]:
    """What `target` may mean on this machine: its CPU, or one or more of its GPUs."""
    cpu = local_cpu(threads)
    if target == cpu.name:
        return [cpu]
    wanted = wanted_by(target, ask)
    # Before any look for a GPU, which starts its driver in this process.
    if wanted and wanted.kind == "cpu":
        return [local_cpu(wanted.threads or threads, wanted.isa)]
    gpus = list(_GPUS.cards().values())
    if wanted is None:
        return [gpu for gpu in gpus if gpu.name == target] or _refuse(target, [cpu, *gpus])
    fitting = [gpu for gpu in gpus if wanted.fits(gpu)]
    if not fitting and wanted.kind == "cuda":
        why = f"this machine has only {_names(gpus)}" if gpus else _GPUS.why_no_card()
        raise NoGpu(f"no GPU fits the target {_shown(target)}: {why}")
    if not fitting and (unusable := _GPUS.why_cards_are_unusable()):
        raise UnusableGpu(unusable)
    return fitting or [cpu]


def why_auto_is_unusable() -> str | None:
    return _GPUS.why_cards_are_unusable()


def listed_device(target: Target, ask: AskTvm) -> Device | None:
    """The catalogue's GPU of that name or, for a TVM target, its first of that architecture."""
    wanted = wanted_by(target, ask)
    if wanted is None or wanted.kind != "cuda" or not (wanted.family or wanted.isa):
        return None
    return next(filter(wanted.fits, map(catalogue_device, catalogue())), None)


def device_to_emulate(target: Target, real: Callable[[Target], Device], ask: AskTvm) -> Device:
    """A GPU of the catalogue, or else the one that `real` finds."""
    if isinstance(target, str):
        target = target.removesuffix(EMULATED)
    try:
        device = listed_device(target, ask) or real(target)
    except (NoGpu, UnusableGpu):
        device = None
    if device is None or device.gpu is None:
        raise BadInput(
            f"emulate needs a GPU to plan for, and the target {_shown(target)} names none; "
            f"use one of {', '.join(catalogue())}"
        )
    return emulated_device(device)


def wanted_by(target: Target, ask: AskTvm) -> Wanted | None:
    if isinstance(target, str) and target.lstrip().startswith("{"):
        try:
            target = json.loads(target)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"the target is not valid JSON: {error}") from None
    word = target.strip().lower() if isinstance(target, str) else ""
    if word == "auto":
        return Wanted()
    if word in ("cpu", "llvm"):
        return Wanted(kind="cpu")
    if word == "cuda" or word in catalogue():
        return Wanted(kind="cuda", family=word if word in catalogue() else None)
    if word.endswith(EMULATED):
        raise BadInput(f"the target {_shown(target)} is not a real device; add --emulate")
    return ask(target)


def _refuse(target: Target, known: Sequence[Device]) -> NoReturn:
    choices = ", ".join(filter(None, ["auto, cpu, cuda", *catalogue(), _names(known)]))
    example = json.dumps({"kind": "llvm", "mcpu": "haswell"})
    raise BadInput(f"unknown target {_shown(target)}; use {choices}, or a TVM tag or dict, like {example}")


def _shown(target: Target) -> str:
    return json.dumps(target)[:200]


def _names(devices: Iterable[Device]) -> str:
    return ", ".join(sorted({device.name for device in devices}))
