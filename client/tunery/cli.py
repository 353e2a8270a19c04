"""The command line."""

import atexit
import gc
import signal
import sys
from typing import Annotated

import typer

from tunery import admin, display, history, tuning
from tunery.admin import AsJson
from tunery.backend import default_backend
from tunery.options import Target
from tunery.pins import commands as pins
from tunery.projects import Listed, in_projects, listed_projects
from tunery_core import limits
from tunery_core.errors import BadInput, Error
from tunery_core.settings import load_settings

app = typer.Typer(
    help="Send a TVM PrimFunc, get back the fastest schedule that was checked to compute the same thing.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(admin.commands)
app.add_typer(history.commands)
for command in (tuning.tune, tuning.best, tuning.explain, pins.pin, pins.build):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tunery {version('tunery')}, with TVM {version('apache-tvm')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version)
    ] = False,
) -> None:
    pass


@app.command()
def jobs(
    job: Annotated[str | None, typer.Argument(metavar="ID", help="Follow this job to its end.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=limits.PAGE_SIZE, help="How many to list.")] = 20,
    project: Listed = None,
    as_json: AsJson = False,
) -> None:
    """List the latest jobs, or follow one."""
    backend = default_backend()
    if job is not None:
        found = backend.job(job)
        name = display.label(found.name, found.shape)
        raise typer.Exit(tuning.report(name, tuning.watch(name, found), as_json))
    projects = listed_projects(backend, project)
    if (latest := backend.jobs(limit, projects)) or as_json:
        (display.show_lines if as_json else display.show_jobs)(latest)
    else:
        display.out.print(f"No jobs yet{in_projects(projects)}. Start one with `tunery tune FILE`.")


@app.command()
def cancel(job: Annotated[str, typer.Argument(metavar="ID")]) -> None:
    """Stop a job, and keep what it has measured.

    It takes back your own request. The job goes on while someone else waits for it, unless you are an admin
    who made none.
    """
    left = default_backend().cancel(job)
    if left.status == "cancelled":
        display.out.print(f"job {left.id} is cancelled; its {left.trials_done} trials are kept")
    elif left.ended:
        display.out.print(f"job {left.id} has already {left.status}")
    else:
        display.out.print(f"job {left.id} goes on for {left.callers} more who asked for the same")


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="A loopback address, until there is a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
) -> None:
    """Serve the REST API and the dashboard. Without TUNERY_REDIS_URL it runs workers too."""
    from tunery import daemons

    daemons.serve(load_settings(), host, port)


@app.command()
def worker(target: Target = "auto") -> None:
    """Run trials for a server. It takes this machine's CPU, or a GPU that has no worker yet."""
    from tunery import daemons

    daemons.work(load_settings(), target)


def main() -> None:
    # These leave as tidily as Ctrl-C does.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    # What is imported lives to the end, and searching it for garbage slows every start and exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="tunery")
    except Error as error:
        display.err.print(f"error: {error}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
