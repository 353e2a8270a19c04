"""The decoder of examples/llama.py on one thread: built by dlight alone, and with `apply_best` added.

Both are built for this machine's instructions, and timed in turns. LLVM takes minutes over dlight's.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["TVM_NUM_THREADS"] = "1"

import numpy as np
import tvm

import tunery

LLAMA = runpy.run_path(str(Path(__file__).parents[1] / "examples/llama.py"))
PROMPT, DECODED, ROUNDS = 64, 64, 7


def built(trials: int) -> dict[str, object]:
    (mod, weights), target = LLAMA["exported"](LLAMA["Config"]()), LLAMA["this_cpu"]()
    with tempfile.TemporaryDirectory() as folder:
        misses, start = Path(folder, "misses.py"), time.monotonic()
        LLAMA["scheduled"](
            mod, target, tunery.apply_best(target, lower=False, shape=LLAMA["SIZES"], misses=misses)
        )
        command = [sys.executable, "-m", "tunery", "tune", misses, "--target", "cpu", "--trials", str(trials)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"tuned in {time.monotonic() - start:.0f} s, with {trials} trials for each kernel and size")
    chats = {}
    for name, added in {"dlight": [], "with Tunery": [tunery.apply_best(target, lower=False)]}.items():
        start = time.monotonic()
        chats[name] = LLAMA["Chat"](tvm.compile(LLAMA["scheduled"](mod, target, *added), target), weights)
        print(f"{name}: built in {time.monotonic() - start:.0f} s", flush=True)
    return chats


def conversation(chat, ids: np.ndarray) -> tuple[np.ndarray, float, float]:
    """All logits, the seconds for the prompt, and the mean for each later token."""
    chat.reset()
    start = time.perf_counter()
    logits = [chat.logits(ids[:PROMPT])]
    middle = time.perf_counter()
    logits += [chat.logits([token]) for token in ids[PROMPT:]]
    return np.array(logits), middle - start, (time.perf_counter() - middle) / DECODED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=8)
    chats = built(parser.parse_args().trials)
    ids = np.random.default_rng(0).integers(0, LLAMA["Config"].vocabulary, PROMPT + DECODED)
    rounds = [[conversation(chat, ids) for chat in chats.values()] for _ in range(ROUNDS)]
    plain, tuned = (logits for logits, _, _ in rounds[-1])
    np.testing.assert_allclose(tuned, plain, atol=1e-4)
    print(
        f"the logits differ by {np.abs(tuned - plain).max():.1e} at most, and reach {np.abs(plain).max():.1f}"
    )
    print("\n| step | dlight, ms | with Tunery, ms | times as fast |\n| --- | --- | --- | --- |")
    for column, step in enumerate((f"prefill of {PROMPT} tokens", "decode of one token"), 1):
        before, after = (np.median([both[side][column] for both in rounds]) * 1e3 for side in (0, 1))
        print(f"| {step} | {before:.2f} | {after:.2f} | {before / after:.1f} |")


if __name__ == "__main__":
    main()
