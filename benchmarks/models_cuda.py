"""Gives every kernel of two published models a schedule for a GPU that need not be here.

NVRTC compiles each one, and the emulator checks those that are small enough. Nothing is timed.

    python -m benchmarks.models_cuda [minilm] [resnet18] [--target h100]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import tunery
from benchmarks.published_models import MODELS, Published
from tunery_core.coverage import sample_of, why_a_plan
from tunery_core.wire import Result
from tunery_models.onnx.file import load_onnx


def outcome_of(result: Result) -> str:
    how = (
        f"verified in the emulator{sample_of([result])}"
        if result.verified_on
        else f"but {why_a_plan(result)}"
    )
    return f"{result.rule}, compiles, {how}"


def all_compile(name: str, model: Published, target: str, trials: int) -> bool:
    reports: list[tunery.ModelReport] = []
    mod = load_onnx(model.path, model.shapes)
    tunery.tune_module(mod, target, emulate=True, trials=trials, report=reports.append)
    kernels = reports[0].kernels
    results = [kernel.job and kernel.job.best for kernel in kernels]
    print(f"\n{name}: {sum(map(bool, results))} of {len(kernels)} kernels compile for {target}")
    for kernel, result in zip(kernels, results, strict=True):
        outcome = outcome_of(result) if result else f"FAILED: {kernel.problem}"
        print(f"  {kernel.name[:48]:<50}{kernel.output:<16}{outcome}", flush=True)
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; by default the float32 ones")
    parser.add_argument("--target", default="h100")
    parser.add_argument("--trials", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(unknown)}")
    os.environ.pop("TUNERY_SERVER", None)
    os.environ.pop("TUNERY_DATABASE_URL", None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNERY_HOME"] = folder
        passed = [
            all_compile(name, MODELS[name](Path(folder)), options.target, options.trials)
            for name in options.models or ("minilm", "resnet18")
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
