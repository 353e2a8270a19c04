"""What every page goes through: who is asking, whether they may, and where a form came from."""

import asyncio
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


class Door:
    def __init__(self, gate: Gate, service: Service, summarizer: Summarizer) -> None:
        self._gate, self._service, self._summarizer = gate, service, summarizer
        self._threads = anyio.CapacityLimiter(_THREADS)

    def endpoint(self, page: Page) -> Callable[[Request], Awaitable[Response]]:
        forms = asyncio.Semaphore(_FORMS_AT_ONCE)

        async def serve(request: Request) -> Response:
            secret = request.cookies.get(COOKIE) or secrets.token_urlsafe(32)
            visit = Visit(request, self._gate, self._service, self._summarizer, secret)
            try:
                visit = await self._identified(visit)
                await self._admit(visit, page)
                if page.method == "GET":
                    response = await self._run(page, visit)
                elif page.role is None:
                    # Strangers take no turn, or a few slow ones would keep everyone from signing in.
                    response = await self._run(page, await _with_form(visit, page))
                else:
                    async with forms:
                        response = await self._run(page, await _with_form(visit, page))
            except UnknownCaller:
                response = _to_sign_in(request)
            except Exception as error:
                response = _error_page(visit, error)
            # Another site's POST comes without the cookie, and must not replace it.
            if page.method == "GET" and not request.cookies.get(COOKIE):
                visit.set_cookie(response, secret)
            response.headers.update(_HEADERS)
            return response

        return serve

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
                raise UnknownCaller
            await self._gate.count(visit.caller, page.method)
            check_role(visit.caller, page.role)
        check_url(visit.request.scope)

    async def _run(self, page: Page, visit: Visit) -> Response:
        return await anyio.to_thread.run_sync(
            lambda: page.handler(visit, **visit.request.path_params), limiter=self._threads
        )


async def _with_form(visit: Visit, page: Page) -> Visit:
    headers = visit.request.headers
    # Cookies are shared between a host's ports, so the key alone would let a neighbour in.
    if site := headers.get("sec-fetch-site"):
        foreign = site not in ("same-origin", "none")
    else:
        foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    if foreign:
        raise Denied("this server doesn't take forms from other sites' pages")
    form, files = await read_form(visit.request, page.form_bytes)
    if not hmac.compare_digest(form.pop("form_key", "").encode(errors="replace"), visit.form_key.encode()):
        raise Denied("the form is out of date, or cookies are blocked; load its page again, and send it anew")
    return replace(visit, form=form, files=files)


def _to_sign_in(request: Request) -> Response:
    query = request.scope["query_string"].decode(errors="replace")
    back = f"{quote(request.scope['path'])}?{query}".removesuffix("?") if request.method == "GET" else "/"
    url = "/sign-in" if back == "/" else f"/sign-in?{urlencode({'next': back})}"
    if "hx-request" in request.headers:
        return Response(headers={"HX-Redirect": url})
    return RedirectResponse(url, HTTPStatus.SEE_OTHER)


def _error_page(visit: Visit, error: Exception) -> Response:
    if not isinstance(error, Error):
        log.error("%s failed", visit.request.scope["path"], exc_info=error)
    status = status_of(error)
    response = visit.render("error.html", status, title=HTTPStatus(status).phrase, cause=cause_of(error))
    if wait := problem_for(error).headers.get("Retry-After"):
        response.headers["Retry-After"] = wait
    return response
