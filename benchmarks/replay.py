"""Runs the search on recorded timings, beside random picks. It needs no GPU, and is deterministic.

.venv/bin/python benchmarks/replay.py first.csv.gz second.csv.gz

A recording is a CSV file with a row for each configuration: any columns, and its time in `time_ms` or else
in the last one. A row without a time is a configuration that failed, and one that is repeated takes its
median. Of several recordings, each is also searched with a head start from each other one.

It is UTF-8, plain or `.gz`, with commas, semicolons or tabs. Every other column is a parameter, so remove any
that follows from the time. A shuffle by the seed stands in for the policy's ranking.
"""

import argparse
import csv
import gzip
import io
import itertools
import json
import math
import random
import statistics
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tunery_core.plans import Candidate
from tunery_core.wire import Json
from tunery_db.history import Precedent
from tunery_worker.search.strategy import Search


class Timing(NamedTuple):
    hint: Json
    status: str
    latency_ms: float | None


class Recording:
    def __init__(self, path: Path) -> None:
        self.name = path.name.partition(".")[0]
        rows = _rows(path)
        if len(rows[0]) < 2:
            raise ValueError("it needs a column for a parameter, and one for the time")
        column = next((name for name in rows[0] if name.lower() == "time_ms"), list(rows[0])[-1])
        runs: dict[tuple[tuple[str, float | str], ...], list[float]] = {}
        for row in rows:
            ms = row.pop(column)
            runs.setdefault(tuple(row.items()), []).extend([ms] if isinstance(ms, float) and ms > 0 else [])
        # There is no policy, so there are no estimates.
        self.candidates = [Candidate(hint={"rule": "recorded", "row": dict(row)}) for row in runs]
        self._times = {
            id(candidate): statistics.median(times) if times else None
            for candidate, times in zip(self.candidates, runs.values(), strict=True)
        }
        if not any(self._times.values()):
            raise ValueError(f"its column {column} holds no time")
        self.best_ms = min(filter(None, self._times.values()))

    def time(self, candidate: Candidate) -> Timing:
        ms = self._times[id(candidate)]
        return Timing(candidate.hint, "ok" if ms else "crashed", ms)

    def over_best(self, timings: Sequence[Timing]) -> float:
        return min(timing.latency_ms or math.inf for timing in timings) / self.best_ms

    def sample(self, count: int, rng: random.Random) -> list[Timing]:
        return list(map(self.time, rng.sample(self.candidates, min(count, len(self.candidates)))))


def _rows(path: Path) -> list[dict[str, float | str]]:
    """Without the columns that have no name, such as pandas's index."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        text = file.read()
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines = ([cell.strip() for cell in line] for line in reader if "".join(line).strip())
    names, rows = next(lines, []), []
    for cells in lines:
        if any(cells[len(names) :]):
            raise ValueError(f"line {reader.line_num} has {len(cells)} values for {len(names)} columns")
        pairs = itertools.zip_longest(names, cells, fillvalue="")
        rows.append({name: _value(cell, decimal_comma=delimiter != ",") for name, cell in pairs if name})
    if not rows:
        raise ValueError("it has no rows")
    return rows


def _value(text: str, decimal_comma: bool) -> float | str:
    try:
        number = float(text.replace(",", ".") if decimal_comma else text)
        return number if math.isfinite(number) else text
    except ValueError:
        return text


def replay(recording: Recording, budget: int, seed: int, given: Sequence[Timing] = ()) -> list[Timing]:
    """The rounds are those of a job with one worker. A shuffle stands in for the policy's ranking."""
    timed = sorted(((t.hint, t.latency_ms) for t in given if t.latency_ms), key=lambda pair: pair[1])
    precedents = [Precedent([(hint, timed[0][1] / ms) for hint, ms in timed])] if timed else []
    search = Search(random.Random(seed).sample(recording.candidates, len(recording.candidates)), precedents)
    known: list[Timing] = []
    while chosen := search.next_round(known, budget):
        known += map(recording.time, chosen)
    return known


def measure(recording: Recording, source: Recording | None, budget: int, given: int, seeds: int) -> Json:
    searches, peers = [], []
    for seed in range(seeds):
        rng = random.Random(f"peer {seed}")
        searches.append(replay(recording, budget, seed, source.sample(given, rng) if source else ()))
        peers.append(recording.over_best(recording.sample(budget, rng)))
    found = list(map(recording.over_best, searches))
    return {
        "recording": recording.name,
        "head start": f"{given} from {source.name}" if source else "none",
        "budget": budget,
        "trials made": statistics.median(map(len, searches)),
        "best, over the optimum": round(statistics.median(found), 3),
        "seeds within 10%": f"{sum(ratio <= 1.1 for ratio in found)} of {seeds}",
        "random picks": round(statistics.median(peers), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="RECORDING", help="a file, or a folder of them"
    )
    parser.add_argument("--seeds", type=int, default=51)
    parser.add_argument("--trials", type=int, default=64, help="the budget without a head start")
    parser.add_argument("--trials-after", type=int, default=32, help="the budget with one")
    parser.add_argument("--given", type=int, default=256, help="random timings in a head start")
    parser.add_argument("--json", action="store_true", help="a line of JSON for each row")
    options = parser.parse_args()
    if min(options.seeds, options.trials, options.trials_after, options.given) < 1:
        parser.error("every count must be at least 1")
    recordings = []
    for path in (file for p in options.paths for file in (sorted(p.glob("*.csv*")) if p.is_dir() else [p])):
        try:
            recordings.append(Recording(path))
        except (OSError, ValueError, EOFError, zlib.error, csv.Error) as error:
            parser.error(f"can't read {path}: {error}")
    if not recordings:
        parser.error("there is no CSV file in that folder")
    runs: list[tuple[Recording, Recording | None, int]] = [(one, None, options.trials) for one in recordings]
    runs += [(one, other, options.trials_after) for one, other in itertools.permutations(recordings, 2)]
    for number, run in enumerate(runs):
        row = measure(*run, options.given, options.seeds)
        if not number and not options.json:
            print(f"| {' | '.join(row)} |\n|" + " --- |" * len(row))
        print(json.dumps(row) if options.json else f"| {' | '.join(map(str, row.values()))} |", flush=True)


if __name__ == "__main__":
    main()
