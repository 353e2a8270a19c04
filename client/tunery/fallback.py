"""Tells a user that only the general rule applied to a function, and why."""

import contextlib
from collections import defaultdict

from tunery.backend import Backend
from tunery_core.errors import Error
from tunery_core.wire import ExplainRequest, Job, JobRequest


def fallback_notice(backend: Backend, request: JobRequest, job: Job) -> str | None:
    """None where another rule won, was tried and lost, or was left out by the caller's hints."""
    if request.hints or job.best is None or not job.best.rule.endswith("_general"):
        return None
    # The result stands without it.
    with contextlib.suppress(Error):
        explained = backend.explain(ExplainRequest(script=request.script, **request.question()))
        if all(candidate.hint["rule"] == job.best.rule for candidate in explained.hints):
            rules = defaultdict(list)
            for rule, reason in explained.not_applicable.items():
                rules[reason].append(rule)
            lines = [f"  {', '.join(names)}: {reason}" for reason, names in rules.items()]
            return "\n".join([f"only {job.best.rule} applies, which keeps the script's own loops", *lines])
    return None
