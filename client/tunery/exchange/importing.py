"""Imports MetaSchedule's records. Each becomes a hint, which a worker checks and times like any other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tunery.backend import Backend, submitted
from tunery.exchange import calls
from tunery.exchange.foreign import Claim, Selection, modules_in
from tunery_core.devices import Device
from tunery_core.errors import BadInput
from tunery_core.wire import Frozen, Job, JobRequest, Json, LookupRequest, Question, TrialStatus


class Verdict(Frozen):
    """Of the record at a line. One that is `refused` never came to a trial."""

    line: int
    status: TrialStatus | Literal["refused", "not_run"]
    latency_ms: float | None = None
    message: str | None = None


class Imported(Frozen):
    """Of the workload at a line. `result` is its fastest record's, if one passed."""

    line: int
    name: str | None = None
    workload: str | None = None
    job: str | None = None
    records: list[Verdict] = []  # noqa: RUF012
    result: str | None = None
    latency_ms: float | None = None
    is_best: bool = False
    best_ms: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class _Trying:
    so_far: Imported
    request: JobRequest
    hints: dict[int, Json]


def import_records(
    backend: Backend,
    folder: Path,
    selection: Selection,
    question: Question,
    device: Device,
    project: str | None,
    follow: Callable[[str, Job], Job],
) -> Iterator[Imported]:
    waiting = []
    with calls.started() as child:
        for index, (line, module) in enumerate(modules_in(folder)):
            if claims := selection.claims.get(index):
                prepared = _prepare(child, line, module, claims, question, device)
                if isinstance(prepared, _Trying):
                    waiting.append(prepared)
                else:
                    yield prepared
    requests = [trying.request.model_copy(update={"project": project}) for trying in waiting]
    with submitted(backend, requests) as jobs:
        for trying, job in zip(waiting, jobs, strict=True):
            yield _outcome(backend, trying, follow(job.name, job))


def _prepare(
    child: calls.Child, line: int, module: str | None, claims: list[Claim], question: Question, device: Device
) -> _Trying | Imported:
    if module is None:
        return Imported(line=line, error="the line is cut short, damaged or too long")
    encoded = calls.Encoded(module=module, shape=question.shape or {})
    try:
        decoded = child.ask(calls.DECODE, encoded, "reading its module")
    except BadInput as error:
        return Imported(line=line, error=error.cause)
    hints, refused = {}, []
    for claim in claims:
        try:
            foreign = calls.Foreign(**dict(encoded), trace=claim.trace)
            trace = child.ask(calls.TRANSLATE, foreign, "replaying its trace").trace
            hints[claim.line] = {"rule": f"{device.kind}_imported", "trace": trace}
        except BadInput as error:
            refused.append(Verdict(line=claim.line, status="refused", message=error.cause))
    so_far = Imported(line=line, name=decoded.workload.name, workload=decoded.workload.key, records=refused)
    if not hints:
        return so_far.model_copy(update={"error": "none of its records can be replayed"})
    request = JobRequest(
        script=decoded.script,
        target=question.target,
        emulate=question.emulate,
        shape={symbol: encoded.shape[symbol] for symbol in decoded.workload.symbols},
        hints=list(hints.values()),
    )
    return _Trying(so_far, request, hints)


def _outcome(backend: Backend, trying: _Trying, job: Job) -> Imported:
    trials, verdicts = backend.trials(job.id), list(trying.so_far.records)
    for line, hint in trying.hints.items():
        trial = next((trial for trial in trials if trial.hint == hint), None)
        fields = trial.model_dump(include={"status", "latency_ms", "message"}) if trial else {}
        verdicts.append(Verdict.model_validate({"line": line, "status": "not_run", **fields}))
    news: Json = {"job": job.id, "records": sorted(verdicts, key=lambda verdict: verdict.line)}
    if job.best is None:
        judged = job.status == "failed" and all(v.status not in ("ok", "not_run") for v in verdicts)
        news["error"] = "none of its records passed" if judged else job.error or "its job was cancelled"
    else:
        asked = trying.request.model_dump(include={"target", "shape", "emulate"})
        (best,) = backend.lookup(LookupRequest(scripts=[trying.request.script], **asked))
        news |= {"result": job.best.id, "latency_ms": job.best.latency_ms}
        news |= {"is_best": best.id == job.best.id, "best_ms": best.latency_ms} if best else {}
    return trying.so_far.model_copy(update=news)
