"""Tunes a language model's float32 kernels with the default budget, then times each in turns with PyTorch.

make bench-llm
.venv/bin/python -m benchmarks.llm attention_prefill_f32 --threads 2 [--workloads DIR]
.venv/bin/python -m benchmarks.llm --memory
"""

import argparse
import os
import re
import statistics
from pathlib import Path

import numpy as np
import torch

import tunery
from benchmarks import tuner
from benchmarks.cpu import PAUSE_SECONDS, ROUNDS, freed_memory_kept, milliseconds
from benchmarks.gpu.peers import LLM

_NAMES = [name for name in LLM if name.endswith("f32")]
_KEYS = 4096
_LENGTHS = (1024, 4096, 16384)


def race(name: str, script: str, shape: dict[str, int], result: tunery.Result, threads: int) -> list[float]:
    """Tunery's and PyTorch's medians, on the same arrays. Their results are compared first."""
    arrays, kernel, cores = tuner.random_arguments(script, **shape), result.build(), os.sched_getaffinity(0)
    inputs = list(map(torch.from_numpy, arrays[:-1]))
    kernel(*arrays)
    theirs = LLM[name](*inputs).numpy()
    np.testing.assert_allclose(arrays[-1], theirs, rtol=1e-3, atol=1e-4 * np.abs(theirs).max())
    contenders = [lambda: kernel(*arrays), lambda: LLM[name](*inputs)]
    with freed_memory_kept():
        rounds = [
            [milliseconds(call, PAUSE_SECONDS * (threads > 1)) for call in contenders] for _ in range(ROUNDS)
        ]
    os.sched_setaffinity(0, cores)
    return [statistics.median(timings) for timings in zip(*rounds, strict=True)]


def speeds(names: list[str], folder: Path, threads: int) -> None:
    print("| workload | trials | tuning, s | Tunery, ms | PyTorch, ms | times as fast |\n|" + " --- |" * 6)
    attentions = []
    for name in names:
        script = (folder / f"{name}.py").read_text()
        shape = {"n": _KEYS} if "decode" in name else {}
        with tuner.fresh_tuner(threads) as own:
            tuned = own.tune(script, **shape)
        ours, theirs = race(name, script, shape, tuned.result, threads)
        attentions += [theirs / ours] * name.startswith("attention")
        figures = (
            f"{len(tuned.trials)} | {tuned.seconds:.0f} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}"
        )
        print(f"| `{name}` | {figures} |", flush=True)
    if attentions:
        print(f"\nAttention on {own.device.name}: {statistics.geometric_mean(attentions):.2f} times as fast")


def memory(folder: Path, threads: int) -> None:
    """The prefill is tuned once, with its length symbolic, and called at each length."""
    fixed = (folder / "attention_prefill_f32.py").read_text()
    (length,) = set(re.findall(r"T\.Buffer\(\(\d+, (\d+),", fixed))
    script = 'tokens = TypeVar("tokens")\n' + re.sub(rf"\b{length}\b", "tokens", fixed)
    with tuner.fresh_tuner(threads) as own:
        kernel = own.tune(script, 4, tokens=_LENGTHS[0]).result.build()
    print("| tokens | arguments, MiB | peak beyond those, MiB |\n|" + " --- |" * 3)
    for tokens in _LENGTHS:
        arrays = tuner.random_arguments(script, tokens=tokens)
        # Sets the peak to what is resident now.
        Path("/proc/self/clear_refs").write_text("5")
        before = _peak_mib()
        kernel(*arrays)
        print(
            f"| {tokens} | {sum(a.nbytes for a in arrays) / 2**20:.0f} | {_peak_mib() - before:.1f} |",
            flush=True,
        )


def _peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(_NAMES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--workloads", type=Path, default=Path(__file__).parent / "workloads/llm")
    parser.add_argument("--memory", action="store_true", help="the prefill's, in the place of the timings")
    options = parser.parse_args()
    if unknown := set(options.names) - set(_NAMES):
        parser.error(f"no peer for {', '.join(unknown)}")
    tuner.use_threads(options.threads)
    torch.set_num_threads(options.threads)
    # Its threads start now, while this one is still free to run on any core.
    torch.ones(1 << 20).sum()
    print(f"PyTorch {torch.__version__}, {options.threads} threads\n")
    if options.memory:
        memory(options.workloads, options.threads)
    else:
        speeds(options.names or _NAMES, options.workloads, options.threads)


if __name__ == "__main__":
    main()
