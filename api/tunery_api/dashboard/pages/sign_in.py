"""Trades a token for a session, so that the browser never keeps the token."""

import secrets
from dataclasses import replace
from http import HTTPStatus

import anyio
from starlette.responses import RedirectResponse, Response

from tunery_api.dashboard.visit import Visit
from tunery_api.guard import by_secret
from tunery_core.errors import UnknownCaller
from tunery_db import tokens


def show(visit: Visit) -> Response:
    if visit.caller:
        return visit.back()
    return visit.render("sign_in.html", cause=None)


def sign_in(visit: Visit) -> Response:
    try:
        signed = signed_in(visit)
    except UnknownCaller as error:
        return visit.render("sign_in.html", cause=str(error))
    visit.set_cookie(response := visit.back(), signed.secret)
    return response


def signed_in(visit: Visit) -> Visit:
    """By the form's token, in a new session. The caller sets the cookie."""
    token = visit.form.get("token", "").strip().strip("\"'")
    caller, secret = by_secret(token, tokens.callers(visit.db)), secrets.token_urlsafe(32)
    anyio.from_thread.run(visit.gate.count, caller, "POST")
    tokens.open_session(visit.db, secret, tokens.digest_of(token))
    return replace(visit, caller=caller, secret=secret)


def sign_out(visit: Visit) -> Response:
    if visit.caller:
        tokens.close_session(visit.db, visit.secret)
    return RedirectResponse("/sign-in", HTTPStatus.SEE_OTHER)
