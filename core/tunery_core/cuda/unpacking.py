"""Turns packed weights into float16 two at a time, exactly, and without the slow conversion unit.

A field under the exponent of 1024 reads as 1024 plus its value. Fields that lie 16 bits apart get the same
expression for a `half2`, so NVRTC works it out once for both.
"""

from tvm import tirx

from tunery_core.ir import dtype_of, rewrite
from tunery_core.nodes import Expr, Stmt

_BASE, _BASE_BITS = 1024, 0x6400
_TWICE = 0x10001
_AS_PAIR = "tunery_as_half2"
_KERNEL = 'extern "C" __global__'
# It is `word & mask | base`. The assembler would make two instructions of that, one for each constant.
_DEFINITION = f"""__device__ inline half2 {_AS_PAIR}(unsigned word, unsigned mask) {{
  asm("lop3.b32 %0, %0, %1, {_BASE_BITS * _TWICE:#x}, 0xea;" : "+r"(word) : "r"(mask));
  return *(half2*)&word;
}}
"""


def unpacked_in_pairs(body: Stmt) -> Stmt:
    """Finds `(float16(word >> shift & mask) - zero) * scale + least`, with or without each of the three."""
    for kind in (tirx.Add, tirx.Mul, tirx.Sub, tirx.Cast):
        body = rewrite(body, kind, _element)
    return body


def with_definitions(source: str) -> str:
    return source.replace(_KERNEL, _DEFINITION + _KERNEL, 1) if _AS_PAIR in source else source


def _element(node: Expr) -> Expr:
    found = _pair(node) if dtype_of(node) == "float16" else None
    if found is None:
        return node
    return tirx.call_pure_extern("float16", "__high2half" if found[1] else "__low2half", found[0])


def _pair(node: Expr) -> tuple[Expr, bool] | None:
    """A `half2` that holds the value, and whether that is its upper half."""
    if isinstance(node, tirx.Mul | tirx.Add):
        function = "__hmul2" if isinstance(node, tirx.Mul) else "__hadd2"
        for weight, other in ((node.a, node.b), (node.b, node.a)):
            if not isinstance(weight, type(node) | tirx.Add) and (found := _pair(weight)):
                return _half2(function, found[0], _half2("__half2half2", other)), found[1]
        return None
    if isinstance(node, tirx.Sub) and not (isinstance(node.a, tirx.Cast) and _is_small(node.b)):
        found = None if isinstance(node.a, tirx.Mul | tirx.Add) else _pair(node.a)
        return found and (_half2("__hsub2", found[0], _half2("__half2half2", node.b)), found[1])
    cast, zero = (node.a, node.b) if isinstance(node, tirx.Sub) else (node, tirx.FloatImm("float16", 0))
    if not (isinstance(cast, tirx.Cast) and isinstance(cast.value, tirx.BitwiseAnd)):
        return None
    word, mask, shift = cast.value.a, cast.value.b, 0
    if not _is_small(mask):
        return None
    if isinstance(word, tirx.RShift) and isinstance(word.b, tirx.IntImm):
        within = word.b.value < 32 and word.b.value % 16 + mask.value.bit_length() <= 16
        word, shift = (word.a, word.b.value) if within else (word, 0)
    fields = word.astype("uint32") >> _word(shift % 16), _word(mask.value * _TWICE)
    offset = _half2("__half2half2", tirx.FloatImm("float16", _BASE + zero.value))
    return _half2("__hsub2", _half2(_AS_PAIR, *fields), offset), shift >= 16


def _is_small(node: Expr) -> bool:
    return isinstance(node, tirx.IntImm | tirx.FloatImm) and node.value in range(_BASE)


def _half2(function: str, *operands: Expr) -> Expr:
    # TVM would call the function once for each lane of a vector. It never prints this dtype.
    return tirx.call_pure_extern("uint32", function, *operands)


def _word(value: int) -> Expr:
    return tirx.const(value, "uint32")
