"""Prints the emulator's own speed."""

import time

import tvm
from tvm.s_tir import dlight

from tests.emulator.matmuls import TARGET, by_dlights_wmma, by_mma, matmul, run
from tunery_core.cuda.lowering import lower
from tunery_emulator import native, prepare


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return f"{time.perf_counter() - start:.2f} s"


def by_dlights_tiles(func):
    with tvm.target.Target(TARGET):
        return lower(
            dlight.ApplyDefaultSchedule(dlight.gpu.Matmul())(tvm.IRModule({"main": func}))["main"], TARGET, {}
        )


if __name__ == "__main__":
    print("the runtime, built or found:", seconds(native.runtime))
    single, half = matmul(256, 256, 256, "float32"), matmul(256, 256, 256)
    for name, func, lowered in [
        ("float32 tiles", single, by_dlights_tiles(single)),
        ("WMMA", half, by_dlights_wmma(half)),
        ("mma.sync", half, by_mma(half, swizzle=True, stages=3)),
    ]:
        compiling, running = seconds(prepare, lowered.source), seconds(run, lowered, func)
        print(
            f"{name}: {len(lowered.source) // 1000} kB of source, compiles in {compiling}, runs in {running}"
        )
