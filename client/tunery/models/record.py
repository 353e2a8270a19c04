"""Keeps the database told of a model as it is tuned. A record that can't be stored stops no tuning."""

import contextlib
import hashlib
import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tunery.backend import Backend
from tunery.models.tally import Tally
from tunery_core import limits
from tunery_core.errors import Error
from tunery_core.tuned_models import FrontEnd, ModelCheck, ModelRequest
from tunery_core.wire import Json
from tunery_models.kernels import Kernel

_OFTEN_SECONDS, _SELDOM_SECONDS = 1, 60
_TIMES = "\N{MULTIPLICATION SIGN}"


class Record:
    """Without a `name`, the model goes by the start of its graph's digest."""

    def __init__(self, name: str | None, front_end: FrontEnd, inputs: Sequence[str]) -> None:
        self.id: str | None = None
        self._name = name
        self._fields: Json = {"front_end": front_end, "inputs": list(map(note, inputs[: limits.PAGE_SIZE]))}
        self._tuned: tuple[Backend, Tally] | None = None
        self._device: str | None = None
        # Those of earlier attempts at the same model.
        self._trials = 0
        self._sent: Json | None = None
        self._looked_at = self._sent_at = -math.inf

    def follow(
        self, backend: Backend, tally: Tally, shapes: Sequence[Mapping[str, int]], project: str | None
    ) -> None:
        """From now on it tells of this tally. `shapes` are those that the kernels' points stand for."""
        self._trials += self._tuned[1].trials if self._tuned else 0
        self._tuned, graph = (backend, tally), _digest(tally.kernels)
        name = note(self._name or f"model #{graph[:6]}", limits.NAME_CHARACTERS)
        self._fields |= {"name": name, "graph": graph, "project": project, "shapes": list(shapes)}

    @contextlib.contextmanager
    def ended_by_errors(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.finish(status="cancelled")
            raise
        except Exception as error:
            self.finish(status="failed", error=note(str(error) or type(error).__name__))
            raise

    def tick(self) -> None:
        """As often as there may be news."""
        if time.monotonic() - self._looked_at >= _OFTEN_SECONDS:
            with contextlib.suppress(Error):
                self._send()

    def note_check(self, check: ModelCheck | None) -> None:
        self._fields["check"] = check

    def finish(self, status: str = "succeeded", **fields: Any) -> None:
        """It may be called again, with what has become known since."""
        self._fields |= {"status": status, **fields}
        try:
            self._send()
        except Error as error:
            logging.getLogger("tunery").warning(
                "%s is not stored as a model: %s", self._fields["name"], error
            )

    def _send(self) -> None:
        self._looked_at = time.monotonic()
        if self._tuned is None:
            return
        backend, tally = self._tuned
        self._device = tally.device or self._device
        # With no job, nothing was tuned.
        if self._device is None:
            return
        kernels = [
            _described(tally, kernel, point) for kernel, point in tally.places(len(self._fields["shapes"]))
        ]
        news = self._fields | {
            "device": self._device,
            "kernels": kernels,
            "trials": self._trials + tally.trials,
        }
        if news != self._sent or self._looked_at - self._sent_at >= _SELDOM_SECONDS:
            self.id = backend.save_model(ModelRequest.checked(news), self.id).id
            self._sent, self._sent_at = news, self._looked_at


def described_input(name: str, extents: Iterable[str], dtype: str) -> str:
    """An x between its extents would run into a symbol's name."""
    return f"{name}: {_TIMES.join(extents) or 'scalar'} {dtype}"


def note(text: str, most: int = limits.NOTE_CHARACTERS) -> str:
    return text.replace("\0", "").encode(errors="replace").decode()[:most]


def _described(tally: Tally, kernel: Kernel, point: int) -> Json:
    job, result, problem = (
        tally.latest_jobs.get(kernel),
        tally.results.get(kernel),
        tally.problems.get(kernel),
    )
    return {
        "name": note(kernel.name, limits.NAME_CHARACTERS),
        "output": note(kernel.output),
        "calls": kernel.calls,
        "point": point,
        "job": job and job.id,
        "result": result and result.id,
        "problem": note(problem) if problem and not result else None,
        "trials": tally.trials_of[kernel],
    }


def _digest(kernels: Sequence[Kernel]) -> str:
    each = [(k.script or k.name, k.calls, sorted((k.shape or {}).items())) for k in kernels]
    return hashlib.sha256(repr(each).encode()).hexdigest()
