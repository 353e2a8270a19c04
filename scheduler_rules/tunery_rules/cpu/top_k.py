"""A top-k that tests runs of a row against its worst pick, and inserts the few keys that beat that."""

import math
from collections.abc import Iterator

from pydantic import StrictBool
from tvm import tirx
from tvm.s_tir import Schedule

from tunery_core.devices import Device
from tunery_core.ir import constant
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.function import Analysis
from tunery_rules.analysis.top_k.selection import TopK
from tunery_rules.cpu import machine
from tunery_rules.cpu.hints import Lanes
from tunery_rules.hints import Hint, Rule, schedule_of
from tunery_rules.writing.code import Code, function_of, product
from tunery_rules.writing.rows import Row, TaskCode
from tunery_rules.writing.top_k import best, finish_row, position_of, required_top_k, without_nan, worst

_MISPREDICTION_CYCLES = 18


class TopKHint(Hint):
    """The largest or smallest k of each row."""

    # Keys that are tested at once against the worst pick. With 1, every key is inserted without a branch.
    step: Lanes = 32
    # The lanes in which the list of picks moves up.
    vectorize: Lanes = 8
    # Spread the work over the device's threads.
    parallel: StrictBool = False


def propose(analysis: Analysis, device: Device) -> Iterator[TopKHint]:
    top = required_top_k(analysis)
    widest = min(machine.lanes(device, top.keys.dtype), 1 << (top.picks - 1).bit_length())
    steps = [x for x in (1, 8, 16, 32, 64) if x <= top.keys.rows.size(top.keys.length)]
    threads = machine.thread_choices(device) if top.keys.rows.loops else (False,)
    return TopKHint.each(step=steps, vectorize={widest, max(1, widest // 2)}, parallel=threads)


def estimate(analysis: Analysis, device: Device, hint: TopKHint) -> float:
    top = required_top_k(analysis)
    rows, length = (top.keys.rows.size(x) for x in (product(top.keys.rows.extents), top.keys.length))
    insertion = 2 + 3 * math.ceil(top.picks / hint.vectorize)
    cycles = float(length * insertion)
    if hint.step > 1:
        # Of keys in a random order.
        inserted = min(length, top.picks * (1 + math.log(max(1, length / top.picks))))
        contiguous = abs(top.keys.stride) == 1
        lanes = min(hint.step, machine.lanes(device, top.keys.dtype)) if contiguous else 1
        cycles = length / lanes + 4 * length / hint.step + min(length, inserted * hint.step)
        cycles += inserted * (insertion + 2 * _MISPREDICTION_CYCLES)
    work = rows * (cycles + 20) * machine.ARITHMETIC + machine.traffic(device, analysis.bytes, analysis.bytes)
    return machine.seconds(device, work, rows, hint.parallel)


def schedule(analysis: Analysis, device: Device, hint: TopKHint) -> Schedule:
    top, outer, code = required_top_k(analysis), Code({}), TaskCode({})
    kind = tirx.ForKind.PARALLEL if hint.parallel else tirx.ForKind.SERIAL
    with outer.loop("task", product(top.keys.rows.extents), kind) as task:
        _one_row(code, top, Row(code, top.keys.rows, task), hint)
        outer.add(code.kernel())
    return schedule_of(function_of(analysis.func, [outer.kernel()], {}))


def _one_row(code: Code, top: TopK, row: Row, hint: TopKHint) -> None:
    dtype, length = top.keys.dtype, code.simplify(tirx.max(top.keys.length.astype("int32"), 0))
    picks, key = _Picks(code, top, hint.vectorize), code.array("key", 1, dtype)

    def key_at(turn: Expr) -> Expr:
        return row(top.keys.at(position_of(top, turn))).astype(dtype)

    def loses(value: Expr) -> Expr:
        """A NaN doesn't."""
        return value <= picks.last if top.greatest else value >= picks.last

    def singly(first: Expr, count: Expr | int) -> None:
        with code.loop("turn", count) as turn:
            code.store(key, 0, key_at(first + turn))
            with code.when(*[tirx.Not(loses(key[0]))] * (hint.step > 1)):
                picks.insert(without_nan(top, key[0]), position_of(top, first + turn))

    runs = code.simplify(length // hint.step * (hint.step > 1))
    if constant(runs) != 0:
        with code.loop("run", runs) as run:
            code.store(hits := code.array("hits", 1, "int32"), 0, tirx.const(0))
            lanes = code.array("lanes", hint.step, "int32")
            with code.vectorized(hint.step) as lane:
                turn = run * hint.step + (hint.step - 1 - lane if top.ties == "last" else lane)
                code.store(lanes, lane, tirx.Select(loses(key_at(turn)), tirx.const(0), tirx.const(1)))
            every = tirx.BufferLoad(lanes, [tirx.Ramp(0, 1, hint.step)])
            code.store(hits, 0, tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.or", every))
            with code.when(hits[0] > 0):
                singly(run * hint.step, hint.step)
    if constant(rest := code.simplify(length - runs * hint.step)) != 0:
        singly(runs * hint.step, rest)
    finish_row(code, top, row, *picks.sorted())


class _Picks:
    """The best keys so far, in vectors that an insertion moves up by one lane without a branch."""

    def __init__(self, code: Code, top: TopK, lanes: int) -> None:
        self._code, self._top, self._lanes, self._vectors = code, top, lanes, math.ceil(top.picks / lanes)
        size, dtypes = self._vectors * lanes, (top.keys.dtype, "int32")
        self._lists = [
            code.array(name, size, dtype) for name, dtype in zip(("values", "positions"), dtypes, strict=True)
        ]
        with code.loop("rank", size) as rank:
            code.store(self._lists[0], rank, worst(top))
            code.store(self._lists[1], rank, tirx.const(0))

    @property
    def last(self) -> Expr:
        return self._lists[0][self._top.picks - 1]

    def sorted(self) -> list[Var]:
        """Copies, since an index that varies would keep the lists themselves out of registers."""
        code, copies = self._code, []
        for own in self._lists:
            copies.append(code.array(f"sorted_{own.name}_", self._vectors * self._lanes, str(own.dtype)))
            with code.unrolled("vector", self._vectors) as vector:
                code.store(copies[-1], self._span(vector), tirx.BufferLoad(own, self._span(vector)))
        return copies

    def insert(self, key: Expr, position: Expr) -> None:
        code, top, lanes = self._code, self._top, self._lanes
        shifted = [code.array("shifted", lanes, str(own.dtype)) for own in self._lists]

        def move(vector: Expr, is_first: bool) -> None:
            for own, moved, fill in zip(self._lists, shifted, (best(top), tirx.const(0)), strict=True):
                below = (
                    (tirx.Broadcast(fill, lanes) if lanes > 1 else fill)
                    if is_first
                    else own[*self._span(vector - 1)]
                )
                both = (
                    tirx.Shuffle([below, own[*self._span(vector)]], list(range(lanes - 1, 2 * lanes - 1)))
                    if lanes > 1
                    else below
                )
                code.store(moved, self._span(0), both)
            with code.vectorized(lanes) as lane:
                at = vector * lanes + lane
                for own, moved, new in reversed(
                    list(zip(self._lists, shifted, (key, position), strict=True))
                ):
                    entering = tirx.Select(top.beats(key, shifted[0][lane]), moved[lane], new)
                    code.store(own, at, tirx.Select(top.beats(key, self._lists[0][at]), entering, own[at]))

        if self._vectors > 1:
            kind = tirx.ForKind.UNROLLED if self._vectors <= 8 else tirx.ForKind.SERIAL
            with code.loop("vector", self._vectors - 1, kind) as vector:
                move(self._vectors - 1 - vector, is_first=False)
        move(tirx.const(0), is_first=True)

    def _span(self, vector: Expr | int) -> list[Expr]:
        first = tirx.const(0) + vector * self._lanes
        return [tirx.Ramp(first, 1, self._lanes) if self._lanes > 1 else first]


RULE = Rule("cpu_top_k", "cpu", TopKHint, propose, estimate, schedule)
