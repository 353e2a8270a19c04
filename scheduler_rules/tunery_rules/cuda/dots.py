"""A thread's own sums within each of its groups: by `dp4a`, where both operands are small integers."""

import functools

from tvm import tirx

from tunery_core.ir import dtype_of, itemsize, loads
from tunery_core.nodes import Expr
from tunery_rules.cuda.fields import WORD_BITS, Words, joined, repeated, word, words_of
from tunery_rules.cuda.grouped import Grouped
from tunery_rules.cuda.tensor import ptx
from tunery_rules.cuda.thread_slice import Span, ThreadSlice
from tunery_rules.writing.code import Code, integer

_LANES = 32


def dots(code: Code, grouped: Grouped, outer: ThreadSlice) -> Expr:
    """The register of each point of `outer`, whose last span has the groups."""
    found, weight = grouped.quantized, grouped.gemm.operands[grouped.side].value
    other, dtype = grouped.gemm.operands[1 - grouped.side].value, dtype_of(found.dot)
    within = Span(code, found.k, integer(0), 1, grouped.width // _LANES, _LANES)
    inner, sums = ThreadSlice(code, *outer.spans, within), outer.registers("dot", dtype)
    outer.set([sums], [tirx.const(0, dtype)], inside=False)
    if (words := _words(grouped)) is None:
        other, weight = inner.fetch([other, weight])
        inner.set([sums], [sums + other.astype(dtype) * weight.astype(dtype)])
        return sums
    (least,) = outer.fetch([found.b.offset + found.b.low])
    load = loads(found.b.code)[0]
    other, held = inner.fetch([other, load])
    in_a_row = inner.run(load.source, load.indices).first is not None
    # The fields are multiplied as they are. What the weights have beyond them goes with the other's sum.
    plain = outer.registers("plain", dtype)
    outer.set([plain], [integer(0)], inside=False)
    in_word, in_byte = WORD_BITS // words.bits, 8 // words.bits
    with inner.chunks() as at, code.unrolled("word", _LANES // in_word) as number:
        first, parts = number * in_word, 4 // itemsize(held)
        if in_a_row and parts > 1:
            index = tirx.Ramp(code.simplify(at(held.indices[0], first)), 1, parts)
            fields = tirx.reinterpret("uint32", tirx.BufferLoad(held.source, [index]))
        else:
            fields = joined([at(held, first + part * words.fields) for part in range(parts)])
        fields ^= repeated(words.flip, words.bits)
        for place in range(in_byte):
            four = joined([at(other, first + place + byte * in_byte) for byte in range(4)])
            weights = fields >> word(place * words.bits) & repeated((1 << words.bits) - 1, 8)
            for total, by in ((sums, weights), (plain, repeated(1, 8))):
                value = _dp4a(four, by, at(total, 0), dtype_of(other))
                code.store(total.source, at(total.indices[0], 0), value)
    outer.set([sums], [sums + plain * least])
    return sums


def dot_instructions(grouped: Grouped, rows: int) -> float:
    """For one group of each of a thread's rows."""
    if _words(grouped):
        return grouped.width * (0.75 * rows + 1)
    return grouped.width * rows * (2 + grouped.gemm.operands[grouped.side].instructions)


@functools.lru_cache(16)
def _words(grouped: Grouped) -> Words | None:
    found, other = grouped.quantized, grouped.gemm.operands[1 - grouped.side].value
    if not grouped.is_integer or itemsize(other) > 1 or len(found.k) > 1:
        return None
    return words_of(found.b, found.k, found.groups)


def _dp4a(four: Expr, fields: Expr, total: Expr, dtype: str) -> Expr:
    kind = "u32" if dtype == "uint8" else "s32"
    return ptx.function(
        f"dp4a_{kind}(unsigned a, unsigned b, int total)",
        f'asm("dp4a.{kind}.u32 %0, %1, %2, %0;" : "+r"(total) : "r"(a), "r"(b));\n  return total;',
        four,
        fields,
        total,
        returns="int32",
    )
