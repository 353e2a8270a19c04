"""PyTorch's scatters that TVM's converters lack. `index_add` and `index_copy` arrive as an `index_put`."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from tunery_core.errors import BadInput
from tunery_core.ir import same
from tunery_core.nodes import Expr

op = relax.op

_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


def index_put(
    builder: Any, data: Expr, indices: Sequence[Expr | None], values: Expr, accumulate: bool
) -> Expr:
    """For integer indices. An axis with None, or with no entry, is taken whole."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    parts = [index.astype("int64") for index in indices if index is not None]
    common = list(builder.normalize(sum(parts[1:], start=parts[0])).ty.shape)
    whole = [axis for axis in range(data.ty.ndim) if axis not in axes]
    # As in NumPy, the indices' axes take the place of those that they index, if these are neighbours.
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    kept = [data.ty.shape[axis] for axis in whole]
    shape = [*kept[:before], *common, *kept[before:]]
    if (spare := values.ty.ndim - len(shape)) > 0:
        values = op.squeeze(values, list(range(spare)))
    end = before + len(common)
    order = [*range(before, end), *range(before), *range(end, len(shape))]
    updates = _permuted(op.broadcast_to(values, shape), order)
    places = op.concat([op.expand_dims(op.broadcast_to(part, common), -1) for part in parts], -1)
    updated = op.scatter_nd(_permuted(data, axes + whole), places, updates, "add" if accumulate else "update")
    return _permuted(updated, [(axes + whole).index(axis) for axis in range(data.ty.ndim)])


def scatter_reduce(
    data: Expr, axis: int, index: Expr, values: Expr, reduce: str = "sum", include_self: bool = True
) -> Expr:
    if reduce not in _REDUCTIONS or not include_self:
        raise BadInput(f"it takes only {', '.join(_REDUCTIONS)}, with include_self")
    return scatter(data, axis, index, values, _REDUCTIONS[reduce])


def scatter(data: Expr, axis: int, index: Expr, values: Expr, reduction: str = "update") -> Expr:
    """There may be more values than indices."""
    if not same(list(index.ty.shape), list(values.ty.shape)):
        values = op.strided_slice(
            values, list(range(index.ty.ndim)), [0] * index.ty.ndim, list(index.ty.shape)
        )
    return op.scatter_elements(data, index, values, axis, reduction)


def _permuted(x: Expr, order: list[int]) -> Expr:
    return x if order == sorted(order) else op.permute_dims(x, order)
