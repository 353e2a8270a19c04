"""One entry in a child: the product's judge and runner, with the peers beside them."""

import functools
import importlib.util
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.calls import Verdict
from benchmarks.gpu.manifest import ABLATIONS, ATTENTIONS, Entry, Side
from tunery_backends.cuda.runner import CudaRunner
from tunery_core.cuda.driver import Memory, call, context
from tunery_core.cuda.program import CudaModule
from tunery_core.errors import WrongResult
from tunery_core.tensors import Array
from tunery_core.wire import Json
from tunery_worker.calls import Case
from tunery_worker.verify.compare import compare
from tunery_worker.verify.inputs import Parameter
from tunery_worker.verify.judge import Answer, Judge

_ROUND_MS = 5
# An idle card lowers its clocks.
_WAKE_SECONDS = 0.1
# A peer may round more than Tunery allows itself. This far off, by the norm, it computes something else.
_PEER_ERROR = 1e-2


def copier(traffic: int) -> Callable[[], object]:
    """Queues a copy that reads and writes that many bytes in all."""
    origin, to = Memory(0, traffic // 2), Memory(0, traffic // 2)
    origin.write(np.resize(np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8), origin.size))
    return lambda: call("cuMemcpyDtoDAsync", to.pointer, origin.pointer, origin.size, 0)


def wake(runner: CudaRunner) -> float:
    """Returns the milliseconds that timing nothing shows."""
    nothing, until = runner.stopwatch.timer(lambda: None), time.monotonic() + _WAKE_SECONDS
    while time.monotonic() < until:
        nothing(16)
    return 1e3 * nothing(16)


class Workbench:
    """Contestants go by their position in the entry."""

    def __init__(self, entry: Entry, folder: Path, runner: CudaRunner, torch_device: str) -> None:
        self.entry = entry
        self.judge = Judge(entry.checklist, entry.reference.load(folder), runner)
        self._runner = runner
        self._torch_device = torch_device
        self._modules: dict[int, CudaModule] = {
            position: c.module.load(folder) for position, c in enumerate(entry.contestants) if c.module
        }
        self._queues: dict[int, Callable[[], Any]] = {}
        self._picks: dict[int, Json] = {}

    def check(self, contestant: int, case: Case) -> Verdict:
        side = self.entry.contestants[contestant].side
        if side == "tunery" or side in ABLATIONS:
            self.judge.check(self._modules[contestant], case)
            return Verdict(status="ok")
        if side == "copy":
            return Verdict(status="ok")
        answer = self.judge.answer(case)
        if side == "dlight":
            after: list[Any] = self._runner.run(self._modules[contestant], answer.arguments)
            return peer_verdict({position: after[position] for position in answer.outputs}, answer)
        if reason := self._why_not(side):
            return Verdict(status="skipped", message=reason)
        from benchmarks.gpu.pytorch import as_array

        (position,) = answer.outputs
        verdict = peer_verdict({position: as_array(self._queue(contestant)())}, answer)
        return verdict.model_copy(update={"hint": self._picks.get(contestant)})

    def warm_up(self, contestant: int) -> None:
        """Compiles torch.compile's kernels or Triton's, and picks none."""
        side = self.entry.contestants[contestant].side
        if self._why_not(side):
            return
        if side == "triton":
            self._triton.compile()
        else:
            self._pytorch.warm_up()

    def race(self, contestants: list[int], rounds: int) -> list[list[float]]:
        if modules := [self._modules[c] for c in contestants if c in self._modules]:
            self._runner.run(modules[0], self.judge.timing_inputs())
        timers = [
            self._runner.timer(self._modules[c])
            if c in self._modules
            else self._runner.stopwatch.timer(self._queue(c))
            for c in contestants
        ]
        wake(self._runner)
        counts = list(map(_calls_in_a_round, timers))
        turns = [[1e3 * timer(n) for timer, n in zip(timers, counts, strict=True)] for _ in range(rounds)]
        return [list(timings) for timings in zip(*turns, strict=True)]

    def _queue(self, contestant: int) -> Callable[[], Any]:
        if contestant not in self._queues:
            side = self.entry.contestants[contestant].side
            if side == "copy":
                queue = copier(self.entry.bytes)
            elif side == "triton":
                wake(self._runner)
                tiling = self._triton.fastest(self._seconds)
                queue = functools.partial(self._triton.run, tiling)
                self._picks[contestant] = tiling._asdict()
            elif side in ATTENTIONS:
                queue = self._pytorch.held_to(side)
            else:
                queue = self._pytorch.eager() if side == "eager" else self._pytorch.compiled()
            self._queues[contestant] = queue
        return self._queues[contestant]

    def _seconds(self, queue: Callable[[], Any]) -> float:
        timer = self._runner.stopwatch.timer(queue)
        return timer(_calls_in_a_round(timer))

    def _why_not(self, side: Side) -> str | None:
        if importlib.util.find_spec("torch") is None:
            return "PyTorch is not installed"
        from benchmarks.gpu.peers import PEERS

        if self.entry.name not in PEERS:
            return "the table of PyTorch peers has none of this name"
        if side == "cudnn" and self._torch_device == "cpu":
            return "cuDNN needs a GPU"
        if side != "triton":
            return None
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        from benchmarks.gpu.triton_peer import PRODUCTS

        if self._torch_device == "cpu" and any(p.dtype == "bfloat16" for p in self._parameters):
            return "Triton's interpreter has no bfloat16"
        return None if self.entry.name in PRODUCTS else "the table of Triton peers has none of this name"

    @property
    def _parameters(self) -> tuple[Parameter, ...]:
        return self.entry.checklist.recipes[0][1].parameters

    @functools.cached_property
    def _triton(self) -> Any:
        from benchmarks.gpu.triton_peer import PRODUCTS

        return PRODUCTS[self.entry.name](*self._pytorch.tensors)

    @functools.cached_property
    def _pytorch(self) -> Any:
        from benchmarks.gpu.pytorch import Peer

        parameters = zip(self._parameters, self.judge.timing_inputs(), strict=True)
        return Peer(self.entry.name, [given for p, given in parameters if not p.written], self._torch_device)


def _calls_in_a_round(timer: Callable[[int], float]) -> int:
    return math.ceil(_ROUND_MS / max(1e3 * timer(1), 1e-3))


def require_healthy_card() -> None:
    with context(0):
        call("cuCtxSynchronize")


def peer_verdict(outputs: dict[int, Array], answer: Answer) -> Verdict:
    """To drop a peer for its rounding would flatter Tunery, so that is only noted."""
    note = None
    for position, got in outputs.items():
        expected, before = answer.outputs[position], np.asarray(answer.arguments[position])
        # PyTorch's indices are int64 and its 4-bit products bfloat16. It isn't made to pay for converting.
        halves = (got.dtype.name, before.dtype.name) == ("bfloat16", "float16")
        narrowed = got.astype(before.dtype) if halves or got.dtype.kind == before.dtype.kind == "i" else got
        if (narrowed.shape, narrowed.dtype) != (before.shape, before.dtype):
            raise WrongResult(
                f"it gives {got.dtype}{list(got.shape)}, not {before.dtype}{list(before.shape)}"
            )
        try:
            compare(f"p{position}", narrowed, expected, before)
        except WrongResult as wrong:
            wanted = expected.values.astype(np.float64).ravel()
            error = np.linalg.norm(got.astype(np.float64).ravel() - wanted)
            if before.dtype.kind in "iub" or not error <= _PEER_ERROR * np.linalg.norm(wanted):
                raise
            note = f"less exact than Tunery allows itself: {wrong}"
    return Verdict(status="ok", message=note)
