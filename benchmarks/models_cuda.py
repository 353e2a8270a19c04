"""Gives every kernel of some published models a schedule for a GPU that need not be here.

NVRTC compiles each one, and the emulator checks those that are small enough. Nothing is timed.

    python -m benchmarks.models_cuda [minilm] [resnet18] [smollm2] [--target h100]
"""

import argparse
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import tunery
from benchmarks.published_models import MODELS, Published
from tunery_core.coverage import sample_of, why_a_plan
from tunery_core.wire import Result
from tunery_models.onnx.file import load_onnx

LANGUAGE_MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# The second length makes the prompt's graph dynamic.
PROMPTS = (37, 50)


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


def graphs_of(name: str, target: str, trials: int) -> list[tunery.ModelReport]:
    """All that `generate` compiles in bfloat16, with a dynamic cache and a static one."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODELS[name], dtype=torch.bfloat16)
    forward, reports = model.forward, list[tunery.ModelReport]()
    options = {"target": target, "emulate": True, "trials": trials, "report": reports.append}
    for cache in ("dynamic", "static"):
        torch.compiler.reset()
        model.forward = torch.compile(forward, backend="tunery", options=options)
        for tokens in PROMPTS:
            ids = torch.arange(5, 5 + tokens)[None]
            lengths = {"min_new_tokens": 3, "max_new_tokens": 3}
            model.generate(ids, attention_mask=torch.ones_like(ids), cache_implementation=cache, **lengths)
    return reports


def all_verified(name: str, target: str, trials: int) -> bool:
    start = time.monotonic()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Tunery leaves a graph to PyTorch")
        graphs = graphs_of(name, target, trials)
    kernels = [kernel for graph in graphs for kernel in graph.kernels]
    results = {result.id: (kernel, result) for kernel in kernels for result in kernel.results}
    failures = [f"{k.name}: {k.problem or 'it lacks a size'}" for k in kernels if k.lacking or not k.results]
    failures += [f"{operator}: {why}" for graph in graphs for operator, why in graph.in_pytorch.items()]
    workloads = {result.workload for _, result in results.values()}
    print(f"\n{name}: {len(graphs)} graphs, {len(workloads)} kernels, {len(results)} results for {target}")
    for kernel, result in results.values():
        sizes = ",".join(map(str, result.shape.values()))
        print(f"  {kernel.name[:40]:<42}{kernel.output:<18}{sizes:<12}{outcome_of(result)}")
    for failure in failures:
        print(f"  FAILED: {failure}")
    rules = Counter(result.rule for _, result in results.values())
    print(", ".join(f"{n} {rule}" for rule, n in rules.most_common()), f"in {time.monotonic() - start:.0f} s")
    return bool(results) and not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known, default = [*MODELS, *LANGUAGE_MODELS], ["minilm", "resnet18", "smollm2"]
    parser.add_argument("models", nargs="*", help=f"of {', '.join(known)}; by default {', '.join(default)}")
    parser.add_argument("--target", default="h100")
    parser.add_argument("--trials", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.models) - set(known):
        parser.error(f"there is no model {', '.join(unknown)}")
    os.environ.pop("TUNERY_SERVER", None)
    os.environ.pop("TUNERY_DATABASE_URL", None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNERY_HOME"] = folder
        passed = [
            all_verified(name, options.target, options.trials)
            if name in LANGUAGE_MODELS
            else all_compile(name, MODELS[name](Path(folder)), options.target, options.trials)
            for name in options.models or default
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
