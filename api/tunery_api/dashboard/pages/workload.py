"""One workload, at one shape and on one device: the winner, and how it won."""

import json
from collections.abc import Mapping, Sequence
from typing import Literal
from urllib.parse import urlencode

from starlette.responses import Response

from tunery_api.dashboard import charts, checks
from tunery_api.dashboard.code import Listing, listing
from tunery_api.dashboard.evidence import Evidence, evidence, unserved_hints
from tunery_api.dashboard.roofline import roofline
from tunery_api.dashboard.searches import TrialOptions, of_trials
from tunery_api.dashboard.snippet import snippet
from tunery_api.dashboard.spelling import as_written
from tunery_api.dashboard.visit import Visit
from tunery_backends.registry import BACKENDS
from tunery_core.devices import Device
from tunery_core.errors import BadInput, NotFound
from tunery_core.races import Races
from tunery_core.upkeep import WithdrawRequest
from tunery_core.versions import tvm_version
from tunery_core.wire import Result
from tunery_db import results
from tunery_db.names import get_workload
from tunery_db.records import Projects, Slot
from tunery_db.trials import races_of
from tunery_db.views import activity, bests, history, tuned_models
from tunery_db.views.history import TrialLine

_NEIGHBOURS = 50
_MODELS = 30


class Options(TrialOptions):
    device: str | None = None
    sizes: str | None = None
    tvm: str | None = None
    pack: bool = False
    code: Literal["hint", "schedule", "source"] = "schedule"


def show(visit: Visit, key: str) -> Response:
    return visit.preferring_chosen(lambda projects: _show(visit, key, visit.options(Options), projects))


def _show(visit: Visit, key: str, options: Options, projects: Projects) -> Response:
    db = visit.db
    workload = get_workload(db, key, projects)
    visit.summarizer.summarize(key)
    summaries = {Slot.of(summary): summary for summary in bests.of_workload(db, key, projects)}
    searches = history.searches(db, key, projects)
    # The timed come first, then those that have a result, then the latest.
    ranked = sorted(summaries, key=lambda slot: (not summaries[slot].timed, -summaries[slot].created_at))
    slots = list(dict.fromkeys([*ranked, *(search.slot for search in searches)]))
    slot = _chosen(slots, options)
    device, best = history.device_named(db, slot.device), results.best(db, slot, workload.symbols)
    summary = next((each for each in summaries.values() if best and each.result == best.id), None)
    behind = history.searches_behind(db, slot, searches)
    jobs = activity.latest_among(db, [search.number for search in behind])
    trials = history.trial_lines(db, [job.id for job in jobs])
    try:
        profile, unprofiled = visit.service.reader.profile(workload, slot.sizes, device), None
    except BadInput as error:
        profile, unprofiled = None, str(error)
    some = bests.select(db, bests.Selection(projects, device=slot.device, sort="device"), _NEIGHBOURS)
    others = [
        other
        for other in some
        if other.result != (best and best.id) and other.tvm_version == slot.tvm_version
    ]
    written = as_written(visit, workload, slot.sizes, projects)
    unserved, hint = history.unserved_in(db, slot, projects), best.hint if best else None
    barred, raced = unserved_hints(trials, unserved, hint), races_of(db, [job.id for job in jobs])
    origin = history.origin_of(db, best.id) if best else None
    finals: list[tuple[activity.JobLine | None, Evidence]] = [
        (job, evidence(raced[job.id].winner, raced[job.id], _up_to(job, jobs, trials), barred))
        for job in _finals(best, jobs, raced)
    ]
    told = finals or [(None, evidence(hint, None, trials, barred))]
    program = best and snippet(written, slot, best, profile, visit.server, visit.needs_token)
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
        checked=checks.of_result(best, origin.loaded)
        if best and origin
        else checks.of_trials(slot.device, trials),
        gain=origin and origin.gain,
        finals=[(job, found, charts.rounds(found)) for job, found in told],
        unserved=unserved,
        barred=barred,
        uses=tuned_models.using(db, key, projects, _MODELS),
        parameter_names=written.parameters,
        code=best and _code(best, device, options.code),
        snippet=program and listing(program, "python"),
        profile=profile,
        unprofiled=unprofiled,
        roofline=profile and roofline(device, profile, best.latency_ms if best else None, others),
        jobs=jobs,
        older_jobs=len(behind) - len(jobs),
        tune_again=_submit_url(slot, len(trials)),
        **of_trials(
            trials,
            slot,
            not device.emulated,
            hint,
            options,
            told[0][1],
            [raced[job.id] for job in jobs if job.id in raced],
            barred,
        ),
    )


def withdraw(visit: Visit, result: str) -> Response:
    """A second click finds it gone, and changes nothing."""
    if not results.why_unserved(visit.db, [result], visit.user.projects).reasons:
        request = WithdrawRequest.checked({"reason": visit.form.get("reason", "").strip()})
        visit.service.withdraw(result, request, visit.user)
    return visit.back("/results")


def _finals(
    best: Result | None, jobs: Sequence[activity.JobLine], raced: Mapping[str, Races]
) -> list[activity.JobLine]:
    """The job whose final gave the best its latency, and the latest that it has won since."""
    won = [job for job in jobs if best and job.result == best.id and job.id in raced]
    deciding = [job for job in won if best and raced[job.id].latency_ms == best.latency_ms][-1:]
    return deciding + [job for job in won[:1] if job not in deciding]


def _up_to(
    last: activity.JobLine, jobs: Sequence[activity.JobLine], trials: Sequence[TrialLine]
) -> list[TrialLine]:
    ids = {job.id for job in jobs if job.number <= last.number}
    return [trial for trial in trials if trial.job in ids]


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
    sizes = slot.columns()["sizes"]
    fields = {"workload": slot.workload, "device": slot.device, "sizes": sizes, "pack": "on" * slot.pack}
    budget = min(2 * trials, 1024) or ""
    return (
        f"/submit?{urlencode({name: value for name, value in {**fields, 'trials': budget}.items() if value})}"
    )
