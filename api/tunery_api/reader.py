"""Reads scripts, hints and targets: first here, with the allow-list, then in a warm sandbox."""

import functools
from collections.abc import Mapping

from pydantic_core import PydanticSerializationError

from tunery_api import calls
from tunery_backends.targets import Wanted
from tunery_core.devices import Device
from tunery_core.errors import BadInput
from tunery_core.plans import Explanation, RuleInfo
from tunery_core.sandbox.calls import Answer, Call, Question
from tunery_core.sandbox.parent import ChildFault, Sandbox
from tunery_core.script.source import prepare
from tunery_core.shapes import Sizes
from tunery_core.wire import Json, Target, Workload

_SECONDS = 30
_MEMORY_BYTES = 2 << 30
_REMEMBERED = 256


class Reader:
    def __init__(self) -> None:
        self._sandbox = Sandbox("tunery_api.child", _MEMORY_BYTES)
        self._read = functools.lru_cache(_REMEMBERED)(self._read_anew)
        self._profile = functools.lru_cache(_REMEMBERED)(self._profile_anew)

    def warm_up(self) -> None:
        self._sandbox.start()

    def close(self) -> None:
        self._sandbox.close()

    def read(self, script: str, shape: Mapping[str, int] | None, spare_names: bool = False) -> calls.Reading:
        return self._read(script, tuple(sorted((shape or {}).items())), spare_names)

    def explain(self, reading: calls.Reading, device: Device, pack: bool) -> Explanation:
        question = calls.OnDevice(workload=reading.workload, sizes=reading.sizes, device=device, pack=pack)
        return self._ask(calls.EXPLAIN, question, "analysing the function")

    def profile(self, workload: Workload, sizes: Sizes, device: Device) -> calls.Profile:
        question = calls.OnDevice(workload=workload, sizes=sizes, device=device, pack=False)
        return self._profile(question.model_dump_json())

    def complete_hints(self, hints: list[Json], plugins: list[RuleInfo]) -> calls.Completed:
        return self._ask(calls.COMPLETE_HINTS, calls.Hints(hints=hints, plugins=plugins), "reading the hints")

    def rules(self) -> list[RuleInfo]:
        """Those that are installed here."""
        return self._ask(calls.RULES, calls.Nothing(), "loading the rules").rules

    def describe_target(self, target: Target) -> Wanted | None:
        return self._ask(calls.DESCRIBE_TARGET, calls.NamedTarget(target=target), "reading the target").wanted

    def _read_anew(self, script: str, shape: tuple[tuple[str, int], ...], spare_names: bool) -> calls.Reading:
        question = calls.Script(source=prepare(script), shape=dict(shape), spare_names=spare_names)
        return self._ask(calls.READ, question, "reading the script")

    def _profile_anew(self, question: str) -> calls.Profile:
        return self._ask(
            calls.PROFILE, calls.OnDevice.model_validate_json(question), "analysing the function"
        )

    def _ask(self, call: Call[Question, Answer], question: Question, step: str) -> Answer:
        try:
            return self._sandbox.call(call, question, _SECONDS)
        except (ChildFault, PydanticSerializationError) as fault:
            raise BadInput(f"{step} failed: {fault}") from None
