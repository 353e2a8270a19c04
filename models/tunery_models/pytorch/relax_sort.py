"""Sorts that keep too many elements for a top-k kernel. TVM writes the sort itself, for each target."""

from typing import Any

import torch
from torch import fx
from tvm import relax, te, tirx

from tunery_core.ir import is_float
from tunery_core.nodes import Expr
from tunery_models.graph import dimensions, elementwise
from tunery_models.pytorch import fakes
from tunery_models.pytorch.listing import operator_of
from tunery_models.pytorch.loops.values import Unsupported
from tunery_rules.analysis.top_k.selection import MOST_PICKS


def is_long_sort(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload) or operator_of(node.target) not in ("sort", "topk"):
        return False
    if node.target.namespace != "aten" or not (shape := node.meta["val"][0].shape):
        return False
    kept = shape[_options(node)["dim"]]
    return not isinstance(kept, int) or kept > MOST_PICKS


def long_sort(builder: Any, node: fx.Node, x: Expr) -> Expr:
    """The values and their places. A NaN is the greatest, and equals keep their order."""
    options, shape = _options(node), dimensions(x)
    assert shape
    axis, descending = options["dim"] % len(shape), options.get("descending", options.get("largest"))
    if "k" in options and not isinstance(options["k"], int):
        raise Unsupported("the number of elements that it keeps is dynamic")
    fakes.like_of(node.meta["val"][0])
    keys = elementwise(builder, x, lambda value: ~_key(value) if descending else _key(value), "sort_keys")
    places = builder.emit(relax.op.argsort(keys, axis, dtype="int64"))

    def first(order: Any) -> Any:
        kept = [*order.shape[:axis], tirx.const(options["k"], "int64"), *order.shape[axis + 1 :]]
        return te.compute(kept, lambda *at: order[at], name="first")

    def picked(values: Any, order: Any) -> Any:
        def element(*at: Expr) -> Expr:
            return values[(*at[:axis], order[at], *at[axis + 1 :])]

        return te.compute(order.shape, element, name="sorted")

    places = builder.emit_te(first, places) if "k" in options else places
    return relax.Tuple([builder.emit_te(picked, x, places), places])


def _options(node: fx.Node) -> dict[str, Any]:
    arguments = node.target._schema.arguments
    given = dict(zip((own.name for own in arguments), node.args, strict=False))
    return {own.name: own.default_value for own in arguments} | given | dict(node.kwargs)


def _key(value: Expr) -> Expr:
    """An integer in the same order. TVM's sort knows no NaN, and few dtypes."""
    if not is_float(dtype := str(value.ty.dtype)):
        wide = value.astype("int64")
        return wide ^ tirx.min_value("int64") if dtype == "uint64" else wide
    width = 64 if dtype == "float64" else 32
    value, most = value.astype(f"float{width}"), tirx.max_value(f"int{width}")
    bits = tirx.reinterpret(f"int{width}", value)
    return tirx.Select(tirx.isnan(value), most, tirx.Select(bits < 0, -(bits & most), bits))
