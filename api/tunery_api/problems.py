"""Every error as an RFC 9457 problem document."""

import math
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tunery_core.errors import (
    BadInput,
    Denied,
    Error,
    NotFound,
    TooBusy,
    TooLarge,
    Unavailable,
    UnknownCaller,
)
from tunery_core.wire import Frozen, describe_errors
from tunery_db.database import DatabaseUnavailable

_STATUS: dict[type[Exception], int] = {
    TooLarge: 413,
    BadInput: 422,
    NotFound: 404,
    UnknownCaller: 401,
    Denied: 403,
    TooBusy: 429,
    Unavailable: 503,
}


class Problem(Frozen):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    line: int | None = None


_CONTENT = {"application/problem+json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {"description": "The cause, as RFC 9457", "content": _CONTENT} for status in ("4XX", "503")
}


def problem(
    status: int, detail: str, line: int | None = None, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    # A lone surrogate from a JSON escape can't be encoded.
    detail = detail.encode(errors="replace").decode()
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, line=line)
    return JSONResponse(document.model_dump(exclude_none=True), status, headers, "application/problem+json")


def status_of(error: Exception) -> int:
    return next((status for kind, status in _STATUS.items() if isinstance(error, kind)), 500)


def cause_of(error: Exception) -> str:
    """As much as a caller may know. The server logs the rest."""
    if isinstance(error, DatabaseUnavailable):
        return "the database is out of reach; see the server's log"
    return str(error) if isinstance(error, Error) else "internal error; see the server's log"


def problem_for(error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        return problem(422, describe_errors(error.errors()))
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail, headers=error.headers)
    status = status_of(error)
    if isinstance(error, BadInput):
        return problem(status, error.cause, error.line)
    headers = {"WWW-Authenticate": "Bearer"} if isinstance(error, UnknownCaller) else {}
    if isinstance(error, Unavailable):
        headers["Retry-After"] = str(math.ceil(error.seconds if isinstance(error, TooBusy) else 1))
    return problem(status, cause_of(error), headers=headers)


def answer_with_problems(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> JSONResponse:
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            detail = f"there is no route {request.method} {request.scope['path'][:200]}; /docs lists them"
            return problem(error.status_code, detail, headers=error.headers)
        return problem_for(error)

    for kind in (RequestValidationError, HTTPException, Error, Exception):
        app.add_exception_handler(kind, handle)
