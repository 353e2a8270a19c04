"""What the command line shows a person. Users' text is never read as markup."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from tunery_core.coverage import sample_of, why_a_plan
from tunery_core.plans import Explanation, RuleInfo
from tunery_core.upkeep import Change, Fit, Stale
from tunery_core.wire import (
    DEFAULT_PROJECT,
    BriefResult,
    Frozen,
    Job,
    Json,
    ListedJob,
    Result,
    Worker,
    percentage,
)

if TYPE_CHECKING:
    from rich.table import Table

# An imported record's hint holds a whole trace.
_HINT_CHARACTERS = 300
# Columns that are short, or that another command is given.
_KEPT_WHOLE = {
    "rule",
    "job",
    "status",
    "trials",
    "best",
    "id",
    "worker",
    "workload",
    "role",
    "last used",
    "ends",
}

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "-"
    for unit, scale in (("s", 1e3), ("ms", 1.0), ("us", 1e-3)):
        if milliseconds >= scale:
            return f"{milliseconds / scale:.4g} {unit}"
    return f"{milliseconds * 1e6:.4g} ns"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def label(name: str, shape: dict[str, int]) -> str:
    return " ".join([name, *(f"{symbol}={size}" for symbol, size in shape.items())])


@contextlib.contextmanager
def progress(name: str) -> Iterator[Callable[[Job], None]]:
    """A live line on standard error, if that is a terminal."""
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[state]}", markup=False),
        TimeElapsedColumn(),
    )
    with Progress(
        *columns, console=err, transient=True, disable=not err.is_terminal, redirect_stdout=False
    ) as bar:
        line = bar.add_task(name, total=None, state="")

        def show(job: Job) -> None:
            state = f"{job.trials_done}/{job.trials_total} trials"
            if job.leading_ms is not None:
                state += f", best so far {duration(job.leading_ms)}"
            if job.trials_done == job.trials_total:
                state += ", final"
            if job.stalled or job.status == "queued":
                state = f"waiting: {job.stalled}" if job.stalled else f"waiting for a worker of {job.device}"
            bar.update(line, completed=job.trials_done, total=job.trials_total, state=state)

        yield show


def show_job(name: str, job: Job) -> None:
    if job.best is not None:
        show_result(name, job.best)
        how = "answered from the database" if job.cached else counted(job.trials_done, "trial")
        out.print(f"  job       {job.id}, {how}")
    elif job.ended:
        err.print(f"{name}: job {job.id} " + (f"failed: {job.error}" if job.error else "was cancelled"))
    else:
        out.print(f"{name}: job {job.id} is {job.status}; follow it with `tunery jobs {job.id}`")
        if job.stalled:
            out.print(f"  {job.stalled}")


def show_result(name: str, result: Result) -> None:
    headline = {
        "device": f"{duration(result.latency_ms)} on {result.device}, verified",
        "emulator": f"not timed on {result.device}, verified in the emulator{sample_of([result])}",
        None: f"not timed on {result.device}, a plan: it compiles, but {why_a_plan(result)}",
    }
    out.print(f"{name}: {headline[result.verified_on]}", style="bold")
    if result.latency_ms is None:
        out.print(f"  estimate  {duration(result.estimated_ms)}, which only ranks hints")
    if result.contended:
        out.print("  contended the machine was busy, so it may be faster; --retune times it again")
    if result.owner is not None:
        out.print(f"  inputs    {result.owner}'s own, so it answers nobody else's lookups")
    if result.packing:
        out.print(f"  packs     parameter {', '.join(map(str, result.packing))}; the time leaves packing out")
    hint = json.dumps(result.hint)
    cut = len(hint) > _HINT_CHARACTERS
    out.print(f"  hint      {hint[:_HINT_CHARACTERS]}" + "… (--json has it all)" * cut)
    out.print(f"  workload  {result.workload}")
    out.print(f"  result    {result.id}")


def show_lines(items: Sequence[Frozen]) -> None:
    for item in items:
        print(item.model_dump_json())


def show_workers(workers: Sequence[Worker]) -> None:
    if not workers:
        out.print("No workers. Start one with `tunery worker`.")
        return
    table = new_table("worker", "device", "state", "TVM", "shut off from")
    for worker in workers:
        state = f"job {worker.job}" if worker.job else "idle"
        state += ", draining" * worker.draining
        state = state if worker.alive else f"silent since {worker.seen_at:%Y-%m-%d %H:%M} UTC"
        confinement = (
            "not yet known" if worker.confinement is None else ", ".join(worker.confinement) or "nothing"
        )
        table.add_row(worker.id, worker.device, state, worker.versions.get("tvm"), confinement)
    out.print(table, soft_wrap=False)


def show_jobs(jobs: Sequence[ListedJob]) -> None:
    table = new_table("job", "status", "sender", "function", "device", "trials", "best")
    for job in jobs:
        trials = "cached" if job.cached else f"{job.trials_done}/{job.trials_total}"
        name = function_of(job)
        table.add_row(
            job.id,
            "no worker" if job.stalled else job.status,
            job.sender,
            name,
            job.device,
            trials,
            _brief(job.best),
        )
    out.print(table, soft_wrap=False)


def show_explanation(name: str, explanation: Explanation) -> None:
    out.print(f"{name}: {explanation.pattern.replace('_', ' ')}, for {explanation.device}", style="bold")
    out.print(f"{explanation.flops:,} operations, at least {explanation.bytes:,} bytes moved")
    if explanation.notice:
        out.print(explanation.notice)
    if explanation.no_normal_form:
        out.print(f"no normal form: {explanation.no_normal_form}")
    for block in explanation.blocks:
        extents = " x ".join(map(str, block["extents"]))
        notes = [
            block["pattern"].replace("_", " "),
            block["reducer"],
            block["broadcast_epilogue"] and "broadcast epilogue",
        ]
        out.print(
            f"\nblock {block['name']}: {block['signature']} {extents}, {', '.join(filter(None, notes))}"
        )
        for verb in ("reads", "writes"):
            for access in block[verb]:
                dominant = ", dominant" * (verb == "reads" and access["buffer"] == block["dominant_read"])
                out.print(f"  {verb:<6} {_access(access)}{dominant}")
    out.print()
    for rule, reason in explanation.not_applicable.items():
        out.print(f"{rule} doesn't apply: {reason}")
    out.print("\nHints, the most promising first. The times are estimates; nothing was built or run.")
    for candidate in explanation.hints:
        out.print(f"  ~{duration(candidate.estimated_ms):<9} {json.dumps(candidate.hint)}")
    for group in explanation.groups:
        out.print(f"\nGroup {group.name} ({', '.join(group.blocks)}), where no hint names it:")
        out.print(f"  ~{duration(group.default.estimated_ms):<9} {json.dumps(group.default.hint)}")


def show_rules(rules: Sequence[RuleInfo]) -> None:
    table = new_table("rule", "back end", "package", "version", "fields")
    for rule in rules:
        table.add_row(rule.name, rule.backend, rule.package, str(rule.version), ", ".join(rule.fields))
    out.print(table)


def show_fit(fit: Fit) -> None:
    if not (fit.constants and fit.error and fit.first_ranked):
        out.print(f"{fit.device} has the typical constants" + ": its timings move none" * bool(fit.timings))
        return
    table = new_table("constant", "typical", "fitted", "±")
    for name, c in fit.constants.items():
        table.add_row(name, f"{c.typical:.3g}", f"{c.fitted:.3g}", f"{c.uncertainty - 1:.0%}")
    out.print(table)
    out.print(f"\nFitted for {fit.device}, and judged on the same {fit.timings} timings:")
    out.print(f"an estimate is off by a factor of {fit.error[1]:.2f}, and was by {fit.error[0]:.2f};")
    out.print(
        f"the first-ranked hint has {fit.first_ranked[1]:.2f} of the best speed, "
        f"and had {fit.first_ranked[0]:.2f}"
    )


def function_of(item: ListedJob | Change | Stale) -> str:
    project = f"{item.project}: " * (item.project != DEFAULT_PROJECT)
    return project + label(item.name, item.shape) + " --pack" * item.pack


def _brief(best: BriefResult | None) -> str:
    if best is None or best.latency_ms is not None:
        return duration(best.latency_ms if best else None) + ", contended" * bool(best and best.contended)
    if best.coverage is not None and best.sampled:
        return f"not timed, {percentage(best.coverage)} checked"
    return "not timed" if best.verified_on else "plan, not timed"


def _access(access: Json) -> str:
    indices = (i["kind"] if i["loop"] is None else f"{i['kind']} i{i['loop']}" for i in access["indices"])
    return f"{access['buffer']}[{', '.join(indices)}] {access['dtype']}, vectors of {access['widest_vector']}"


def new_table(*headings: str) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, no_wrap=heading in _KEPT_WHOLE, overflow="fold")
    return table
