"""Confines this process for good, as far as the kernel can. See `docs/explanation/security.md`."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from tunery_core.errors import Error
from tunery_core.sandbox import kernel, landlock, seccomp
from tunery_core.sandbox.grants import gpu_grants, grants
from tunery_core.sandbox.refusals import refusals

PROTECTIONS = ("files", "network", "processes")


def confine(module: str, scratch: Path) -> tuple[str, ...]:
    """Returns the protections that hold. Call it before any thread starts: it binds only later ones."""
    gpu = bool(os.getenv("CUDA_VISIBLE_DEVICES"))
    if gpu:
        _load_driver()
    _succeeds(kernel.forgo_new_privileges)
    powerless = _succeeds(kernel.drop_capabilities)
    fenced = _succeeds(lambda: landlock.restrict(grants(module, scratch) + (gpu_grants() if gpu else [])))
    filtered = _succeeds(lambda: seccomp.restrict(refusals()))
    # Landlock alone leaves sockets, signals and a file's mode open.
    if not filtered or not _succeeds(_require_one_thread):
        return ()
    return PROTECTIONS if fenced and powerless else ("network",)


def what_is_missing(held: tuple[str, ...]) -> str:
    missing = ", ".join(word for word in PROTECTIONS if word not in held)
    lack = "Landlock, of Linux 5.19 or later" if held else "seccomp and Landlock, on x86-64 or AArch64"
    return (
        f"submitted code is not kept from: {missing}; that needs {lack}, which a container must let through"
    )


def _load_driver() -> None:
    """While the loader may still look anywhere. Asking for its version starts neither it nor a thread."""
    from tunery_core.cuda.cards import driver_version

    # The worker's first kernel meets the same error, and reports it.
    with contextlib.suppress(ImportError, RuntimeError, Error):
        driver_version()


def _require_one_thread() -> None:
    if len(os.listdir("/proc/self/task")) > 1:
        raise OSError("a thread has started already")


def _succeeds(step: Callable[[], None]) -> bool:
    try:
        step()
    except OSError:
        return False
    return True
