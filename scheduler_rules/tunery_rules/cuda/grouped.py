"""A quantised product as the GPU's rules take it: two narrow operands, and what becomes of a group's sum."""

import functools
from dataclasses import dataclass, replace

from tvm import tirx

from tunery_core.ir import dtype_of, find, is_constant, loads, replaced, scalars, substitute
from tunery_core.nodes import Expr, Var
from tunery_rules.analysis.access import Axes, describe_access, dominant, size
from tunery_rules.analysis.access import Iterator as Axis
from tunery_rules.analysis.codes import Codes, as_integer, integer_codes, is_integer, range_of
from tunery_rules.analysis.operation import distinct
from tunery_rules.analysis.product import Operand, Product, holds, narrowest, output_order
from tunery_rules.analysis.quantized import CODE, Quantized
from tunery_rules.writing.code import integer

# A weight's code, less the lowest code.
FIELD = tirx.Var("field", "uint32")
# The widths of a group that a kernel can sum in registers, where the script has a sum for each.
_WIDTHS = range(32, 257, 32)
_TOTALS = ("float32", "int32")
_BYTES = {"int8": (-128, 127), "uint8": (0, 255)}
# Each holds every integer up to this one.
_HALVES = {"float16": 2048, "bfloat16": 256}


@dataclass(frozen=True, eq=False)
class Grouped:
    quantized: Quantized
    # `b` has the output's contiguous axis, whichever operand is the weight.
    gemm: Product
    # Which operand is the weight.
    side: int
    # The dtypes in which tensor cores keep every value of the operands.
    inputs: tuple[tuple[str, str], ...]
    # Over `gemm.k`.
    codes: Codes
    # From `FIELD` and a group's own values.
    weight: Expr

    @property
    def width(self) -> int:
        return size(self.quantized.k)

    @property
    def is_integer(self) -> bool:
        return isinstance(self.quantized.a, Codes)

    @property
    def is_scaled(self) -> bool:
        """Does anything happen to a group's sum?"""
        return not self.quantized.scaled.same_as(self.quantized.dot)

    @property
    def takes_both_sums(self) -> bool:
        """Should one kernel compute the two sums of a script, and not store the first?"""
        suits = bool(self.inputs) or not self.gemm.is_matrix
        return suits and self.width in _WIDTHS and self.gemm.reducer.dtypes[0] in _TOTALS

    def largest(self, side: int) -> int:
        """Of an integer operand's magnitudes."""
        codes = self.quantized.b if side == self.side else self.quantized.a
        assert isinstance(codes, Codes)
        return max(map(abs, _range(codes)))

    def operand(self, value: Expr, axes: Axes, k: Axes) -> Operand:
        return _operand(self.quantized, value, axes, k)


def grouped_of(quantized: Quantized) -> Grouped:
    # An inner sum's axes are numbered as those of another block.
    quantized = replace(
        quantized, k=tuple(replace(x, position=-200 - at) for at, x in enumerate(quantized.k))
    )
    found = _grouped(quantized)
    return found if found.inputs else _grouped(quantized.with_scales_apart)


def _grouped(quantized: Quantized) -> Grouped:
    own, codes = quantized.a, quantized.b
    if isinstance(own, Codes):
        (a, left), (b, right) = _as_byte(own), _as_byte(codes)
        inputs, weight = [(x, y) for x in left for y in right], FIELD.astype("int32") + _least(codes)
    else:
        assert quantized.weight is not None
        a, b = narrowest(own), narrowest(substitute(quantized.weight, {CODE: codes.code.astype("int32")}))
        inputs = [(half, half) for half in _HALVES if _fits(half, a) and _fits(half, b)][:1]
        if inputs and (whole := as_integer(b.astype("float32"))) is not None:
            b = whole.astype(inputs[0][0])
        codes, weight = _from_field(quantized, b)
    inputs = inputs if quantized.reducer.dtypes[0] in _TOTALS else []
    k, (a, b, code) = _along_k(quantized, [a, b, codes.code])
    operands = [_operand(quantized, a, quantized.m, k), _operand(quantized, b, quantized.n, k)]
    last = [axis for axis in output_order(quantized.block) if axis not in quantized.batch][-1]
    if last in quantized.m:
        operands, inputs = operands[::-1], [(y, x) for x, y in inputs]
    gemm = Product(quantized.batch, k, operands[0], operands[1], quantized.reducer, multiplies=True)
    return Grouped(
        quantized, gemm, int(last in quantized.n), tuple(inputs), replace(codes, code=code), weight
    )


def _least(codes: Codes) -> Expr:
    """The integer whose field is 0."""
    return codes.offset + codes.low


def _range(codes: Codes) -> tuple[int, int]:
    least, most = range_of(codes.offset)
    return codes.low + least, codes.high + most


def _as_byte(codes: Codes) -> tuple[Expr, list[str]]:
    """With the dtypes that hold it, its own first."""
    low, high = _range(codes)
    fitting = [byte for byte, limits in _BYTES.items() if limits[0] <= low and high <= limits[1]]
    value = codes.code if is_constant(codes.offset, 0) else codes.code.astype("int32") + codes.offset
    fitting.sort(key=lambda byte: byte != dtype_of(value))
    return value.astype(fitting[0] if fitting else "int32"), fitting


def _fits(half: str, value: Expr) -> bool:
    whole = as_integer(value.astype("float32"))
    return holds(half, dtype_of(value)) or (
        whole is not None and max(map(abs, range_of(whole))) <= _HALVES[half]
    )


def _from_field(quantized: Quantized, weight: Expr) -> tuple[Codes, Expr]:
    """An integer's offset is taken off in float16, where that is exact and goes in pairs."""
    fine, codes = [axis.var for axis in quantized.k], quantized.b
    for cast in find(weight, tirx.Cast):
        if dtype_of(cast) != "float16" or not is_integer(cast.value) or not _uses(cast, fine):
            continue
        own, named = integer_codes(cast.value, fine), tirx.Var("whole", "float16")
        if own is None or own.bits > codes.bits or _uses(rest := replaced(weight, cast, named), fine):
            continue
        if max(map(abs, range_of(_least(own)))) + own.high - own.low <= _HALVES["float16"]:
            zero = (integer(0) - _least(own)).astype("float16")
            return own, substitute(rest, {named: FIELD.astype("float16") - zero})
    whole = (FIELD.astype("int32") + codes.low).astype(dtype_of(codes.code))
    return codes, replaced(weight, codes.code, whole)


def _along_k(quantized: Quantized, values: list[Expr]) -> tuple[Axes, list[Expr]]:
    """The reduction's axes, and the values over them. With a short last group they are one axis."""
    if quantized.last == (width := size(quantized.k)):
        return quantized.groups + quantized.k, values
    (group,), (place,) = quantized.groups, quantized.k
    extent = (group.extent - 1) * width + quantized.last
    k = Axis(place.position, "R", extent, tirx.Var("k", "int32"), integer(extent))
    point = {group.var: k.var // width, place.var: k.var % width}
    return (k,), substitute(values, {var: at.astype(dtype_of(var)) for var, at in point.items()})


def _operand(quantized: Quantized, value: Expr, axes: Axes, k: Axes) -> Operand:
    describe = functools.partial(
        describe_access, iterators=quantized.batch + axes + k, sizes=quantized.block.sizes
    )
    reads = tuple(describe(load.source, list(load.indices)) for load in distinct(loads(value)))
    return Operand(value, axes, reads, dominant(reads).contiguous not in axes)


def _uses(expr: Expr, variables: list[Var]) -> bool:
    return not set(variables).isdisjoint(scalars(expr))
