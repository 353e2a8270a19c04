"""Resize, one axis after another: each output is a weighted sum of inputs, by tables made ahead of time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te

from tunery_core.ir import is_float
from tunery_core.nodes import Expr
from tunery_core.tensors import Array
from tunery_models.graph import constant
from tunery_models.onnx.operation import Converter, Operation, has_fixed_shape, like, shape_of

_ROUNDING: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}
_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class _Axis:
    number: int
    before: int
    after: int
    # In float32, as ONNX Runtime has it: the last bit can decide which neighbour is the nearest.
    scale: np.float32
    start: np.float32
    end: np.float32


def resize(node: Operation) -> Expr:
    given = dict(node.attributes)
    if node.opset < 11:
        given |= {"coordinate_transformation_mode": "asymmetric"}
    mode, transformation = (
        given.get("mode", "nearest"),
        given.get("coordinate_transformation_mode", "half_pixel"),
    )
    axes = [a for a in _axes(node) if [a.before, a.scale, a.start, a.end] != [a.after, 1, 0, 1]]
    if not has_fixed_shape(node.data) and any(axis.number == 0 for axis in axes):
        raise ValueError("it resizes a symbolic dimension")
    if _suits_tvm(node, axes, mode, transformation):
        sizes = _shape(node)
        for axis in axes:
            sizes[axis.number] = axis.after
        return node.by_tvm(node.data, None, None, relax.const(sizes, "int64"))
    if mode != "nearest" and not is_float(node.dtype):
        raise ValueError(f"integers can be resized only with the mode nearest, not {mode}")
    x = node.data if mode == "nearest" else node.widened(node.data)
    outside = np.zeros([1] * x.ty.ndim, bool)
    for axis in axes:
        places = _coordinates(axis, transformation)
        if mode == "nearest":
            old = "floor" if axis.scale >= 1 else "ceil"
            rounded = _ROUNDING[given.get("nearest_mode", old if node.opset < 11 else "round_prefer_floor")]
            nearest = np.clip(rounded(places), 0, axis.before - 1).astype(np.int64)
            x = node.emit(relax.op.take(x, constant(nearest, "int64"), axis.number))
        else:
            x = _weighted(node, x, axis.number, *_taps(axis, places, mode, given))
        if transformation == _CROP:
            beyond = (places < 0) | (places > axis.before - 1)
            outside = outside | beyond.reshape([-1 if n == axis.number else 1 for n in range(outside.ndim)])
    if outside.any():
        x = relax.op.where(constant(outside, "bool"), like(x, given.get("extrapolation_value", 0)), x)
    return relax.op.astype(x, node.dtype)


def _shape(node: Operation) -> list[int]:
    """A symbolic batch counts as 1. With scales it stays as it is, and sizes can't name it."""
    if has_fixed_shape(node.data) or (node.opset >= 11 and node.known(3) is not None):
        return shape_of(node.data)
    return [1, *shape_of(node.data, 1)]


def _axes(node: Operation) -> list[_Axis]:
    shape, given = _shape(node), node.attributes
    numbers = [axis % len(shape) for axis in given.get("axes", range(len(shape)))]
    before = np.array([shape[number] for number in numbers], np.float32)
    if node.opset < 11:
        scales, sizes = given["scales"] if "scales" in given else node.known(1), None
    else:
        scales, sizes = node.known(2), node.known(3)
    if sizes is None:
        scales = np.asarray(scales, np.float32)
        sizes = np.floor(before * scales)
    else:
        scales = sizes.astype(np.float32) / before
        if (policy := given.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales = np.full_like(scales, scales.min() if policy == "not_larger" else scales.max())
            sizes = np.floor(before * scales + 0.5)
    roi = node.known(1) if given.get("coordinate_transformation_mode") == _CROP else None
    starts, ends = (np.repeat([0, 1], len(numbers)) if roi is None else roi).astype(np.float32).reshape(2, -1)
    rows = zip(numbers, sizes, scales, starts, ends, strict=True)
    return [_Axis(number, shape[number], int(size), *rest) for number, size, *rest in rows]


def _suits_tvm(node: Operation, axes: list[_Axis], mode: str, transformation: str) -> bool:
    """An image that grows by whole factors. TVM's kernel needs no tables, and is right for that."""
    given = node.attributes
    if node.opset < 11 or node.data.ty.ndim != 4 or node.dtype != "float32":
        return False
    if not all(a.number >= 2 and a.scale % 1 == 0 and a.after == a.before * a.scale for a in axes):
        return False
    if mode == "nearest":
        return (transformation, given.get("nearest_mode")) == ("asymmetric", "floor")
    is_plain = transformation in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    return mode == "linear" and is_plain and min(shape_of(node.data, 2)) > 1


def _coordinates(axis: _Axis, transformation: str) -> Array:
    """Where in the input each output lies."""
    outputs, last = np.arange(axis.after, dtype=np.float32), axis.before - 1
    centred = (outputs + 0.5) / axis.scale - 0.5
    match transformation:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + axis.before / 2 * (1 - axis.after / (axis.scale * axis.before))
        case "pytorch_half_pixel":
            return centred if axis.after > 1 else outputs
        case "asymmetric":
            return outputs / axis.scale
        case "tf_half_pixel_for_nn":
            return (outputs + 0.5) / axis.scale
        case "align_corners":
            return outputs * last / max(axis.after - 1, 1)
        case "tf_crop_and_resize" if axis.after > 1:
            return axis.start * last + outputs * (axis.end - axis.start) * last / (axis.after - 1)
        case "tf_crop_and_resize":
            return outputs + (axis.start + axis.end) / 2 * last
    raise ValueError(f"there is no coordinate transformation {transformation}")


def _taps(axis: _Axis, places: Array, mode: str, given: Any) -> tuple[Array, Array]:
    """By output and tap: the input that is read, and its weight."""
    stretch = 1 / float(axis.scale) if given.get("antialias") and axis.scale < 1 else 1
    reach = int(np.ceil((2 if mode == "cubic" else 1) * stretch))
    read = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = np.abs(read - places[:, None]) / stretch
    if mode == "cubic":
        # Keys's kernel.
        a = given.get("cubic_coeff_a", -0.75)
        near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    else:
        weights = np.maximum(1 - distance, 0)
    inside = np.clip(read, 0, axis.before - 1)
    if given.get("exclude_outside"):
        weights = weights * (read == inside)
    totals = weights.sum(1, keepdims=True)
    return inside, weights / np.where(totals == 0, 1, totals)


def _weighted(node: Operation, x: Expr, axis: int, read: Array, weights: Array) -> Expr:
    def compute(data: Any, places: Any, factors: Any) -> Any:
        def element(*place: Expr) -> Expr:
            terms = (
                data[(*place[:axis], places[place[axis], tap], *place[axis + 1 :])]
                * factors[place[axis], tap]
                for tap in range(read.shape[1])
            )
            return sum(terms, next(terms))

        return te.compute([*data.shape[:axis], len(read), *data.shape[axis + 1 :]], element, name="resize")

    return node.builder.emit_te(
        compute, x, constant(read, "int64"), like(x, weights), primfunc_name_hint="resize"
    )


CONVERTERS: dict[str, Converter] = {"Resize": resize, "Upsample": resize}
