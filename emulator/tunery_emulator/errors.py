"""The ways in which an emulation ends without a result."""

from typing import Literal

from tunery_core.errors import Error

FaultKind = Literal[
    "out_of_bounds",
    "misaligned",
    "race",
    "uninitialised",
    "divergent_barrier",
    "deadlock",
    "bad_launch",
    "assertion",
]


class KernelFault(Error):
    """The kernel does something that is wrong on a GPU, even if its output might look right."""

    def __init__(self, kind: FaultKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ')}: {self.message}"


class Unsupported(Error):
    """The source has a construct that the emulator doesn't know. That says nothing about the kernel."""


class CannotSample(Error):
    """No sample of the grid can be run within the limits. That says nothing about the kernel."""


class OutOfSteps(CannotSample):
    def __init__(self) -> None:
        super().__init__("it takes too many steps")


class OutOfMemory(CannotSample):
    def __init__(self) -> None:
        super().__init__("there is not enough memory to emulate this call")
