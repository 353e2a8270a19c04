"""`tunery export`, `import`, `dump` and `load`. Their imports wait, so that other commands start fast."""

from pathlib import Path
from typing import Annotated

import typer

from tunery import display
from tunery.backend import default_backend, follow
from tunery.options import Project
from tunery.projects import checked_projects, job_project
from tunery_core.errors import BadInput, NotFound
from tunery_core.shapes import parse_one_shape
from tunery_core.wire import Job, Question

commands = typer.Typer()

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="MetaSchedule's work directory.")]
Target = Annotated[str, typer.Option(help="auto, cpu, cuda, a device's name, or a TVM tag or dict.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one line of JSON for each workload.")]


@commands.command()
def export(folder: Folder, target: Target = "auto", as_json: AsJson = False) -> None:
    """Write one device's results as MetaSchedule's JSON database. Stock TVM can apply it.

    Where a best has no trace, a job tries up to eight hints that have one, and their winner is exported. That
    needs a worker, and the role `submit`. A symbolic function is exported at its largest shape.

    Packed, emulated and withdrawn results are never exported. Also left out, each with its reason: a GPU's
    results unless they were imported; schedules that stock TVM may miscompile, or that need a pass
    configuration; and functions with stale `T.reads` or `T.writes`, or with an attribute that is not a plain
    constant.

    `tunery_export.json` in the folder lists each workload. An earlier export is replaced, and a folder with
    anyone else's records is refused. The exit status is 1 if nothing was exported.
    """
    from tunery.exchange import exporting, reports

    backend = default_backend()
    device = backend.lookup_device(Question(target=target))
    if not backend.exportable(device.name, None).items:
        raise NotFound(f"there is no result for {device.name}; get one with `tunery tune`")
    written = left_out = 0
    for exported in exporting.export(backend, folder, device, _follow):
        display.show_lines([exported]) if as_json else reports.show_exported(exported)
        written, left_out = written + bool(exported.result), left_out + (not exported.result)
    summary = f"{display.counted(written, 'workload')} for {device.name} in {folder}; {left_out} left out"
    (display.err if as_json else display.out).print(summary)
    raise typer.Exit(not written)


@commands.command("import")
def import_(
    folder: Folder,
    target: Target = "auto",
    top: Annotated[int, typer.Option(min=1, max=16, help="How many records to try for a workload.")] = 4,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="SIZES", help="Sizes of symbolic dimensions, such as m=16.")
    ] = None,
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Check on the CPU, for a GPU that isn't here.")
    ] = False,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Check and time the records of MetaSchedule's JSON database. One that wins becomes the best.

    Records that failed, repeat another or are for another kind of target are skipped. One for another CPU or
    GPU is tried, and a rewrite of a weight's layout counts in its time. A damaged line is refused by its
    number, and the others go on. The exit status is 1 if some workload has no record that passed.

    A trace may hold TVM's schedule primitives, but for the `Unsafe` ones and `AnnotateBufferAccess`, and no
    `pragma_import_llvm` or `pragma_import_c`.
    """
    from tunery.exchange import foreign, importing, reports
    from tunery.exchange.files import RECORDS, WORKLOADS

    if folder.is_file():
        raise BadInput(
            f"{folder} is a file; name the folder that holds {WORKLOADS} and {RECORDS}. "
            "A dump goes to `tunery load`"
        )
    backend, project = default_backend(), job_project(project)
    question = Question.checked({"target": target, "shape": parse_one_shape(shape or []), "emulate": emulate})
    device = backend.device(question)
    selection = foreign.select(folder, device.target["kind"], top)
    reports.show_selection(selection)
    if not selection.claims:
        raise NotFound(f"{folder} has no record to try on {device.name}")
    failed = False
    shown: list[importing.Imported] = []
    for imported in importing.import_records(backend, folder, selection, question, device, project, _follow):
        display.show_lines([imported]) if as_json else reports.show_imported(imported, shown)
        shown.append(imported)
        failed |= imported.result is None
    raise typer.Exit(failed)


@commands.command()
def dump(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Compressed if it ends in .gz.")],
    project: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this one; may be repeated.  [default: all]")
    ] = None,
) -> None:
    """Write all results to a file. It holds their jobs, trials and models, and no token.

    It holds the jobs that had ended when it began, with senders' names and workers' host names. It lacks the
    audit log and the list of changes, and ignores `TUNERY_PROJECT`. It replaces only an earlier dump, once
    the new one is complete, and never one that has entries with one that has none.
    """
    from tunery.exchange import dumps

    counts = dumps.dump(default_backend(), file, checked_projects(project))
    held = (
        display.counted(counts[kind], kind)
        for kind in ("workload", "job", "trial", *["model"] * ("model" in counts))
    )
    display.out.print(f"{file} holds {', '.join(held)}")


@commands.command()
def load(file: Annotated[Path, typer.Argument(metavar="FILE", help="What `tunery dump` wrote.")]) -> None:
    """Merge a dump into the database. Loading it again changes nothing.

    A best that was verified here stays; if the loaded one claims to be faster, the next `tune` checks it and
    times both. Of two loaded bests the faster stays. A schedule that either side has withdrawn is withdrawn.
    A known device keeps its description. A damaged file is refused before anything is stored, and after an
    interruption each job is whole or absent.
    """
    from tunery.exchange import dumps

    if file.is_dir():
        raise BadInput(
            f"{file} is a folder; name the file that `tunery dump` wrote. "
            "MetaSchedule's records go to `tunery import`"
        )
    loaded = dumps.load(default_backend(), file)
    new = [display.counted(count, what.removesuffix("s")) for what, count in loaded if count]
    display.out.print(f"loaded {', '.join(new)}" if new else f"{file} has nothing new")


def _follow(name: str, job: Job) -> Job:
    backend = default_backend()
    if job.stalled and not backend.works_itself and not display.err.is_terminal:
        display.err.print(f"{name}: waiting, since {job.stalled}")
    with display.progress(name) as show:
        return follow(backend, job, show)
