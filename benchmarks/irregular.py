"""Tunes scatters, segment sums and the other irregular workloads, then times each in turns with its peer.

make bench-irregular
.venv/bin/python -m benchmarks.irregular index_add --threads 2 --trials 8
.venv/bin/python -m benchmarks.irregular --gpu a100      the first pick's launches and coalescing, emulated
"""

import argparse
import math
import os
import re
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tunery
from benchmarks import cpu, tuner
from benchmarks.irregular_rows import ROWS, Row
from tunery_core.cuda.lowering import lower
from tunery_core.gpus import catalogue_device
from tunery_core.script.parse import parse, scheduled_script
from tunery_core.script.read import read
from tunery_core.script.source import prepare
from tunery_core.tensors import Array
from tunery_emulator import emulate
from tunery_rules import planning
from tunery_rules.analysis.function import analyze

WORKLOADS = Path(__file__).parent / "workloads/irregular"


def script_of(workload: str, row: Row) -> str:
    script = (WORKLOADS / f"{workload}.py").read_text()
    for name, value in row.constants.items():
        script, count = re.subn(rf"^{name} = .*$", f"{name} = {value}", script, flags=re.MULTILINE)
        assert count == 1, f"{workload} has no line `{name} = ...`"
    return script


def arguments_of(row: Row) -> list[Array]:
    row.prepare(*(arrays := tuner.random_arguments(script_of(row.workload, row))))
    return arrays


def tuned(script: str, arrays: list[Array], trials: int | None) -> tuple[str, Callable[[], object]]:
    """The indices are the benchmark's own, since they decide the time."""
    inputs = [array if array.dtype.kind == "i" else None for array in arrays[:-1]]
    given = [*inputs, None] if any(array is not None for array in inputs) else None
    result = tunery.tune(script, "cpu", trials=trials, inputs=given)
    kernel = result.build()

    def call() -> None:
        kernel(*arrays)

    return result.hint["rule"], call


def race(contenders: list[Callable[[], Any]], arrays: list[Array], threads: int) -> list[float]:
    """Each one's median. They start from the same arguments, and must give the same results."""
    cores, before, outputs = os.sched_getaffinity(0), [array.copy() for array in arrays], []
    for contender in contenders:
        for array, old in zip(arrays, before, strict=True):
            np.copyto(array, old)
        returned = contender()
        last = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
        outputs.append([np.array(np.asarray(x)) for x in (*arrays[: len(arrays) - len(last)], *last)])
    for ours, theirs in zip(*outputs, strict=True):
        scale = 1e-4 * np.abs(theirs).max() * (theirs.dtype.kind == "f")
        np.testing.assert_allclose(ours, theirs, rtol=1e-3 * (theirs.dtype.kind == "f"), atol=scale)
    pause = cpu.PAUSE_SECONDS * (threads > 1)
    with cpu.freed_memory_kept():
        rounds = [[cpu.milliseconds(call, pause) for call in contenders] for _ in range(cpu.ROUNDS)]
    # TVM pins the calling thread, and the next worker would inherit that.
    os.sched_setaffinity(0, cores)
    return [statistics.median(timings) for timings in zip(*rounds, strict=True)]


def on_cpu(row: Row, threads: int, trials: int | None) -> str:
    arrays, peer = arguments_of(row), row.peer
    tensors = list(map(torch.from_numpy, arrays))
    rule, ours = tuned(script_of(row.workload, row), arrays, trials)
    theirs = (
        tuned(script_of(peer, row), arrays, trials)[1] if isinstance(peer, str) else lambda: peer(*tensors)
    )
    own, other = race([ours, theirs], arrays, threads)
    name = f"`{peer}`" if isinstance(peer, str) else "PyTorch"
    return f"`{rule}` | {1e3 * own:.1f} | {name} | {1e3 * other:.1f} | {other / own:.2f}"


def on_gpu(row: Row, gpu: str) -> str:
    """Arrays of under a hundredth of the traffic are left out: a warp reads one index for a whole row."""
    device, (workload, sizes) = catalogue_device(gpu), read(prepare(script_of(row.workload, row)), {})
    analysis, arrays = analyze(parse(workload.script), sizes), arguments_of(row)
    hint = planning.plan(analysis, device).candidates[0].hint
    script = scheduled_script(planning.schedule(analysis, device, hint).mod["main"])
    kernel = lower(parse(script), device.target, {})
    report = emulate(kernel.source, program := kernel.program(arrays), arrays, device.card.arch)
    launches = ", ".join(f"{math.prod(x.grid)} x {math.prod(x.block)}" for x in program.launches)
    total = sum(array.nbytes for array in arrays)
    large = [position for position, array in enumerate(arrays) if 100 * array.nbytes >= total]
    shares = (
        ", ".join(f"p{at} {traffic[at].coalescing:.2f}" for at in large if at in traffic)
        for traffic in (report.loads, report.stores)
    )
    return " | ".join([f"`{hint['rule']}`", launches, *shares])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--gpu", help="a GPU of the catalogue, to emulate")
    options = parser.parse_args()
    if unknown := set(options.names) - ROWS.keys():
        parser.error(f"no row {', '.join(unknown)}")
    if options.gpu:
        columns = "blocks x threads of each launch | coalescing of loads | of stores"
    else:
        tuner.use_threads(options.threads)
        torch.set_num_threads(options.threads)
        # Its threads start now, while this one is still free to run on any core.
        torch.ones(1 << 20).sum()
        print(f"PyTorch {torch.__version__}, {options.threads} threads\n")
        columns = "Tunery, µs | peer | its µs | times as fast"
    print(f"| workload | rule | {columns} |\n|" + " --- |" * (columns.count("|") + 3))
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(TUNERY_HOME=home, TUNERY_SERVER="", TUNERY_DATABASE_URL="")
        for name in options.names or ROWS:
            row = ROWS[name]
            figures = (
                on_gpu(row, options.gpu) if options.gpu else on_cpu(row, options.threads, options.trials)
            )
            print(f"| `{name}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
