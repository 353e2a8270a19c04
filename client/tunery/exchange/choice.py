"""Chooses what is exported for one workload: its best, or else the fastest that stock TVM can replay."""

from collections.abc import Callable

from tunery.backend import Backend, submitted
from tunery.exchange import calls
from tunery_core.devices import Device
from tunery_core.errors import BadInput, Denied
from tunery_core.wire import Exportable, Frozen, Job, JobRequest, LookupRequest, Result

_HINTS = 8
# No job is needed if so many of the leading hints have been compared before.
_DECISIVE = 3

Follow = Callable[[str, Job], Job]


class Exported(Frozen):
    """`result` is the slowest that any spelling got, or None. `notes` say what is left out, and why."""

    name: str
    workload: str
    shape: dict[str, int]
    result: str | None
    latency_ms: float | None
    best_ms: float | None
    notes: list[str]


class Choice:
    def __init__(
        self, backend: Backend, child: calls.Child, item: Exportable, device: Device, follow: Follow
    ) -> None:
        self._backend, self._child, self._follow = backend, child, follow
        self._item, self._device = item, device
        self._results = [item.traced] if item.traced else []
        self._best_ms = item.best_ms
        self._notes: list[str] = []

    def export(self) -> tuple[Exported, list[calls.Record]]:
        item = self._item
        if not (item.traced and item.traced.latency_ms == item.best_ms):
            self._try_others(None)
        scripts: list[str | None] = [*item.spellings] or [None]
        made = [found for script in scripts if self._results and (found := self._records(script))]
        if not self._results and not self._notes:
            self._notes.append("stock TVM can replay none of its schedules")
        if made and not item.spellings:
            self._notes.append("only its canonical form is known; `tunery tune` its file, and export again")
        if made and item.other_shapes:
            self._notes.append(
                f"one schedule serves all sizes, so those for {item.other_shapes} more are left out"
            )
        slowest = max((result for result, _ in made), key=_latency, default=None)
        exported = Exported(
            name=item.workload.name,
            workload=item.workload.key,
            shape=item.shape,
            result=slowest.id if slowest else None,
            latency_ms=slowest.latency_ms if slowest else None,
            best_ms=self._best_ms,
            notes=list(dict.fromkeys(self._notes)),
        )
        return exported, [record for _, records in made for record in records]

    def _records(self, script: str | None, may_tune: bool = True) -> tuple[Result, list[calls.Record]] | None:
        cause = ""
        for result in sorted(self._results, key=_latency):
            asked = calls.Spelling(
                script=script, workload=self._item.workload, result=result, device=self._device
            )
            try:
                return result, self._child.ask(calls.RECORDS, asked, "replaying its trace").each
            except BadInput as error:
                cause = error.cause
        # Such as where a function mixes int32 and int64, which some of TVM's primitives refuse.
        if may_tune and self._try_others(script or self._item.workload.script):
            return self._records(script, may_tune=False)
        self._notes.append("one of its spellings is left out: " * (len(self._item.spellings) > 1) + cause)
        return None

    def _try_others(self, script: str | None) -> bool:
        """Has a worker try hints that replay, on `script` if there is one. Returns whether one won."""
        item, sizes = self._item, list(self._item.shape.values())
        search = calls.Search(
            script=script,
            workload=item.workload,
            sizes=sizes,
            device=self._device,
            passed=item.passed,
            count=_HINTS,
        )
        try:
            hints = self._child.ask(calls.SHORTLIST, search, "looking for schedules that replay").hints
        except BadInput as error:
            self._notes += [] if script else [error.cause]
            return False
        if not hints or (not script and all(hint in item.compared for hint in hints[:_DECISIVE])):
            return False
        # A job shows its script to its project, so that must have the workload, and the spelling.
        projects = {job.project for job in self._backend.jobs_for(item.workload.key)}
        if not projects:
            self._notes.append("it has no job, so no project to try other schedules in; `tunery tune` it")
            return False
        # A spelling gives the job its name, but what it calls its symbols is not known here.
        spelled = item.spellings and not sizes and len(projects) == 1
        request = JobRequest(
            script=item.spellings[0] if spelled else item.workload.script,
            project=min(projects),
            shape={f"n{position}": size for position, size in enumerate(sizes)},
            target=self._device.name,
            hints=hints,
        )
        try:
            self._results.append(self._winner(request))
        except (BadInput, Denied) as error:
            self._notes.append(f"schedules that stock TVM can replay could not be tried: {error}")
            return False
        # The winner may have become the best.
        (best,) = self._backend.lookup(
            LookupRequest(scripts=[request.script], target=request.target, shape=request.shape)
        )
        self._best_ms = best.latency_ms if best else self._best_ms
        return True

    def _winner(self, request: JobRequest) -> Result:
        with submitted(self._backend, [request]) as (job,):
            if job.stalled and not self._backend.works_itself:
                raise BadInput(job.stalled)
            job = self._follow(self._item.workload.name, job)
        if job.best is None or job.best.trace is None:
            raise BadInput(job.error or f"job {job.id} ended without one")
        return job.best


def _latency(result: Result) -> float:
    return result.latency_ms or 0
