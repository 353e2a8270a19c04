"""A model's report, as a person reads it."""

import re

from rich.console import Console
from rich.table import Table

from tunery import display
from tunery.models.report import KernelReport, ModelReport
from tunery.result import Result
from tunery_core.coverage import sample_of
from tunery_core.wire import percentage


def show_table(report: ModelReport, console: Console = display.err) -> None:
    tuned = [(kernel, kernel.result) for kernel in report.kernels if kernel.result]
    timed = all(result.latency_ms is not None for _, result in tuned)
    table = Table(box=None, pad_edge=False)
    table.add_column("kernel", overflow="fold")
    table.add_column("output", no_wrap=True)
    sized = any(len(kernel.results) > 1 for kernel, _ in tuned)
    measures = ("each", "share") if timed else ("checked", "estimated share")
    for heading in ("calls", *["sizes"] * sized, *measures, "trials"):
        table.add_column(heading, justify="right", no_wrap=True)
    for kernel, _ in tuned:
        results = kernel.results
        sizes = "\n".join(", ".join(map(str, one.shape.values())) for one in results)
        each = "\n".join(_measured(one, timed) for one in results)
        cells = (str(kernel.calls), *[sizes] * sized, each, f"{kernel.share or 0:.1%}", str(kernel.trials))
        # Beside their sizes, the names of symbolic dimensions would only crowd the table.
        output = re.sub(r"\((?:[^()]|\([^()]*\))*\)", "?", kernel.output) if sized else kernel.output
        table.add_row(_operators(kernel), output, *cells)
    summary = f"{len(tuned)} of {len(report.kernels)} kernels scheduled"
    if tuned:
        console.print(table, soft_wrap=False)
        total = sum(kernel.calls * (result.latency_ms or 0) for kernel, result in tuned)
        how = (
            f"their calls add up to {display.duration(total)}" + " at the largest sizes" * sized
            if timed
            else "not timed, verified in the emulator"
        )
        how += sample_of([result for _, result in tuned])
        summary += f" for {tuned[0][1].device}; {how}"
    console.print(f"{summary}; {report.trials} new trials", style="bold")
    if any(result.contended for kernel, _ in tuned for result in kernel.results):
        console.print("(busy): timed while other programs used the machine; --retune times them again")
    show_misses(report)


def show_misses(report: ModelReport) -> None:
    for kernel in report.misses:
        display.err.print(f"{kernel.name} ({kernel.output}) is left as it was: {kernel.problem}")
    for kernel in report.kernels:
        if kernel.result and kernel.lacking:
            display.err.print(
                f"{kernel.name} ({kernel.output}) has no result at {kernel.lacking} of the shapes, "
                "and runs the nearest one there"
            )


def _measured(result: Result, timed: bool) -> str:
    figure = display.duration(result.latency_ms) if timed else percentage(result.coverage or 1)
    return figure + " (busy)" * result.contended


def _operators(kernel: KernelReport) -> str:
    """TVM numbers each operator in a fused kernel's name."""
    words = re.sub(r"(?<=[a-z])\d+(?=_|$)", "", kernel.name.removeprefix("fused_")).replace("tir_", "")
    return words.replace("_", " ")
