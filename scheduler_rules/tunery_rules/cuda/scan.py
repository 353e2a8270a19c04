"""A scan by shuffles. A long row is cut into parts: one kernel totals each, and the next scans them all."""

import math
from collections.abc import Iterator

from tvm import tirx
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import scalars
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.scan import Scan
from tunery_rules.cuda import cost
from tunery_rules.cuda.row_groups import RowGroup, RowGroupHint, layouts
from tunery_rules.hints import InvalidHint, Rule, schedule_of
from tunery_rules.writing.code import WARP, Code, ceil_div, function_of, product
from tunery_rules.writing.rows import required_scan


class ScanHint(RowGroupHint):
    """Running sums, products, maxima and minima. A float product has one warp to a row at most."""


def _shape(scan: Scan) -> tuple[int, int]:
    return scan.rows.size(product(scan.rows.extents)), scan.rows.size(scan.length + scan.lead)


def propose(analysis: Analysis, device: Device) -> Iterator[ScanHint]:
    scan = required_scan(analysis)
    return map(ScanHint.model_validate, layouts(*_shape(scan), device, abs(scan.stride)))


def estimate(analysis: Analysis, device: Device, hint: ScanHint) -> float:
    scan = required_scan(analysis)
    if not scan.may_regroup and (hint.split > 1 or hint.thread > WARP):
        raise InvalidHint("a product of floats keeps its order, so a row is for one warp at most")
    rows, length = _shape(scan)
    tiles, levels = math.ceil(length / hint.tile / hint.split), math.log2(min(hint.thread, WARP))

    def kernel(share: float, instructions: float, partials: float) -> float:
        return cost.seconds(
            device,
            blocks=hint.blocks(rows, hint.split),
            threads=hint.block,
            registers=24 + 3 * hint.step,
            dram_bytes=share * analysis.bytes,
            l2_bytes=share * analysis.bytes * hint.waste(abs(scan.stride)),
            instructions=30 + tiles * hint.step * instructions + 4 * partials,
            round_trips=1 + tiles * (1 + hint.waste(abs(scan.stride))) / 2 + partials / 4,
            barriers=tiles * 2 * (hint.thread > WARP),
        )

    each = 12 + (4 * levels if scan.may_regroup else 3 * hint.thread)
    if hint.split == 1:
        return kernel(1, each, 0)
    return kernel(0.5, 5, 0) + kernel(1, each, math.ceil(hint.split / hint.thread))


def schedule(analysis: Analysis, device: Device, hint: ScanHint) -> Schedule:
    scan = required_scan(analysis)
    count = product(scan.rows.extents)
    # For each row: its start, and the total of each part. Neighbouring threads read neighbours.
    shape = [hint.split + 1, count] if hint.thread == 1 else [count, hint.split + 1]
    partials = tirx.decl_buffer(shape, scan.dtype, "partials")
    totals = tirx.decl_buffer([count], scan.dtype, "totals")
    kernels = [_Kernel(scan, hint, partials).totalling()] if hint.split > 1 else []
    kernels.append(_Kernel(scan, hint, partials).scanning(totals))
    if scan.tail is not None:
        code = Code({})
        group = RowGroup.bound(code, scan.rows, RowGroupHint(thread=1, step=1), 1)
        with code.when(group.is_real):
            code.add(group.row(scan.tail_with(totals[group.row_number])))
        kernels.append(code.kernel())
    return schedule_of(function_of(analysis.func, kernels, {}))


class _Kernel:
    """Each warp takes `step` runs of neighbouring elements, one after another."""

    def __init__(self, scan: Scan, hint: ScanHint, partials: Var) -> None:
        self._scan, self._hint, self._partials, self._code = scan, hint, partials, Code({})
        self._group = group = RowGroup.bound(self._code, scan.rows, hint, hint.split)
        self._lane, self._warp = group.member % group.lanes, self._code.simplify(group.member // group.lanes)
        self._tiles = self._code.simplify(hint.tiles(scan.length + scan.lead))
        self._leads = tirx.all(group.is_real, tirx.EQ(group.member, 0))

    def totalling(self) -> Stmt:
        code, scan, group = self._code, self._scan, self._group
        total = self._cell("total", scan.identity)
        with code.when(self._leads, tirx.EQ(group.part, 0)):
            code.store(self._partials, self._slot(0), self._start())
        with code.loop("tile", self._tiles) as tile, code.unrolled("run", self._hint.step) as run:
            step, inside = self._step(tile, run)
            with code.when(*inside):
                code.store(total, 0, scan.operator(total[0], group.row(scan.term_at(step))))
        self._merge(total)
        with code.when(self._leads):
            code.store(self._partials, self._slot(group.part + 1), total[0])
        return code.kernel()

    def scanning(self, totals: Var) -> Stmt:
        code, scan, group = self._code, self._scan, self._group
        carry = self._cell("carry", scan.identity)
        if self._hint.split == 1:
            with code.when(self._leads):
                code.store(carry, 0, self._start())
        else:
            with code.loop("earlier", ceil_div(self._hint.split, group.size)) as earlier:
                part = earlier * group.size + group.member
                with code.when(group.is_real, part <= group.part):
                    code.store(carry, 0, scan.operator(carry[0], self._partials[*self._slot(part)]))
        self._merge(carry)
        with code.loop("tile", self._tiles) as tile:
            self._one_tile(tile, carry)
        if scan.tail is not None:
            with code.when(self._leads, tirx.EQ(group.part, self._hint.split - 1)):
                code.store(totals, group.row_number, carry[0])
        return code.kernel()

    def _one_tile(self, tile: Expr, carry: Var) -> None:
        code, scan, group, runs = self._code, self._scan, self._group, self._hint.step
        after, before = (code.array(name, runs, scan.dtype) for name in ("after", "before"))
        with code.unrolled("run", runs) as run:
            step, inside = self._step(tile, run)
            code.store(after, run, scan.identity)
            with code.when(*inside):
                code.store(after, run, group.row(scan.term_at(step)))
        running = self._cell("running", scan.identity) if group.warps > 1 else carry
        with code.unrolled("run", runs) as run:
            (self._by_halves if scan.may_regroup else self._in_order)(after, run, running, before)
        ahead = self._ahead(running, carry) if group.warps > 1 else None
        with code.unrolled("run", runs) as run:
            step, inside = self._step(tile, run)
            values = (x[run] if ahead is None else scan.operator(ahead, x[run]) for x in (before, after))
            with code.when(*inside):
                code.add(group.row(scan.stores_at(step, *values)))

    def _by_halves(self, after: Var, run: Expr, running: Var, before: Var) -> None:
        code, scan, group = self._code, self._scan, self._group
        other = code.array("other", 1, scan.dtype)
        for distance in (1 << level for level in range(group.lanes.bit_length() - 1)):
            code.store(other, 0, group.shuffled(after[run], "_up", distance))
            with code.when(self._lane >= distance):
                code.store(after, run, scan.operator(other[0], after[run]))
        code.store(after, run, scan.operator(running[0], after[run]))
        code.store(before, run, running[0])
        if group.lanes > 1 and scan.before in set(scalars(list(scan.stores))):
            code.store(other, 0, group.shuffled(after[run], "_up", 1))
            code.store(before, run, tirx.Select(self._lane > 0, other[0], running[0]))
        code.store(
            running, 0, group.shuffled(after[run], "", group.lanes - 1) if group.lanes > 1 else after[run]
        )

    def _in_order(self, after: Var, run: Expr, running: Var, before: Var) -> None:
        """Every lane follows the whole chain, and keeps its own link."""
        code, scan, group = self._code, self._scan, self._group
        term, other = self._cell("term", after[run]), code.array("other", 1, scan.dtype)
        with code.loop("link", group.lanes) as link:
            code.store(other, 0, group.shuffled(term[0], "", link) if group.lanes > 1 else term[0])
            with code.when(tirx.EQ(self._lane, link)):
                code.store(before, run, running[0])
            code.store(running, 0, scan.operator(running[0], other[0]))
        code.store(after, run, scan.operator(before[run], term[0]))

    def _ahead(self, own: Var, carry: Var) -> Expr:
        """What lies before this warp. `carry` moves past all of them."""
        code, warps = self._code, self._group.warps
        exchange, ahead = (
            code.array("exchange", warps, self._scan.dtype, "shared"),
            self._cell("ahead", carry[0]),
        )
        with code.when(tirx.EQ(self._lane, 0)):
            code.store(exchange, self._warp, own[0])
        code.barrier()
        with code.unrolled("warp", warps) as warp:
            code.store(ahead, 0, tirx.Select(tirx.EQ(self._warp, warp), carry[0], ahead[0]))
            code.store(carry, 0, self._scan.operator(carry[0], exchange[warp]))
        code.barrier()
        return ahead[0]

    def _merge(self, total: Var) -> None:
        """Gives every thread of the group the total of all."""
        code, scan, group = self._code, self._scan, self._group
        other = code.array("other", 1, scan.dtype)
        for level in range(group.lanes.bit_length() - 1):
            code.store(other, 0, group.shuffled(total[0], "_xor", 1 << level))
            code.store(total, 0, scan.operator(total[0], other[0]))
        if group.warps > 1:
            self._ahead(total, whole := self._cell("whole", scan.identity))
            code.store(total, 0, whole[0])

    def _start(self) -> Expr:
        self._code.add(self._group.row(self._scan.head))
        return self._group.row(self._scan.start).astype(self._scan.dtype)

    def _step(self, tile: Expr, run: Expr) -> tuple[Expr, list[Expr]]:
        """With the conditions under which there is such a step."""
        group, hint = self._group, self._hint
        first = (group.part * self._tiles + tile) * hint.tile + (self._warp * hint.step + run) * group.lanes
        step = self._code.simplify(first + self._lane - self._scan.lead)
        return step, [group.is_real, step >= 0, step < self._scan.length]

    def _slot(self, part: Expr | int) -> list[Expr]:
        return [self._group.row_number, tirx.const(0) + part][:: -1 if self._hint.thread == 1 else 1]

    def _cell(self, name: str, value: Expr) -> Var:
        self._code.store(cell := self._code.array(name, 1, self._scan.dtype), 0, value)
        return cell


RULE = Rule("cuda_scan", "cuda", ScanHint, propose, estimate, schedule)
