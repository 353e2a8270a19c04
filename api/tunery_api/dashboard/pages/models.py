"""The list of models, and one tuning of a model: where its time goes, and what is left as it was."""

from dataclasses import dataclass

from pydantic import Field
from starlette.responses import Response

from tunery_api.dashboard import checks
from tunery_api.dashboard.visit import Visit
from tunery_core.devices import EMULATED
from tunery_core.errors import NotFound
from tunery_core.tuned_models import Model, ModelKernel, shares
from tunery_core.wire import Input
from tunery_db import models, results
from tunery_db.records import Slot
from tunery_db.views import activity, tuned_models

_ROWS = 40
_RELATIVES = 30
_DEVICES = 6


class ListOptions(Input):
    q: str = Field(default="", max_length=200)
    before: int | None = Field(default=None, ge=-(2**63), lt=2**63)


class Options(Input):
    # The position of one of its shapes.
    shape: int = Field(default=0, ge=0)


@dataclass(frozen=True)
class Line:
    kernel: ModelKernel
    slot: Slot | None
    # Its job, while that is in flight.
    job: activity.JobLine | None
    # Without a result, that of the job's best trial so far.
    ms: float
    share: float | None
    unserved: str | None


def listing(visit: Visit) -> Response:
    options = visit.options(ListOptions)
    found = tuned_models.latest(
        visit.db, visit.projects, options.q.lower().split(), _ROWS + 1, options.before
    )
    following = str(list(found)[_ROWS - 1]) if len(found) > _ROWS else None
    return visit.render(
        "models.html", options=options, rows=list(found.values())[:_ROWS], following=following
    )


def show(visit: Visit, id: str) -> Response:
    db, point = visit.db, visit.options(Options).shape
    model = models.get(db, id, visit.reach)
    if point >= len(model.shapes):
        raise NotFound("this model was not tuned at that shape")
    lines, namesakes = _lines(visit, model, point), tuned_models.namesakes(db, model, _RELATIVES)
    elsewhere = [other for other in namesakes if other.graph == model.graph and other.device != model.device]
    beside = [model, *(models.get(db, other.id, visit.reach) for other in elsewhere[: _DEVICES - 1])]
    beside.sort(key=lambda each: (each.device.endswith(EMULATED), each.device))
    return visit.render(
        "model.html",
        model=model,
        point=point,
        checked=checks.of_model(model, point),
        verified_on=checks.standing_of(model, point),
        lines=[line for line in lines if line.kernel.result or not line.kernel.problem],
        untuned=[line for line in lines if line.kernel.problem and not line.kernel.result],
        total=sum(line.kernel.calls * line.ms for line in lines),
        beside=[(each, *_by_name(each, point)) for each in beside],
        newest=next((o for o in namesakes if (o.graph, o.device) == (model.graph, model.device)), model),
        graphs=[other for other in namesakes if other.graph != model.graph],
        history=tuned_models.history(db, model, _RELATIVES),
    )


def _lines(visit: Visit, model: Model, point: int) -> list[Line]:
    kernels, own = [kernel for kernel in model.kernels if kernel.point == point], frozenset([model.project])
    named = {kernel.job for kernel in kernels if kernel.job and model.status == "running"}
    flying = {id: job for id, job in activity.jobs_by_id(visit.db, named, own).items() if not job.ended_at}
    unserved = results.why_unserved(
        visit.db, [kernel.result for kernel in kernels if kernel.result], own
    ).reasons
    jobs = [flying.get(kernel.job or "") for kernel in kernels]
    times = [kernel.ms or (job and job.leading_ms) or 0 for kernel, job in zip(kernels, jobs, strict=True)]
    lines = [
        Line(kernel, _slot(model, kernel), job, ms, share, unserved.get(kernel.result or ""))
        for kernel, job, ms, share in zip(kernels, jobs, times, shares(kernels, times), strict=True)
    ]
    return sorted(lines, key=lambda line: -(line.share or 0))


def _slot(model: Model, kernel: ModelKernel) -> Slot | None:
    if kernel.workload is None or kernel.tvm_version is None:
        return None
    return Slot(kernel.workload, tuple(kernel.sizes), model.device, kernel.tvm_version, kernel.pack)


def _by_name(model: Model, point: int) -> tuple[dict[str, ModelKernel], float]:
    """Its kernels that have a result, and the time of all their calls."""
    tuned = {kernel.name: kernel for kernel in model.kernels if kernel.point == point and kernel.result}
    return tuned, sum(kernel.calls * kernel.ms for kernel in tuned.values())
