"""Unmodified models of `transformers` under `torch.compile`, for `benchmarks.models`.

Each peer has a process of its own, as a user's program would, and they take turns.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tests.support import commands

LANGUAGE_MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
MODELS = LANGUAGE_MODELS | {"dinov2": "facebook/dinov2-small", "whisper": "openai/whisper-tiny"}
PEERS = ("tunery", "eager", "inductor")
# The largest error, as a part of the largest output.
TOLERANCE = 1e-4
TEXT = "The kernels of a language model are few, and each of them runs many times. "
# A case is the kind of cache, and the tokens of the prompt and of the answer.
SHORT = ("dynamic", 16, 64)
CASES = (SHORT, ("dynamic", 1000, 24), ("static", 16, 64))


class _Process:
    """What a peer's process holds."""

    name: str
    model: Any
    reports: list[Any]
    warnings: list[Any]
    import_seconds: float


def _load(name: str, peer: str, threads: int, trials: int | None) -> None:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    kinds = {"dinov2": transformers.AutoModel, "whisper": transformers.AutoModelForSpeechSeq2Seq}
    model = kinds.get(name, transformers.AutoModelForCausalLM).from_pretrained(
        MODELS[name], dtype=torch.float32
    )
    _Process.name, _Process.model, _Process.reports, _Process.warnings = name, model.eval(), [], []
    warnings.showwarning = lambda message, *rest: _Process.warnings.append(str(message))
    start = time.perf_counter()
    if peer != "eager":
        options = {"trials": trials, "report": _Process.reports.append} if peer == "tunery" else None
        model.forward = torch.compile(model.forward, backend=peer, options=options)
    _Process.import_seconds = time.perf_counter() - start


def _run(case: tuple[str, int, int] | None) -> dict[str, Any]:
    """`first` is the seconds to the first output, and `each` those for one more token."""
    import torch
    import transformers

    name, model = _Process.name, _Process.model
    if case:
        cache, prompt, answer = case
        ids = transformers.AutoTokenizer.from_pretrained(MODELS[name])(
            TEXT * 80, return_tensors="pt"
        ).input_ids
        stamps = [time.perf_counter()]
        output = model.generate(
            ids[:, :prompt],
            attention_mask=torch.ones(1, prompt, dtype=torch.long),
            do_sample=False,
            min_new_tokens=answer,
            max_new_tokens=answer,
            cache_implementation=cache,
            logits_processor=[lambda _, scores: (stamps.append(time.perf_counter()), scores)[1]],
        )
    else:
        seeded = torch.Generator().manual_seed(0)
        if name == "whisper":
            given = {
                "input_features": torch.randn(1, 80, 3000, generator=seeded),
                "decoder_input_ids": torch.arange(50258, 50266)[None],
            }
        else:
            given = {"pixel_values": torch.randn(1, 3, 224, 224, generator=seeded)}
        stamps = [time.perf_counter()]
        output = model(**given)[0]
        stamps.append(time.perf_counter())
    reports, _Process.reports[:] = list(_Process.reports), []
    return {
        "output": output.numpy(),
        "first": stamps[1] - stamps[0],
        "each": (stamps[-1] - stamps[1]) / max(len(stamps) - 2, 1),
        "ready": stamps[-1] - stamps[0] + _Process.import_seconds,
        "graphs": len(reports),
        "trials": sum(report.trials for report in reports),
        "left": [f"{operator} stays in PyTorch" for report in reports for operator in report.in_pytorch]
        + [text for text in _Process.warnings if "Tunery" in text],
    }


@contextlib.contextmanager
def _process(name: str, peer: str, options: argparse.Namespace, **settings: str) -> Iterator[Any]:
    """Gives a function from a case to its outcome."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_set, settings).result()
        pool.submit(_load, name, peer, options.threads, options.trials).result()
        yield lambda case: pool.submit(_run, case).result()


def _set(settings: Mapping[str, str]) -> None:
    os.environ.update(settings)


def measure(name: str, options: argparse.Namespace) -> bool:
    """Returns whether it is right, wholly in kernels, and found again without a trial."""
    cases = CASES if name in LANGUAGE_MODELS else (None,)
    print(f"\n{MODELS[name]}, {options.threads} thread{'s' * (options.threads > 1)}")
    passed = True
    with contextlib.ExitStack() as stack:
        peers = {peer: stack.enter_context(_process(name, peer, options)) for peer in PEERS}
        for case in cases:
            ours, eager, _ = (peers[peer](case) for peer in PEERS)
            print(f"  {'{} cache, {} tokens and {} more'.format(*case) if case else 'one call'}")
            print(f"    tuning      {ours['ready']:.0f} s, {ours['trials']} trials, {ours['graphs']} graphs")
            rounds = [{peer: run(case) for peer, run in peers.items()} for _ in range(options.rounds + 1)][1:]
            error = max(abs(own["output"] - eager["output"]).max() for own in (ours, rounds[-1]["tunery"]))
            is_right = error == 0 if case else error < TOLERANCE * abs(eager["output"]).max()
            print(f"    eager's {'tokens' if case else f'outputs, to {error:.1e}'}: {is_right}")
            left = [*ours["left"], *rounds[-1]["tunery"]["left"]]
            print("".join(f"    {line}\n" for line in left), end="")
            passed &= bool(is_right and not left)
            for field, label in (
                [("first", "the prompt"), ("each", "a token")] if case else [("first", "a call")]
            ):
                own, *others = (1e3 * statistics.median(one[peer][field] for one in rounds) for peer in PEERS)
                beside = (
                    f"{peer} {ms:.1f} ms, {ms / own:.2f} times"
                    for peer, ms in zip(PEERS[1:], others, strict=True)
                )
                print(f"    {label:<12}{own:.1f} ms; {'; '.join(beside)}", flush=True)
    return _again(name, cases[0], options) and passed


def _again(name: str, case: Any, options: argparse.Namespace) -> bool:
    """New processes: with each peer's cache on disk, and with nothing but a server that has the database."""
    later = {}
    for peer in ("tunery", "inductor"):
        with _process(name, peer, options) as run:
            later[peer] = run(case)
    ours, theirs = later["tunery"], f"Inductor in {later['inductor']['ready']:.1f} s"
    print(f"  a second process: {ours['trials']} trials, ready in {ours['ready']:.1f} s; {theirs}")
    with (
        commands.server(TUNERY_HOME=os.environ["TUNERY_HOME"]) as url,
        tempfile.TemporaryDirectory() as home,
        _process(name, "tunery", options, TUNERY_HOME=home, TUNERY_SERVER=url) as run,
    ):
        colleague = run(case)
    print(f"  a colleague: {colleague['trials']} trials, ready in {colleague['ready']:.1f} s", flush=True)
    return all(own["graphs"] and not own["trials"] and not own["left"] for own in (ours, colleague))
