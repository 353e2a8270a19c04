"""Compiles KernelBench's problems with Tunery and with Inductor, and times both beside eager PyTorch.

python -m benchmarks.kernelbench FOLDER [--only level1/19 ...] [--threads 1] [--trials 8]

FOLDER has a file for each problem, at any depth. Each is tuned from an empty database.
"""

import argparse
import copy
import importlib.util
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tunery.pytorch import FallbackWarning, GraphReport
from tunery.pytorch.kernels import backend_for_pytorch

TOLERANCE = 1e-4
ROUNDS, ROUND_SECONDS = 5, 0.05
SLOWEST = 0.8


@dataclass(frozen=True)
class Outcome:
    name: str
    faults: list[str]
    in_pytorch: list[str]
    tuning_seconds: float
    # By peer, the median round's seconds for one call.
    seconds: dict[str, float]

    def times(self, peer: str) -> float:
        return self.seconds[peer] / self.seconds["tunery"]


def measure(path: Path, name: str, trials: int) -> Outcome:
    problem = _imported(path)
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs = problem.Model(*problem.get_init_inputs()).eval(), problem.get_inputs()
    reports: list[GraphReport] = []
    # A model may have a state, so each peer has its own.
    peers = {
        "tunery": torch.compile(
            copy.deepcopy(model), backend="tunery", options={"trials": trials, "report": reports.append}
        ),
        "inductor": torch.compile(copy.deepcopy(model)),
        "eager": model,
    }
    faults, tuning = [], []
    with (
        torch.no_grad(),
        warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as seen,
    ):
        # The first call is the back end's own check, and the second is like all later ones.
        for _ in range(2):
            start = time.perf_counter()
            got = peers["tunery"](*inputs)
            tuning.append(time.perf_counter() - start)
            try:
                torch.testing.assert_close(got, model(*inputs), rtol=TOLERANCE, atol=TOLERANCE)
            except AssertionError as error:
                faults.append(" ".join(str(error).split()))
            del got
        seconds = _in_turns({peer: lambda own=own: own(*inputs) for peer, own in peers.items()})
    faults += [str(warning.message) for warning in seen if warning.category is FallbackWarning]
    return Outcome(
        name, faults, [own for report in reports for own in report.in_pytorch], sum(tuning), seconds
    )


def _imported(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location("problem", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _in_turns(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    for call in [*calls.values()] * 2:
        call()
    samples: dict[str, list[float]] = {peer: [] for peer in calls}
    for _ in range(ROUNDS):
        for peer, call in calls.items():
            start, count = time.perf_counter(), 0
            while (spent := time.perf_counter() - start) < ROUND_SECONDS:
                call()
                count += 1
            samples[peer].append(spent / count)
    return {peer: statistics.median(own) for peer, own in samples.items()}


def summarise(outcomes: list[Outcome]) -> None:
    print(
        f"\n{sum(not own.faults for own in outcomes)} of {len(outcomes)} match eager PyTorch, with no warning"
    )
    print(f"{sum(not own.in_pytorch for own in outcomes)} leave nothing in PyTorch")
    for peer in ("eager", "inductor"):
        ratios = [own.times(peer) for own in outcomes]
        mean = statistics.geometric_mean(ratios)
        print(f"{mean:.2f} times {peer} in the geometric mean; the least is {min(ratios):.2f}")
    tuning = [own.tuning_seconds for own in outcomes]
    print(f"tuned in {statistics.median(tuning):.1f} s in the median, and in {max(tuning):.0f} s at most")
    for own in outcomes:
        if own.times("eager") < SLOWEST:
            theirs = own.seconds["eager"] / own.seconds["inductor"]
            print(f"{own.name} runs at {own.times('eager'):.2f} of eager, and Inductor at {theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", help="problems, as level2/41")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--trials", type=int, default=8, help="the most for one kernel")
    options = parser.parse_args()
    files = {f"{path.parent.name}/{path.stem}": path for path in options.folder.rglob("*.py")}
    names = [name for name in sorted(files) if not options.only or name.partition("_")[0] in options.only]
    if not names:
        parser.error(f"{options.folder} has no such problem")
    os.environ.pop("TUNERY_SERVER", None)
    os.environ.pop("TUNERY_DATABASE_URL", None)
    torch.set_num_threads(options.threads)
    print(
        f"{'problem':<50}{'tuning, s':>10}{'Tunery, ms':>12}{'eager':>10}{'Inductor':>10}{'times each':>14}"
    )
    outcomes = []
    for name in names:
        with tempfile.TemporaryDirectory() as os.environ["TUNERY_HOME"]:
            outcomes.append(own := measure(files[name], name, options.trials))
            backend_for_pytorch().close()
        ours, eager, inductor = (1e3 * own.seconds[peer] for peer in ("tunery", "eager", "inductor"))
        ratios = f"{own.times('eager'):7.2f}{own.times('inductor'):7.2f}"
        print(
            f"{name[:49]:<50}{own.tuning_seconds:10.1f}{ours:12.3f}{eager:10.3f}{inductor:10.3f}{ratios}",
            flush=True,
        )
        for line in [*own.faults, *(f"{operator} stays in PyTorch" for operator in own.in_pytorch)]:
            print(f"    {line}")
    summarise(outcomes)
    sys.exit(any(own.faults for own in outcomes))


if __name__ == "__main__":
    main()
