"""The list of jobs, and one job as it runs."""

from http import HTTPStatus
from urllib.parse import quote

from pydantic import Field
from starlette.responses import RedirectResponse, Response

from tunery_api.dashboard import charts
from tunery_api.dashboard.rendering import workload_url
from tunery_api.dashboard.trials import cost, passed
from tunery_api.dashboard.visit import Visit
from tunery_core.wire import Input, JobStatus
from tunery_db import jobs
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
    skip = visit.options(JobOptions).skip
    # The job first: if it has ended, the trials that are read after it are all of them.
    job, line = jobs.get(visit.db, id, visit.projects), activity.job_line(visit.db, id, visit.projects)
    trials = history.trial_lines(visit.db, [id])
    total = len(trials) if job.ended else min(job.trials_total, max(64, 2 * len(trials)))
    winner = job.best.hint if job.best else None
    chart = charts.progress(
        trials, total, not line.emulated, winner, lambda trial: workload_url(line, b=trial.id) + "#compare"
    )
    return visit.render(
        "job.html",
        job=job,
        line=line,
        chart=chart,
        leading=min(map(cost, passed(trials)), default=None),
        failures=sum(trial.status != "ok" for trial in trials),
        rows=trials[::-1][skip : skip + _ROWS],
        following=skip + _ROWS if skip + _ROWS < len(trials) else None,
        has_asked=not job.ended and activity.has_asked_for(visit.db, id, visit.user),
    )


def cancel(visit: Visit, id: str) -> Response:
    jobs.cancel(visit.db, id, visit.user)
    return RedirectResponse(f"/jobs/{quote(id)}", HTTPStatus.SEE_OTHER)
