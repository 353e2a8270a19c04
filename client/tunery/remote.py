"""A server, over HTTP."""

import contextlib
import json
import ssl
import time
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import httpx
from pydantic import BaseModel, ValidationError

from tunery_core import limits
from tunery_core.devices import Device
from tunery_core.dump.entries import Entry, Loaded, LoadRequest
from tunery_core.errors import BadInput, Denied, Error, NotFound, TooLarge, Unavailable
from tunery_core.hosts import is_loopback
from tunery_core.wire import (
    ExplainRequest,
    Explanation,
    Exportable,
    Fit,
    FitRequest,
    Item,
    Job,
    JobRequest,
    Lookup,
    LookupRequest,
    Page,
    Pruned,
    PruneRequest,
    Question,
    Result,
    RuleInfo,
    SizesRequest,
    Token,
    TokenRequest,
    Trial,
    TunedSizes,
    Withdrawal,
    WithdrawRequest,
    Worker,
    every_item,
)

Reply = TypeVar("Reply", bound=BaseModel)

_PATIENCE_SECONDS = 120
# Sending one of these twice does no harm.
_REPEATABLE_POSTS = ("/v1/lookup", "/v1/lookup/device", "/v1/explain", "/v1/device", "/v1/load")
_POLL_SECONDS = 0.3


class Remote:
    works_itself = False

    def __init__(self, url: str, token: str | None = None) -> None:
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
        return self._ask(Job, "POST", "/v1/jobs", request, inputs=inputs)

    def working_on(self, job: Job) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def wait_for_news(self, job: str) -> None:
        time.sleep(_POLL_SECONDS)

    def job(self, job: str) -> Job:
        return self._ask(Job, "GET", f"/v1/jobs/{quote(job, safe='')}")

    def jobs(self, limit: int) -> list[Job]:
        return self._list(Page[Job], "/v1/jobs", limit)

    def trials(self, job: str) -> list[Trial]:
        return self._list(Page[Trial], f"/v1/jobs/{quote(job, safe='')}/trials")

    def cancel(self, job: str) -> Job:
        return self._ask(Job, "POST", f"/v1/jobs/{quote(job, safe='')}/cancel", patience=0)

    def lookup(self, request: LookupRequest) -> list[Result | None]:
        """In parts, where the scripts or their results are too large for one request."""
        try:
            return self._ask(Lookup, "POST", "/v1/lookup", request).results
        except TooLarge:
            # A lone script may not be given sizes that it has no use for.
            if (middle := len(request.scripts) // 2) < 2:
                raise
        halves = request.scripts[:middle], request.scripts[middle:]
        return [
            found for half in halves for found in self.lookup(request.model_copy(update={"scripts": half}))
        ]

    def lookup_sizes(self, request: SizesRequest) -> TunedSizes:
        """A build is waiting, so it is not asked again."""
        return self._ask(TunedSizes, "POST", "/v1/lookup/sizes", request, patience=0)

    def explain(self, request: ExplainRequest) -> Explanation:
        return self._ask(Explanation, "POST", "/v1/explain", request)

    def rules(self) -> list[RuleInfo]:
        return self._ask(Page[RuleInfo], "GET", "/v1/rules").items

    def fit(self, request: FitRequest) -> Fit:
        return self._ask(Fit, "POST", "/v1/fit", request)

    def workers(self) -> list[Worker]:
        return self._list(Page[Worker], "/v1/workers")

    def create_token(self, request: TokenRequest) -> Token:
        return self._ask(Token, "POST", "/v1/tokens", request)

    def tokens(self) -> list[Token]:
        return self._list(Page[Token], "/v1/tokens")

    def revoke_tokens(self, id_or_name: str) -> list[Token]:
        return self._ask(Page[Token], "POST", f"/v1/tokens/{quote(id_or_name, safe='')}/revoke").items

    def withdraw(self, result: str, request: WithdrawRequest) -> Withdrawal:
        return self._ask(Withdrawal, "POST", f"/v1/results/{quote(result, safe='')}/withdraw", request)

    def prune(self, request: PruneRequest) -> Pruned:
        return self._ask(Pruned, "POST", "/v1/prune", request)

    def device(self, question: Question) -> Device:
        return self._ask(Device, "POST", "/v1/device", question)

    def lookup_device(self, question: Question) -> Device:
        return self._ask(Device, "POST", "/v1/lookup/device", question)

    def exportable(self, device: str, cursor: str | None) -> Page[Exportable]:
        return self._ask(Page[Exportable], "GET", f"/v1/exportable?{_query(device=device, cursor=cursor)}")

    def dump(self, cursor: str | None) -> Page[Entry]:
        return self._ask(Page[Entry], "GET", f"/v1/dump?{_query(cursor=cursor)}")

    def load(self, request: LoadRequest) -> Loaded:
        return self._ask(Loaded, "POST", "/v1/load", request)

    def _list(self, page: type[Page[Item]], path: str, most: int | None = None) -> list[Item]:
        def page_after(cursor: str | None) -> Page[Item]:
            return self._ask(page, "GET", f"{path}?{_query(limit=most or limits.PAGE_SIZE, cursor=cursor)}")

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
        harmless = method == "GET" or path in _REPEATABLE_POSTS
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


def _query(**values: str | int | None) -> str:
    return urlencode({name: value for name, value in values.items() if value is not None})


def _error(status: int, problem: dict[str, Any]) -> Error:
    if status in (413, 422):
        return (TooLarge if status == 413 else BadInput)(problem["detail"], problem.get("line"))
    kinds = {401: Denied, 403: Denied, 404: NotFound, 429: Unavailable, 503: Unavailable}
    return kinds.get(status, Error)(problem["detail"])
