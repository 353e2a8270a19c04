"""A request for a page, once it is admitted."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from tunery_api.dashboard.rendering import templates
from tunery_api.dashboard.summarizer import Summarizer
from tunery_api.guard import Gate, may
from tunery_api.service import Service
from tunery_core.wire import Input, Role
from tunery_db import tokens
from tunery_db.database import Database
from tunery_db.records import Caller, Projects

COOKIE = "tunery_session"

Options = TypeVar("Options", bound=Input)


@dataclass(frozen=True)
class Visit:
    request: Request
    gate: Gate
    service: Service
    summarizer: Summarizer
    # The cookie's value. Every browser gets one, and signing in replaces it.
    secret: str
    caller: Caller | None = None
    needs_token: bool = True
    form: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def db(self) -> Database:
        return self.service.db

    @property
    def user(self) -> Caller:
        assert self.caller is not None
        return self.caller

    @property
    def projects(self) -> Projects:
        """Those that the page tells of: the ones in its address, or else all of the user's."""
        return self.user.among(list(filter(None, self.request.query_params.getlist("project"))))

    @property
    def form_key(self) -> str:
        """Another site can't read the cookie, so it can't put this in a form."""
        return hashlib.sha256(f"form {self.secret}".encode(errors="replace")).hexdigest()

    @property
    def is_https(self) -> bool:
        """The server itself speaks plain HTTP, so only the browser or a proxy can tell."""
        headers = self.request.headers
        return headers.get("origin", "").startswith("https:") or headers.get("x-forwarded-proto") == "https"

    @property
    def server(self) -> str:
        return f"{'https' if self.is_https else 'http'}://{self.request.headers.get('host', 'localhost')}"

    def may(self, role: Role) -> bool:
        return self.caller is not None and may(self.caller, role)

    def options(self, model: type[Options]) -> Options:
        """From the query. What is blank or unknown is left out, since links gather stray parameters."""
        given = self.request.query_params.items()
        return model.checked({name: value for name, value in given if value and name in model.model_fields})

    def link(self, path: str | None = None, **changes: object) -> str:
        """This page's URL with some parameters changed. None takes one out."""
        query = {name: value for name, value in {**self.request.query_params, **changes}.items() if value}
        return f"{path or self.request.scope['path']}?{urlencode(query)}".removesuffix("?")

    def render(self, template: str, status: int = 200, **context: Any) -> Response:
        page = templates.get_template(template).render(visit=self, **context)
        # A lone surrogate from a JSON escape can't be encoded.
        return HTMLResponse(page.encode(errors="replace"), status)

    def set_cookie(self, response: Response, secret: str) -> None:
        response.set_cookie(
            COOKIE, secret, tokens.SESSION_SECONDS, httponly=True, samesite="lax", secure=self.is_https
        )
