"""Who is asking, and whether they may. A route that is not listed as public needs a caller.

Each request checks whether any token has been made, revoked or has expired, by one query that simultaneous
requests share. A cache with a time to live would let a revoked token through.
"""

import contextlib
import math
import os
import time
from collections.abc import Awaitable, Callable, Collection
from typing import get_args
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tunery_api.fresh import Fresh
from tunery_api.peers import account_of
from tunery_api.problems import problem_for
from tunery_api.rates import Rate
from tunery_core import limits
from tunery_core.errors import BadInput, Denied, Error, Unavailable, UnknownCaller
from tunery_core.hosts import is_loopback
from tunery_core.wire import Role
from tunery_db import tokens
from tunery_db.database import Database
from tunery_db.records import LOCAL, Caller
from tunery_db.tokens import Callers

# They show no data.
PUBLIC = frozenset({"/openapi.json", "/healthz", "/readyz"})
_FROM_PROXIES = ("forwarded", "via", "x-forwarded-", "x-real-ip")
_MARK_SECONDS = 60
_ADVICE = "Its owner can make one: tunery token create NAME --role ROLE"


def may(caller: Caller, role: Role) -> bool:
    return get_args(Role).index(caller.role) >= get_args(Role).index(role)


def check_role(caller: Caller, role: Role) -> None:
    if not may(caller, role):
        raise Denied(f"this needs a token with the role {role}; {caller.name}'s has {caller.role}")


def check_url(scope: Scope) -> None:
    # PostgreSQL can't hold or compare one.
    if "\0" in scope["path"] or b"%00" in scope["query_string"]:
        raise BadInput("the URL holds a NUL character")


def caller_with(role: Role) -> Callable[[Request], Awaitable[Caller]]:
    """A dependency that gives the caller, if they have the role."""

    async def check(request: Request) -> Caller:
        check_role(request.scope["caller"], role)
        return request.scope["caller"]

    return check


class Gate:
    """The tokens and the rates, which the API and the dashboard share."""

    def __init__(self, db: Database, why_unconfined: str | None = None) -> None:
        def callers() -> Callers:
            # The first token may be made while the server runs.
            if (known := tokens.callers(db)) and why_unconfined:
                raise Error(f"this server now has tokens, and {why_unconfined}")
            return known

        self.callers = Fresh(callers)
        self._reads, self._writes = Rate(*limits.READ_RATE), Rate(*limits.WRITE_RATE)
        self._db = db
        # By token, when its use was last stored.
        self._marked: dict[str, float] = {}

    async def count(self, caller: Caller, method: str) -> None:
        (self._reads if method == "GET" else self._writes).take(caller.name)
        if caller.token and time.monotonic() - self._marked.get(caller.token, -math.inf) > _MARK_SECONDS:
            self._marked[caller.token] = time.monotonic()
            with contextlib.suppress(Unavailable):
                await run_in_threadpool(tokens.mark_used, self._db, caller.token)


class Guard:
    """`elsewhere` are the first segments of the paths that have a guard of their own."""

    def __init__(self, app: ASGIApp, gate: Gate, elsewhere: Collection[str]) -> None:
        self.app, self._gate, self._elsewhere = app, gate, elsewhere

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._is_guarded(scope["path"]):
            try:
                scope["caller"] = await self._admit(scope)
            except Error as error:
                return await problem_for(error)(scope, receive, send)
        await self.app(scope, receive, send)

    def _is_guarded(self, path: str) -> bool:
        return path not in PUBLIC and path[1:].partition("/")[0] not in self._elsewhere

    async def _admit(self, scope: Scope) -> Caller:
        known = await self._gate.callers()
        caller = _by_token(Headers(scope=scope), known) if known else from_this_machine(scope)
        await self._gate.count(caller, scope["method"])
        check_url(scope)
        return caller


def _by_token(headers: Headers, known: Callers) -> Caller:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise UnknownCaller("this server needs a token: set TUNERY_TOKEN, or send `Authorization: Bearer`")
    return by_secret(secret.strip(), known)


def by_secret(secret: str, known: Callers) -> Caller:
    digest = tokens.digest_of(secret)
    if (caller := known.get(digest)) is None:
        ended = "has expired" if digest in known.expired else "was revoked"
        raise UnknownCaller(
            f"the token {ended}" if digest in known else "the token is not one of this server's"
        )
    return caller


def from_this_machine(scope: Scope) -> Caller:
    """Of the server's own account. A web page or a proxy can reach loopback too; its headers give it away."""
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    if not is_loopback(name) or not is_loopback((scope.get("client") or [""])[0]):
        raise Denied("this server has no tokens, so it answers only on localhost and loopback addresses")
    # nginx adds no header by default, and speaks HTTP/1.0.
    if scope["http_version"] == "1.0" or any(name.startswith(_FROM_PROXIES) for name in headers):
        raise Denied(f"this server has no tokens, so it takes no request through a proxy. {_ADVICE}")
    if (account := account_of(scope["client"], scope["server"])) != os.geteuid():
        unknown = ", and the kernel doesn't say whose this connection is" * (account is None)
        raise Denied(
            f"this server has no tokens, so it serves only the account that started it{unknown}. {_ADVICE}"
        )
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        raise Denied("this server doesn't take requests from other sites' pages")
    return LOCAL
