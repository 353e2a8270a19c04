"""The operators whose results' shapes follow from their operands' values, where some size is symbolic.

TVM's converters would work such a shape out as the model runs, and no later kernel would know its sizes.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import numpy_helper
from tvm import ir, relax, te, tirx

from tunery_core.ir import same
from tunery_core.nodes import Expr
from tunery_models.graph import constant
from tunery_models.onnx.sizes import SizeArray, extents_of, listed
from tunery_models.onnx.symbols import Size, Symbols, int64

op = relax.op

# Exporters write the end of an axis as the greatest integer of 32 or 64 bits.
_BEYOND = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Shaping:
    builder: Any
    symbols: Symbols
    # As a scope holds them, with None for one that is left out.
    operands: Sequence[Any]
    attributes: Mapping[str, Any]
    results: int
    # Makes a Relax expression of an operand.
    tensor: Callable[[Any], Expr]

    @property
    def data(self) -> Expr:
        return self.tensor(self.operands[0])

    @property
    def extents(self) -> list[Size]:
        return extents_of(self.operands[0]) or []

    def sizes(self, position: int, attribute: str = "") -> list[Size]:
        """Earlier operator sets have some operands as attributes."""
        operand = self.operands[position] if position < len(self.operands) else None
        return listed(operand) or list(self.attributes.get(attribute, ()))


def applies(operator: str, operands: Sequence[Any]) -> bool:
    """Whether all that decides the shape is known as the model is imported, and some of it is symbolic."""
    if operator not in CONVERTERS:
        return False
    data = 0 if operator in ("Range", "ConstantOfShape") else 1
    shapes, settings = [extents_of(x) for x in operands[:data]], [x for x in operands[data:] if x is not None]
    if None in shapes or any(listed(x) is None for x in settings):
        return False
    is_symbolic = any(isinstance(n, ir.Expr) for shape in shapes for n in shape or ())
    return is_symbolic or any(isinstance(x, SizeArray) for x in settings)


def reshape(node: Shaping) -> Expr:
    symbols, shape, own = node.symbols, node.sizes(1), node.extents
    for axis, size in enumerate(shape):
        if isinstance(size, ir.Expr):
            symbols.require(size >= (0 if node.attributes.get("allowzero") else 1))
        elif size == 0 and not node.attributes.get("allowzero"):
            shape[axis] = own[axis]
    for axis in [axis for axis, size in enumerate(shape) if isinstance(size, int) and size == -1]:
        shape[axis] = symbols.quotient(own, shape[:axis] + shape[axis + 1 :])
    if not (_is_one(symbols.quotient(own, shape)) and _is_one(symbols.quotient(shape, own))):
        symbols.require(tirx.EQ(int64(math.prod(own)), int64(math.prod(shape))))
    return op.reshape(node.data, list(map(int64, shape)))


def flatten(node: Shaping) -> Expr:
    axis = node.attributes.get("axis", 1)
    parts = node.extents[:axis], node.extents[axis:]
    return op.reshape(node.data, [int64(node.symbols.simplified(math.prod(part))) for part in parts])


def expand(node: Shaping) -> Expr:
    shape = []
    for own, asked in itertools.zip_longest(node.extents[::-1], node.sizes(1)[::-1], fillvalue=1):
        if not (_is_one(own) or _is_one(asked)):
            node.symbols.require(tirx.EQ(int64(own), int64(asked)))
        shape.append(int64(_count(node, asked) if _is_one(own) else own))
    return op.broadcast_to(node.data, shape[::-1])


def constant_of_shape(node: Shaping) -> Expr:
    given = node.attributes.get("value")
    value = np.float32(0) if given is None else numpy_helper.to_array(given).reshape(())
    return op.broadcast_to(constant(value, value.dtype.name), [int64(_count(node, n)) for n in node.sizes(0)])


def arange(node: Shaping) -> Expr:
    (start,), (end,), (step,) = map(node.sizes, range(3))
    if not isinstance(step, int) or not step:
        raise ValueError("its step must be a constant other than 0")
    dtype = node.operands[0].dtype.name

    def compute(first: Expr, count: Expr) -> Any:
        return te.compute([count], lambda at: (first + at * step).astype(dtype), name="arange")

    count = _steps(node.symbols, start, end, step)
    return node.builder.emit_te(compute, int64(start), int64(count), primfunc_name_hint="arange")


def strided_slice(node: Shaping) -> Expr:
    symbols, own = node.symbols, node.extents
    starts, ends = node.sizes(1, "starts"), node.sizes(2, "ends")
    axes, steps = node.sizes(3, "axes") or range(len(starts)), node.sizes(4) or [1] * len(starts)
    cuts = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if not isinstance(step, int) or not step or not isinstance(axis, int):
            raise ValueError("its axes and steps must be constants, and no step 0")
        size, back = own[axis], int(step < 0)
        first, last = (
            _place(symbols, start, size, 0, size - back),
            _place(symbols, end, size, -back, size - back),
        )
        cuts[axis % len(own)] = first, _steps(symbols, first, last, step), step
    return _cut(node, cuts)


def split(node: Shaping) -> list[Expr]:
    symbols, axis = node.symbols, node.attributes.get("axis", 0) % len(node.extents)
    whole = node.extents[axis]
    if not (sizes := node.sizes(1, "split")):
        part = symbols.simplified((whole + node.results - 1) // node.results)
        sizes = [*[part] * (node.results - 1), symbols.simplified(whole - part * (node.results - 1))]
    symbols.require(tirx.EQ(int64(sum(sizes)), int64(whole)))
    starts = itertools.accumulate(sizes, initial=0)
    return [_cut(node, {axis: (at, _count(node, n), 1)}) for at, n in zip(starts, sizes, strict=False)]


def tile(node: Shaping) -> Expr:
    pairs = list(zip(node.sizes(1), node.extents, strict=True))
    apart = op.reshape(node.data, [int64(n) for _, size in pairs for n in (1, size)])
    copies = op.broadcast_to(apart, [int64(_count(node, n)) for pair in pairs for n in pair])
    return op.reshape(copies, [int64(node.symbols.simplified(count * size)) for count, size in pairs])


def _cut(node: Shaping, cuts: Mapping[int, tuple[Size, Size, int]]) -> Expr:
    """By axis: the first index, how many are taken, and the step."""
    own = node.extents
    cuts = {
        axis: (first, count, step)
        for axis, (first, count, step) in cuts.items()
        if step != 1 or not same(int64(count), int64(own[axis]))
    }
    if not cuts:
        return node.data
    if all(
        isinstance(n, int) and n > 0 for axis, cut in cuts.items() for n in (own[axis], cut[0] + 1, *cut[1:])
    ):
        # As the graph's rewrites know a slice.
        firsts, _, steps = map(list, zip(*cuts.values(), strict=True))
        ends = [first + (count - 1) * step + 1 for first, count, step in cuts.values()]
        return op.strided_slice(node.data, list(cuts), firsts, ends, steps, assume_inbound=True)

    def compute(data: Any, *sizes: Expr) -> Any:
        firsts, counts = (dict(zip(cuts, sizes[n::2], strict=True)) for n in (0, 1))

        def element(*place: Expr) -> Expr:
            return data[tuple(firsts[n] + at * cuts[n][2] if n in cuts else at for n, at in enumerate(place))]

        return te.compute([counts.get(n, size) for n, size in enumerate(data.shape)], element, name="slice")

    sizes = (int64(size) for cut in cuts.values() for size in cut[:2])
    return node.builder.emit_te(compute, node.data, *sizes, primfunc_name_hint="slice")


def _place(symbols: Symbols, index: Size, size: Size, least: Size, most: Size) -> Size:
    """A negative index counts from the end, and one beyond either end stops there."""
    if isinstance(index, int) and abs(index) >= _BEYOND:
        return symbols.simplified(most if index > 0 else least)
    if (is_negative := symbols.decide(int64(index) < 0)) is None:
        index = tirx.Select(index < 0, index + size, index)
    return symbols.simplified(
        symbols.least(symbols.greatest(index + size if is_negative else index, least), most)
    )


def _steps(symbols: Symbols, start: Size, end: Size, step: int) -> Size:
    span = symbols.greatest(symbols.simplified(end - start if step > 0 else start - end), 0)
    return symbols.simplified((span + abs(step) - 1) // abs(step))


def _count(node: Shaping, size: Size) -> Size:
    node.symbols.require(size >= 0)
    return size


def _is_one(size: Size) -> bool:
    return isinstance(size, int) and size == 1


CONVERTERS: dict[str, Callable[[Shaping], Any]] = {
    "Reshape": reshape,
    "Flatten": flatten,
    "Expand": expand,
    "ConstantOfShape": constant_of_shape,
    "Range": arange,
    "Slice": strided_slice,
    "Split": split,
    "Tile": tile,
}
