"""Pools and convolutions. TVM's converters are right for explicit padding, so that is what they get."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax

from tunery_core.nodes import Expr
from tunery_core.tensors import Array
from tunery_models.onnx.operation import Converter, Operation, like, shape_of


def max_pool(node: Operation) -> Expr | list[Expr]:
    window = Window(node)
    pooled = node.by_tvm(node.data, auto_pad=None, pads=window.pads)
    return pooled if node.results == 1 else [pooled := node.emit(pooled), _places(node, window, pooled)]


def average_pool(node: Operation) -> Expr:
    window = Window(node)
    counts_overhang = node.attributes.get("ceil_mode") and node.attributes.get("count_include_pad")
    if counts_overhang and max(window.dilations) > 1 and np.greater(window.reach, window.after).any():
        raise ValueError(
            "ONNX and ONNX Runtime count a dilated window that ends past the padding differently"
        )
    return node.by_tvm(node.data, auto_pad=None, pads=window.pads)


def lp_pool(node: Operation) -> Expr:
    x, p = node.widened(node.data), node.attributes.get("p", 2)
    total = _sums(node, Window(node), node.emit(relax.op.power(relax.op.abs(x), like(x, p))))
    return relax.op.astype(relax.op.power(total, like(x, 1 / p)), node.dtype)


def convolution(node: Operation) -> Expr:
    if node.attributes.get("auto_pad", "NOTSET") == "NOTSET":
        return node.by_tvm(*node.operands)
    return node.by_tvm(*node.operands, auto_pad=None, pads=Window(node).pads)


def transposed_convolution(node: Operation) -> Expr:
    window, given = Window(node), node.attributes
    extra = given.get("output_padding", [0] * window.rank)
    spans = zip(window.sizes, window.strides, window.spans, extra, strict=True)
    whole = [(size - 1) * stride + span + more for size, stride, span, more in spans]
    mode = given.get("auto_pad", "NOTSET")
    wanted = given.get("output_shape", [])[-window.rank :]
    if not wanted and mode.startswith("SAME"):
        wanted = [
            min(n * step, most) for n, step, most in zip(window.sizes, window.strides, whole, strict=True)
        ]
    pads, beyond = window.pads, [0] * window.rank
    if wanted:
        totals = [full - size for full, size in zip(whole, wanted, strict=True)]
        pads, beyond = _halved([max(n, 0) for n in totals], mode), [max(-n, 0) for n in totals]
    if not any(beyond) and all(more < stride for more, stride in zip(extra, window.strides, strict=True)):
        return node.by_tvm(*node.operands, auto_pad=None, pads=pads)
    # TVM adds less than a stride at the end. So it gets no padding, and its result is then grown and cut.
    bare = node.by_tvm(*node.operands[:2], auto_pad=None, pads=None, output_padding=None)
    growth = [width for pair in zip(extra, beyond, strict=True) for width in (0, sum(pair))]
    ends = [full + more - cut for full, more, cut in zip(whole, beyond, pads[window.rank :], strict=True)]
    grown = relax.op.nn.pad(bare, [0] * 4 + growth)
    result = relax.op.strided_slice(grown, window.axes, list(pads[: window.rank]), ends)
    bias = node.operand(2)
    return result if bias is None else result + relax.op.reshape(bias, [-1] + [1] * window.rank)


class Window:
    def __init__(self, node: Operation) -> None:
        self._node, given = node, node.attributes
        self.kernel = given.get("kernel_shape") or shape_of(node.operands[1])[2:]
        self.rank = len(self.kernel)
        self.axes = list(range(2, 2 + self.rank))
        self.strides = given.get("strides") or [1] * self.rank
        self.dilations = given.get("dilations") or [1] * self.rank
        self.spans = [(n - 1) * dilation + 1 for n, dilation in zip(self.kernel, self.dilations, strict=True)]
        if (mode := given.get("auto_pad", "NOTSET")).startswith("SAME"):
            # With a stride of 1 the padding is the same at any size.
            sizes = self.sizes if max(self.strides) > 1 else [1] * self.rank
            steps = zip(sizes, self.strides, self.spans, strict=True)
            self.pads = _halved([max((n - 1) // step * step + span - n, 0) for n, step, span in steps], mode)
        else:
            self.pads = tuple((mode != "VALID" and given.get("pads")) or [0] * 2 * self.rank)
        self.before, self.after = self.pads[: self.rank], self.pads[self.rank :]

    @property
    def sizes(self) -> list[int]:
        return shape_of(self._node.data, 2)

    @property
    def reach(self) -> list[int]:
        """For each axis, how far the last window goes past the end."""
        return [max(int(taps.max()) + 1 - n, 0) for taps, n in zip(self.taps(), self.sizes, strict=True)]

    def taps(self) -> list[Array]:
        """For each axis: by output and tap, the coordinate that is read."""
        rounded, found = math.ceil if self._node.attributes.get("ceil_mode") else math.floor, []
        for axis, size in enumerate(self.sizes):
            room = size + self.before[axis] + self.after[axis] - self.spans[axis]
            starts = (
                np.arange(rounded(room / self.strides[axis]) + 1) * self.strides[axis] - self.before[axis]
            )
            if rounded is math.ceil and starts[-1] >= size:
                starts = starts[:-1]
            found.append(starts[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis])
        return found


def _halved(totals: Sequence[int], mode: str) -> tuple[int, ...]:
    less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return (*less, *more) if mode == "SAME_UPPER" else (*more, *less)


def _sums(node: Operation, window: Window, x: Expr) -> Expr:
    """Of each window, as a mean over windows that lie wholly within the padding."""
    changes = {
        "auto_pad": None,
        "pads": (*window.before, *window.reach),
        "ceil_mode": 0,
        "count_include_pad": 1,
    }
    return node.emit(node.by_tvm(x, op="AveragePool", **changes) * like(x, math.prod(window.kernel)))


def _places(node: Operation, window: Window, pooled: Expr) -> Expr:
    """The flat index of each window's first maximum."""
    shape, count = shape_of(node.data), math.prod(window.sizes)
    # A tap in the padding moves to the window's nearest one inside, which keeps the first maximum first.
    inside = [
        np.clip(
            taps,
            np.where(taps >= 0, taps, size).min(1)[:, None],
            np.where(taps < size, taps, 0).max(1)[:, None],
        )
        for taps, size in zip(window.taps(), window.sizes, strict=True)
    ]
    grids = [
        np.expand_dims(taps, [n for n in range(2 * window.rank) if n % window.rank != axis])
        for axis, taps in enumerate(inside)
    ]
    read, named = (
        np.ravel_multi_index(np.broadcast_arrays(*grids), window.sizes, order=order).reshape(
            -1, math.prod(window.kernel)
        )
        for order in ("C", "F" if node.attributes.get("storage_order") else "C")
    )
    values = relax.op.take(relax.op.reshape(node.data, [-1, count]), relax.const(read, "int64"), 1)
    chosen = relax.op.argmax(values, -1) + relax.const(np.arange(len(read)) * read.shape[1], "int64")
    planes = relax.const(np.arange(shape[0] * shape[1])[:, None] * count, "int64")
    return relax.op.reshape(
        relax.op.take(relax.const(named.ravel(), "int64"), chosen, 0) + planes, shape_of(pooled)
    )


CONVERTERS: dict[str, Converter] = {
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "LpPool": lp_pool,
    "ConvTranspose": transposed_convolution,
}
