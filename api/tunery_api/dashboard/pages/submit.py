"""The form that starts a job. A refusal comes back in the form, with all that was typed."""

from http import HTTPStatus

from starlette.responses import RedirectResponse, Response

from tunery_api.dashboard.visit import Visit
from tunery_api.problems import cause_of
from tunery_core import limits
from tunery_core.devices import EMULATED
from tunery_core.errors import BadInput, Denied, Error, Unavailable
from tunery_core.gpus import catalogue
from tunery_core.script.source import decode
from tunery_core.shapes import parse_one_shape
from tunery_core.wire import Input, JobRequest
from tunery_db import fleet
from tunery_db.database import DatabaseUnavailable
from tunery_db.names import get_workload

_FIELDS = ("script", "device", "trials", "seconds", "shape", "retune", "pack", "project")
_LINES_AROUND = 2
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
    example: bool = False
    device: str = ""
    shape: str = ""
    trials: str = ""
    pack: str = ""
    project: str = ""


def show(visit: Visit) -> Response:
    options = visit.options(Options)
    script = ""
    if options.workload:
        stored = get_workload(visit.db, options.workload, visit.projects)
        name = stored.name if stored.name.isidentifier() else "main"
        script = stored.script.replace("def main(", f"def {name}(", 1)
    return _form(visit, {**options.model_dump(), "script": _EXAMPLE if options.example else script})


def submit(visit: Visit) -> Response:
    typed, is_shown = dict(visit.form), "file" not in visit.files
    try:
        script = typed.get("script", "") if is_shown else decode(visit.files["file"])
        if not typed.get("script", "").strip():
            typed["script"], is_shown = script, True
        job = visit.service.submit(_request(script, typed), visit.user)
    except DatabaseUnavailable as error:
        return _form(visit, typed, Unavailable(cause_of(error)), in_box=is_shown)
    except (BadInput, Denied, Unavailable) as error:
        if not isinstance(error, BadInput) or not error.line:
            return _form(visit, typed, error, in_box=is_shown)
        lines = list(enumerate(script.replace("\r", "\n").split("\n"), 1))
        excerpt = lines[max(0, error.line - 1 - _LINES_AROUND) : error.line + _LINES_AROUND]
        return _form(visit, typed, error, excerpt, is_shown)
    return RedirectResponse(f"/jobs/{job.id}", HTTPStatus.SEE_OTHER)


def _request(script: str, typed: dict[str, str]) -> JobRequest:
    given = {name: typed.get(name, "").strip() for name in _FIELDS if name != "script"}
    device, shape = given.pop("device") or "auto", given.pop("shape").replace(", ", ",")
    return JobRequest.checked(
        {
            **{name: value for name, value in given.items() if value},
            "script": script,
            "target": device.removesuffix(EMULATED),
            "emulate": device.endswith(EMULATED),
            "shape": parse_one_shape([shape]) if shape else None,
        }
    )


def _form(
    visit: Visit,
    typed: dict[str, str],
    error: Error | None = None,
    excerpt: list[tuple[int, str]] | None = None,
    in_box: bool = True,
) -> Response:
    """`in_box` says that the script at fault is the one in the text box, and not an uploaded file."""
    roster = fleet.roster(visit.db)
    known, live = {device.name for device in roster.known}, set(roster.live)
    emulated = {name + EMULATED for name in catalogue()} | {name for name in known if name.endswith(EMULATED)}
    groups = {
        "With a live worker": live,
        "No worker just now: the job will wait": known - live - emulated,
        "Emulated: checked, never timed": emulated,
    }
    groups = {label: names - set(roster.retired) for label, names in groups.items()}
    return visit.render(
        "submit.html",
        typed={name: typed.get(name, "") for name in _FIELDS},
        groups={
            label: sorted(names, key=lambda name: (name not in roster.defaults, name))
            for label, names in groups.items()
            if names
        },
        error=error,
        excerpt=excerpt,
        in_box=in_box,
        limits=limits,
    )
