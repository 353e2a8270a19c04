"""How well the GPU cost model ranks recorded tilings of matrix products, before and after a fit.

    python -m benchmarks.tilings FOLDER

The folder holds gemm_tiles_a100.csv.gz and gemm_tiles_h100.csv.gz, made from AlnisM/autoheuristic-datasets:
Triton's kernels, timed for PyTorch's AutoHeuristic. Each half of the shapes is judged by a fit to the other.

Each is matched to the Tunery hint most like it, so they say nothing of Tunery's own speed.
"""

import argparse
import csv
import gzip
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

from tvm import te

from tunery_core.cuda.cost import GpuCosts
from tunery_core.devices import Device
from tunery_core.errors import Error
from tunery_core.fitting import Timing, error, first_ranked, fit, with_constants
from tunery_core.gpus import HOPPER, catalogue_device
from tunery_core.wire import Json
from tunery_rules import planning
from tunery_rules.analysis.function import Analysis, analyze

_SHAPE = ("m", "n", "k", "dtype", "a_layout", "b_layout")


def product(m: int, n: int, k: int, dtype: str, a_layout: str, b_layout: str) -> Analysis:
    sizes, r = {"m": m, "n": n, "k": k}, te.reduce_axis((0, k))
    a, b = (te.placeholder([sizes[axis] for axis in layout], dtype) for layout in (a_layout, b_layout))

    def term(i: object, j: object) -> object:
        at = {"m": i, "n": j, "k": r}
        left, right = (x[tuple(at[axis] for axis in layout)] for x, layout in ((a, a_layout), (b, b_layout)))
        return te.sum(left.astype("float32") * right.astype("float32"), r)

    sums = te.compute((m, n), term, name="sums")
    return analyze(
        te.create_prim_func([a, b, te.compute((m, n), lambda i, j: sums[i, j].astype(dtype), name="out")])
    )


def nearest_hints(row: dict[str, str], device: Device) -> Iterator[Json]:
    """Tunery's kernels that are most like Triton's, the likest first."""
    rows, columns, depth, stages, warps = (
        int(row[x]) for x in ("block_m", "block_n", "block_k", "stages", "warps")
    )
    common = {"block": [rows, columns], "rstep": depth, "rasterization": {"order": "row", "panel": 8}}
    # Triton takes wgmma for whole warpgroups of 64 rows.
    if device.isa == f"sm_{HOPPER}" and rows >= 64 and warps >= 4:
        down = min(warps // 4, rows // 64)
        yield {
            "rule": "cuda_wgmma",
            **common,
            "warpgroup": [rows // down, columns * down * 4 // warps],
            "pipeline_stage": stages,
        }
    grids = [
        (down, used // down)
        for used in (8, 4, 2, 1)
        if used <= warps
        for down in (1, 2, 4, 8)
        if down <= used
    ]
    fitting = [
        (rows // down, columns // across)
        for down, across in grids
        if rows >= 16 * down and columns >= 16 * across
    ]
    warp = min(fitting, key=lambda tile: (tile[0] * tile[1], sum(tile)))
    plain = {"rule": "cuda_mma", **common, "warp": warp}
    # For `mma.sync`, Triton counts the registers as one of its stages.
    for copying, layout in itertools.product(
        [{"use_async": True, "pipeline_stage": max(1, stages - 1)}] * (stages > 2)
        + [{"pipeline_stage": min(stages, 2)}],
        [{"permuted_layout": True}, {"strides": {"a": 8, "b": 8}}],
    ):
        yield plain | copying | layout


def read(path: Path, device: Device) -> tuple[list[list[Timing]], dict[object, float]]:
    """For each shape the tilings that Tunery has a kernel like, and the best time of any recorded tiling."""
    with gzip.open(path, "rt", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["block_m"]]
    shapes, bests = [], {}
    for shape, own in itertools.groupby(rows, lambda row: tuple(row[name] for name in _SHAPE)):
        analysis, timings = product(*map(int, shape[:3]), *shape[3:]), []
        for row in own:
            seconds = float(row["time_ms"]) / 1e3
            bests[shape] = min(seconds, bests.get(shape, seconds))
            for hint in nearest_hints(row, device):
                try:
                    timings.append(Timing(shape, planning.estimate(analysis, device, hint).counts, seconds))
                    break
                except Error:
                    continue
        shapes.append(timings)
    return shapes, bests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print(
        "| GPU | half | shapes judged | first-ranked, typical | fitted | estimate off by, typical | fitted |"
    )
    print("| --- " * 7 + "|")
    for name in ("a100", "h100"):
        typical = GpuCosts(device := catalogue_device(name))
        shapes, bests = read(folder / f"gemm_tiles_{name}.csv.gz", device)
        for half, first in (("odd", 1), ("even", 0)):
            found = fit(typical, list(itertools.chain(*shapes[1 - first :: 2])))
            models = typical, with_constants(typical, {x: c.fitted for x, c in found.constants.items()})
            # A few shapes get no tensor cores from Tunery: a side of 1, or an output of 2^31 elements.
            ranked = [own for own in shapes[first::2] if own]
            judged = list(itertools.chain(*ranked))
            # A tiling that Tunery has no kernel like is never ranked first, but may be the best.
            within = statistics.geometric_mean(
                bests[own[0].workload] / min(t.seconds for t in own) for own in ranked
            )
            figures = [
                *(within * first_ranked(m, judged) for m in models),
                *(error(m, judged) for m in models),
            ]
            cells = [name, half, f"{len(ranked)} of {len(shapes[first::2])}", *(f"{x:.3f}" for x in figures)]
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
