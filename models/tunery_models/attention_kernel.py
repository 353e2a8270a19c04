"""Writes a candidate for an attention as one PrimFunc, and asks the recogniser about it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import ir, relax, sym, te, tirx
from tvm.relax import op, transform

from tunery_core.errors import BadInput
from tunery_core.ir import is_constant, same, symbols
from tunery_core.nodes import Expr, PrimFunc
from tunery_models import bands, views
from tunery_models.graph import (
    Graph,
    Module,
    bindings,
    building,
    dimensions,
    op_name,
    rewriting,
    with_arguments,
)
from tunery_models.regions import WHOLE
from tunery_rules.analysis.attention import whole_attention
from tunery_rules.analysis.function import analyze

# The graph of a function depends a little on its sizes, and lowering is the same for all.
_TYPICAL_SIZE = 128


def kernel_of(mod: Module, func: Any) -> PrimFunc | None:
    """It takes the function's tensors, and then its sizes. `mod` has the kernels that `func` calls."""
    try:
        kernel = _as_one(mod, func)
        analysis = analyze(kernel, [_TYPICAL_SIZE] * len(symbols(kernel)))
    # Any fault of the model's own shows again when its steps are lowered one by one.
    except (BadInput, RuntimeError, ValueError, TypeError, AssertionError):
        return None
    return kernel if whole_attention(analysis) else None


def _as_one(mod: Module, func: Any) -> PrimFunc:
    callees = (b.value.args[0] for b in bindings(func) if op_name(b.value) == "call_tir")
    builder = relax.BlockBuilder(tvm.IRModule({callee: mod[callee] for callee in callees}))
    name, params = builder.add_func(func, "candidate"), relax.utils.copy_with_new_vars(func).params
    # TVM drops a function that nothing calls.
    with building(builder, params):
        given = [relax.ShapeExpr(x.ty.values) if isinstance(x.ty, relax.ShapeType) else x for x in params]
        builder.emit_func_output(builder.emit(ir.Call(name, given)))
    steps = [
        transform.Normalize(),
        rewriting(_spelled_out, _as_slices, _with_batches_apart),
        rewriting(views.as_reshape),
        rewriting(views.without_copy),
        rewriting(_with_bands),
        transform.LegalizeOps({"relax.reshape": _reshape, "relax.arange": _arange}),
        transform.DeadCodeElimination(),
    ]
    own = tvm.transform.Sequential(steps)(builder.get())
    own[name] = own[name].with_attr("Primitive", True)
    return transform.FuseTIR()(own)[name.name_hint]


def _spelled_out(graph: Graph, call: Expr) -> Expr | None:
    """TVM's own steps, without the reshapes that merge the batch with the heads."""
    if op_name(call) not in WHOLE or call.attrs.window_size is not None:
        return None
    emit, dtype = graph.builder.emit, str(call.ty.dtype)
    q, k, v, *bias = call.args
    (_, queries, _, width), keys = q.ty.shape, k.ty.shape[1]
    scores = op.matmul(op.permute_dims(q, [0, 2, 1, 3]), op.permute_dims(k, [0, 2, 3, 1]))
    scale = int(width) ** -0.5 if call.attrs.scale is None else call.attrs.scale.value
    scores = emit(sum(bias, scores * relax.const(scale, dtype)))
    if call.attrs.causal_mask is None:
        weights = op.nn.softmax(scores)
    else:
        offset = {"TopLeft": 0, "BottomRight": tirx.abs(queries - keys)}[str(call.attrs.causal_mask)]
        scores = emit(op.tril(scores, offset))
        powers = emit(op.tril(op.exp(scores - op.max(scores, -1, keepdims=True)), offset))
        weights = powers / op.sum(powers, -1, keepdims=True)
    return op.permute_dims(op.matmul(weights, op.permute_dims(v, [0, 2, 1, 3])), [0, 2, 1, 3])


def _as_slices(graph: Graph, call: Expr) -> Expr | None:
    """So that a part of a split that nothing reads is dead code."""
    if op_name(call) != "split":
        return None
    parts, start, axis = [], tirx.const(0, "int64"), int(call.attrs.axis) % call.args[0].ty.ndim
    for kind in call.ty.fields:
        stop = start + kind.shape[axis]
        parts.append(op.strided_slice(call.args[0], [axis], [start], [stop], assume_inbound=True))
        start = stop
    return relax.Tuple(parts)


def _with_batches_apart(graph: Graph, call: Expr) -> Expr | None:
    """PyTorch merges the batch with the heads for each product, and splits them again after it."""
    if op_name(call) != "reshape" or (shape := dimensions(call)) is None:
        return None
    cast = graph.sole_producer(call.args[0], "astype")
    if (product := graph.sole_producer((call if cast is None else cast).args[0], "matmul")) is None:
        return None
    merged = list(product.ty.shape)
    if not same(merged[-2:], shape[-2:]) or min(x.ty.ndim for x in product.args) < 2:
        return None
    if not all(same(list(x.ty.shape)[:-2], merged[:-2]) for x in product.args):
        return None
    factors = (op.reshape(x, [*shape[:-2], *list(x.ty.shape)[-2:]]) for x in product.args)
    product = with_arguments(product, *factors)
    return product if cast is None else with_arguments(cast, product)


def _with_bands(graph: Graph, call: Expr) -> Expr | None:
    """The constants that are left are all bands. TVM would make parameters of them."""

    def computed(x: Expr) -> Expr:
        if isinstance(x, relax.Tuple):
            return relax.Tuple([computed(field) for field in x.fields])
        if not isinstance(x, ir.GenericConst) or not (band := bands.band_of(x)):
            return x
        return graph.builder.emit_te(lambda: band.tensor(list(x.ty.shape), str(x.ty.dtype)))

    if op_name(call) is None or not any(isinstance(x, ir.GenericConst | relax.Tuple) for x in call.args):
        return None
    return ir.Call(call.op, [computed(x) for x in call.args], call.attrs, call.ty_args)


def _arange(builder: Any, call: Expr) -> Expr:
    """TVM's is a constant where its bounds are."""

    def compute(start: Expr, step: Expr, count: Expr) -> Any:
        return te.compute([count], lambda i: (start + i * step).astype(call.ty.dtype), name="arange")

    return builder.call_te(compute, call.args[0], call.args[2], call.ty.shape[0], primfunc_name_hint="arange")


def _reshape(builder: Any, call: Expr) -> Expr:
    """TVM's goes by way of one flat index, which can't be taken apart again if a size is symbolic."""
    runs = list(_runs(list(call.args[0].ty.shape), list(call.ty.shape)))

    def compute(x: Any, shape: Sequence[Expr]) -> Any:
        def element(*place: Expr) -> Expr:
            indices = [tirx.const(0, "int64")] * len(x.shape)
            for old, new in runs:
                flat = tirx.const(0, "int64")
                for axis in new:
                    flat = flat * shape[axis] + place[axis]
                for axis in reversed(old[1:]):
                    flat, indices[axis] = flat // x.shape[axis], flat % x.shape[axis]
                indices[old[0]] = flat
            return x[tuple(indices)]

        return te.compute(shape, element, name="reshape")

    return builder.call_te(compute, call.args[0], list(call.ty.shape), primfunc_name_hint="reshape")


def _runs(*shapes: list[Expr]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes, one of each shape, that hold as many elements. Axes of 1 are in none."""
    old, new = ([axis for axis, n in enumerate(shape) if not is_constant(n, 1)] for shape in shapes)
    analyzer = sym.Analyzer()

    def is_even(counts: tuple[int, int]) -> bool:
        sides = zip(shapes, (old, new), counts, strict=True)
        return bool(analyzer.can_prove_equal(*(math.prod(s[a] for a in axes[:n]) for s, axes, n in sides)))

    while old:
        counts = sorted(((i + 1, j + 1) for i in range(len(old)) for j in range(len(new))), key=sum)
        i, j = next(filter(is_even, counts), (len(old), len(new)))
        yield old[:i], new[:j]
        old, new = old[i:], new[j:]
