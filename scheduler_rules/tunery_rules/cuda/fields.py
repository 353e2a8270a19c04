"""Small integers that share a word: finds how they lie in memory, and moves them about in registers."""

import functools
import math
from dataclasses import dataclass

from tvm import ir, sym, tirx

from tunery_core.ir import call_name, constant, dtype_of, itemsize, loads, same, substitute
from tunery_core.nodes import Expr
from tunery_rules.analysis.access import Axes, size
from tunery_rules.analysis.access import Iterator as Axis
from tunery_rules.analysis.codes import Codes, is_integer
from tunery_rules.writing.code import integer, point_of

WORD_BITS = 32
# Bit i of a word is known by 2 * (i + 1), and a bit that is always clear by 0. One more is its opposite.
Bits = list[int]


@dataclass(frozen=True, eq=False)
class Words:
    """Neighbours along k fill a word from its low end. A field, with the bits of `flip` turned over, is
    its code less the lowest code.
    """

    # Of word number `axis`.
    load: Expr
    axis: Axis
    bits: int
    flip: int

    @property
    def fields(self) -> int:
        return 8 * itemsize(self.load) // self.bits


def words_of(codes: Codes, k: Axes, groups: Axes = ()) -> Words | None:
    """None if the codes lie in any other way. The `groups` are further axes, which no word crosses."""
    first, *_ = loads(codes.code)
    if not is_integer(first) or itemsize(first) > 4 or loads(list(first.indices)):
        return None
    bits, analyzer = codes.bits, sym.Analyzer()
    count = 8 * itemsize(first) // bits
    if size(k) % count:
        return None
    axis = Axis(-300, "R", size(k) // count, tirx.Var("word", "int32"), integer(size(k) // count))
    for own in (axis, *groups):
        analyzer.bind(own.var, ir.Range(tirx.const(0, dtype_of(own.var)), own.declared))

    def at(expr: Expr, place: int) -> Expr:
        point = point_of(k, axis.var * count + place)
        return substitute(expr, {var: value.astype(dtype_of(var)) for var, value in point.items()})

    def simplified(load: Expr) -> Expr:
        return tirx.BufferLoad(load.source, [analyzer.simplify(index, steps=3) for index in load.indices])

    word, flips = simplified(at(first, 0)), set()
    for place in range(count):
        code = at(codes.code, place)
        if not all(same(simplified(load), word) for load in loads(code)):
            return None
        found = _bits(code, analyzer) or [0] * 64
        field, upper = found[:bits], set(found[bits:])
        signed = upper == {field[-1]}
        in_order = [bit // 2 for bit in field] == [1 + place * bits + bit for bit in range(bits)]
        if not in_order or not (signed or upper == {0}) or codes.low != -signed << bits - 1:
            return None
        flips.add(sum(bit % 2 << at for at, bit in enumerate(field)) ^ signed << bits - 1)
    return Words(word, axis, bits, flips.pop()) if len(flips) == 1 else None


def word(value: int) -> Expr:
    return tirx.const(value % (1 << WORD_BITS), "uint32")


def repeated(value: int, apart: int) -> Expr:
    """A word with the value every so many bits."""
    return word(sum(value << place for place in range(0, WORD_BITS, apart)))


def joined(parts: list[Expr]) -> Expr:
    """A word from the integers that fill it, the lowest first."""
    bits = WORD_BITS // len(parts)
    moved = ((x.astype("uint32") & word((1 << bits) - 1)) << word(at * bits) for at, x in enumerate(parts))
    return functools.reduce(tirx.BitwiseOr, moved)


def spread_out(fields: Expr, bits: int, count: int) -> Expr:
    """A word's only `count` fields, evenly over all of it. What lies between them is not cleared."""
    apart = WORD_BITS // count
    for half in (1 << level for level in reversed(range(int(math.log2(count)) * (bits < apart)))):
        shift = half * (apart - bits)
        # Where the two copies don't overlap, one multiply and add makes both.
        disjoint = shift >= 2 * half * bits
        fields = fields * word(1 + (1 << shift)) if disjoint else fields | fields << word(shift)
        if half > 1:
            fields &= repeated((1 << half * bits) - 1, half * apart)
    return fields


def _bits(node: Expr, analyzer: sym.Analyzer) -> Bits | None:
    """Where each bit of an integer comes from, when it is extended to 64. It loads one word."""
    found = _computed_bits(node, analyzer) if is_integer(node) else None
    if found is None:
        return None
    own = found[: 8 * itemsize(node)]
    return own + [0 if dtype_of(node).startswith("u") else own[-1]] * (64 - len(own))


def _computed_bits(node: Expr, analyzer: sym.Analyzer) -> Bits | None:
    if isinstance(node, ir.TensorLoad):
        return [2 * (bit + 1) for bit in range(64)]
    if isinstance(node, tirx.Cast):
        return _bits(node.value, analyzer)
    if isinstance(node, tirx.Select) or call_name(node) == "if_then_else":
        test, *arms = node.args if call_name(node) else (node.condition, node.true_value, node.false_value)
        holds = None if loads(test) else constant(analyzer.simplify(test, steps=3))
        return None if holds is None else _bits(arms[not holds], analyzer)
    masks, shifts = (tirx.BitwiseAnd, tirx.BitwiseXor), (tirx.LShift, tirx.RShift)
    if not isinstance(node, (*masks, *shifts, tirx.FloorDiv, tirx.FloorMod)):
        return None
    own, other = (node.b, node.a) if isinstance(node, masks) and loads(node.b) else (node.a, node.b)
    bits, by = _bits(own, analyzer), None if loads(other) else constant(analyzer.simplify(other, steps=3))
    if bits is None or by is None:
        return None
    if isinstance(node, tirx.FloorDiv | tirx.FloorMod):
        if by.bit_count() != 1 or by < 0:
            return None
        by = by - 1 if isinstance(node, tirx.FloorMod) else by.bit_length() - 1
    if isinstance(node, tirx.BitwiseXor):
        return [bit ^ (by >> at & 1) for at, bit in enumerate(bits)]
    if isinstance(node, tirx.BitwiseAnd | tirx.FloorMod):
        return [bit * (by >> at & 1) for at, bit in enumerate(bits)]
    if by not in range(64):
        return None
    return ([0] * by + bits)[:64] if isinstance(node, tirx.LShift) else bits[by:] + bits[-1:] * by
