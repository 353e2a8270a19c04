"""What every page goes through: who is asking, whether they may, and where a form came from."""

import asyncio
import contextlib
import functools
import hmac
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Literal
from urllib.parse import quote, urlencode

import anyio
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from tunery_api.dashboard.summarizer import Summarizer
from tunery_api.dashboard.visit import COOKIE, Visit
from tunery_api.forms import read_form
from tunery_api.guard import Gate, check_role, check_url, from_this_machine
from tunery_api.problems import cause_of, problem_for, status_of
from tunery_api.service import Service
from tunery_core.errors import Denied, Error, UnknownCaller
from tunery_core.wire import Role
from tunery_db import tokens

log = logging.getLogger(__name__)

# Pages have threads of their own, so that however many are open they leave the API its threads.
_THREADS = 8
_FORMS_AT_ONCE = 16
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Page:
    method: Literal["GET", "POST"]
    path: str
    handler: Callable[..., Response]
    # None where one need not be signed in.
    role: Role | None = "read"
    form_bytes: int = 16 * 1024
    # Answers in the place of an error page, whatever went wrong, so that the sender gets the form back.
    refill: Callable[[Visit, Exception], Response] | None = None


class Door:
    def __init__(self, gate: Gate, service: Service, summarizer: Summarizer) -> None:
        self._gate, self._service, self._summarizer = gate, service, summarizer
        self._threads = anyio.CapacityLimiter(_THREADS)
        self._refused_forms = asyncio.Semaphore(_FORMS_AT_ONCE // 4)

    def endpoint(self, page: Page) -> Callable[[Request], Awaitable[Response]]:
        # Strangers take no turn for a small form, or a few slow ones would keep everyone from signing in.
        forms = asyncio.Semaphore(_FORMS_AT_ONCE) if page.role or page.refill else contextlib.nullcontext()

        async def serve(request: Request) -> Response:
            secret = request.cookies.get(COOKIE) or secrets.token_urlsafe(32)
            visit, is_read = Visit(request, self._gate, self._service, self._summarizer, secret), False
            try:
                visit = await self._identified(visit)
                await self._admit(visit, page)
                async with forms if page.method == "POST" else contextlib.nullcontext():
                    if is_read := page.method == "POST":
                        _check_key(visit := await _with_form(visit, page), page)
                    response = await self._run(functools.partial(page.handler, visit, **request.path_params))
            except Exception as error:
                response = await self._refusal(page, visit, error, is_read)
            # Another site's POST comes without the cookie, and must not replace it.
            is_own = page.method == "GET" or ("origin" in request.headers and not _is_foreign(request))
            if is_own and not request.cookies.get(COOKIE) and "set-cookie" not in response.headers:
                visit.set_cookie(response, secret)
            response.headers.update(_HEADERS)
            return response

        return serve

    async def _refusal(self, page: Page, visit: Visit, error: Exception, is_read: bool) -> Response:
        if not isinstance(error, Error):
            log.error("%s failed", visit.request.scope["path"], exc_info=error)
        if page.refill and not is_read:
            with contextlib.suppress(Error):
                async with self._refused_forms:
                    visit = await _with_form(visit, page)
        if page.refill and (visit.form or visit.files):
            response = await self._run(functools.partial(page.refill, visit, error))
        elif isinstance(error, UnknownCaller):
            return _to_sign_in(visit.request)
        else:
            status = status_of(error)
            response = visit.render(
                "error.html", status, title=HTTPStatus(status).phrase, cause=cause_of(error)
            )
        if wait := problem_for(error).headers.get("Retry-After"):
            response.headers["Retry-After"] = wait
        return response

    async def _identified(self, visit: Visit) -> Visit:
        request, known = visit.request, await self._gate.callers()
        if not known:
            return replace(visit, caller=from_this_machine(request.scope), needs_token=False)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (caller := known.get(tokens.digest_of(bearer.strip()))):
            return replace(visit, caller=caller)
        token = await anyio.to_thread.run_sync(tokens.session_token, visit.db, visit.secret)
        return replace(visit, caller=known.get(token or ""))

    async def _admit(self, visit: Visit, page: Page) -> None:
        if page.role is not None:
            if visit.caller is None:
                raise UnknownCaller("you are signed out, or your token has ended")
            await self._gate.count(visit.caller, page.method)
            check_role(visit.caller, page.role)
        check_url(visit.request.scope)

    async def _run(self, handler: Callable[[], Response]) -> Response:
        return await anyio.to_thread.run_sync(handler, limiter=self._threads)


def _is_foreign(request: Request) -> bool:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


async def _with_form(visit: Visit, page: Page) -> Visit:
    # Cookies are shared between a host's ports, so the key alone would let a neighbour in.
    if _is_foreign(visit.request):
        raise Denied("this server doesn't take forms from other sites' pages")
    form, files = await read_form(visit.request, page.form_bytes)
    return replace(visit, form=form, files=files)


def _check_key(visit: Visit, page: Page) -> None:
    if not hmac.compare_digest(
        visit.form.get("form_key", "").encode(errors="replace"), visit.form_key.encode()
    ):
        again = "send it again" if page.refill else "send it again from a fresh page"
        raise Denied(f"the form was out of date, or cookies are blocked; {again}")


def _to_sign_in(request: Request) -> Response:
    query = request.scope["query_string"].decode(errors="replace")
    back = f"{quote(request.scope['path'])}?{query}".removesuffix("?") if request.method == "GET" else "/"
    url = "/sign-in" if back == "/" else f"/sign-in?{urlencode({'next': back})}"
    if "hx-request" in request.headers:
        return Response(headers={"HX-Redirect": url})
    return RedirectResponse(url, HTTPStatus.SEE_OTHER)
