"""Prints a results file as tables.

.venv/bin/python -m benchmarks.gpu.summary gpu-results.json
"""

import argparse
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.gpu.manifest import ABLATIONS, PEERS, Side
from benchmarks.gpu.results import NOT_REACHED, Comparison, Results, Row

REHEARSAL = (
    "REHEARSAL: no GPU was used. Kernels ran in the emulator and PyTorch on the CPU; nothing is timed."
)
_GOAL_SHARE = 0.85
_REDUCTIONS = ("reduction", "chained_reduction", "gemv")
_LARGE_BYTES = 16 << 20
_GOAL_SPEED = 0.6
_GOAL_WITH_WGMMA = 0.85
_LARGE_FLOPS = 2e10
_NAMES: dict[Side, str] = {
    "tunery": "Tunery",
    "no_swizzle": "no swizzle",
    "no_async": "no async copies",
    "dlight": "dlight",
    "eager": "eager",
    "compile": "torch.compile",
    "triton": "Triton",
    "flash": "flash",
    "cudnn": "cuDNN",
    "copy": "copy",
}
_MOST_NOTES = 24


def summary(results: Results) -> str:
    parts = [REHEARSAL, _statuses(results.rows)] if results.rehearsal else _measured(results)
    notes = _notes(results)
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES} more in the results file"]
    return "\n\n".join([*parts, "\n".join(f"- {note}" for note in notes)]).strip()


def _measured(results: Results) -> list[str]:
    rows = results.rows
    large = [row for row in rows if row.pattern in _REDUCTIONS and row.bytes >= _LARGE_BYTES]
    products = [row for row in rows if row.for_tensor_cores]
    peers = [f"speed, to {_NAMES[side]}" for side in PEERS]
    means = [["large reductions", *_means(large)]]
    means += [[name, "-", *_means(some)[1:]] for name, some in (("tensor cores", products), ("all", rows))]
    near_copy = f"large reductions reach {_GOAL_SHARE:.0%} of a copy's bandwidth or the best peer's speed"
    return [
        f"{results.machine.model}: a large copy moves {results.machine.large_copy_gbs:.0f} GB/s.",
        table(["workload", "rule", "µs", "GB/s", "TFLOP/s", "share of copy", *peers], map(_line, rows)),
        table(["geometric mean (workloads)", "share of copy", *peers], means),
        _count(large, near_copy, _meets_goal),
        *(_tensor_cores(products) if products else []),
    ]


def _tensor_cores(rows: Sequence[Row]) -> list[str]:
    lines = (
        [row.title, *(f"{row.slowdowns[side]:.2f}" if side in row.slowdowns else "-" for side in ABLATIONS)]
        for row in rows
    )
    return [
        _count(
            [row for row in rows if row.latency_ms("dlight")],
            "tensor-core workloads on which dlight ran are ahead of it",
            lambda found: found.speed_to["dlight"] > 1,
        ),
        _count(
            [row for row in rows if row.flops >= _LARGE_FLOPS],
            f"large tensor-core workloads reach {_GOAL_SPEED} of PyTorch's speed, eager and compiled",
            _is_near_pytorch,
        ),
        *_hopper([row for row in rows if row.flops >= _LARGE_FLOPS and _has_wgmma(row)]),
        table(["time, to its control's", *(_NAMES[side] for side in ABLATIONS)], lines),
    ]


def _hopper(rows: Sequence[Row]) -> list[str]:
    claim = f"large products with wgmma candidates reach {_GOAL_WITH_WGMMA} of eager PyTorch's speed"
    return [_count(rows, claim, lambda found: found.speed_to.get("eager", 0) >= _GOAL_WITH_WGMMA)] * bool(
        rows
    )


def _has_wgmma(row: Row) -> bool:
    return any((attempt.hint or {}).get("rule") == "cuda_wgmma" for attempt in row.attempts)


def _count(rows: Sequence[Row], claim: str, holds: Callable[[Comparison], bool]) -> str:
    short = [row.title for row in rows if not (row.comparison and holds(row.comparison))]
    others = f"; these do not: {', '.join(short)}" if short else ""
    return f"{len(rows) - len(short)} of {len(rows)} {claim}{others}."


def _is_near_pytorch(found: Comparison) -> bool:
    speeds = [speed for side, speed in found.speed_to.items() if side in ("eager", "compile")]
    return min(speeds, default=0) >= _GOAL_SPEED


def _meets_goal(comparison: Comparison) -> bool:
    return comparison.copy_share >= _GOAL_SHARE or min(comparison.speed_to.values(), default=0) >= 1


def _line(row: Row) -> list[str]:
    if (found := row.comparison) is None:
        return [row.title, *["-"] * (5 + len(PEERS))]
    winner = next(a for a in row.attempts if a.passed_final_checks and a.final_ms)
    return [
        row.title,
        str((winner.hint or {}).get("rule")),
        f"{1e3 * found.latency_ms:.1f}",
        f"{row.bytes / found.latency_ms / 1e6:.0f}",
        f"{row.flops / found.latency_ms / 1e9:.1f}",
        f"{found.copy_share:.0%}",
        *(f"{found.speed_to[side]:.2f}" if side in found.speed_to else "-" for side in PEERS),
    ]


def _means(rows: Sequence[Row]) -> list[str]:
    found = [row.comparison for row in rows if row.comparison]
    columns = [[c.copy_share for c in found]]
    columns += [[c.speed_to[side] for c in found if side in c.speed_to] for side in PEERS]
    return [
        f"{statistics.geometric_mean(column):.2f} ({len(column)} of {len(rows)})" if column else "-"
        for column in columns
    ]


def _statuses(rows: Sequence[Row]) -> str:
    def cell(row: Row, side: Side) -> str:
        counts = Counter(attempt.status for attempt in row.attempts if attempt.side == side)
        return ", ".join(f"{count} {status}" for status, count in counts.items()) or "-"

    lines = (
        [row.title, *(cell(row, side) for side in _NAMES), str(sum(a.raced for a in row.attempts))]
        for row in rows
    )
    return table(["workload", *_NAMES.values(), "in the final"], lines)


def _notes(results: Results) -> list[str]:
    notes = [] if results.finished else ["The run was cut short."]
    attempts = [attempt for row in results.rows for attempt in row.attempts]
    if late := sum(attempt.message == NOT_REACHED for attempt in attempts):
        notes.append(f"{late} of {len(attempts)} contestants were not reached.")
    notes += [f"{name} was left out: {reason}" for name, reason in results.left_out.items()]
    notes += [f"{row.title}: {row.error}" for row in results.rows if row.error]
    notes += [
        f"{row.title}, {attempt.side}: {attempt.status}: {attempt.message}"
        for row in results.rows
        for attempt in row.attempts
        if attempt.message not in (None, NOT_REACHED)
    ]
    return [note[:200] for note in dict.fromkeys(notes)]


def table(heads: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *lines])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    print(summary(Results.model_validate_json(parser.parse_args().file.read_bytes())))
