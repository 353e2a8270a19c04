"""The rules whose hint is a whole trace, for the canonical script. They propose nothing.

The ledger, the checks and the final then treat an imported record as any other candidate.
"""

from typing import Any, NoReturn

from pydantic import field_validator
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.errors import BadInput
from tunery_core.ir import same
from tunery_rules.analysis.function import Analysis
from tunery_rules.hints import Hint, InvalidHint, NotApplicable, Rule
from tunery_rules.imported.allowlist import check_trace
from tunery_rules.imported.replay import replay


class TraceHint(Hint):
    """A schedule from `tunery import`. The rule proposes nothing."""

    # TVM's JSON trace, for the canonical script.
    trace: list[Any]

    @field_validator("trace")
    @classmethod
    def _allowed(cls, trace: list[Any]) -> list[Any]:
        try:
            check_trace(trace)
        except BadInput as error:
            raise ValueError(error.cause) from None
        return trace

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


def _unknown(*_: Any) -> NoReturn:
    raise NotApplicable("it takes a given trace, and knows nothing of it beforehand")


def schedule(analysis: Analysis, device: Device, hint: TraceHint) -> Schedule:
    sch = replay(analysis.as_written.func, hint.trace)
    for before, after in zip(analysis.func.params, sch.mod["main"].params, strict=True):
        if not (before.same_as(after) or same(before.ty, after.ty)):
            raise InvalidHint(f"the trace changes the layout of the parameter {before.name}")
    return sch


CPU, CUDA = (
    Rule(f"{kind}_imported", kind, TraceHint, _unknown, _unknown, schedule) for kind in ("cpu", "cuda")
)
