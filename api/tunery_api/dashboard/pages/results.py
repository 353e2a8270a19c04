"""The list of bests. Its whole state is in the URL."""

import math
from typing import Literal

from pydantic import Field
from starlette.responses import Response

from tunery_api.dashboard.formats import TIMES
from tunery_api.dashboard.visit import Visit
from tunery_core.errors import BadInput
from tunery_core.wire import Input
from tunery_db.records import Projects
from tunery_db.views import bests

_ROWS = 40
_COLUMNS = {"latency": "ms", "tuned": "created_at", "dtype": "dtypes"}
_TEXTS = ("name", "operator", "dtype", "device")


class Options(Input):
    q: str = Field(default="", max_length=200)
    kind: Literal["timed", "emulated"] = "timed"
    device: str = ""
    operator: str = ""
    dtype: str = ""
    sort: Literal["tuned", "name", "operator", "dtype", "device", "latency", "gflops", "gbs", "gain"] = (
        "tuned"
    )
    order: Literal["asc", "desc"] | None = None
    after: str | None = None

    @property
    def descending(self) -> bool:
        return self.order == "desc" if self.order else self.sort not in (*_TEXTS, "latency")

    def selection(self, projects: Projects) -> bests.Selection:
        return bests.Selection(
            projects=projects,
            timed=self.kind == "timed",
            words=tuple(map(_as_stored, self.q.split())),
            device=self.device,
            operator=self.operator,
            dtype=self.dtype,
            sort=_COLUMNS.get(self.sort, self.sort),
            descending=self.descending,
        )


def show(visit: Visit) -> Response:
    options, complete = visit.options(Options), visit.summarizer.catch_up()
    selection = options.selection(visit.projects)
    rows = bests.select(visit.db, selection, _ROWS + 1, _position(options))
    last = rows[_ROWS - 1] if len(rows) > _ROWS else None
    choices = {
        name: bests.distinct(visit.db, name, selection.timed, selection.projects)
        for name in ("device", "operator")
    }
    mixes = bests.distinct(visit.db, "dtypes", selection.timed, selection.projects)
    choices["dtype"] = sorted({dtype for mix in mixes for dtype in mix.split()})
    return visit.render(
        "results.html",
        options=options,
        rows=rows[:_ROWS],
        following=last and f"{getattr(last, selection.sort)}~{last.result}.{last.project}",
        choices=choices,
        complete=complete,
    )


def _as_stored(word: str) -> str:
    """Nobody types a multiplication sign in 512x512."""
    word = word.lower()
    sizes = word.split("x")
    return TIMES.join(sizes) if all(size.isdecimal() for size in sizes if size) and any(sizes) else word


def _position(options: Options) -> tuple[str | float, str, str] | None:
    if options.after is None:
        return None
    value, _, row = options.after.rpartition("~")
    result, _, project = row.partition(".")
    if options.sort in _TEXTS:
        return value, result, project
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise BadInput("after: this is not a place in the list; go back to its first page")
    return number, result, project
