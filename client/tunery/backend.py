"""Where the client's requests go: to a server, or to the embedded default."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol

from tunery_core.devices import Device
from tunery_core.dump.entries import Entry, Loaded, LoadRequest
from tunery_core.errors import BadInput, Error
from tunery_core.plans import Explanation, RuleInfo
from tunery_core.settings import Settings, load_settings
from tunery_core.tuned_models import ListedModel, ModelRequest
from tunery_core.upkeep import (
    AuditEntry,
    Change,
    Deleted,
    DeviceRequest,
    Fit,
    FitRequest,
    Identity,
    ListedDevice,
    Pruned,
    PruneRequest,
    Stale,
    StaleRequest,
    Token,
    TokenRequest,
    Withdrawal,
    WithdrawRequest,
)
from tunery_core.wire import (
    ExplainRequest,
    Exportable,
    Job,
    JobRequest,
    ListedJob,
    Lookup,
    LookupRequest,
    Page,
    Question,
    Result,
    ResultIds,
    SizesRequest,
    Trial,
    TunedSizes,
    Unserved,
    Worker,
    Workload,
)


class Backend(Protocol):
    # Whether `working_on` starts a worker, so that a job which has none isn't stuck.
    works_itself: bool

    def check(self, request: JobRequest) -> None:
        """Raises BadInput if `submit` would, as far as can be told. Stores nothing."""

    def submit(self, request: JobRequest, *, inputs: bytes | None = None) -> Job:
        """`inputs` is a file from `numpy.savez`."""

    def working_on(self, job: Job) -> contextlib.AbstractContextManager[object]:
        """While inside, someone works on the job."""

    def wait_for_news(self, job: str) -> None:
        """Returns when the job is worth another look."""

    def job(self, job: str) -> Job: ...

    def jobs(self, limit: int, projects: Collection[str] | None = None) -> list[ListedJob]: ...

    def jobs_for(self, workload: str) -> list[ListedJob]:
        """In all of the caller's projects, with brief bests."""

    def trials(self, job: str) -> list[Trial]: ...

    def cancel(self, job: str) -> Job: ...

    def save_model(self, request: ModelRequest, id: str | None = None) -> ListedModel:
        """Without an `id`, as a new tuning."""

    def lookup(self, request: LookupRequest) -> list[Result | None]: ...

    def looked_up(self, request: LookupRequest) -> Lookup:
        """As `lookup`, with a word on each miss."""

    def why_unserved(self, request: ResultIds) -> Unserved: ...

    def changes(
        self, since: datetime | None, projects: Collection[str] | None, cursor: str | None
    ) -> Page[Change]: ...

    def stale(self, request: StaleRequest) -> Page[Stale]: ...

    def retune_stale(self, request: StaleRequest) -> Page[ListedJob]: ...

    def lookup_sizes(self, request: SizesRequest) -> TunedSizes: ...

    def explain(self, request: ExplainRequest) -> Explanation: ...

    def rules(self) -> list[RuleInfo]: ...

    def fit(self, request: FitRequest) -> Fit: ...

    def workers(self) -> list[Worker]: ...

    def drain(self, worker: str) -> Worker: ...

    def devices(self) -> list[ListedDevice]: ...

    def set_device(self, name: str, request: DeviceRequest) -> ListedDevice: ...

    def identity(self) -> Identity: ...

    def audit(self, since: datetime | None, cursor: str | None) -> Page[AuditEntry]: ...

    def workloads(
        self, limit: int, cursor: str | None, projects: Collection[str] | None
    ) -> Page[Workload]: ...

    def delete(self, key: str, projects: Collection[str] | None = None) -> Deleted: ...

    def create_token(self, request: TokenRequest) -> Token: ...

    def tokens(self) -> list[Token]: ...

    def revoke_tokens(self, id_or_name: str) -> list[Token]: ...

    def withdraw(self, result: str, request: WithdrawRequest) -> Withdrawal: ...

    def prune(self, request: PruneRequest) -> Pruned: ...

    def device(self, question: Question) -> Device: ...

    def lookup_device(self, question: Question) -> Device:
        """As `device`, but a GPU that is unknown is NotFound."""

    def exportable(self, device: str, cursor: str | None) -> Page[Exportable]: ...

    def dump(self, cursor: str | None, projects: Collection[str] | None = None) -> Page[Entry]: ...

    def load(self, request: LoadRequest) -> Loaded: ...


def default_backend(threads: int | None = None) -> Backend:
    """`threads` are those of this machine's CPU, in the place of the settings'."""
    settings = load_settings()
    return _backend_for(settings.model_copy(update={"threads": threads}) if threads else settings)


@functools.cache
def _backend_for(settings: Settings) -> Backend:
    """Kept for the life of the process, so that its children stay warm."""
    # Imported here, so that asking a server loads no database driver, and the embedded default no httpx.
    if settings.server:
        from tunery.remote import Remote

        return Remote(settings.server, settings.token, settings.project)
    from tunery.embedded import Embedded

    return Embedded(settings)


def inputs_for(inputs: Sequence[Any] | Mapping[str, Any] | None) -> bytes | None:
    if inputs is None:
        return None
    # Imported here, since a lookup has no use for NumPy.
    from tunery_core.arrays import inputs_file

    return inputs_file(inputs)


@contextlib.contextmanager
def submitted(
    backend: Backend, requests: Sequence[JobRequest], inputs: bytes | None = None
) -> Iterator[list[Job]]:
    """Submits all or, if one is bad, none. On Ctrl-C it leaves those that are still in flight."""
    if len(requests) > 1 and inputs is not None:
        raise BadInput(f"inputs are for one function at one shape, and this is {len(requests)} jobs")
    if len(requests) > 1:
        for request in requests:
            backend.check(request)
    jobs: list[Job] = []
    try:
        jobs.extend(backend.submit(request, inputs=inputs) for request in requests)
        yield jobs
    except (KeyboardInterrupt, BadInput):
        for job in jobs:
            with contextlib.suppress(Error):
                backend.cancel(job.id)
        raise


def follow(backend: Backend, job: Job, on_progress: Callable[[Job], None] = lambda job: None) -> Job:
    """Returns the ended job, in this caller's names."""
    name, symbols = job.name, list(job.shape)
    if not job.ended:
        with backend.working_on(job):
            while not job.ended:
                on_progress(job)
                backend.wait_for_news(job.id)
                job = backend.job(job.id)
    return job.named(name, symbols)
