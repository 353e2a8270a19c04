"""Says how well the policy ranked what a GPU timed, and fits the policy's constants. It changes no file.

.venv/bin/python -m benchmarks.gpu.calibrate gpu-results.json
"""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.results import Results, Row
from benchmarks.gpu.summary import table
from benchmarks.gpu.timed import Ranking, Timed, measured_results, ranking, timed_in
from tunery_core.cuda.cost import GpuCosts
from tunery_core.devices import Device
from tunery_core.errors import BadInput, Error
from tunery_core.fitting import Timing, estimates, fit, with_constants
from tunery_core.gpus import catalogue, catalogue_device
from tunery_core.script.parse import parse
from tunery_core.script.read import read
from tunery_core.script.source import decode, prepare
from tunery_core.upkeep import Constant
from tunery_rules import planning
from tunery_rules.analysis.function import Analysis, analyze


@dataclass(frozen=True)
class Calibration:
    constants: dict[str, Constant]
    timings: int
    # The geometric mean of the factor by which an estimate is off, with the present and the fitted constants.
    errors: tuple[float, float]
    # With the fitted constants, for each workload.
    rankings: list[Ranking]
    left_out: list[str]


@dataclass(frozen=True, eq=False)
class _Sample:
    row: Row
    timed: Timed
    timing: Timing


def calibration(results: Results, workloads: Path, device: Device) -> Calibration:
    samples, left_out = _samples(results, workloads, device)
    if not samples:
        raise BadInput(f"no timing fits the workloads in {workloads}; {left_out[0]}")
    timings = [sample.timing for sample in samples]
    found = fit(GpuCosts(device), timings)
    assert found.error is not None
    fitted = with_constants(GpuCosts(device), {name: c.fitted for name, c in found.constants.items()})
    after = (1e3 * estimates(fitted, timings)).tolist()
    by_row: dict[int, list[tuple[float, float]]] = {}
    for sample, estimate in zip(samples, after, strict=True):
        if sample.timed.is_candidate:
            by_row.setdefault(id(sample.row), []).append((sample.timed.measured_ms, estimate))
    rankings = [ranking(*zip(*pairs, strict=True)) for pairs in by_row.values()]
    return Calibration(found.constants, len(samples), found.error, rankings, left_out)


def report(results: Results, found: Calibration, device: Device) -> str:
    rankings = {
        row.title: ranking([t.measured_ms for t in timed], [t.estimated_ms for t in timed])
        for row in results.rows
        if (timed := [t for t in timed_in(row) if t.is_candidate])
    }
    heads = ["workload", "timed", "place of the fastest", "first, to the fastest", "rank correlation"]
    constants = (
        [name, f"{typical:.3g}"]
        + (
            [f"{c.fitted:.3g}", f"{c.uncertainty - 1:.0%}"]
            if (c := found.constants.get(name))
            else ["not fitted", "-"]
        )
        for name, typical in GpuCosts(device).constants.items()
    )
    parts = [
        f"Timed on {results.machine.model}, and estimated for {device.name}.",
        table([*heads, "timed, to estimated"], ([title, *_cells(r)] for title, r in rankings.items())),
        f"As packed: {_overall(list(rankings.values()))}",
        table(["constant", "now", "fitted", "±"], constants),
        f"Fitted, and judged on the same {found.timings} timings: {_overall(found.rankings)} "
        f"An estimate is off by a factor of {found.errors[1]:.2f}; now by {found.errors[0]:.2f}.",
        "\n".join(f"- Left out: {reason}" for reason in found.left_out),
    ]
    return "\n\n".join(parts).strip()


def _samples(results: Results, workloads: Path, device: Device) -> tuple[list[_Sample], list[str]]:
    samples, left_out = [], []
    for row in (row for row in results.rows if timed_in(row)):
        try:
            analysis = _analysis(row, workloads)
        except Error as error:
            left_out.append(f"{row.title}: {error}")
            continue
        for timed in timed_in(row):
            try:
                counts = planning.estimate(analysis, device, timed.hint).counts
                samples.append(_Sample(row, timed, Timing(id(row), counts, timed.measured_ms / 1e3)))
            except Error as error:
                left_out.append(f"a kernel of {row.title}: {error}")
    return samples, left_out


def _analysis(row: Row, workloads: Path) -> Analysis:
    if (path := {path.stem: path for path in workloads.glob("*.py")}.get(row.name)) is None:
        raise BadInput(f"{workloads} has no such workload")
    workload, by_position = read(prepare(decode(path.read_bytes())), row.shape)
    analysis = analyze(parse(workload.script), by_position)
    if (analysis.flops, analysis.bytes) != (row.flops, row.bytes):
        raise BadInput(f"{path} is not the function that was timed")
    return analysis


def _cells(found: Ranking) -> list[str]:
    correlation = "-" if found.correlation is None else f"{found.correlation:.2f}"
    ratios = f"{found.first_to_fastest:.2f}", correlation, f"{found.measured_to_estimated:.2f}"
    return [str(found.count), str(found.place_of_fastest), *ratios]


def _overall(rankings: Sequence[Ranking]) -> str:
    if not (contested := [found for found in rankings if found.count > 1]):
        return "no workload has two timed candidates."
    wins = sum(found.place_of_fastest == 1 for found in contested)
    slower = statistics.geometric_mean(found.first_to_fastest for found in contested)
    return (
        f"the lowest estimate is the fastest in {wins} of {len(contested)} workloads, "
        f"and takes {slower:.2f} times as long as the fastest, by the geometric mean."
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--workloads", type=Path, default=Path(__file__).parents[1] / "workloads", metavar="FOLDER"
    )
    parser.add_argument(
        "--gpu", choices=catalogue(), help="whose peak rates apply; by default, the card's own"
    )
    options = parser.parse_args(arguments)
    try:
        results = measured_results(options.file)
        listed = (name for name, gpu in catalogue().items() if results.machine.model in gpu.reports_as)
        if (name := options.gpu or next(listed, None)) is None:
            raise BadInput(f"{results.machine.model} is not in the catalogue; name the nearest with --gpu")
        device = catalogue_device(name)
        print(report(results, calibration(results, options.workloads, device), device))
    except Error as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
