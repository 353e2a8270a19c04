"""Hopper's asynchronous PTX instructions, each as C++: wgmma, TMA, mbarriers and their fences.

A `wgmma` or a TMA copy is done at once, but what it uses stays its own until the wait. So it is a race to
touch a `wgmma`'s sums before `wait_group`, to start one without `wgmma.fence` on touched registers or without
`fence.proxy.async` on a tile that threads wrote, to read what TMA wrote before its mbarrier's phase, or to
overwrite a tile before each reading warp has waited.
"""

import itertools
import re
from collections.abc import Callable, Iterator

from tunery_emulator.errors import Unsupported
from tunery_emulator.operands import SHARED, Use, Value, shared_pointer

_ARCH = 90
_ELEMENT = re.compile(r"&\( (.+) \[ (0|[1-9]\d*) \] \)")


def _only_hopper(use: Use) -> None:
    if use.arch != _ARCH:
        raise Unsupported(f"{use.form[0]} needs sm_{_ARCH}a, and the target is sm_{use.arch}")


def _wgmma(use: Use) -> str:
    _only_hopper(use)
    n, (total, left, right) = int(use.form[1]), use.form[2].split(".")[1:]
    if n % (16 if total == "s32" and n > 24 else 8) or not 8 <= n <= 256:
        raise Unsupported(f"the PTX instruction {use.form[0]} is not emulated")
    # From registers, a has no descriptor and can't be transposed.
    held = len(use.operands) > 1 and len(use.operands[1]) > 1
    # Only floats can be negated, and only those of 16 bits transposed.
    options = 0 if total == "s32" else 4 - held if "16" in left else 2
    sums, a, *others = use.expect(n // 2, 4 if held else 1, *[1] * (2 + options))
    b, adds, *given = (value.code for (value,) in others)
    (sign_a, sign_b), turns = given[:2] or ["1", "1"], ["0", "0", *given[2:]][-2:]
    if any(not value.kind.endswith("*") or (value.kind == "float*") != (total == "f32") for value in sums):
        raise Unsupported(f'the sums of a wgmma must have the constraint "+{"f" if total == "f32" else "r"}"')
    types = f"emu::Element::{left}, emu::Element::{right}"
    transposed = ", ".join(f"{turn} != 0" for turn in turns)
    form = f"{n}, {{{types}}}, {adds}, {{int({sign_a}), int({sign_b})}}, {{{transposed}}}"
    descriptor, registers = ("0", "emu_held") if held else (a[0].code, "nullptr")
    fragment = ", ".join(f"{{(float*){value.code}, 1}}" for value in a * held)
    return (
        f"const emu::SumRun emu_sums[] = {{{', '.join(_runs(sums))}}}, emu_held[4] = {{{fragment}}}; "
        f"emu::start_product({{{form}}}, {descriptor}, {b}, emu_sums, {registers});"
    )


def _runs(addresses: list[Value]) -> Iterator[str]:
    """Elements such as `sums[4], sums[5]` are passed as one run, which the runtime checks at once."""

    def distance(entry: tuple[int, Value]) -> tuple[str, int]:
        element = _ELEMENT.fullmatch(entry[1].code)
        return (element[1], int(element[2]) - entry[0]) if element else ("", entry[0])

    for _, run in itertools.groupby(enumerate(addresses), distance):
        first, *rest = (address for _, address in run)
        yield f"{{(float*){first.code}, {1 + len(rest)}}}"


def _wgmma_step(use: Use) -> str:
    _only_hopper(use)
    use.expect()
    return "emu::fence_sums();" if use.form[1] == "fence" else "emu::commit_products();"


def _wgmma_wait(use: Use) -> str:
    _only_hopper(use)
    ((left,),) = use.expect(1)
    return f"constexpr emu::u32 emu_left = {left.code}; emu::wait_for_products(emu_left);"


def _proxy_fence(use: Use) -> str:
    use.needs(_ARCH)
    use.expect()
    return "emu::fence_proxy();"


def _without_effect(use: Use) -> str:
    use.needs(_ARCH)
    return ""


def _set_registers(use: Use) -> str:
    _only_hopper(use)
    ((count,),) = use.expect(1)
    fits = f"{count.code} % 8 == 0 && {count.code} >= 24 && {count.code} <= 256"
    return f'static_assert({fits}, "setmaxnreg takes a multiple of 8 from 24 to 256");'


def _init(use: Use) -> str:
    use.needs(80)
    (address,), (arrivals,) = use.expect(1, 1)
    return f"emu::init_mbarrier({shared_pointer(address)}, {arrivals.code});"


def _arrive(use: Use) -> str:
    use.needs(_ARCH)
    (state,), (address,), *rest = use.expect(*[1] * (3 if use.form[1] else 2))
    if state.kind != "sink":
        raise Unsupported("the state that mbarrier.arrive returns is not emulated")
    return f"emu::arrive_at_mbarrier({shared_pointer(address)}, 1, {rest[0][0].code if rest else 0});"


def _try_wait(use: Use) -> str:
    use.needs(_ARCH)
    (done,), (address,), (parity,) = use.expect(1, 1, 1)
    return f"emu::wait_for_mbarrier({shared_pointer(address)}, {parity.code}); {done.code} = true;"


def _copy_box(use: Use) -> str:
    use.needs(_ARCH)
    rank = int(use.form[1])
    (target,), (tensor, *corner), (mbarrier,) = use.expect(1, 1 + rank, 1)
    source = f"(const emu::TensorMap*){tensor.code}, emu_corner, {rank}"
    return (
        f"const int emu_corner[] = {{{', '.join(f'int({value.code})' for value in corner)}}}; "
        f"emu::copy_box({shared_pointer(target)}, {source}, {shared_pointer(mbarrier)});"
    )


_OPERANDS = r"k16\.f32\.(b?f16)\.\3|k32\.f32(?:\.e4m3|\.e5m2){2}|k32\.s32(?:\.[su]8){2}"
_FROM_GLOBAL = r"\.global(?:\.tile)?\.mbarrier::complete_tx::bytes"
HOPPER: dict[str, Callable[[Use], str]] = {
    rf"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)({_OPERANDS})": _wgmma,
    r"wgmma\.(fence|commit_group)\.sync\.aligned": _wgmma_step,
    r"wgmma\.wait_group\.sync\.aligned": _wgmma_wait,
    r"fence\.proxy\.async(?:\.shared::cta)?": _proxy_fence,
    r"fence\.mbarrier_init\.release\.cluster|prefetch\.tensormap": _without_effect,
    r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32": _set_registers,
    rf"mbarrier\.init{SHARED}\.b64": _init,
    rf"mbarrier\.arrive(\.expect_tx)?{SHARED}\.b64": _arrive,
    rf"mbarrier\.try_wait\.parity{SHARED}\.b64": _try_wait,
    rf"cp\.async\.bulk\.tensor\.([1-5])d\.shared::(?:cta|cluster){_FROM_GLOBAL}": _copy_box,
}
