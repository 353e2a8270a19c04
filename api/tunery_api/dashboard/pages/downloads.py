"""The list of bests as CSV, and a result's code as files."""

import csv
import io
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from starlette.responses import PlainTextResponse, Response, StreamingResponse

from tunery_api.dashboard.formats import TIMES
from tunery_api.dashboard.pages.results import Options
from tunery_api.dashboard.visit import Visit
from tunery_backends.registry import BACKENDS
from tunery_core.errors import NotFound, TooBusy
from tunery_db.database import Database
from tunery_db.views import bests, history

_ROWS_AT_ONCE = 1000
_PATIENCE_SECONDS = 15
_HEADINGS = (
    *(
        "name",
        "shape",
        "operator",
        "shapes",
        "dtypes",
        "device",
        "latency_ms",
        "estimated_ms",
        "gflops",
        "gbs",
    ),
    *("gain", "verified_on", "rule", "packed", "tvm_version", "tuned_at", "workload", "result"),
    *("coverage", "project"),
)


def table(visit: Visit) -> Response:
    """Every row that the filters leave, in the page's order."""
    selection = visit.options(Options).selection(visit.projects)
    if not visit.summarizer.catch_up(_PATIENCE_SECONDS):
        raise TooBusy("new results are still being listed, and the file would lack them; try again shortly")
    return StreamingResponse(
        _chunks(visit.db, selection), media_type="text/csv", headers=_saved_as("results.csv")
    )


def code(visit: Visit, result: str, part: str) -> Response:
    if part not in ("schedule", "source"):
        raise NotFound("a result has a schedule and a source")
    script, source, device = history.code_of(visit.db, result, visit.reach)
    if part == "schedule":
        return PlainTextResponse(script, headers=_saved_as("schedule.py"))
    suffix = BACKENDS[history.device_named(visit.db, device).kind].suffix
    return PlainTextResponse(source, headers=_saved_as(f"kernel.{suffix}"))


def _saved_as(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


def _chunks(db: Database, selection: bests.Selection) -> Iterator[str]:
    yield _lines([_HEADINGS])
    after = None
    while rows := bests.select(db, selection, _ROWS_AT_ONCE, after):
        yield _lines(map(_cells, rows))
        if len(rows) < _ROWS_AT_ONCE:
            return
        after = selection.position_of(rows[-1])


def _cells(row: bests.Summary) -> list[str | float | None]:
    shapes = row.shapes.replace(TIMES, "x").replace("→", "to")
    figures = row.ms * row.timed, row.ms * (not row.timed), row.gflops, row.gbs, row.gain
    tuned_at = datetime.fromtimestamp(row.created_at, UTC).isoformat(timespec="seconds")
    return [
        *(row.name, row.shape, row.operator, shapes, row.dtypes, row.device),
        *(figure or None for figure in figures),
        *(
            row.verified_on,
            row.rule,
            str(row.pack).lower(),
            row.tvm_version,
            tuned_at,
            row.workload,
            row.result,
        ),
        *(row.coverage, row.project),
    ]


def _lines(rows: Iterable[Iterable[str | float | None]]) -> str:
    text = io.StringIO()
    # Quoted, so that where cells are split at semicolons no formula can begin inside a text.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: str | float | None) -> str | float | None:
    """A spreadsheet shows what follows an apostrophe as text."""
    is_formula = isinstance(cell, str) and (cell[:1].isspace() or cell.startswith(tuple("=+-@")))
    return f"'{cell}" if is_formula else cell
