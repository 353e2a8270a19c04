"""A scan in vectors: along a row by shuffles, or across neighbouring rows with an accumulator for each."""

import math
from collections.abc import Iterator

from pydantic import StrictBool
from tvm import tirx
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import constant
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.scan import Scan
from tunery_rules.cpu import machine
from tunery_rules.cpu.hints import Lanes
from tunery_rules.hints import Extent, Hint, InvalidHint, Rule, schedule_of
from tunery_rules.writing.code import Code, ceil_div, function_of, product, unravel
from tunery_rules.writing.rows import Row, TaskCode, required_scan

_LATENCY_CYCLES = 4
_MOST_ROWS = 4096
_UNROLLED_ROWS = 8


class ScanHint(Hint):
    """Running sums, products, maxima and minima."""

    # How many steps of a row are taken at once. With 1, the order of the arithmetic is the script's.
    vectorize: Lanes = 1
    # How many neighbouring rows advance together, with `vectorize` 1.
    rows: Extent = 1
    # Spread the work over the device's threads.
    parallel: StrictBool = False


def propose(analysis: Analysis, device: Device) -> Iterator[ScanHint]:
    scan = required_scan(analysis)
    threads = machine.thread_choices(device) if scan.rows.loops else (False,)
    lanes = machine.lanes(device, scan.dtype)
    yield from ScanHint.each(
        vectorize={1, lanes // 2 or 1, lanes} if scan.may_regroup else {1}, parallel=threads
    )
    if scan.rows.loops:
        across = (4, 8) if abs(scan.stride) == 1 else (8, 64, 256, 1024)
        yield from ScanHint.each(
            rows={min(x, scan.rows.size(scan.rows.extents[-1])) for x in across}, parallel=threads
        )


def estimate(analysis: Analysis, device: Device, hint: ScanHint) -> float:
    scan = required_scan(analysis)
    if hint.vectorize > 1 and not scan.may_regroup:
        raise InvalidHint("a product of floats keeps its order, so vectorize must be 1")
    if hint.rows > (most := _MOST_ROWS if scan.rows.loops and hint.vectorize == 1 else 1):
        raise InvalidHint(f"rows is {hint.rows}, and may be {most} at most here")
    rows, length, lanes = (
        scan.rows.size(product(scan.rows.extents)),
        scan.rows.size(scan.length),
        hint.vectorize,
    )
    contiguous, moved = abs(scan.stride) == 1, float(analysis.bytes)
    if lanes > 1:
        whole = length // lanes * (2 + math.log2(lanes) + 2 * lanes * (not contiguous))
        cycles = whole + length % lanes * _LATENCY_CYCLES / 2
    else:
        wide = 1 if contiguous else min(hint.rows, machine.lanes(device, scan.dtype))
        cycles = length * max(1.5 / wide, _LATENCY_CYCLES / hint.rows)
    moved *= 1 if contiguous else 1 + 32 / hint.rows
    work = rows * (cycles + 4) * machine.ARITHMETIC + machine.traffic(device, moved, analysis.bytes)
    return machine.seconds(device, work, math.ceil(rows / hint.rows), hint.parallel)


def schedule(analysis: Analysis, device: Device, hint: ScanHint) -> Schedule:
    scan, outer, code = required_scan(analysis), Code({}), TaskCode({})
    extents = scan.rows.extents
    tiles = [*extents[:-1], ceil_div(extents[-1], hint.rows)] if extents else []
    with outer.loop(
        "task", product(tiles), tirx.ForKind.PARALLEL if hint.parallel else tirx.ForKind.SERIAL
    ) as task:
        places = [
            outer.named("row", at, extent) for at, extent in zip(unravel(task, tiles), tiles, strict=True)
        ]
        if hint.rows == 1:
            _along(code, scan, Row(code, scan.rows, places), hint.vectorize)
        else:
            _across(code, scan, places, hint.rows)
        outer.add(code.kernel())
    return schedule_of(function_of(analysis.func, [outer.kernel()], {}))


def _one_step(code: Code, scan: Scan, row: Row, step: Expr, total: Expr) -> None:
    after = code.array("after", 1, scan.dtype)
    code.store(after, 0, scan.operator(total, row(scan.term_at(step))))
    code.add(row(scan.stores_at(step, total, after[0])))
    code.store(total.source, list(total.indices), after[0])


def _along(code: Code, scan: Scan, row: Row, lanes: int) -> None:
    total, length = code.array("total", 1, scan.dtype), code.simplify(tirx.max(scan.length, 0))
    code.add(row(scan.head))
    code.store(total, 0, row(scan.start).astype(scan.dtype))
    # Single steps lead up to a whole vector of the row, so that no other straddles two lines of the cache.
    first = code.simplify(tirx.min(-scan.lead % lanes, length))
    vectors = code.simplify((length - first) // lanes * (lanes > 1))

    def singly(start: Expr, count: Expr) -> None:
        if constant(code.simplify(count)) != 0:
            with code.loop("step", count) as step:
                _one_step(code, scan, row, start + step, total[0])

    singly(tirx.const(0), first)
    if constant(vectors) != 0:
        with code.loop("vector", vectors) as vector:
            _one_vector(code, scan, row, first + vector * lanes, total, lanes)
    singly(first + vectors * lanes, length - first - vectors * lanes)
    code.add(row(scan.tail_with(total[0])))


def _one_vector(code: Code, scan: Scan, row: Row, first: Expr, total: Var, lanes: int) -> None:
    """The lanes are in the order of memory. Only one operation waits for the vector before."""
    own, earlier, after = (code.array(name, lanes, scan.dtype) for name in ("own", "earlier", "after"))
    backwards, every = scan.stride < 0, [tirx.Ramp(0, 1, lanes)]

    def step(lane: Expr) -> Expr:
        return first + (lanes - 1 - lane if backwards else lane)

    def shift(values: Var, by: int, fill: Expr) -> None:
        picks = (lane + by if backwards else lane - by for lane in range(lanes))
        both = [tirx.BufferLoad(values, every), tirx.Broadcast(fill, lanes)]
        code.store(earlier, every, tirx.Shuffle(both, [x if 0 <= x < lanes else lanes for x in picks]))

    with code.vectorized(lanes) as lane:
        code.store(own, lane, row(scan.term_at(step(lane))))
    for power in range(lanes.bit_length() - 1):
        shift(own, 1 << power, scan.identity)
        with code.vectorized(lanes) as lane:
            code.store(own, lane, scan.operator(earlier[lane], own[lane]))
    with code.vectorized(lanes) as lane:
        code.store(after, lane, scan.operator(total[0], own[lane]))
    shift(after, 1, total[0])
    with code.vectorized(lanes) as lane:
        code.add(row(scan.stores_at(step(lane), earlier[lane], after[lane])))
    code.store(total, 0, scan.operator(total[0], own[0 if backwards else lanes - 1]))


def _across(code: Code, scan: Scan, places: list[Expr], rows: int) -> None:
    """LLVM vectorizes the innermost loop where the rows are neighbours in memory."""
    totals, first, extent = code.array("totals", rows, scan.dtype), places[-1] * rows, scan.rows.extents[-1]

    def each_row() -> Iterator[tuple[Row, Expr]]:
        whole = constant(code.simplify(extent % rows)) == 0
        if rows <= _UNROLLED_ROWS:
            loop = code.unrolled("row", rows)
        else:
            loop = code.loop("row", rows if whole else tirx.min(rows, extent - first))
        with loop as at, code.when(*[first + at < extent] * (rows <= _UNROLLED_ROWS and not whole)):
            yield Row(code, scan.rows, [*places[:-1], first + at]), totals[at]

    for row, total in each_row():
        code.add(row(scan.head))
        code.store(totals, list(total.indices), row(scan.start).astype(scan.dtype))
    with code.loop("step", scan.length) as step:
        for row, total in each_row():
            _one_step(code, scan, row, step, total)
    for row, total in each_row() if scan.tail is not None else ():
        code.add(row(scan.tail_with(total)))


RULE = Rule("cpu_scan", "cpu", ScanHint, propose, estimate, schedule)
