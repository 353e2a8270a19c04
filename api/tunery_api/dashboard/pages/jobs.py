"""The list of jobs, those that were sent together, and one job as it runs."""

from http import HTTPStatus
from urllib.parse import quote

from pydantic import Field
from starlette.responses import RedirectResponse, Response

from tunery_api.dashboard import charts, checks
from tunery_api.dashboard.evidence import evidence, unserved_hints
from tunery_api.dashboard.rendering import workload_url
from tunery_api.dashboard.trials import cost, passed
from tunery_api.dashboard.visit import Visit
from tunery_core.wire import Input, JobStatus
from tunery_db import batches, jobs
from tunery_db.records import Slot, digest
from tunery_db.trials import races_of
from tunery_db.views import activity, history

_ROWS = 40


class ListOptions(Input):
    status: JobStatus | None = None
    before: int | None = Field(default=None, ge=-(2**63), lt=2**63)


class JobOptions(Input):
    # How many of the latest trials the table passes over.
    skip: int = Field(default=0, ge=0)


def listing(visit: Visit) -> Response:
    options = visit.options(ListOptions)
    rows = activity.latest_jobs(visit.db, visit.projects, options.status, _ROWS + 1, options.before)
    following = str(rows[_ROWS - 1].number) if len(rows) > _ROWS else None
    return visit.render("jobs.html", options=options, rows=rows[:_ROWS], following=following)


def show(visit: Visit, id: str) -> Response:
    db, skip = visit.db, visit.options(JobOptions).skip
    # The job first: if it has ended, the trials that are read after it are all of them.
    job, line = jobs.get(db, id, visit.reach), activity.job_line(db, id, visit.reach)
    trials, races = history.trial_lines(db, [id]), races_of(db, [id]).get(id)
    total = len(trials) if job.ended else min(job.trials_total, max(64, 2 * len(trials)))
    served = job.best.hint if job.best else None
    winner = races.winner if races else served
    unserved = unserved_hints(trials, history.unserved_in(db, Slot.of(line), visit.reach), served)
    found = evidence(winner, races, [*_inherited(visit, line), *trials] if races else [], unserved)
    chart = charts.progress(
        trials,
        total,
        not line.emulated,
        winner,
        lambda trial: workload_url(line, b=trial.id) + "#compare",
        unserved,
    )
    checked = job.best and checks.of_result(job.best, history.origin_of(db, job.best.id).loaded)
    return visit.render(
        "job.html",
        job=job,
        line=line,
        checked=checked or checks.of_trials(job.device, trials),
        chart=chart,
        evidence=found,
        rounds=charts.rounds(found),
        unserved=unserved,
        leading=min(
            (cost(t) for t in passed(trials) if not unserved or digest(t.hint) not in unserved), default=None
        ),
        failures=sum(trial.status != "ok" for trial in trials),
        rows=trials[::-1][skip : skip + _ROWS],
        following=skip + _ROWS if skip + _ROWS < len(trials) else None,
        waiting=[] if job.ended else activity.waiting_for(db, [id]),
    )


def _inherited(visit: Visit, job: activity.JobLine) -> list[history.TrialLine]:
    """The trials of earlier searches, whose leaders were in its final too."""
    searches = history.searches(visit.db, job.workload, visit.reach)
    earlier = [
        one.number
        for one in searches
        if one.slot == Slot.of(job) and one.number < job.number and not one.given_inputs
    ]
    return (
        history.trial_lines(visit.db, [one.id for one in activity.latest_among(visit.db, earlier)])
        if earlier
        else []
    )


def withdraw(visit: Visit, id: str) -> Response:
    """All of one's own requests, since a double click makes two. A second time it does nothing."""
    jobs.cancel(visit.db, id, visit.user, "own")
    return RedirectResponse(f"/jobs/{quote(id)}", HTTPStatus.SEE_OTHER)


def stop(visit: Visit, id: str) -> Response:
    jobs.cancel(visit.db, id, visit.user, "everyone's")
    return RedirectResponse(f"/jobs/{quote(id)}", HTTPStatus.SEE_OTHER)


def batch(visit: Visit, id: str) -> Response:
    named = batches.job_ids(visit.db, id, visit.reach)
    lines = activity.jobs_by_id(visit.db, named, visit.reach)
    flying = [job.id for job in lines.values() if not job.ended_at]
    rows = [lines[job] for job in named if job in lines]
    return visit.render(
        "batch.html", id=id, rows=rows, flying=flying, waiting=activity.waiting_for(visit.db, flying)
    )


def withdraw_batch(visit: Visit, id: str) -> Response:
    for job in jobs.in_flight(visit.db, batches.job_ids(visit.db, id, visit.user.projects)):
        jobs.cancel(visit.db, job, visit.user, "own")
    return RedirectResponse(f"/batches/{quote(id)}", HTTPStatus.SEE_OTHER)
