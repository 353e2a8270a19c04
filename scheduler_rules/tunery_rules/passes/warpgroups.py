"""Finds a function's `wgmma`, and checks their descriptors, fences and waits, for the fragment pass."""

import re
from dataclasses import dataclass

from tvm import ir, sym, tirx

from tunery_core.ir import call_name, find, itemsize
from tunery_core.nodes import Expr, Stmt, Var
from tunery_rules.passes.compaction import pointee

# The 128-byte swizzle goes by the address, and repeats after 8 rows.
SWIZZLE_PERIOD = 1024
_LARGEST_OFFSET = 1 << 18
_MULTIPLY = re.compile(r"tunery_wgmma_m(\d+)n(\d+)k(\d+)_(\w+?)_([01r])([01])(?:_anew)?")
# In the order of the text: a fence, multiplies and a commit, any number of times; at last a wait for all.
_STEPS = {"tunery_wgmma_fence": "f", "tunery_wgmma_commit": "c", "tunery_wgmma_wait_0": "w"}


@dataclass(frozen=True, eq=False)
class GroupMultiply:
    shape: tuple[int, int, int]
    dtypes: tuple[str, str]
    transposed: tuple[bool, bool]
    sums: Expr
    # If `a` is in registers, its own is a pointer to those.
    descriptors: tuple[Expr, Expr]
    a_in_registers: bool


def group_multiply(call: Expr) -> GroupMultiply | None:
    if not (form := _MULTIPLY.fullmatch(_callee(call))):
        return None
    (m, n, k), (_, sums, a, b, *_) = map(int, form.groups()[:3]), call.args
    left, _, right = form[4].partition("_by_")
    return GroupMultiply(
        (m, n, k), (left, right or left), (form[5] == "1", form[6] == "1"), sums, (a, b), form[5] == "r"
    )


def described_tile(descriptor: Expr) -> Var | str:
    """The buffer that a descriptor is of, or what is wrong with it."""
    made = [call for call in find(descriptor, ir.Call) if _callee(call) == "tunery_descriptor"]
    if len(made) != 1 or (tile := pointee(made[0].args[1])) is None:
        return "a wgmma's operand is not described from one buffer"
    _, start, *offsets = made[0].args[:4]
    if not tile.scope().startswith("shared"):
        return f"{tile.name} is an operand of wgmma, but its scope is {tile.scope()}"
    index = start.args[2] if call_name(start) == "tvm_access_ptr" else None
    if index is None or not _is_aligned(tile, index):
        return f"{tile.name} is described from a place that may be no multiple of {SWIZZLE_PERIOD} B"
    for offset in offsets:
        if not isinstance(offset, tirx.IntImm) or offset.value not in range(0, _LARGEST_OFFSET, 16):
            return f"{tile.name} is described with an offset of {offset} B, not a multiple of 16 below 2^18"
    return tile


def order_problem(body: Stmt) -> str | None:
    steps = "".join("m" if group_multiply(c) else _STEPS.get(_callee(c), "") for c in find(body, ir.Call))
    if re.search(r"(^|w)[cw]*m", steps):
        return "has no wgmma.fence before it"
    if not re.search(r"m[^m]*w", steps[steps.rfind("m") :]):
        return "is never waited for"
    return "is waited for before it is committed" if re.search(r"m[^c]*w", steps) else None


def _is_aligned(tile: Var, index: Expr) -> bool:
    known, size = sym.Analyzer().modular_set(index), itemsize(tile)
    return not any(
        part % SWIZZLE_PERIOD for part in (tile.data_alignment, known.coeff * size, known.base * size)
    )


def _callee(call: Expr) -> str:
    return str(call.args[0].value) if call_name(call) == "func_call" else ""
