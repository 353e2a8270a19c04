"""The list of bests. Its whole state is in the URL."""

import contextlib
import json
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError
from starlette.responses import Response

from tunery_api.dashboard.visit import Visit
from tunery_core.errors import BadInput
from tunery_core.wire import Input
from tunery_db.records import Projects
from tunery_db.views import bests, tuned_models

_ROWS = 40
_MODELS = 4
_COLUMNS = {"latency": "ms", "tuned": "created_at", "dtype": "dtypes", "name": "rank"}
_TEXTS = ("name", "operator", "dtype", "device")


_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_BY_TEXT, _BY_NUMBER = TypeAdapter(tuple[_Text, ...]), TypeAdapter(tuple[FiniteFloat, _Text, _Text])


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
            words=tuple(self.q.lower().split()),
            device=self.device,
            operator=self.operator,
            dtype=self.dtype,
            sort=_COLUMNS.get(self.sort, self.sort),
            descending=self.descending,
        )


def show(visit: Visit) -> Response:
    options, complete = visit.options(Options), visit.summarizer.catch_up()
    selection = options.selection(visit.projects)
    rows = bests.select(visit.db, selection, _ROWS + 1, _position(options, selection))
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
        following=last and json.dumps(selection.position_of(last)),
        elsewhere=bests.finds_the_other_kind(visit.db, selection),
        models=list(tuned_models.latest(visit.db, selection.projects, selection.words, _MODELS).values())
        if selection.words
        else [],
        choices=choices,
        complete=complete,
    )


def _position(options: Options, selection: bests.Selection) -> bests.Position | None:
    if options.after is None:
        return None
    with contextlib.suppress(ValidationError):
        position = (_BY_TEXT if options.sort in _TEXTS else _BY_NUMBER).validate_json(options.after)
        if len(position) == len(selection.order):
            return position
    raise BadInput("after: this is not a place in the list; go back to its first page")
