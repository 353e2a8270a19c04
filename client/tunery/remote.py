"""A server, over HTTP."""

import contextlib
import json
import ssl
import time
from collections.abc import Collection
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import httpx
from pydantic import BaseModel, ValidationError

from tunery_core import limits
from tunery_core.devices import Device
from tunery_core.dump.entries import Entry, Loaded, LoadRequest
from tunery_core.errors import BadInput, Denied, Error, NotFound, TooLarge, Unavailable
from tunery_core.hosts import is_loopback
from tunery_core.plans import Explanation, RuleInfo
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
from tunery_core.versions import tvm_version
from tunery_core.wire import (
    ExplainRequest,
    Exportable,
    Item,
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
    every_item,
)

Reply = TypeVar("Reply", bound=BaseModel)
Versioned = TypeVar("Versioned", JobRequest, LookupRequest, SizesRequest)

_PATIENCE_SECONDS = 120
_LAST_RECORD_SECONDS = 10
# Sending one of these twice does no harm.
_REPEATABLE_POSTS = ("/v1/lookup", "/v1/lookup/device", "/v1/explain", "/v1/device", "/v1/load")
_POLL_SECONDS = 0.3


class Remote:
    works_itself = False

    def __init__(self, url: str, token: str | None = None, project: str | None = None) -> None:
        self._project = project
        # httpx would quote the header in its error.
        if token and not token.strip().isprintable():
            raise BadInput("the token has a line break or a control character in it")
        headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
            local = is_loopback(base.host.removesuffix(".")) or base.host in ("0.0.0.0", "::")
            self._assumes_tls = "://" not in url and not local and bool(token or base.userinfo)
            base = httpx.URL(f"https://{url}") if self._assumes_tls else base
            # Loading the certificates takes long. Redirects are off, so plain HTTP needs none.
            trusted = base.scheme != "http" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._http = httpx.Client(
                base_url=base,
                headers=headers,
                timeout=httpx.Timeout(300, connect=10),
                verify=trusted,
                # With a transport of its own, it uses no proxy.
                transport=httpx.HTTPTransport(verify=trusted) if local else None,
            )
        except (httpx.InvalidURL, UnicodeError) as error:
            raise BadInput(f"the server's URL or token is not valid: {error}") from None
        self._shown = str(base.copy_with(userinfo=b""))
        self._has_answered = False

    def check(self, request: JobRequest) -> None:
        question = request.model_dump(include={"target", "shape", "emulate", "pack"})
        if self.lookup(LookupRequest(scripts=[request.script], **question)) == [None]:
            # A GPU that the server lacks is only a miss to a lookup, and a job for it is refused.
            self.device(Question(**question))

    def submit(self, request: JobRequest, *, inputs: bytes | None = None) -> Job:
        own = request.model_copy(update={"project": request.project or self._project})
        return self._ask(Job, "POST", "/v1/jobs", _for_this_tvm(own), inputs=inputs)

    def working_on(self, job: Job) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def wait_for_news(self, job: str) -> None:
        time.sleep(_POLL_SECONDS)

    def job(self, job: str) -> Job:
        return self._ask(Job, "GET", f"/v1/jobs/{_segment('job', job)}")

    def jobs(self, limit: int, projects: Collection[str] | None = None) -> list[ListedJob]:
        return self._list(Page[ListedJob], "/v1/jobs", limit, project=projects)

    def jobs_for(self, workload: str) -> list[ListedJob]:
        return self._list(Page[ListedJob], "/v1/jobs", workload=workload, brief="true")

    def trials(self, job: str) -> list[Trial]:
        return self._list(Page[Trial], f"/v1/jobs/{_segment('job', job)}/trials")

    def cancel(self, job: str) -> Job:
        return self._ask(Job, "POST", f"/v1/jobs/{_segment('job', job)}/cancel", patience=0)

    def save_model(self, request: ModelRequest, id: str | None = None) -> ListedModel:
        own = request.model_copy(update={"project": request.project or self._project})
        method, path = ("PUT", f"/v1/models/{_segment('model', id)}") if id else ("POST", "/v1/models")
        # A later one takes the place of any but the last, without which it would stay "running".
        patience = _LAST_RECORD_SECONDS if request.status in ("succeeded", "failed") else 0
        return self._ask(ListedModel, method, path, own, patience)

    def lookup(self, request: LookupRequest) -> list[Result | None]:
        return self.looked_up(request).results

    def looked_up(self, request: LookupRequest) -> Lookup:
        """Under this machine's TVM. What that lacks is sought under the server's, where `tune` puts it."""
        own = self._lookup_in_parts(_for_this_tvm(request))
        if request.tvm_version or own.tvm_version == tvm_version() or all(own.results):
            return own
        theirs = self._lookup_in_parts(request)
        results = [one or other for one, other in zip(own.results, theirs.results, strict=True)]
        elsewhere = [None if found else why for found, why in zip(results, theirs.elsewhere, strict=True)]
        return own.model_copy(update={"results": results, "elsewhere": elsewhere})

    def _lookup_in_parts(self, request: LookupRequest) -> Lookup:
        """Where the scripts or their results are too large for one request."""
        try:
            return self._ask(Lookup, "POST", "/v1/lookup", request)
        except TooLarge:
            # A lone script may not be given sizes that it has no use for.
            if (middle := len(request.scripts) // 2) < 2:
                raise
        halves = request.scripts[:middle], request.scripts[middle:]
        first, second = (
            self._lookup_in_parts(request.model_copy(update={"scripts": half})) for half in halves
        )
        both = {"results": first.results + second.results, "elsewhere": first.elsewhere + second.elsewhere}
        return first.model_copy(update=both)

    def lookup_sizes(self, request: SizesRequest) -> TunedSizes:
        """Under the versions of `looked_up`. A build is waiting, so nothing is tried again."""
        own = self._ask(TunedSizes, "POST", "/v1/lookup/sizes", _for_this_tvm(request), patience=0)
        if request.tvm_version or own.tvm_version in (None, tvm_version()) or all(own.results):
            return own
        theirs = self._ask(TunedSizes, "POST", "/v1/lookup/sizes", request, patience=0)
        results = [one or other for one, other in zip(own.results, theirs.results, strict=True)]
        return own.model_copy(update={"results": results})

    def why_unserved(self, request: ResultIds) -> Unserved:
        return self._ask(Unserved, "POST", "/v1/lookup/unserved", request, patience=0)

    def changes(
        self, since: datetime | None, projects: Collection[str] | None, cursor: str | None
    ) -> Page[Change]:
        query = _query(since=since, project=projects, cursor=cursor, limit=limits.PAGE_SIZE)
        return self._ask(Page[Change], "GET", f"/v1/changes?{query}")

    def stale(self, request: StaleRequest) -> Page[Stale]:
        target = request.target if isinstance(request.target, str) else json.dumps(request.target)
        return self._ask(Page[Stale], "GET", f"/v1/stale?{_query(**dict(request) | {'target': target})}")

    def retune_stale(self, request: StaleRequest) -> Page[ListedJob]:
        return self._ask(Page[ListedJob], "POST", "/v1/stale/retune", request)

    def explain(self, request: ExplainRequest) -> Explanation:
        return self._ask(Explanation, "POST", "/v1/explain", request)

    def rules(self) -> list[RuleInfo]:
        return self._ask(Page[RuleInfo], "GET", "/v1/rules").items

    def fit(self, request: FitRequest) -> Fit:
        return self._ask(Fit, "POST", "/v1/fit", request)

    def workers(self) -> list[Worker]:
        return self._list(Page[Worker], "/v1/workers")

    def drain(self, worker: str) -> Worker:
        return self._ask(Worker, "POST", f"/v1/workers/{_segment('worker', worker)}/drain")

    def devices(self) -> list[ListedDevice]:
        return self._list(Page[ListedDevice], "/v1/devices")

    def set_device(self, name: str, request: DeviceRequest) -> ListedDevice:
        return self._ask(ListedDevice, "PATCH", f"/v1/devices/{_segment('device', name)}", request)

    def identity(self) -> Identity:
        return self._ask(Identity, "GET", "/v1/me")

    def audit(self, since: datetime | None, cursor: str | None) -> Page[AuditEntry]:
        query = _query(since=since, cursor=cursor, limit=limits.PAGE_SIZE)
        return self._ask(Page[AuditEntry], "GET", f"/v1/audit?{query}")

    def workloads(self, limit: int, cursor: str | None, projects: Collection[str] | None) -> Page[Workload]:
        query = _query(limit=limit, cursor=cursor, project=projects)
        return self._ask(Page[Workload], "GET", f"/v1/workloads?{query}")

    def delete(self, key: str, projects: Collection[str] | None = None) -> Deleted:
        return self._ask(
            Deleted, "DELETE", f"/v1/workloads/{_segment('workload', key)}?{_query(project=projects)}"
        )

    def create_token(self, request: TokenRequest) -> Token:
        return self._ask(Token, "POST", "/v1/tokens", request)

    def tokens(self) -> list[Token]:
        return self._list(Page[Token], "/v1/tokens")

    def revoke_tokens(self, id_or_name: str) -> list[Token]:
        return self._ask(Page[Token], "POST", f"/v1/tokens/{_segment('token', id_or_name)}/revoke").items

    def withdraw(self, result: str, request: WithdrawRequest) -> Withdrawal:
        return self._ask(Withdrawal, "POST", f"/v1/results/{_segment('result', result)}/withdraw", request)

    def prune(self, request: PruneRequest) -> Pruned:
        return self._ask(Pruned, "POST", "/v1/prune", request)

    def device(self, question: Question) -> Device:
        return self._ask(Device, "POST", "/v1/device", question)

    def lookup_device(self, question: Question) -> Device:
        return self._ask(Device, "POST", "/v1/lookup/device", question)

    def exportable(self, device: str, cursor: str | None) -> Page[Exportable]:
        return self._ask(Page[Exportable], "GET", f"/v1/exportable?{_query(device=device, cursor=cursor)}")

    def dump(self, cursor: str | None, projects: Collection[str] | None = None) -> Page[Entry]:
        return self._ask(Page[Entry], "GET", f"/v1/dump?{_query(cursor=cursor, project=projects)}")

    def load(self, request: LoadRequest) -> Loaded:
        return self._ask(Loaded, "POST", "/v1/load", request)

    def _list(self, page: type[Page[Item]], path: str, most: int | None = None, **filters: Any) -> list[Item]:
        def page_after(cursor: str | None) -> Page[Item]:
            query = _query(limit=most or limits.PAGE_SIZE, cursor=cursor, **filters)
            return self._ask(page, "GET", f"{path}?{query}")

        return every_item(page_after, most)

    def _ask(
        self,
        reply: type[Reply],
        method: str,
        path: str,
        request: BaseModel | None = None,
        patience: float = _PATIENCE_SECONDS,
        inputs: bytes | None = None,
    ) -> Reply:
        try:
            body = json.dumps(request.model_dump(exclude_defaults=True)) if request else None
        except TypeError as error:
            raise BadInput(f"hints and targets must be plain data: {error}") from None
        content: dict[str, Any] = {"content": body, "headers": {"Content-Type": "application/json"}}
        if inputs is not None:
            content = {"files": {"options": ("options.json", body), "inputs": ("inputs.npz", inputs)}}
        response = self._send(method, path, content, time.monotonic() + patience)
        try:
            if response.is_success:
                return reply.model_validate_json(response.content)
            raise _error(response.status_code, response.json())
        except (ValidationError, ValueError, KeyError, TypeError):
            raise Unavailable(
                f"{self._shown} answered {response.status_code}, and not as Tunery does"
            ) from None

    def _send(self, method: str, path: str, content: dict[str, Any], deadline: float) -> httpx.Response:
        """Rides out a restart of the server, and waits as long as it is asked to."""
        harmless = method in ("GET", "PUT") or path in _REPEATABLE_POSTS
        while True:
            pause = 1.0
            try:
                response = self._http.request(method, path, **content)
            except httpx.HTTPError as error:
                # A server that never answered is more likely a typo. A POST that was sent may have counted.
                repeatable = harmless or isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                if not (self._has_answered and repeatable) or time.monotonic() + pause > deadline:
                    advice = (
                        "; to send the token without TLS, begin the address with http://" * self._assumes_tls
                    )
                    raise Unavailable(f"can't reach the server {self._shown}: {error}{advice}") from None
            else:
                self._has_answered = True
                if (asked := response.headers.get("retry-after", "")).isdecimal():
                    pause = max(pause, float(asked))
                passing = (429, 503, 502, 504) if harmless else (429, 503)
                if response.status_code not in passing or time.monotonic() + pause > deadline:
                    return response
            time.sleep(pause)


def _for_this_tvm(request: Versioned) -> Versioned:
    return request.model_copy(update={"tvm_version": request.tvm_version or tvm_version()})


def _segment(kind: str, name: str) -> str:
    """Some names, such as an unset variable's, would lead to another route however they were quoted."""
    if name in ("", ".", "..") or "/" in name:
        raise NotFound(f"there is no {kind} {name[:80]!r}")
    return quote(name, safe="")


def _query(**values: object) -> str:
    return urlencode({name: value for name, value in values.items() if value is not None}, doseq=True)


def _error(status: int, problem: dict[str, Any]) -> Error:
    if status in (413, 422):
        return (TooLarge if status == 413 else BadInput)(problem["detail"], problem.get("line"))
    kinds = {401: Denied, 403: Denied, 404: NotFound, 429: Unavailable, 503: Unavailable}
    return kinds.get(status, Error)(problem["detail"])
