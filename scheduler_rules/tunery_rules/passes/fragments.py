"""Works out each tensor-core fragment's shape and layout from its uses, and checks that they agree."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tvm import ir, tirx

from tunery_core.gpus import HOPPER
from tunery_core.ir import call_name, dtype_of, find
from tunery_core.nodes import Expr, PrimFunc, Var
from tunery_rules.hints import InvalidHint
from tunery_rules.passes.compaction import compacted, pointee
from tunery_rules.passes.warpgroups import GroupMultiply, described_tile, group_multiply, order_problem
from tunery_rules.writing.code import WARP

Family = Literal["wmma", "mma", "wgmma"]
Role = Literal["a", "b", "accumulator"]
Shape = tuple[int, int, int]

_WMMA_SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16))
_WGMMA_SHAPES = tuple((64, n, 16) for n in range(256, 0, -8))
# From the PTX ISA: for a family and a kind of operand, the first architecture to have each shape.
_SHAPES: dict[tuple[Family, str], dict[Shape, int]] = {
    ("wmma", "float16"): dict.fromkeys(_WMMA_SHAPES, 70),
    ("wmma", "bfloat16"): dict.fromkeys(_WMMA_SHAPES, 80),
    ("wmma", "int8"): dict.fromkeys(_WMMA_SHAPES, 72),
    ("wmma", "int4"): {(8, 8, 32): 75},
    ("mma", "float16"): {(16, 8, 16): 80, (16, 8, 8): 75, (8, 8, 4): 70},
    ("mma", "bfloat16"): {(16, 8, 16): 80, (16, 8, 8): 80},
    ("mma", "int8"): {(16, 8, 32): 80, (16, 8, 16): 80, (8, 8, 16): 75},
    ("mma", "int4"): {(16, 8, 64): 80, (16, 8, 32): 80, (8, 8, 32): 75},
    ("mma", "float8"): {(16, 8, 32): 89},
    ("wgmma", "float16"): dict.fromkeys(_WGMMA_SHAPES, HOPPER),
    ("wgmma", "bfloat16"): dict.fromkeys(_WGMMA_SHAPES, HOPPER),
    ("wgmma", "int8"): {(m, n, 32): HOPPER for m, n, _ in _WGMMA_SHAPES if n % 16 == 0 or n <= 24},
    ("wgmma", "float8"): {(m, n, 32): HOPPER for m, n, _ in _WGMMA_SHAPES},
}
_ACCUMULATORS = {"bfloat16": ("float32",), "int8": ("int32",), "int4": ("int32",)}
_IN_ANY_LAYOUT = {"wmma": ("float16", "bfloat16", "int8"), "wgmma": ("float16", "bfloat16")}
_WMMA_ROLES: dict[str, Role] = {"wmma.matrix_a": "a", "wmma.matrix_b": "b", "wmma.accumulator": "accumulator"}
_PTX_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_PTX_DTYPES |= {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


class FragmentError(InvalidHint):
    """Fragments are used in a way that the hardware doesn't allow. The message names their buffers."""


@dataclass(frozen=True)
class Fragment:
    """A buffer of fragments. `elements` are for the whole warp; an accumulator has no layout.

    An operand of `wgmma` that stays in shared memory has no elements.
    """

    buffer: str
    family: Family
    role: Role
    shape: Shape
    layout: str | None
    dtype: str
    elements: int

    @property
    def registers(self) -> int:
        """For each thread."""
        return math.ceil(self.elements * ir.PrimType(self.dtype).dtype.bits / WARP / 32)


def shapes_for(family: Family, dtype: str, arch: int) -> list[Shape]:
    """The fastest first."""
    if family == "wgmma" and arch != HOPPER:
        return []
    return [shape for shape, first in _SHAPES.get((family, _kind(dtype)), {}).items() if first <= arch]


def infer_fragments(func: PrimFunc, arch: int) -> list[Fragment]:
    """For WMMA, `mma.sync` and `wgmma`, on the architecture sm_`arch`. Raises FragmentError."""
    calls = find(func.body, ir.Call)
    by_groups = _group_fragments(func, [found for call in calls if (found := group_multiply(call))], arch)
    if not any(call_name(call) in (*_USES, "tvm_mma_sync") for call in calls):
        return by_groups
    body = compacted(func).body
    calls = find(body, ir.Call)
    table: dict[Var, Fragment] = {}
    for call in (call for call in calls if call_name(call) in _USES):
        for buffer, use in _USES[str(call_name(call))](call):
            _record(table, buffer, use)
    filled = [pointee(call.args[0]) for call in calls if call_name(call) == "tvm_fill_fragment"]
    filled += [pointee(call.args[1]) for call in calls if call_name(call) in ("mma_fill", "mma_fill_legacy")]
    constants = (tirx.IntImm, tirx.FloatImm)
    filled += [store.buffer for store in find(body, tirx.BufferStore) if isinstance(store.value, constants)]
    for fragment in (table[buffer] for buffer in filled if buffer in table):
        if fragment.role != "accumulator":
            raise _not_accumulator(fragment, "filled")
    for call in calls:
        if call_name(call) == "tvm_mma_sync":
            d, a, b, c = (_known(table, call.args[position]) for position in (0, 2, 4, 6))
            check_multiply(a, b, c, arch)
            check_multiply(a, b, d, arch)
        elif call_name(call) == "mma":
            a, b, c = (use for _, use in _mma_uses(call))
            check_multiply(a, b, c, arch)
    return [*table.values(), *by_groups]


def _record(table: dict[Var, Fragment], buffer: Var, use: Fragment) -> None:
    if (known := table.setdefault(buffer, use)) != use:
        raise FragmentError(f"{buffer.name} is used as {_describe(known)}, and as {_describe(use)}")


def _group_fragments(func: PrimFunc, multiplies: list[GroupMultiply], arch: int) -> list[Fragment]:
    table: dict[Var, Fragment] = {}
    operands: dict[Fragment, None] = {}
    for multiply in multiplies:
        sums, shape = _buffer(multiply.sums), multiply.shape
        if sums.scope() != "local" or _elements(sums) % (shape[1] // 2 * WARP):
            raise FragmentError(
                f"{sums.name} must be a local array of {_name(shape)}'s {shape[1] // 2} sums each"
            )
        use = Fragment(sums.name, "wgmma", "accumulator", shape, None, dtype_of(sums), _elements(sums))
        _record(table, sums, use)
        a, b = (_group_operand(multiply, side) for side in (0, 1))
        check_multiply(a, b, use, arch)
        operands |= {a: None, b: None}
    if table and (problem := order_problem(func.body)):
        raise FragmentError(f"a wgmma into {' or '.join(sums.name for sums in table)} {problem}")
    return [*operands, *table.values()]


def _group_operand(multiply: GroupMultiply, side: int) -> Fragment:
    descriptor, held = multiply.descriptors[side], multiply.a_in_registers and not side
    if isinstance(tile := _buffer(descriptor) if held else described_tile(descriptor), str):
        raise FragmentError(tile)
    if held and tile.scope() != "local":
        raise FragmentError(f"{tile.name} is given to wgmma as registers, but its scope is {tile.scope()}")
    # Both operands may lie in one buffer, which has the dtype of either.
    if dtype_of(tile) not in multiply.dtypes:
        raise FragmentError(
            f"{tile.name} holds {dtype_of(tile)}, but is multiplied as {multiply.dtypes[side]}"
        )
    layout = "row_major" if multiply.transposed[side] == bool(side) else "col_major"
    elements = _elements(tile) if held else 0
    return Fragment(
        tile.name, "wgmma", "b" if side else "a", multiply.shape, layout, multiply.dtypes[side], elements
    )


def check_multiply(a: Fragment, b: Fragment, c: Fragment, arch: int) -> None:
    for fragment, role in zip((a, b, c), ("a", "b", "accumulator"), strict=True):
        if fragment.role != role:
            raise FragmentError(f"{fragment.buffer} is {_describe(fragment)}, but is multiplied as {role}")
        if fragment.shape != a.shape:
            raise FragmentError(
                f"{a.buffer} is {_name(a.shape)} and {fragment.buffer} is {_name(fragment.shape)}, "
                "but they meet in one multiply"
            )
    names, kind = f"{a.buffer}, {b.buffer} and {c.buffer}", _kind(a.dtype)
    if kind != _kind(b.dtype) or (a.family == "wmma" and a.dtype != b.dtype):
        raise FragmentError(f"{a.buffer} holds {a.dtype} and {b.buffer} {b.dtype}; {a.family} can't mix them")
    if a.shape not in (shapes := shapes_for(a.family, a.dtype, arch)):
        raise FragmentError(
            f"{names} are {_name(a.shape)} on {a.dtype}; for that dtype, {a.family} on sm_{arch} has "
            + (", ".join(map(_name, shapes)) or "no shape")
        )
    if c.dtype not in (accumulators := _ACCUMULATORS.get(kind, ("float32", "float16"))):
        raise FragmentError(f"{names} sum {a.dtype} in {c.dtype}, not {' or '.join(accumulators)}")
    in_any_layout = a.shape == (8, 8, 4) or kind in _IN_ANY_LAYOUT.get(a.family, ())
    if not in_any_layout and (a.layout, b.layout) != ("row_major", "col_major"):
        raise FragmentError(
            f"{a.buffer} is {a.layout} and {b.buffer} is {b.layout}; it must be row_major by col_major"
        )


def _kind(dtype: str) -> str:
    return dtype.removeprefix("u").partition("_")[0]


def _name(shape: Shape) -> str:
    return "m{}n{}k{}".format(*shape)


def _describe(fragment: Fragment) -> str:
    layout = f" {fragment.layout}" if fragment.layout else ""
    return f"{fragment.role} of {_name(fragment.shape)} {fragment.dtype}{layout}"


def _not_accumulator(fragment: Fragment, verb: str) -> FragmentError:
    return FragmentError(f"{fragment.buffer} is {verb}, but is operand {fragment.role}: only sums can be")


def _buffer(pointer: Expr) -> Var:
    if (buffer := pointee(pointer)) is None:
        raise FragmentError(f"{pointer} is used as a fragment, and is no buffer")
    return buffer


def _known(table: dict[Var, Fragment], pointer: Expr) -> Fragment:
    if (buffer := _buffer(pointer)) not in table:
        raise FragmentError(f"{buffer.name} is multiplied, but never loaded, filled or stored")
    return table[buffer]


def _elements(buffer: Var) -> int:
    return math.prod(map(int, buffer.shape)) * (WARP if buffer.scope() == "local" else 1)


def _wmma_uses(call: Expr) -> Iterator[tuple[Var, Fragment]]:
    buffer, (m, n, k) = _buffer(call.args[0]), map(int, call.args[1:4])
    if (role := _WMMA_ROLES.get(buffer.scope())) is None:
        raise FragmentError(f"{buffer.name} is used as a WMMA fragment, but its scope is {buffer.scope()}")
    use = Fragment(buffer.name, "wmma", role, (m, n, k), None, dtype_of(buffer), _elements(buffer))
    if role == "accumulator":
        yield buffer, use
    elif call_name(call) == "tvm_load_matrix_sync":
        yield buffer, replace(use, layout=call.args[7].value)
    else:
        raise _not_accumulator(use, "filled" if call_name(call) == "tvm_fill_fragment" else "stored")


def _mma_uses(call: Expr) -> Iterator[tuple[Var, Fragment]]:
    m, n, k = map(int, re.findall(r"\d+", call.args[0].value))
    roles: tuple[Role, ...] = ("a", "b", "accumulator")
    for position, role in enumerate(roles):
        buffer, named = _buffer(call.args[6 + 2 * position]), call.args[3 + position].value
        if (dtype := _PTX_DTYPES.get(named, named)) != dtype_of(buffer):
            raise FragmentError(f"{buffer.name} holds {dtype_of(buffer)}, but is multiplied as {dtype}")
        layout = None if role == "accumulator" else f"{call.args[1 + position].value}_major"
        yield buffer, Fragment(buffer.name, "mma", role, (m, n, k), layout, dtype, _elements(buffer))


_USES = {
    "tvm_load_matrix_sync": _wmma_uses,
    "tvm_fill_fragment": _wmma_uses,
    "tvm_store_matrix_sync": _wmma_uses,
    "mma": _mma_uses,
}
