"""Hopper's PTX instructions, as calls that print and parse back."""

from collections.abc import Sequence
from typing import Literal

from tvm import tirx

from tunery_core.ir import call_name, itemsize
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.cuda.tensor.ptx import SHARED, function, statement
from tunery_rules.passes.fragments import Shape

_TYPES = {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_TYPES |= {"int8": "s8", "uint8": "u8"}
# For each dtype of sums: its name in C and in PTX, and its registers' constraint.
_SUMS = {"float32": ("float", "f32", "f"), "int32": ("int", "s32", "r")}


def descriptor(tile: Expr, leading_bytes: int, stride_bytes: int) -> Expr:
    """Of a tile under the 128-byte swizzle. Adding 1 to it moves its start by 16 bytes."""
    return function(
        "descriptor(const void* tile, unsigned long long leading, unsigned long long stride)",
        f"return ({SHARED}(tile) & 0x3ffff) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1ull << 62;",
        *(tile, leading_bytes, stride_bytes),
        returns="uint64",
    )


def multiply(
    shape: Shape,
    dtypes: Sequence[str],
    transposed: Sequence[bool],
    sums: Expr,
    a: Expr,
    b: Expr,
    adds: bool = True,
) -> Stmt:
    """Starts `sums += a @ b`, or `sums = a @ b`. An operand is `transposed` if it doesn't run along k.

    `a` is a descriptor, or else points to a fragment in registers.
    """
    (m, n, k), (turn_a, turn_b), is_integer = shape, map(int, transposed), "int" in dtypes[0]
    c_type, total, constraint = _SUMS["int32" if is_integer else "float32"]
    count, is_held = n // 2, call_name(a) == "tvm_access_ptr"
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
    left, inputs, turns = f"%{count + 1}", '"l"(a)', f"{turn_a}, {turn_b}"
    if is_held:
        left, turns = "{" + ", ".join(f"%{count + 1 + i}" for i in range(4)) + "}", f"{turn_b}"
        inputs = ", ".join(f'"r"(((unsigned*)a)[{i}])' for i in range(4))
    # Only floats can be negated, and only those of 16 bits transposed.
    options = "" if is_integer else ", 1, 1" + f", {turns}" * (itemsize(dtypes[0]) == 2)
    names, kinds = "_by_".join(dict.fromkeys(dtypes)), ".".join([total, *(_TYPES[dtype] for dtype in dtypes)])
    return statement(
        f"wgmma_m{m}n{n}k{k}_{names}_{'r' if is_held else turn_a}{turn_b}{'' if adds else '_anew'}"
        f"({c_type}* sums, {'void*' if is_held else 'unsigned long long'} a, unsigned long long b)",
        f'asm volatile("{{ .reg .pred adds; setp.{"eq" if adds else "ne"}.b32 adds, 0, 0; "\n'
        f'    "wgmma.mma_async.sync.aligned.m{m}n{n}k{k}.{kinds} "\n'
        f'    "{{{registers}}}, {left}, %{count}, adds{options}; }}"\n'
        f'    : {outputs}\n    : "l"(b), {inputs});',
        *(sums, a, b),
    )


def fence_sums() -> Stmt:
    return _plain("wgmma_fence", "wgmma.fence.sync.aligned")


def commit_products() -> Stmt:
    return _plain("wgmma_commit", "wgmma.commit_group.sync.aligned")


def wait_for_products(groups_left: int) -> Stmt:
    return _plain(f"wgmma_wait_{groups_left}", f"wgmma.wait_group.sync.aligned {groups_left}")


def hold(register: Expr, dtype: str) -> Stmt:
    """The compiler moves no use of the register past this. It doesn't know what a fence or a wait is for."""
    c_type, _, constraint = _SUMS[dtype]
    text = f'asm volatile("" : "+{constraint}"(sum[0]) :: "memory");'
    return statement(f"hold_{c_type}({c_type}* sum)", text, register)


def fence_proxy() -> Stmt:
    """Shows what this thread wrote in shared memory to wgmma and TMA."""
    return _plain("fence_proxy", "fence.proxy.async.shared::cta")


def fence_inits() -> Stmt:
    return _plain("fence_inits", "fence.mbarrier_init.release.cluster")


def set_registers(direction: Literal["inc", "dec"], count: int) -> Stmt:
    """For a whole warpgroup. It waits for more until another has given them up."""
    return _plain(f"registers_{direction}_{count}", f"setmaxnreg.{direction}.sync.aligned.u32 {count}")


def uniform(value: Expr) -> Expr:
    """For a value that a warp's lanes share. Knowing that, the compiler works out descriptors once a warp."""
    return function("uniform(int value)", "return __shfl_sync(0xffffffff, value, 0);", value, returns="int32")


def trade(low: Expr, high: Expr, upper: Expr, distance: int, dtype: str) -> Stmt:
    """Of two lanes `distance` apart, the `upper` gives its `low` for the other's `high`."""
    c_type = _SUMS[dtype][0]
    return statement(
        f"trade_{c_type}({c_type}* low, {c_type}* high, bool upper, int distance)",
        f"{c_type} taken = __shfl_xor_sync(0xffffffff, upper ? +*low : +*high, distance);\n  "
        "*low = upper ? taken : *low;\n  *high = upper ? *high : taken;",
        *(low, high, upper, distance),
    )


def sigmoid(value: Expr) -> Expr:
    """As exact as `1 / (1 + exp(-x))`, whose division has a branch that keeps one sum from overlapping the
    next. A divisor from 1 to 2 needs only Newton's step."""
    return function(
        "sigmoid(float x)",
        "float power = expf(-fabsf(x)), divisor = 1 + power, inverse = __fdividef(1, divisor);\n  "
        "inverse = fmaf(inverse, fmaf(-divisor, inverse, 1), inverse);\n  "
        "return x < 0 ? power * inverse : inverse;",
        value,
        returns="float32",
    )


def init_mbarrier(mbarrier: Expr, arrivals: int) -> Stmt:
    return _plain(
        "init_mbarrier", "mbarrier.init.shared::cta.b64 [%0], %1", mbarrier=mbarrier, count=arrivals
    )


def expect_bytes(mbarrier: Expr, count: int) -> Stmt:
    """It is an arrival too."""
    instruction = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1"
    return _plain("expect_bytes", instruction, mbarrier=mbarrier, count=count)


def arrive(mbarrier: Expr) -> Stmt:
    return _plain("arrive", "mbarrier.arrive.shared::cta.b64 _, [%0]", mbarrier=mbarrier)


def wait_for_phase(mbarrier: Expr, parity: Expr) -> Stmt:
    """A new mbarrier counts as just past a phase of parity 1."""
    return statement(
        "wait_for_phase(void* mbarrier, int parity)",
        "unsigned done;\n  do {\n    "
        'asm volatile("{ .reg .pred over; mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2; "\n'
        '      "selp.b32 %0, 1, 0, over; }"\n'
        f'      : "=r"(done) : "r"({SHARED}(mbarrier)), "r"(parity) : "memory");\n'
        "  } while (!done);",
        *(mbarrier, parity),
    )


def prefetch(tensor_map: Var) -> Stmt:
    return _plain("prefetch_map", "prefetch.tensormap [%0]", map=tirx.address_of(tensor_map))


def copy_box(target: Expr, tensor_map: Var, mbarrier: Expr, corner: Sequence[Expr]) -> Stmt:
    rank, point = len(corner), ", ".join(f"%{3 + axis}" for axis in range(len(corner)))
    instruction = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = {"target": target, "map": tirx.address_of(tensor_map), "mbarrier": mbarrier}
    operands |= {f"x{axis}": place for axis, place in enumerate(corner)}
    return _plain(f"copy_box_{rank}d", f"{instruction} [%0], [%1, {{{point}}}], [%2]", **operands)


def _plain(name: str, instruction: str, **operands: Expr | int) -> Stmt:
    """One instruction without a result. An operand's name says what it is."""
    shared = ("void*", f'"r"({SHARED}({{}}))')
    kinds = {"target": shared, "mbarrier": shared, "map": ("unsigned long long", '"l"({})')}
    typed = [(operand, *kinds.get(operand, ("int", '"r"({})'))) for operand in operands]
    head = f"{name}({', '.join(f'{c_type} {operand}' for operand, c_type, _ in typed)})"
    inputs = ", ".join(constraint.format(operand) for operand, _, constraint in typed)
    return statement(head, f'asm volatile("{instruction};" :: {inputs} : "memory");', *operands.values())
