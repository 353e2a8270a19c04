"""The commands for whoever runs a server. Without TUNERY_SERVER they work on the database itself."""

import re
import socket
from datetime import datetime
from typing import Annotated

import typer

from tunery import display, upkeep_display
from tunery.backend import Backend, default_backend
from tunery.exchange import commands as exchange
from tunery.options import Target
from tunery.projects import in_projects, named_projects
from tunery.upkeep_display import KEY_SHOWN
from tunery_core.errors import BadInput, NotFound
from tunery_core.upkeep import DeviceRequest, FitRequest, PruneRequest, TokenRequest, WithdrawRequest
from tunery_core.wire import every_item

commands = typer.Typer()
token = typer.Typer(help="Make, list and revoke tokens.", no_args_is_help=True, rich_markup_mode=None)
commands.add_typer(token, name="token")
device = typer.Typer(
    help="List devices, choose a default, retire one.", no_args_is_help=True, rich_markup_mode=None
)
commands.add_typer(device, name="device")
commands.add_typer(exchange.commands)

_KEY_LENGTH = 64


def _date(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise BadInput(f"--since takes a date such as 2027-01-31 or 2027-01-31T14:00, not {text!r}") from None


AsJson = Annotated[bool, typer.Option("--json", help="Print one line of JSON for each answer.")]
Since = Annotated[
    datetime | None,
    typer.Option(
        metavar="DATE",
        parser=_date,
        help="Such as 2027-01-31, or with a time; in UTC by default.",
    ),
]
DeviceName = Annotated[str, typer.Argument(metavar="NAME")]


@commands.command()
def workers(
    here: Annotated[bool, typer.Option("--here", help="Only this host's live ones; fail if none.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the workers, and what each is doing."""
    found = default_backend().workers()
    if here:
        found = [w for w in found if w.alive and w.id.rsplit("-", 2)[0] == socket.gethostname()]
        if not found:
            raise NotFound(f"{socket.gethostname()} has no live worker")
    (display.show_lines if as_json else display.show_workers)(found)


@commands.command()
def drain(worker: Annotated[str, typer.Argument(metavar="WORKER_ID")]) -> None:
    """Have a worker finish its task, and exit.

    One inside `tunery serve` leaves, and the server goes on.
    """
    found = default_backend().drain(worker)
    display.out.print(
        f"worker {found.id} takes no more tasks" + f"; it is on job {found.job}" * bool(found.job)
    )


@device.command("list")
def list_devices(as_json: AsJson = False) -> None:
    """List the devices that have had a worker or a job."""
    (display.show_lines if as_json else upkeep_display.show_devices)(default_backend().devices())


@device.command()
def default(
    name: DeviceName,
    unset: Annotated[bool, typer.Option("--unset", help="Have no default of its kind.")] = False,
) -> None:
    """Choose the device that is meant where several fit.

    The target `cpu` or `cuda` then means it, whether or not it has a live worker. With no server, they still
    mean this machine.
    """
    found = default_backend().set_device(name, DeviceRequest(default=not unset))
    display.out.print(f"{found.name} is {'not ' * unset}the default for {found.kind}")


@device.command()
def retire(name: DeviceName) -> None:
    """Give a device no more jobs. Its results stay.

    Its jobs in flight fail, and only its name finds its results.
    """
    default_backend().set_device(name, DeviceRequest(retired=True))
    display.out.print(f"{name} is retired; only its name finds its results")


@device.command()
def restore(name: DeviceName) -> None:
    """Take a retired device back into use."""
    default_backend().set_device(name, DeviceRequest(retired=False))
    display.out.print(f"{name} is in use")


@commands.command()
def rules(as_json: AsJson = False) -> None:
    """List the rules, with their packages and hint fields.

    Against a server, the list has its live workers' plugins.
    """
    (display.show_lines if as_json else display.show_rules)(default_backend().rules())


@commands.command()
def fit(
    target: Target = "auto",
    reset: Annotated[bool, typer.Option("--reset", help="Go back to the typical constants.")] = False,
    as_json: AsJson = False,
) -> None:
    """Fit a device's cost model to the timings stored for it.

    It takes the latest 2,000 timings, needs 20, and runs no kernel. A fit that gains nothing is dropped. The
    printed gains are on the timings that made the fit. Later jobs rank their hints by it.
    """
    found = default_backend().fit(FitRequest(target=target, reset=reset))
    display.show_lines([found]) if as_json else display.show_fit(found)


@token.command()
def create(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Whose it is.")],
    role: Annotated[str, typer.Option(help="read, submit or admin.")],
    project: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="May be repeated; '*' is all.  [default: TUNERY_PROJECT; or default, and all for an admin]",
        ),
    ] = None,
    days: Annotated[float | None, typer.Option(help="It expires after this many.")] = None,
) -> None:
    """Print a new token. It can't be shown again. From the first one on, the server asks for one."""
    request = TokenRequest.checked(
        {"name": name, "role": role, "projects": named_projects(project), "expires_in_days": days}
    )
    print(default_backend().create_token(request).secret)


@token.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the tokens, without their secrets."""
    found = sorted(default_backend().tokens(), key=lambda listed: listed.created_at)
    (display.show_lines if as_json else upkeep_display.show_tokens)(found)


@token.command()
def revoke(which: Annotated[str, typer.Argument(metavar="ID_OR_NAME")]) -> None:
    """Revoke one token, or all of a user's.

    It fails on the next request, on every replica. An admin can't revoke the last token that can do what
    theirs can; whoever has the database can always make another.
    """
    for revoked in default_backend().revoke_tokens(which):
        display.out.print(f"token {revoked.id} of {revoked.name} is revoked")


@commands.command()
def withdraw(
    result: Annotated[str, typer.Argument(metavar="RESULT_ID")],
    reason: Annotated[str, typer.Option(help="What is wrong with it.")],
) -> None:
    """Never serve a result again. The next best takes its place.

    A new job holds the final again among the other trials. A result with the same script at another size or
    on another device is set aside: it is not served until it has passed a final again.
    """
    done = default_backend().withdraw(result, WithdrawRequest.checked({"reason": reason}))
    display.out.print(
        f"result {result} is withdrawn" + (f"; result {done.best.id} stands in" if done.best else "")
    )
    display.out.print(
        f"job {done.job.id} picks anew among the other trials; follow it with `tunery jobs {done.job.id}`"
    )


@commands.command()
def delete(
    key: Annotated[
        str, typer.Argument(metavar="WORKLOAD_KEY", help=f"Or its first {KEY_SHOWN} characters, or more.")
    ],
    project: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Only from this one; may be repeated.  [default: TUNERY_PROJECT, or all]"
        ),
    ] = None,
) -> None:
    """Delete a workload, with all that is stored for it.

    Its jobs in flight are stopped. Its results stay for as long as another project has it. It stays in
    earlier dumps, lock files and clients' caches, and PostgreSQL keeps its bytes until it vacuums.
    """
    backend = default_backend()
    projects = named_projects(project) or backend.identity().projects
    key = key if len(key) >= _KEY_LENGTH else _whole_key(backend, key, projects)
    gone = [display.counted(count, what.removesuffix("s")) for what, count in backend.delete(key, projects)]
    display.out.print(f"workload {key} is deleted{in_projects(projects)}, with {', '.join(gone)}")


def _whole_key(backend: Backend, start: str, projects: list[str]) -> str:
    if not re.fullmatch(rf"[0-9a-f]{{{KEY_SHOWN},}}", start):
        raise BadInput(
            f"{start!r} is no workload's key, nor {KEY_SHOWN} or more of its first characters; "
            "`tunery best FILE` prints it"
        )
    # Workloads are listed by their keys, and a page begins after its cursor.
    following = every_item(lambda cursor: backend.workloads(2, cursor or start, projects), 2)
    keys = [workload.key for workload in following if workload.key.startswith(start)]
    if not keys:
        raise NotFound(f"there is no workload {start}{in_projects(projects)}")
    if len(keys) > 1:
        raise BadInput(f"several workloads' keys begin with {start}, such as {' and '.join(keys)}")
    return keys[0]


@commands.command()
def audit(since: Since = None, as_json: AsJson = False) -> None:
    """List what admins have done, the latest first.

    Entries are never removed, so they name no function, and only the start of a deleted key.
    """
    backend = default_backend()
    found = every_item(lambda cursor: backend.audit(since, cursor))
    (display.show_lines if as_json else upkeep_display.show_audit)(found)


@commands.command()
def prune(
    days: Annotated[float, typer.Option(min=0, help="Of jobs that ended more than this many days ago.")],
) -> None:
    """Delete old losing trials. Results, and each job's fastest trials, stay.

    A job keeps its winner's trial, its first that passed, its four fastest, and those that were wrong.
    Libraries that were built for download go too, as do records of models that repeat an earlier one.
    """
    pruned = default_backend().prune(PruneRequest.checked({"older_than_days": days}))
    display.out.print(f"{pruned.trials} trials are deleted")
