"""Which projects a command is about."""

from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from tunery.backend import Backend
from tunery_core.errors import BadInput
from tunery_core.settings import load_settings
from tunery_core.wire import ALL_PROJECTS, Project

Listed = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="May be repeated; '*' is all.  [default: TUNERY_PROJECT, or default]"),
]


def checked_projects(given: list[str] | None) -> list[str] | None:
    for name in given or []:
        if name != ALL_PROJECTS:
            _check(name, "--project")
    return given


def named_projects(given: list[str] | None) -> list[str] | None:
    """By --project, or else by TUNERY_PROJECT."""
    if given or (name := load_settings().project) is None:
        return checked_projects(given)
    if name != ALL_PROJECTS:
        _check(name, "TUNERY_PROJECT")
    return [name]


def job_project(given: str | None) -> str | None:
    if given is not None:
        return _check(given, "--project")
    return (name := load_settings().project) and _check(name, "TUNERY_PROJECT")


def listed_projects(backend: Backend, given: list[str] | None) -> list[str]:
    """Without any, the one that the caller's jobs go to."""
    return named_projects(given) or [backend.identity().project or ALL_PROJECTS]


def in_projects(projects: list[str]) -> str:
    """For an empty list, which may only mean that the name is mistyped, or that the work is in another."""
    if ALL_PROJECTS in projects:
        return ""
    return f" in the project{'s' * (len(projects) > 1)} {', '.join(projects)}"


def _check(name: str, source: str) -> str:
    try:
        return TypeAdapter[str](Project).validate_python(name)
    except ValidationError:
        raise BadInput(
            f"{source}: {name[:80]!r} is no project's name. That has up to 64 letters, digits, _, . and -, "
            "and begins with a letter or a digit"
        ) from None
