"""The form that starts jobs. Any refusal comes back in the form, with all that was typed or uploaded.

The page sends it by `fetch`, which covers a proxy's refusal and a dead server. The server fills it again too,
for a browser without scripts.
"""

import contextlib
from http import HTTPStatus

from pydantic import Field
from starlette.responses import RedirectResponse, Response

from tunery_api.dashboard.draft import OPTIONS, Draft, IsModel
from tunery_api.dashboard.pages.sign_in import signed_in
from tunery_api.dashboard.spelling import as_written
from tunery_api.dashboard.visit import Visit
from tunery_api.problems import cause_of, status_of
from tunery_core import limits
from tunery_core.devices import EMULATED
from tunery_core.errors import BadInput, Unavailable, UnknownCaller
from tunery_core.gpus import catalogue
from tunery_core.script.functions import FILE_BYTES
from tunery_core.wire import Input
from tunery_db import fleet
from tunery_db.database import DatabaseUnavailable
from tunery_db.names import get_workload
from tunery_db.records import sizes_of

_LINES_AROUND = 2
_LIVE = "With a live worker"
_EXAMPLE = """@T.prim_func(s_tir=True)
def matmul(A: T.Buffer((256, 256), "float32"), B: T.Buffer((256, 256), "float32"),
           C: T.Buffer((256, 256), "float32")):
    for i, j, k in T.grid(256, 256, 256):
        with T.sblock("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = T.float32(0)
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]
"""


class Options(Input):
    """What the form begins with."""

    workload: str | None = None
    # The workload's, by position.
    sizes: str = Field(default="", pattern=r"^\d{1,10}(,\d{1,10})*$")
    example: bool = False
    device: str = ""
    trials: str = ""
    pack: str = ""


def show(visit: Visit) -> Response:
    options = visit.options(Options)
    script, given = _EXAMPLE * options.example, options.model_dump(include=set(OPTIONS))
    if key := options.workload:
        written = visit.preferring_chosen(
            lambda own: as_written(visit, get_workload(visit.db, key, own), sizes_of(options.sizes), own)
        )
        script, given["shape"] = written.script, " ".join(f"{n}={size}" for n, size in written.shape.items())
    chosen = visit.projects or ()
    given["project"] = min(chosen) if len(chosen) == 1 else visit.user.default_project or ""
    return _form(visit, Draft(script, options=given))


def submit(visit: Visit) -> Response:
    draft = _draft(visit)
    if "instead" in visit.form:
        return _form(visit, draft, draft.unread)
    first, *others = requests = draft.requests()
    if others:
        return RedirectResponse(
            f"/batches/{visit.service.submit_each(requests, visit.user)}", HTTPStatus.SEE_OTHER
        )
    return RedirectResponse(f"/jobs/{visit.service.submit(first, visit.user).id}", HTTPStatus.SEE_OTHER)


def sign_in(visit: Visit) -> Response:
    """From the form itself, which comes back filled."""
    signed, draft = signed_in(visit), _draft(visit)
    visit.set_cookie(response := _form(signed, draft, draft.unread), signed.secret)
    return response


def refill(visit: Visit, error: Exception) -> Response:
    return _form(visit, _draft(visit), error)


def _draft(visit: Visit) -> Draft:
    """`instead` is the button that asks for another text in the box."""
    draft = Draft.of(visit.form, visit.files.get("file"))
    texts = {name: text for name, text in visit.form.items() if name.startswith("aside-")} | {
        "example": _EXAMPLE
    }
    return draft.holding(texts.get(visit.form.get("instead", ""), draft.script))


def _form(visit: Visit, draft: Draft, error: Exception | None = None) -> Response:
    typed = {name: draft.options.get(name, "") for name in OPTIONS}
    groups: dict[str, list[str]] = {}
    # It is also shown to one who is signed out, and while the database is down.
    with contextlib.suppress(Unavailable):
        groups = _devices(visit) if visit.caller and not isinstance(error, DatabaseUnavailable) else {}
    line = error.line if isinstance(error, BadInput) else None
    lines = list(enumerate(draft.script.replace("\r", "\n").split("\n"), 1)) if line else []
    return visit.render(
        "submit.html",
        HTTPStatus.OK if error is None or isinstance(error, BadInput) else status_of(error),
        draft=draft,
        typed=typed | {"device": typed["device"] or groups.get(_LIVE, [""])[0]},
        groups=groups,
        has_worker=_LIVE in groups,
        cause=error and (error.cause if isinstance(error, BadInput) else cause_of(error)),
        line=line,
        excerpt=line and lines[max(0, line - 1 - _LINES_AROUND) : line + _LINES_AROUND],
        model=draft.unread.argument if isinstance(draft.unread, IsModel) else None,
        is_signed_out=isinstance(error, UnknownCaller),
        limits=limits,
        most_bytes=FILE_BYTES,
    )


def _devices(visit: Visit) -> dict[str, list[str]]:
    roster = fleet.roster(visit.db)
    known, live = {device.name for device in roster.known}, set(roster.live)
    emulated = {name + EMULATED for name in catalogue()} | {name for name in known if name.endswith(EMULATED)}
    groups = {
        _LIVE: live,
        "No worker just now: the job will wait": known - live - emulated,
        "Emulated: checked, never timed": emulated,
    }
    return {
        label: sorted(in_use, key=lambda name: (name not in roster.defaults, name))
        for label, names in groups.items()
        if (in_use := names - set(roster.retired))
    }
