"""What a user should know of a job that succeeded: that a rule failed throughout, or that none applied."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from tunery.backend import Backend
from tunery_core.errors import Error
from tunery_core.wire import ExplainRequest, Job, JobRequest


def notices(backend: Backend, request: JobRequest, job: Job) -> list[str]:
    # The result stands without them.
    with contextlib.suppress(Error):
        return [*_failed_rules(backend, job), *filter(None, [_only_general(backend, request, job)])]
    return []


def _failed_rules(backend: Backend, job: Job) -> Iterator[str]:
    """A hint that doesn't fit is no fault of its rule."""
    if job.best is None or not job.trials_done:
        return
    by_rule = defaultdict(list)
    for trial in backend.trials(job.id):
        if trial.status != "invalid":
            by_rule[trial.rule].append(trial)
    for rule, trials in by_rule.items():
        if all(trial.status != "ok" for trial in trials):
            yield f"every trial of {rule} failed, the first as {trials[0].status}: {trials[0].message}"


def _only_general(backend: Backend, request: JobRequest, job: Job) -> str | None:
    """None where another rule won, was tried and lost, or was left out by the caller's hints."""
    if request.hints or job.best is None or not job.best.rule.endswith("_general"):
        return None
    explained = backend.explain(ExplainRequest(script=request.script, **request.question()))
    if any(candidate.hint["rule"] != job.best.rule for candidate in explained.hints):
        return None
    rules = defaultdict(list)
    for rule, reason in explained.not_applicable.items():
        rules[reason].append(rule)
    lines = [f"  {', '.join(names)}: {reason}" for reason, names in rules.items()]
    return "\n".join([f"only {job.best.rule} applies, which keeps the script's own loops", *lines])
