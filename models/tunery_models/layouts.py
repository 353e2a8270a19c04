"""Puts the channels of 2-D convolutions last, where vectors and tensor cores both want them.

Each convolution is wrapped in two transposes. The second moves on past whatever can work with channels last,
until it meets the next convolution's first, and both vanish.

TVM's `ConvertLayout` can't be used: it stops at `clip`, and crashes on a transformer layer.
"""

from tvm import relax

from tunery_core.nodes import Expr
from tunery_models.graph import ELEMENTWISE, Graph, axes_of, dimensions, op_name, with_arguments

_TO_LAST, _TO_FIRST, _OIHW_TO_HWIO = [0, 2, 3, 1], [0, 3, 1, 2], [2, 3, 1, 0]
_POOLS = {"nn.max_pool2d": relax.op.nn.max_pool2d, "nn.avg_pool2d": relax.op.nn.avg_pool2d}
_REDUCTIONS = {"mean": relax.op.mean, "sum": relax.op.sum, "max": relax.op.max}


def convolution(graph: Graph, call: Expr) -> Expr | None:
    if op_name(call) != "nn.conv2d" or dimensions(call) is None:
        return None
    given = call.attrs
    if (given.data_layout, given.kernel_layout, given.out_layout) != ("NCHW", "OIHW", "NCHW"):
        return None
    x, weights = _last(graph, call.args[0]), relax.op.permute_dims(call.args[1], _OIHW_TO_HWIO)
    window = given.strides, given.padding, given.dilation, given.groups
    return _first(relax.op.nn.conv2d(x, weights, *window, "NHWC", "HWIO", out_dtype=str(call.ty.dtype)))


def pool(graph: Graph, call: Expr) -> Expr | None:
    op, given = op_name(call), call.attrs
    if op not in (*_POOLS, "nn.adaptive_avg_pool2d") or (x := _was_last(graph, call.args[0])) is None:
        return None
    if (given.layout, given.out_layout) != ("NCHW", "NCHW"):
        return None
    if op not in _POOLS:
        return _first(relax.op.nn.adaptive_avg_pool2d(x, given.output_size, layout="NHWC"))
    fields = ("pool_size", "strides", "padding", "dilation", "ceil_mode", "count_include_pad")
    return _first(_POOLS[op](x, layout="NHWC", **{field: getattr(given, field) for field in fields}))


def elementwise(graph: Graph, call: Expr) -> Expr | None:
    if op_name(call) not in ELEMENTWISE or all(_was_last(graph, x) is None for x in call.args):
        return None
    if call.ty.ndim != 4 or dimensions(call) is None:
        return None
    scalar = [not isinstance(x.ty, relax.TensorType) or x.ty.ndim == 0 for x in call.args]
    return _first(
        with_arguments(call, *(x if s else _last(graph, x) for x, s in zip(call.args, scalar, strict=True)))
    )


def reduction(graph: Graph, call: Expr) -> Expr | None:
    op = op_name(call)
    if op not in _REDUCTIONS or call.attrs.axis is None or (x := _was_last(graph, call.args[0])) is None:
        return None
    axes = sorted(_TO_FIRST[int(axis)] for axis in call.attrs.axis)
    if call.attrs.keepdims:
        return _first(_REDUCTIONS[op](x, axes, keepdims=True))
    return _REDUCTIONS[op](x, axes) if axes == [1, 2] else None


def concatenation(graph: Graph, call: Expr) -> Expr | None:
    if op_name(call) != "concat" or call.attrs.axis is None:
        return None
    if not isinstance(parts := call.args[0], relax.Tuple) or all(
        _was_last(graph, x) is None for x in parts.fields
    ):
        return None
    return _first(relax.op.concat([_last(graph, x) for x in parts.fields], _TO_FIRST[int(call.attrs.axis)]))


def _was_last(graph: Graph, x: Expr) -> Expr | None:
    permute = graph.producer(x, "permute_dims")
    return permute.args[0] if permute is not None and axes_of(permute) == _TO_FIRST else None


def _last(graph: Graph, x: Expr) -> Expr:
    if (before := _was_last(graph, x)) is not None:
        return before
    whole = relax.op.expand_dims(x, list(range(4 - x.ty.ndim))) if x.ty.ndim < 4 else x
    return relax.op.permute_dims(whole, _TO_LAST)


def _first(x: Expr) -> Expr:
    return relax.op.permute_dims(x, _TO_FIRST)


RULES = (convolution, pool, elementwise, reduction, concatenation)
