"""Tunes a language model's kernels with the default budget, then times each in turns with its peer.

make bench-llm
.venv/bin/python -m benchmarks.llm attention_prefill_f32 --threads 2 [--workloads DIR]
.venv/bin/python -m benchmarks.llm w4a8_decode [--no-pack] [--ggml FOLDER]
.venv/bin/python -m benchmarks.llm --memory
"""

import argparse
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import threadpoolctl
import torch

import tunery
from benchmarks import tuner
from benchmarks.cpu import PAUSE_SECONDS, ROUNDS, freed_memory_kept, milliseconds
from benchmarks.ggml import q4_0_product
from benchmarks.gpu.peers import LLM
from benchmarks.quantized_peers import Peer, peer_of
from tunery_core.ir import LAYOUT_FREE
from tunery_core.limits import DEFAULT_TRIALS
from tunery_core.script.parse import parse
from tunery_core.script.read import read
from tunery_core.script.source import prepare
from tunery_core.tensors import Array

_QUANTIZED = ["w4a32_decode", "w4a8_decode", "w4a8_prefill", "u8s8_matmul"]
_GEMVS = ["gemv_nt_f32", "gemv_nn_f32"]
_NAMES = [*(name for name in LLM if name.endswith("f32")), *_GEMVS, *_QUANTIZED]
_KEYS = 4096
_LENGTHS = (1024, 4096, 16384)


def _peers(name: str, arrays: list[Array], threads: int, ggml: Path | None) -> dict[str, Peer]:
    if name in _GEMVS:
        x, w, y = arrays[0], arrays[1].T if "nt" in name else arrays[1], np.zeros_like(arrays[2])
        a, b, out = map(torch.from_numpy, (x, w, y))
        return {"NumPy": lambda: np.matmul(x, w, out=y), "PyTorch": lambda: torch.mm(a, b, out=out).numpy()}
    if name not in _QUANTIZED:
        inputs = list(map(torch.from_numpy, arrays[:-1]))
        return {"PyTorch": lambda: LLM[name](*inputs).numpy()}
    peers = {"ONNX Runtime": peer_of(name, arrays, threads)}
    return peers | ({"llama.cpp": q4_0_product(ggml, arrays, threads)} if ggml and "w4a8" in name else {})


def race(
    name: str, arrays: list[Array], result: tunery.Result, threads: int, ggml: Path | None
) -> tuple[float, dict[str, float]]:
    """Tunery's and each peer's median, on the same values. Their results are compared first."""
    kernel, cores = result.build(packed=True), os.sched_getaffinity(0)
    peers = _peers(name, arrays, threads, ggml)
    packed = [kernel.pack(position, array) for position, array in enumerate(arrays)]
    kernel(*packed)
    # Each rounds a few activations the other way, and llama.cpp keeps their scales in float16.
    rtol, share = (0, 0) if "u8s8" in name else (1e-3, 2e-3 if "a8" in name else 1e-4)
    for theirs in (peer() for peer in peers.values()):
        np.testing.assert_allclose(arrays[-1], theirs, rtol=rtol, atol=share * np.abs(theirs).max())
    contenders: list[Callable[[], object]] = [lambda: kernel(*packed), *peers.values()]
    with freed_memory_kept():
        rounds = [
            [milliseconds(call, PAUSE_SECONDS * (threads > 1)) for call in contenders] for _ in range(ROUNDS)
        ]
    os.sched_setaffinity(0, cores)
    ours, *others = (statistics.median(timings) for timings in zip(*rounds, strict=True))
    return ours, dict(zip(peers, others, strict=True))


def _with_free_weights(script: str) -> str:
    """All that lies between the activations and the result may be packed."""
    func = parse(read(prepare(script), {})[0].script)
    return str(func.with_attr(LAYOUT_FREE, list(range(1, len(func.params) - 1))).script())


def speeds(names: list[str], folder: Path, threads: int, pack: bool, ggml: Path | None) -> None:
    print("| workload | trials | tuning, s | Tunery, ms | peer | ms | times as fast |\n|" + " --- |" * 7)
    ratios = defaultdict(list)
    for name in names:
        script, attends = (folder / f"{name}.py").read_text(), name.startswith("attention")
        shape = {"n": _KEYS} if attends and "decode" in name else {}
        packs = pack and not attends
        with tuner.fresh_tuner(threads) as own:
            tuned = own.tune(_with_free_weights(script) if packs else script, DEFAULT_TRIALS, packs, **shape)
        ours, peers = race(name, tuner.random_arguments(script, **shape), tuned.result, threads, ggml)
        for peer, theirs in peers.items():
            ratios["Attention" if attends else "Quantised" if name in _QUANTIZED else "", peer].append(
                theirs / ours
            )
            figures = f"{len(tuned.trials)} | {tuned.seconds:.0f} | {ours:.3g} | {peer} | {theirs:.3g}"
            print(f"| `{name}` | {figures} | {theirs / ours:.2f} |", flush=True)
    for (kind, peer), each in (item for item in ratios.items() if item[0][0]):
        print(f"\n{kind} on {own.device.name}: {statistics.geometric_mean(each):.2f} times as fast as {peer}")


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
    parser.add_argument("--no-pack", action="store_true", help="Tunery takes the weights as they lie")
    parser.add_argument("--ggml", type=Path, help="the folder of llama.cpp's libraries, for one more peer")
    options = parser.parse_args()
    if unknown := set(options.names) - set(_NAMES):
        parser.error(f"no peer for {', '.join(unknown)}")
    tuner.use_threads(options.threads)
    torch.set_num_threads(options.threads)
    threadpoolctl.threadpool_limits(options.threads, "blas")
    # Its threads start now, while this one is still free to run on any core.
    torch.ones(1 << 20).sum()
    print(f"PyTorch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}, {options.threads} threads\n")
    if options.memory:
        memory(options.workloads, options.threads)
    else:
        speeds(options.names or _NAMES, options.workloads, options.threads, not options.no_pack, options.ggml)


if __name__ == "__main__":
    main()
