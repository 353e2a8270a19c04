"""Decides whether tensor cores compute what a matrix product asks for, and in which dtypes."""

import functools
import math
from dataclasses import dataclass, replace

from tvm import ir, tirx

from tunery_core.ir import call_name, dtype_of, is_float, itemsize, loads, scalars, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.access import Axes
from tunery_rules.analysis.product import Operand, Product, holds, narrowest
from tunery_rules.cuda.fields import Words
from tunery_rules.cuda.grouped import Grouped
from tunery_rules.cuda.stages import Stage
from tunery_rules.cuda.thread_slice import Span, ThreadSlice, most_lanes
from tunery_rules.hints import InvalidHint, NotApplicable
from tunery_rules.passes.fragments import Family, shapes_for
from tunery_rules.writing.code import VECTOR_BYTES, Code, integer


@dataclass(frozen=True, eq=False)
class GroupValue:
    """A scale or a zero point: one for each of an operand's rows, and each point of `k`."""

    name: Var
    side: int
    operand: Operand
    k: Axes


@dataclass(frozen=True, eq=False)
class TensorProduct:
    """A product whose operands have shed the casts that only widen them."""

    stage: Stage
    gemm: Product
    # What keeps every value of the operands, and the precision of the sum. The first of each is the usual.
    inputs: tuple[tuple[str, str], ...]
    accumulators: tuple[str, ...]
    # For each operand, the parameter that it alone reads and that may be repacked, if any.
    constants: tuple[Var | None, Var | None]
    # Of a gated product.
    second_b: Operand | None = None
    # Of a product that goes group by group. The formulas have the names of the `group_values`.
    grouped: Grouped | None = None
    group_values: tuple[GroupValue, ...] = ()
    # What a group's sum adds to the total, if not itself.
    scaled: Expr | None = None
    # Where the weight is unpacked in registers: its formula, and its words if they can be used as they lie.
    weight_formula: Expr | None = None
    words: Words | None = None

    def inputs_for(self, family: Family, arch: int) -> tuple[str, str]:
        """The first that the instructions have, if any."""
        return next((pair for pair in self.inputs if shapes_for(family, pair[0], arch)), self.inputs[0])

    def unpacks(self, side: int) -> bool:
        return self.weight_formula is not None and self.grouped is not None and side == self.grouped.side

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.gemm.operands, self.second_b) if self.second_b else self.gemm.operands

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """With the columns of both sums of a gated product, as a hint counts them."""
        batch, m, n, k = self.gemm.extents
        return batch, m, n * self.stage.sums, k

    @property
    def weight(self) -> int:
        """Which operand: the constant one, or else b."""
        return 0 if self.constants[0] is not None and self.constants[1] is None else 1


@functools.lru_cache(16)
def tensor_product_of(stage: Stage, order: tuple[int, ...] | None = None) -> TensorProduct:
    """`order` is that of the reduction's axes. Raises NotApplicable."""
    gemm, name = stage.gemm, f"block {stage.first.name}"
    if not gemm.multiplies:
        raise NotApplicable(f"{name} is not a plain sum of products")
    a, b = (replace(operand, value=narrowest(operand.value)) for operand in (gemm.a, gemm.b))
    dtypes, total = (dtype_of(a.value), dtype_of(b.value)), dtype_of(stage.first.writes[0].buffer)
    inputs: list[tuple[str, str]] = []
    if is_float(total) and total != "float64":
        inputs = [dtypes] * all(dtype.startswith("float8") for dtype in dtypes)
        inputs += [(half, half) for half in ("float16", "bfloat16") if all(holds(half, d) for d in dtypes)]
        scaled = any(step.reducer.scales for step in stage.steps if step.reducer)
        accumulators = ("float32", *["float16"] * (total == "float16" and not scaled))
    elif "int" in total and itemsize(total) <= 4:
        left, right = ([byte for byte in ("int8", "uint8") if holds(byte, dtype)] for dtype in dtypes)
        inputs, accumulators = [(x, y) for x in left for y in right], ("int32",)
    if not inputs:
        raise NotApplicable(
            f"{name} sums products of {dtypes[0]} and {dtypes[1]} in {total}; "
            "tensor cores give that only for 16-bit floats and 8-bit numbers, summed in at most 32 bits"
        )
    reduced = stage.first.reduced
    if order is not None and sorted(order) != list(range(len(reduced))):
        raise InvalidHint(f"raxis_order must list each of the reduction's {len(reduced)} axes once, from 0")
    # A split leaves its partial results in the order of the stage's rows.
    by_output = replace(stage, rows=gemm.batch + gemm.m + gemm.n)
    k = gemm.k if order is None else tuple(reduced[place] for place in order)
    second_b = stage.second_b and replace(stage.second_b, value=narrowest(stage.second_b.value))
    constants = (None, None) if second_b else (_constant(stage, a), _constant(stage, b))
    gemm = replace(gemm, a=a, b=b, k=k)
    return TensorProduct(by_output, gemm, tuple(inputs), accumulators, constants, second_b)


def guarded_load(value: Expr) -> tuple[Expr, list[Expr]] | None:
    """For a value that is one load where some conditions hold and zero elsewhere, as padding is."""
    if isinstance(value, ir.TensorLoad):
        return value, []
    if call_name(value) != "if_then_else":
        return None
    condition, yes, no = value.args
    for test, taken, other in ((condition, yes, no), (tirx.Not(condition), no, yes)):
        is_zero = isinstance(other, tirx.IntImm | tirx.FloatImm) and other.value == 0
        if is_zero and (inner := guarded_load(taken)):
            return inner[0], [test, *inner[1]]
    return None


@functools.lru_cache(64)
def copyable_lanes(operand: Operand, along: Axes, across: Axes, gathered: bool = False) -> int:
    """How many elements on end can be moved as bytes, by one aligned access; 0 if they are worked out.

    Their place may come from data only if they may be `gathered`.
    """
    found = guarded_load(operand.value)
    if found is None or (loads([*found[0].indices, *found[1]]) and not gathered):
        return 0
    load, guards = found
    lanes = math.gcd(most_lanes(along[-1:]), VECTOR_BYTES // itemsize(load))
    while lanes > 1:
        code = Code({})
        span = Span(code, along, integer(0), lanes=lanes)
        run = ThreadSlice(code, Span(code, across, integer(0)), span).run(load.source, load.indices)
        tests = [code.simplify(guard) for guard in substitute(guards, span.places)]
        if run.first is not None and run.width == lanes and span.lane not in set(scalars(tests)):
            break
        lanes //= 2
    return lanes


def _constant(stage: Stage, operand: Operand) -> Var | None:
    own = loads(operand.value)
    buffer = own[0].source
    everywhere = [load for step in stage.steps for load in loads(step.operation.formulas)]
    alone = sum(load.source.same_as(buffer) for load in everywhere) == len(own)
    # It is packed before any call, when scalar parameters and symbolic sizes have no value yet.
    fixed = {axis.var for axis in stage.first.spatial + stage.first.reduced if not axis.symbolic}
    whole = all(load.source.same_as(buffer) for load in own) and set(scalars(operand.value)) <= fixed
    return buffer if buffer in stage.constants and alone and whole else None
