"""Which projects a command is about."""

from typing import Annotated

import typer

from tunery.backend import Backend
from tunery_core.settings import load_settings
from tunery_core.wire import ALL_PROJECTS

Listed = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="May be repeated; '*' is all.  [default: TUNERY_PROJECT, or default]"),
]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this project; may be repeated.")]


def listed_projects(backend: Backend, given: list[str] | None) -> list[str]:
    """Without any, the one that the caller's jobs go to."""
    return given or [load_settings().project or backend.identity().project or ALL_PROJECTS]
