"""One workload, at one shape and on one device: the winner, and how it won."""

import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal
from urllib.parse import urlencode

from pydantic import Field
from starlette.responses import Response

from tunery_api.dashboard import charts
from tunery_api.dashboard.code import Listing, listing
from tunery_api.dashboard.rendering import workload_url
from tunery_api.dashboard.roofline import roofline
from tunery_api.dashboard.snippet import snippet
from tunery_api.dashboard.trials import cost, differences, passed, varied_fields
from tunery_api.dashboard.visit import Visit
from tunery_backends.registry import BACKENDS
from tunery_core import limits
from tunery_core.devices import Device
from tunery_core.errors import BadInput, NotFound
from tunery_core.versions import tvm_version
from tunery_core.wire import Input, Json, Result
from tunery_db import results
from tunery_db.names import get_workload
from tunery_db.records import Slot
from tunery_db.views import activity, bests, history
from tunery_db.views.history import TrialLine

_JOBS = 50
_LEADERS = 8
_CHOICES = 200
_FAILURES = 50
_NEIGHBOURS = 50


class Options(Input):
    device: str | None = None
    sizes: str | None = None
    tvm: str | None = None
    pack: bool = False
    code: Literal["hint", "schedule", "source"] = "schedule"
    rule: str | None = None
    # The two trials to compare.
    a: int | None = None
    b: int | None = None
    # How many failed trials to pass over.
    skip: int = Field(default=0, ge=0)


def show(visit: Visit, key: str) -> Response:
    db, options = visit.db, visit.options(Options)
    workload = get_workload(db, key, visit.projects)
    visit.summarizer.summarize(key)
    summaries = {Slot.of(summary): summary for summary in bests.of_workload(db, key, visit.projects)}
    searches = history.searches(db, key, visit.projects)
    # The timed come first, then those that have a result, then the latest.
    ranked = sorted(summaries, key=lambda slot: (not summaries[slot].timed, -summaries[slot].created_at))
    slots = list(dict.fromkeys([*ranked, *(search.slot for search in searches)]))
    slot = _chosen(slots, options)
    device, best = history.device_named(db, slot.device), results.best(db, slot, workload.symbols)
    summary = next((each for each in summaries.values() if best and each.result == best.id), None)
    behind = history.searches_behind(db, slot, searches)
    jobs = _latest(activity.jobs_among(db, [search.number for search in behind[:_JOBS]]))
    trials = history.trial_lines(db, [job.id for job in jobs])
    try:
        profile, unprofiled = visit.service.reader.profile(workload, slot.sizes, device), None
    except BadInput as error:
        profile, unprofiled = None, str(error)
    some = bests.select(db, bests.Selection(visit.projects, device=slot.device, sort="device"), _NEIGHBOURS)
    others = [
        other
        for other in some
        if other.result != (best and best.id) and other.tvm_version == slot.tvm_version
    ]
    program = best and snippet(workload, slot, best, profile, visit.server, visit.needs_token)
    return visit.render(
        "workload.html",
        options=options,
        workload=workload,
        script=listing(workload.script, "python"),
        slot=slot,
        shapes=_by_shape(slots, slot),
        beside=[(each, summaries.get(each)) for each in slots if _is_beside(each, slot, summaries)],
        device=device,
        best=best,
        summary=summary,
        code=best and _code(best, device, options.code),
        snippet=program and listing(program, "python"),
        profile=profile,
        unprofiled=unprofiled,
        roofline=profile and roofline(device, profile, best.latency_ms if best else None, others),
        jobs=jobs,
        older_jobs=len(behind) - len(jobs),
        tune_again=_submit_url(slot, len(trials)),
        **_of_trials(trials, slot, not device.emulated, best.hint if best else None, options),
    )


def _latest(jobs: Sequence[activity.JobLine]) -> list[activity.JobLine]:
    """As many as have no more trials together than one job may."""
    totals = itertools.accumulate(job.trials_kept for job in jobs)
    return [job for job, total in zip(jobs, totals, strict=True) if total <= limits.TRIALS or job is jobs[0]]


def _chosen(slots: Sequence[Slot], options: Options) -> Slot:
    fitting = [
        slot
        for slot in slots
        if options.device in (None, slot.device)
        and options.sizes in (None, slot.columns()["sizes"])
        and options.tvm in (None, slot.tvm_version)
    ]
    if not fitting:
        raise NotFound("this workload was never tuned for that device, shape and version of TVM")
    return min(fitting, key=lambda slot: (slot.tvm_version != tvm_version(), slot.pack != options.pack))


def _by_shape(slots: Sequence[Slot], chosen: Slot) -> list[Slot]:
    """For each shape, the slot that is nearest to the chosen one."""
    nearest: dict[tuple[int, ...], Slot] = {}
    for slot in sorted(slots, key=lambda slot: (slot.sizes, slot != chosen, slot.device != chosen.device)):
        nearest.setdefault(slot.sizes, slot)
    return list(nearest.values())


def _is_beside(slot: Slot, chosen: Slot, summaries: dict[Slot, bests.Summary]) -> bool:
    """A search that allowed packing and found no use for it shows as the plain slot."""
    return slot.sizes == chosen.sizes and (not slot.pack or slot in summaries or slot == chosen)


def _code(best: Result, device: Device, part: str) -> Listing:
    if part == "hint":
        fields = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in best.hint.items())
        return listing("{\n" + ",\n".join(fields) + "\n}", "json")
    if part == "source":
        return listing(best.source, BACKENDS[device.kind].language)
    return listing(best.script, "python")


def _submit_url(slot: Slot, trials: int) -> str:
    """The canonical script names its symbols by position."""
    shape = ",".join(f"n{position}={size}" for position, size in enumerate(slot.sizes))
    fields = {"workload": slot.workload, "device": slot.device, "shape": shape, "pack": "on" * slot.pack}
    budget = min(2 * trials, 1024) or ""
    return (
        f"/submit?{urlencode({name: value for name, value in {**fields, 'trials': budget}.items() if value})}"
    )


def _of_trials(
    trials: list[TrialLine], slot: Slot, timed: bool, hint: Json | None, options: Options
) -> dict[str, Any]:
    good, failed = passed(trials), [trial for trial in trials if trial.status != "ok"]
    leaders = sorted(good, key=cost)
    winner = next((trial for trial in leaders if trial.hint == hint), None)
    rules = list(dict.fromkeys(str(trial.hint["rule"]) for trial in [*filter(None, [winner]), *leaders]))
    rule = options.rule if options.rule and options.rule in rules else next(iter(rules), "")
    by_id = {trial.id: trial for trial in trials}
    left = by_id.get(options.a or 0) or winner or next(iter(leaders + failed), None)
    right = by_id.get(options.b or 0) or next((t for t in good[:1] + leaders + failed if t != left), None)
    pair = [left, right] if left and right else []
    causes: dict[tuple[str, str | None], list[TrialLine]] = defaultdict(list)
    for trial in failed[options.skip : options.skip + _FAILURES]:
        causes[trial.status, trial.message].append(trial)
    page = workload_url(slot)

    def link(trial: TrialLine) -> str:
        return f"{page}&b={trial.id}#compare"

    return {
        "trials": len(trials),
        "winner": winner,
        "first": next(iter(good), None),
        "leaders": [(trial, cost(trial)) for trial in leaders[:_LEADERS]],
        "progress": charts.progress(trials, len(trials), timed, hint, link),
        "rules": rules,
        "rule": rule,
        "fields": [
            (field, charts.by_value(field, timed, hint, link)) for field in varied_fields(trials, rule)
        ],
        "pair": [(trial, cost(trial) if trial.status == "ok" else None) for trial in pair],
        "differences": differences(*pair) if pair else [],
        "choices": {t.id: (t, cost(t)) for t in leaders[:_CHOICES] + failed[:_CHOICES] + pair}.values(),
        "failures": len(failed),
        "causes": causes,
        "more_failures": options.skip + _FAILURES if options.skip + _FAILURES < len(failed) else None,
    }
