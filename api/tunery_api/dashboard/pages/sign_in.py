"""Trades a token for a session, so that the browser never keeps the token."""

import re
import secrets
from http import HTTPStatus

import anyio
from starlette.responses import RedirectResponse, Response

from tunery_api.dashboard.visit import Visit
from tunery_api.guard import by_secret
from tunery_core.errors import UnknownCaller
from tunery_db import tokens

# A browser takes `//` and `/\` for the start of another host.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


def show(visit: Visit) -> Response:
    if visit.caller:
        return _onward(visit)
    return visit.render("sign_in.html", cause=None)


def sign_in(visit: Visit) -> Response:
    token = visit.form.get("token", "").strip().strip("\"'")
    try:
        anyio.from_thread.run(visit.gate.count, by_secret(token, tokens.callers(visit.db)), "POST")
    except UnknownCaller as error:
        return visit.render("sign_in.html", cause=str(error))
    secret = secrets.token_urlsafe(32)
    tokens.open_session(visit.db, secret, tokens.digest_of(token))
    response = _onward(visit)
    visit.set_cookie(response, secret)
    return response


def sign_out(visit: Visit) -> Response:
    if visit.caller:
        tokens.close_session(visit.db, visit.secret)
    return RedirectResponse("/sign-in", HTTPStatus.SEE_OTHER)


def _onward(visit: Visit) -> Response:
    path = visit.request.query_params.get("next", "")
    return RedirectResponse(path if _OWN_PATH.fullmatch(path) else "/", HTTPStatus.SEE_OTHER)
