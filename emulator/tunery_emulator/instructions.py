"""The PTX instructions that are emulated, each as C++."""

import re
from collections.abc import Callable, Iterable

from tunery_emulator.errors import Unsupported
from tunery_emulator.hopper import HOPPER
from tunery_emulator.operands import SHARED, Use, Value, shared_pointer


def emulate_instruction(opcode: str, operands: Iterable[list[Value]], arch: int) -> str:
    for pattern, translate in _INSTRUCTIONS.items():
        if form := re.fullmatch(pattern, opcode):
            return translate(Use(form, list(operands), arch))
    raise Unsupported(f"the PTX instruction {opcode} is not emulated")


_FAMILIES = {"f16": "f16", "bf16": "bf16", "s8": "int8", "u8": "int8", "e4m3": "fp8", "e5m2": "fp8"}
_ACCUMULATORS = {"f16": ("f16", "f32"), "bf16": ("f32",), "int8": ("s32",), "fp8": ("f16", "f32")}
# The first architecture to have each family of operands, by m and k.
_PRODUCTS = {
    ("f16", 16, 8): 75,
    ("f16", 16, 16): 80,
    ("bf16", 16, 8): 80,
    ("bf16", 16, 16): 80,
    ("int8", 8, 16): 75,
    ("int8", 16, 16): 80,
    ("int8", 16, 32): 80,
    ("fp8", 16, 32): 89,
}


def _mma(use: Use) -> str:
    m, k, saturate = int(use.form[1]), int(use.form[2]), bool(use.form[3])
    d, a, b, c = use.form.groups()[3:]
    family = _FAMILIES.get(a, "")
    known = (family, m, k) in _PRODUCTS and _FAMILIES.get(b) == family
    if not known or c != d or d not in _ACCUMULATORS[family] or (saturate and d != "s32"):
        raise Unsupported(f"the PTX instruction {use.form[0]} is not emulated")
    use.needs(_PRODUCTS[family, m, k])
    steps = k // (16 if family in ("int8", "fp8") else 8)
    sums = m // (8 if d == "f16" else 4)
    results, left, right, addends = use.expect(sums, steps * m // 8, steps, sums)
    types = ", ".join(f"emu::Element::{name}" for name in (a, b, c, d))
    form = f"{{{m}, 8, {k}, {types}, {int(saturate)}}}"
    operands = f"{_words(left)}, {right[0].code}, {right[-1].code}, {_words(addends)}"
    return _unpacked(results, f"emu::multiply({form}, {operands})")


def _ldmatrix(use: Use) -> str:
    use.needs(75)
    count, transposed, shared = int(use.form[1]), bool(use.form[2]), bool(use.form[3])
    results, (row,) = use.expect(count, 1)
    address = shared_pointer(row) if shared else f"(void*){row.code}"
    return _unpacked(results, f"emu::load_matrices({address}, {count}, {transposed:d}, {use.arch < 80:d})")


def _cp_async(use: Use) -> str:
    use.needs(80)
    # The last operand is then a cache policy.
    hinted = bool(use.form[2])
    limited = len(use.operands) == 4 + hinted
    (target,), (source,), (size,), *rest = use.expect(*[1] * (3 + limited + hinted))
    taken = size.code
    if limited:
        (limit,) = rest[0]
        taken = f"{limit.code} ? 0 : {size.code}" if limit.kind == "bool" else limit.code
    sizes = (4, 8, 16) if use.form[1] == "ca" else (16,)
    allowed = " || ".join(f"{size.code} == {allowed}" for allowed in sizes)
    fetched = f"emu::fetch((void*){source.code}, {size.code}, {taken})"
    return (
        f'static_assert({allowed}, "cp.async.{use.form[1]} copies {" or ".join(map(str, sizes))} bytes"); '
        f"emu::start_copy({shared_pointer(target)}, {size.code}, {fetched});"
    )


def _commit_group(use: Use) -> str:
    use.needs(80)
    use.expect()
    return "emu::commit_copies();"


def _wait_group(use: Use) -> str:
    use.needs(80)
    ((left,),) = use.expect(1)
    return f"constexpr emu::u32 emu_left = {left.code}; emu::wait_for_copies(emu_left);"


def _wait_all(use: Use) -> str:
    return f"{_commit_group(use)} emu::wait_for_copies(0);"


def _store_shared(use: Use) -> str:
    lanes = int(use.form[1] or 1)
    (address,), values = use.expect(1, lanes)
    return (
        f"uint{lanes} emu_stored = {_words(values)}; *(uint{lanes}*){shared_pointer(address)} = emu_stored;"
    )


def _setp(use: Use) -> str:
    (result,), (left,), (right,) = use.expect(1, 1, 1)
    operator = "==" if use.form[1] == "eq" else "!="
    return f"{result.code} = emu::u32({left.code}) {operator} emu::u32({right.code});"


def _selp(use: Use) -> str:
    (result,), (yes,), (no,), (condition,) = use.expect(1, 1, 1, 1)
    return f"{result.code} = {condition.code} ? {yes.code} : {no.code};"


def _cvta(use: Use) -> str:
    (result,), (pointer,) = use.expect(1, 1)
    return f"{result.code} = emu::shared_address((void*){pointer.code});"


def _narrowing_cvt(use: Use) -> str:
    (result,), (value,) = use.expect(1, 1)
    return f"{result.code} = emu::u32({value.code});"


def _pair_cvt(use: Use) -> str:
    """The first value goes to the upper half."""
    use.needs(80)
    (result,), *values = use.expect(1, 1, 1)
    bits = 8 if use.form[1] == "bf16" else 5
    upper, lower = (f"emu::u32(emu::narrow({bits}, {_real(value)}))" for (value,) in values)
    return f"{result.code} = {upper} << 16 | {lower};"


def _ex2(use: Use) -> str:
    """With `ftz`, a subnormal result is 0."""
    (result,), (value,) = use.expect(1, 1)
    flushed = "emu_power < 0x1p-126f ? 0.0f : emu_power" if use.form[1] else "emu_power"
    return (
        f"float emu_power = exp2f({_real(value)}); {result.code} = __builtin_bit_cast(emu::u32, {flushed});"
    )


def _real(value: Value) -> str:
    return f"__builtin_bit_cast(float, {value.code})"


def _lop3(use: Use) -> str:
    """Bit `4a + 2b + c` of the table is the result for the bits a, b and c."""
    (result,), *values, (table,) = use.expect(1, 1, 1, 1, 1)
    terms = []
    for row in range(8):
        inputs = (f"{'~' * (~row >> 2 - at & 1)}emu::u32({value.code})" for at, (value,) in enumerate(values))
        terms.append(f"({table.code} >> {row} & 1 ? {' & '.join(inputs)} : 0)")
    return f"{result.code} = {' | '.join(terms)};"


def _dp4a(use: Use) -> str:
    use.needs(61)
    (result,), (left,), (right,), (addend,) = use.expect(1, 1, 1, 1)
    kinds = ", ".join("signed char" if sign == "s" else "emu::u8" for sign in use.form.groups())
    return f"{result.code} = emu::dot_bytes<{kinds}>({left.code}, {right.code}, {addend.code});"


def _words(values: list[Value]) -> str:
    return "{" + ", ".join(f"emu::u32({value.code})" for value in values) + "}"


def _unpacked(results: list[Value], call: str) -> str:
    moves = (f"{result.code} = emu_words.{field};" for result, field in zip(results, "xyzw", strict=False))
    return " ".join([f"emu::Words emu_words = {call};", *moves])


_INSTRUCTIONS: dict[str, Callable[[Use], str]] = {
    r"mma\.sync\.aligned\.m(\d+)n8k(\d+)\.row\.col(\.satfinite)?\.(\w+)\.(\w+)\.(\w+)\.(\w+)": _mma,
    rf"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?({SHARED})?\.b16": _ldmatrix,
    rf"cp\.async\.(ca|cg){SHARED}\.global(\.L2::cache_hint)?(?:\.L2::(?:64|128|256)B)?": _cp_async,
    r"cp\.async\.commit_group": _commit_group,
    r"cp\.async\.wait_group": _wait_group,
    r"cp\.async\.wait_all": _wait_all,
    rf"st{SHARED}(?:\.v([24]))?\.[bu]32": _store_shared,
    r"setp\.(eq|ne)\.[bus]32": _setp,
    r"selp\.[bus]32": _selp,
    rf"cvta\.to{SHARED}\.u64": _cvta,
    r"cvt\.u32\.u64": _narrowing_cvt,
    r"cvt\.rn\.(b?f16)x2\.f32": _pair_cvt,
    r"ex2\.approx(\.ftz)?\.f32": _ex2,
    r"lop3\.b32": _lop3,
    r"dp4a\.([us])32\.([us])32": _dp4a,
    **HOPPER,
}
