"""Tunes published models from an empty database, and times them beside their peers.

An ONNX file's are ONNX Runtime and untuned TVM. Those of `torch.compile` are eager PyTorch and Inductor.

python -m benchmarks.models [MODEL ...] [--tokens 128] [--threads 1] [--trials 32]
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tvm
import tvm_ffi
from tvm import relax

import tunery
from benchmarks import hugging_face
from benchmarks.published_models import MODELS, TEXT_MODELS, TOKENS, Published
from tunery_models.onnx.file import load_onnx

# The largest error, as a part of the largest output.
TOLERANCE = 1e-4
# Where activations are rounded: the distance from the float32 model, over ONNX Runtime's.
MOST_LOSS = 1.1
CALLS = 5
# Untuned, a call takes seconds.
UNTUNED_ROUNDS = 2

Call = Callable[[], Any]


def measure(name: str, model: Published, options: argparse.Namespace) -> bool:
    """Returns whether it is right, wholly scheduled, and the same after a second run without trials."""
    source = load_onnx(model.path, model.shapes)
    mod = source.module
    reports: list[tunery.ModelReport] = []
    tuned, seconds = _timed(
        lambda: tunery.tune_module(source, "cpu", trials=options.trials, report=reports.append)
    )
    again, seconds_again = _timed(
        lambda: tunery.tune_module(source, "cpu", trials=options.trials, report=reports.append)
    )
    first, second = reports
    unchanged = tvm_ffi.structural_equal(tuned, again)
    print(f"\n{name} on {first.kernels[0].job.device}")
    print(f"  tuning      {seconds:.0f} s, {first.trials} trials, {len(first.kernels)} kernels")
    share = first.check_seconds / (seconds - first.check_seconds)
    print(f"  its check   {first.check_seconds:.1f} s, which adds {share:.1%} to the rest")
    print(f"  second run  {seconds_again:.0f} s, {second.trials} trials, same module: {unchanged}")
    for kernel in first.misses:
        print(f"  NOT TUNED   {kernel.name}: {kernel.problem}")
    size, given = _library_bytes(tuned), model.path.stat().st_size
    print(f"  library     {size / 1e6:.1f} MB, {size / given:.2f} times the model's {given / 1e6:.1f} MB")

    inputs = [tvm.runtime.tensor(array) for array in model.inputs.values()]
    ours, plain = (
        relax.VirtualMachine(tvm.compile(m, tuned.attrs["target"]), tvm.cpu()) for m in (tuned, mod)
    )
    session = _session(model.path, options.threads)
    calls = {
        "Tunery": lambda: ours["main"](*inputs),
        "ONNX Runtime": lambda: session.run(None, model.inputs),
        "untuned TVM": lambda: plain["main"](*inputs),
    }
    (expected,) = calls["ONNX Runtime"]()
    got = calls["Tunery"]().numpy()
    error = np.abs(got - expected).max() / np.abs(expected).max()
    print(f"  error       {error:.1e} of the largest output, against ONNX Runtime")
    is_right = error < TOLERANCE
    if model.original:
        # One activation that rounds the other way sets off many. The model's own check is the strict one.
        (exact,) = _session(model.original, options.threads).run(None, model.inputs)
        loss = np.linalg.norm(got - exact) / np.linalg.norm(expected - exact)
        print(f"              it is {loss:.3f} times as far from the float32 model as ONNX Runtime is")
        is_right = loss < MOST_LOSS
    times = _interleaved(calls, options.rounds)
    for label, summary in (("median", statistics.median), ("least", min)):
        own = summary(times["Tunery"])
        for peer, samples in times.items():
            ratio = f"; Tunery runs at {summary(samples) / own:.2f} times its speed" * (peer != "Tunery")
            print(f"  {peer:<13}{label:<7}{1e3 * summary(samples):9.2f} ms{ratio}")
    _show_profile(_profile(ours, calls["Tunery"], options.rounds), first)
    return bool(is_right and unchanged and not second.trials and not first.misses)


def _library_bytes(tuned: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        tunery.save_module(tuned, folder)
        return Path(folder, "libmodel.so").stat().st_size


def _timed(call: Call) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _session(path: Path, threads: int) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.inter_op_num_threads = threads, 1
    return onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])


def _interleaved(calls: Mapping[str, Call], rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {peer: [] for peer in calls}
    for number in range(rounds):
        for peer, call in calls.items():
            if peer == "untuned TVM":
                samples[peer] += [_timed(call)[1]] if number < UNTUNED_ROUNDS else []
                continue
            # Each one's threads spin for a while after a call, and would take the other's cores.
            time.sleep(0.2)
            call()
            samples[peer] += [_timed(call)[1] for _ in range(CALLS)]
    return samples


def _profile(machine: Any, call: Call, rounds: int) -> Counter[str]:
    """Milliseconds in each function, for one call of the model. There the weights come from memory."""
    spent: Counter[str] = Counter()
    began = 0.0

    def watch(func: Any, name: str, before: bool, *_: Any) -> int:
        nonlocal began
        if not before:
            spent[name] += 1e3 * (time.perf_counter() - began) / rounds
        began = time.perf_counter()
        return relax.VMInstrumentReturnKind.NO_OP

    machine.set_instrument(watch)
    for _ in range(rounds):
        call()
    return spent


def _show_profile(spent: Counter[str], report: tunery.ModelReport) -> None:
    print("  ms in the model   ms alone  calls  trials  rule and kernel")
    for kernel in report.kernels:
        if result := kernel.result:
            inside = sum(spent.pop(name, 0) for name in kernel.functions)
            figures = (
                f"{inside:15.3f}{kernel.calls * result.latency_ms:11.3f}{kernel.calls:7}{kernel.trials:8}"
            )
            print(f"  {figures}  {result.rule} {kernel.name[:48]} {kernel.output}")
    print(f"  {spent.total():15.3f}  in all else, most of it the profiler's own")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*MODELS, *hugging_face.MODELS]
    parser.add_argument("models", nargs="*", help=f"of {', '.join(names)}; by default all")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="of minilm's text, up to 512")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=int, help="the most for one kernel")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--home", help="a TUNERY_HOME to go on from, in place of an empty one")
    options = parser.parse_args()
    if unknown := set(options.models) - set(names):
        parser.error(f"there is no model {', '.join(unknown)}")
    os.environ.pop("TUNERY_SERVER", None)
    os.environ.pop("TUNERY_DATABASE_URL", None)
    os.environ["TVM_NUM_THREADS"] = str(options.threads)
    texts = {name: functools.partial(model, tokens=options.tokens) for name, model in TEXT_MODELS.items()}
    passed, models = [], MODELS | texts
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models or names:
            os.environ["TUNERY_HOME"] = options.home or str(Path(folder, name))
            if name in hugging_face.MODELS:
                passed.append(hugging_face.measure(name, options))
            else:
                passed.append(measure(name, models[name](Path(folder)), options))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
