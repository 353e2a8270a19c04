"""GPUs as devices: those of the catalogue, and any that a driver describes."""

import functools
import importlib.resources
import itertools
import re
import tomllib

from tunery_core.devices import EMULATED, Device, Gpu
from tunery_core.wire import Json

HOPPER = 90
# From here on tensor cores multiply 8-bit floats. They sum those in about 14 bits, so a kernel must add its
# partial sums into float32 after this many terms at most.
FLOAT8_ARCH, PROMOTION_INTERVAL = 89, 128


@functools.cache
def catalogue() -> dict[str, Gpu]:
    rows = tomllib.loads(importlib.resources.files("tunery_core").joinpath("catalogue.toml").read_text())
    return {name: Gpu.model_validate({"family": name, **row}) for name, row in rows.items()}


def catalogue_device(name: str, emulated: bool = False) -> Device:
    """A listed GPU to plan for. Only a real card's own description is a device that timings belong to."""
    return _device(name, catalogue()[name], emulated)


def card_device(card: Gpu) -> Device:
    """A real card. The name tells apart models, memory sizes and MIG slices."""
    words = re.findall(r"[a-z0-9.]+", card.model.lower().removeprefix("nvidia "))
    if not any(word.endswith("gb") for word in words):
        words.append(f"{card.memory_gb}gb")
    known: dict[str, object] = {"family": family_of(words)}
    for listed in catalogue().values():
        if card.model in listed.reports_as and card.multiprocessors == listed.multiprocessors:
            rates = ("bandwidth_gbs", "fp32_tflops", "tensor_tflops", "int8_tops")
            known |= {rate: getattr(listed, rate) for rate in rates}
    return _device("-".join(words), card.model_copy(update=known), emulated=False)


def family_of(words: list[str]) -> str | None:
    """Of a card's name: A100 80GB PCIe is an a100 to a target, though not the catalogue's very model."""
    spellings = {*words, *(first + second for first, second in itertools.pairwise(words))}
    return next((name for name in catalogue() if name in spellings), None)


def emulated_device(device: Device) -> Device:
    assert device.gpu is not None
    return device if device.emulated else _device(device.name, device.gpu, emulated=True)


def arch_of(target: Json) -> int:
    """90 for sm_90 and for sm_90a."""
    return int(str(target["arch"]).removeprefix("sm_").rstrip("af"))


def _device(name: str, gpu: Gpu, emulated: bool) -> Device:
    return Device(
        name=name + EMULATED * emulated,
        kind="cuda",
        model=gpu.model,
        isa=f"sm_{gpu.arch}",
        threads=gpu.multiprocessors * gpu.threads_per_multiprocessor,
        target={
            "kind": "cuda",
            # Hopper has wgmma only under its own name, whose code runs on no later card.
            "arch": f"sm_{gpu.arch}" + "a" * (gpu.arch == HOPPER),
            "max_threads_per_block": 1024,
            "max_shared_memory_per_block": gpu.shared_bytes_per_block,
        },
        vector_bytes=16,
        vector_registers=255,
        l1_bytes=gpu.shared_bytes_per_multiprocessor,
        l2_bytes=gpu.l2_bytes,
        max_threads_per_block=1024,
        shared_bytes_per_block=gpu.shared_bytes_per_block,
        gpu=gpu,
    )
