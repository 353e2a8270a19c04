"""The overview, and the workers."""

from collections import Counter

from starlette.responses import Response

from tunery_api.dashboard.visit import Visit
from tunery_core.devices import EMULATED
from tunery_db.views import activity, bests, tuned_models

_SHOWN = 6


def overview(visit: Visit) -> Response:
    db, complete = visit.db, visit.summarizer.catch_up()
    projects = visit.projects
    counts, workers = activity.jobs_in_flight(db, projects), activity.worker_lines(db, projects)
    return visit.render(
        "overview.html",
        complete=complete,
        counts=counts,
        flying=[
            job
            for s in ("running", "queued")
            if s in counts
            for job in activity.latest_jobs(db, projects, s, _SHOWN)
        ],
        workers=workers,
        models=list(tuned_models.latest(db, projects, (), _SHOWN // 2).values()),
        waiting=sum(backlog.tasks for backlog in activity.backlogs(db, projects)),
        timed=bests.select(db, bests.Selection(projects, timed=True), _SHOWN),
        emulated=bests.select(db, bests.Selection(projects, timed=False), _SHOWN // 2),
        failed_jobs=activity.latest_jobs(db, projects, "failed", _SHOWN // 2),
        failed_trials=activity.latest_failed_trials(db, projects, _SHOWN // 2),
        any_job=bool(activity.latest_jobs(db, projects, None, 1)),
        shown=_SHOWN,
    )


def workers(visit: Visit) -> Response:
    lines = activity.worker_lines(visit.db, visit.projects)
    backlogs = {backlog.device: backlog for backlog in activity.backlogs(visit.db, visit.projects)}
    live = Counter(worker.device for worker in lines if worker.alive and not worker.draining)
    emulating = sum(worker.alive and worker.emulates and not worker.draining for worker in lines)
    queues = [
        (device, emulating if device.endswith(EMULATED) else live[device], backlogs.get(device))
        for device in sorted({*backlogs, *(worker.device for worker in lines)})
    ]
    return visit.render("workers.html", workers=lines, queues=queues)
