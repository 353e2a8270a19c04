"""A request for a page, once it is admitted."""

import functools
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from tunery_api.dashboard.rendering import templates
from tunery_api.dashboard.summarizer import Summarizer
from tunery_api.forms import Part
from tunery_api.guard import Gate, may
from tunery_api.service import Service
from tunery_core.errors import NotFound, Unavailable
from tunery_core.wire import Input, Role
from tunery_db import names, tokens
from tunery_db.database import Database
from tunery_db.records import Caller, Projects

COOKIE = "tunery_session"
PROJECT_COOKIE = "tunery_project"

# A browser takes `//` and `/\` for the start of another host.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")

Found = TypeVar("Found")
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
    files: dict[str, Part] = field(default_factory=dict)

    @property
    def db(self) -> Database:
        return self.service.db

    @property
    def user(self) -> Caller:
        assert self.caller is not None
        return self.caller

    @property
    def projects(self) -> Projects:
        """Those that a list tells of: the ones in its address, or the one that the user chose, or all."""
        chosen = self.request.cookies.get(PROJECT_COOKIE)
        is_chosen = "project" not in self.request.query_params and chosen in self.known_projects
        return self.user.among([str(chosen)]) if is_chosen else self.reach

    @property
    def reach(self) -> Projects:
        """Those in which an id is looked for. A colleague's link opens whichever project is chosen."""
        return self.user.among(list(filter(None, self.request.query_params.getlist("project"))))

    @functools.cached_property
    def known_projects(self) -> list[str]:
        if self.caller is None or self.caller.projects is not None:
            return sorted(self.caller.projects or ()) if self.caller else []
        try:
            return names.all_projects(self.db)
        except Unavailable:
            # The form is shown even then.
            return []

    @functools.cached_property
    def has_several(self) -> bool:
        """Whether a row has to say which project it is of."""
        return len(self.projects or self.known_projects) > 1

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

    def preferring_chosen(self, find: Callable[[Projects], Found]) -> Found:
        """A colleague's link may name a workload, a shape or a device that the chosen project lacks."""
        try:
            return find(self.projects)
        except NotFound:
            if self.projects == self.reach:
                raise
            return find(self.reach)

    def may(self, role: Role) -> bool:
        return self.caller is not None and may(self.caller, role)

    def options(self, model: type[Options]) -> Options:
        """From the query. What is blank or unknown is left out, since links gather stray parameters."""
        given = self.request.query_params.items()
        return model.checked({name: value for name, value in given if value and name in model.model_fields})

    def link(self, path: str | None = None, **changes: object) -> str:
        """This page's URL with some parameters changed. None takes one out."""
        given = {name: self.request.query_params.getlist(name) for name in self.request.query_params}
        query = {name: value for name, value in {**given, **changes}.items() if value and value != [""]}
        return f"{path or quote(self.request.scope['path'])}?{urlencode(query, doseq=True)}".removesuffix("?")

    def render(self, template: str, status: int = 200, **context: Any) -> Response:
        page = templates.get_template(template).render(visit=self, **context)
        # A lone surrogate from a JSON escape can't be encoded.
        return HTMLResponse(page.encode(errors="replace"), status)

    def back(self, otherwise: str = "/") -> Response:
        """To the page in `next`, if that is this server's."""
        path = self.request.query_params.get("next", "")
        return RedirectResponse(path if _OWN_PATH.fullmatch(path) else otherwise, HTTPStatus.SEE_OTHER)

    def set_cookie(self, response: Response, value: str, name: str = COOKIE) -> None:
        response.set_cookie(
            name, value, tokens.SESSION_SECONDS, httponly=True, samesite="lax", secure=self.is_https
        )
