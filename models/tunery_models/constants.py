"""Works out ahead of time what depends only on weights and shapes."""

import numpy as np
from tvm import relax, tirx

from tunery_core.ir import is_float
from tunery_core.nodes import Expr
from tunery_core.tensors import Array
from tunery_models.graph import Graph, axes_of, constant, dimensions, op_name, with_arguments


def fold_layout(graph: Graph, call: Expr) -> Expr | None:
    """TVM would compile a kernel to rearrange each weight."""
    op = op_name(call)
    if op not in ("permute_dims", "reshape", "expand_dims", "squeeze"):
        return None
    if (shape := _static_shape(call)) is None or (array := graph.array(call.args[0])) is None:
        return None
    if op != "permute_dims":
        return constant(array.reshape(shape), array.dtype)
    return constant(array.transpose(axes_of(call)), array.dtype)


def fold_shape(graph: Graph, call: Expr) -> Expr | None:
    """Left to run time, a table's length would reach a gather as data."""
    if op_name(call) == "shape_of" and (shape := _static_shape(call.args[0])) is not None:
        return relax.ShapeExpr(shape)
    if op_name(call) == "shape_to_tensor" and isinstance(known := graph.value(call.args[0]), relax.ShapeExpr):
        is_static = all(isinstance(extent, tirx.IntImm) for extent in known.values)
        return constant([int(extent) for extent in known.values], "int64") if is_static else None
    return None


def infinite_fill(graph: Graph, call: Expr) -> Expr | None:
    """TVM fails to lower a tensor that is filled with an infinity, as a mask is, or with NaN."""
    if op_name(call) not in ("full", "full_like") or (shape := dimensions(call)) is None:
        return None
    if (value := graph.array(call.args[1])) is None or np.isfinite(value):
        return None
    return relax.op.broadcast_to(constant(value.astype(str(call.ty.dtype)), call.ty.dtype), shape)


def square(graph: Graph, call: Expr) -> Expr | None:
    """One spelling, and no `pow`: that is a call into libm for each element."""
    if op_name(call) == "multiply" and call.args[0].same_as(call.args[1]) and is_float(str(call.ty.dtype)):
        return relax.op.square(call.args[0])
    if op_name(call) != "power" or dimensions(call.args[1]) != []:
        return None
    return relax.op.square(call.args[0]) if graph.array(call.args[1]) == 2 else None


def fold_batch_norm(graph: Graph, call: Expr) -> Expr | None:
    """With fixed statistics it is a scale and a shift, and a convolution's weights can take the scale."""
    if op_name(call) != "nn.batch_norm" or call.attrs.training or not (rank := call.args[0].ty.ndim) > 0:
        return None
    x, *parameters = call.args
    arrays = [array.astype(np.float64) for p in parameters if (array := graph.array(p)) is not None]
    if len(arrays) != 4 or not is_float(dtype := str(x.ty.dtype)):
        return None
    axis = int(call.attrs.axis) % rank
    gamma, beta, mean, variance = (_along(array, axis, rank) for array in arrays)
    scale = (gamma if call.attrs.scale else 1) / np.sqrt(variance + call.attrs.epsilon)
    shift = (beta if call.attrs.center else 0) - mean * scale
    if (biased := graph.sole_producer(x, "add")) is not None and graph.is_constant(biased.args[1]):
        unbiased, bias = biased.args
        if (folded := _scaled_convolution(graph, unbiased, scale, axis)) is not None:
            shift = shift + scale * np.asarray(graph.array(bias), np.float64)
    else:
        folded = _scaled_convolution(graph, x, scale, axis)
    scaled = relax.op.multiply(x, constant(scale, dtype)) if folded is None else folded
    return relax.Tuple([relax.op.add(scaled, constant(shift, dtype)), *parameters[2:]])


def _scaled_convolution(graph: Graph, x: Expr, scale: Array, axis: int) -> Expr | None:
    found = (graph.sole_producer(x, f"nn.conv{rank}d") for rank in (1, 2, 3))
    conv = next((call for call in found if call is not None), None)
    if conv is None or (weights := graph.array(conv.args[1])) is None:
        return None
    out, kernel = str(conv.attrs.out_layout), str(conv.attrs.kernel_layout)
    if not (is_float(str(weights.dtype)) and out.isalpha() and kernel.isalpha()):
        return None
    if (out.index("C"), len(out)) != (axis, scale.ndim):
        return None
    scaled = weights.astype(np.float64) * _along(scale, kernel.index("O"), weights.ndim)
    return with_arguments(conv, conv.args[0], constant(scaled, weights.dtype))


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape([-1 if position == axis else 1 for position in range(rank)])


def _static_shape(expr: Expr) -> list[int] | None:
    extents = dimensions(expr)
    if extents is None or not all(isinstance(extent, tirx.IntImm) for extent in extents):
        return None
    return [int(extent) for extent in extents]
