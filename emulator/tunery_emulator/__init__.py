"""Runs generated CUDA source on the CPU.

The source is preprocessed against the emulator's own headers. Its arrays are moved into memory of known
bounds, and its inline PTX becomes calls. g++ compiles it with `-fsanitize=thread`, whose hooks lead to the
emulator's checks. Each CUDA thread is a fiber. Blocks run one after another, and so do the warps between two
barriers; a warp that waits at an mbarrier lets the others run.

A new PTX instruction is one function and one row in `instructions.py` or `hopper.py`.
"""

from tunery_emulator.emulation import emulate, prepare
from tunery_emulator.errors import CannotSample, KernelFault, OutOfMemory, Unsupported
from tunery_emulator.native import install_runtime
from tunery_emulator.report import Report, Traffic
from tunery_emulator.sampling import Sample, emulate_sample

__all__ = [
    "CannotSample",
    "KernelFault",
    "OutOfMemory",
    "Report",
    "Sample",
    "Traffic",
    "Unsupported",
    "emulate",
    "emulate_sample",
    "install_runtime",
    "prepare",
]
