"""`tunery changes` and `tunery stale`: what retuning has done, and what is left for it."""

from typing import Annotated

import typer

from tunery import display, upkeep_display
from tunery.admin import AsJson, Since
from tunery.backend import default_backend
from tunery.options import Emulate, Target
from tunery.projects import Listed, in_projects, listed_projects
from tunery_core import limits
from tunery_core.upkeep import StaleRequest
from tunery_core.wire import every_item

commands = typer.Typer()

# Each is a job to store.
_RETUNED_AT_ONCE = 200


@commands.command()
def changes(since: Since = None, project: Listed = None, as_json: AsJson = False) -> None:
    """List each new best beside the one that it replaced.

    Both times are from the final in which the two met. A best that came by a withdrawal, from a dump or by an
    estimate is listed without them.
    """
    backend = default_backend()
    projects = listed_projects(backend, project)
    found = every_item(lambda cursor: backend.changes(since, projects, cursor))
    if found or as_json:
        (display.show_lines if as_json else upkeep_display.show_changes)(found)
    else:
        display.out.print(f"No best has been replaced{in_projects(projects)}{' since then' * bool(since)}.")


@commands.command()
def stale(
    target: Target = "auto",
    emulate: Emulate = False,
    retune: Annotated[bool, typer.Option("--retune", help="Queue them, at a low priority.")] = False,
    project: Listed = None,
    as_json: AsJson = False,
) -> None:
    """List what was tuned for another TVM, rules or device.

    Each has a reason. `rules`: its best is still served, but the search had older rules or lacked one. `tvm`
    or `device`: it has a best only under another. `withdrawn`: it has none any more.

    `--retune` queues them at priority -50, each with the largest budget that it has had. The old winner is
    tried first, if it was for the same kind of device.
    """
    backend = default_backend()
    projects = listed_projects(backend, project)
    asked = {"target": target, "emulate": emulate, "project": projects}

    def page(cursor: str | None) -> StaleRequest:
        limit = _RETUNED_AT_ONCE if retune else limits.PAGE_SIZE
        return StaleRequest.checked(asked | {"cursor": cursor, "limit": limit})

    if retune:
        jobs = every_item(lambda cursor: backend.retune_stale(page(cursor)))
        display.show_lines(jobs) if as_json or not jobs else display.show_jobs(jobs)
        runs = "; `tunery serve` runs them, and `tunery jobs ID` one" * backend.works_itself
        summary = f"{display.counted(len(jobs), 'job')} queued{runs}" * bool(jobs)
    else:
        found = every_item(lambda cursor: backend.stale(page(cursor)))
        display.show_lines(found) if as_json or not found else upkeep_display.show_stale(found)
        summary = f"{len(found)} stale; --retune queues them" * bool(found)
    (display.err if as_json else display.out).print(summary or f"Nothing is stale{in_projects(projects)}.")
