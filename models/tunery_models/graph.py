"""Rewrites a module's Relax calls one by one, with their producers in view."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, te, tirx
from tvm.relax.expr_functor import PyExprMutator, mutator

from tunery_core.nodes import Expr
from tunery_core.tensors import Array

Module = Any

# The virtual machine's code for a comparison with a constant.
_EQUAL_TO_CONSTANT = 0

ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "clip", "astype", "where"),
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "logical_not", "logical_and"),
    *("abs", "negative", "square", "sqrt", "rsqrt", "exp", "log", "erf", "tanh", "sigmoid", "round"),
    *("nn.relu", "nn.leakyrelu", "nn.gelu", "nn.gelu_tanh", "nn.silu", "nn.softplus"),
)


class Graph:
    def __init__(self, module: Module, builder: Any, func: Any) -> None:
        self.module = module
        self.builder = builder
        self._uses: dict[Expr, int] = {}
        for binding in bindings(func):
            relax.analysis.post_order_visit(binding.value, self._count)

    def _count(self, node: Expr) -> None:
        if isinstance(node, relax.DataflowVar):
            self._uses[node] = self._uses.get(node, 0) + 1

    def value(self, expr: Expr) -> Expr:
        """What a variable is bound to, where that is known."""
        while isinstance(expr, ir.Var) and (bound := self.builder.lookup_binding(expr)) is not None:
            expr = bound
        return expr

    def producer(self, expr: Expr, op: str) -> Expr | None:
        """The call that makes `expr`, if its arguments are still in scope."""
        value = self.builder.lookup_binding(expr) if isinstance(expr, relax.DataflowVar) else None
        return value if op_name(value) == op else None

    def sole_producer(self, expr: Expr, op: str) -> Expr | None:
        """The call that makes `expr`, if nothing else needs its result."""
        return self.producer(expr, op) if self._uses.get(expr, 1) == 1 else None

    def array(self, expr: Expr) -> Array | None:
        value = self.value(expr)
        is_tensor = isinstance(value, ir.GenericConst) and isinstance(value.ty, relax.TensorType)
        return value.value.numpy() if is_tensor else None

    def is_constant(self, expr: Expr) -> bool:
        return isinstance(self.value(expr), ir.GenericConst)


Rule = Callable[[Graph, Expr], Expr | None]


def rewriting(*rules: Rule) -> Any:
    """A pass that replaces each call with what the first rule makes of it. None means no change."""

    @mutator
    class Rewriter(PyExprMutator):  # type: ignore[misc]
        graph: Graph

        def visit_call_(self, call: Expr) -> Expr:
            call = self.visit_expr_post_order(call)
            return next((new for rule in rules if (new := rule(self.graph, call)) is not None), call)

    def transform(mod: Module, _: Any) -> Module:
        rewriter = Rewriter(mod)
        for name, func in relax_functions(mod):
            rewriter.graph = Graph(mod, rewriter.builder_, func)
            rewriter.builder_.update_func(name, rewriter.visit_expr(func))
        return rewriter.builder_.finalize()

    tidy = [relax.transform.CanonicalizeBindings(), relax.transform.DeadCodeElimination()]
    return tvm.transform.Sequential([tvm.transform.module_pass(transform, opt_level=0, name="tunery"), *tidy])


@contextlib.contextmanager
def building(builder: Any, params: Sequence[Expr], **options: Any) -> Iterator[None]:
    """The function `main`. After an error, TVM would print a warning of the block that is left open."""
    try:
        with builder.function("main", list(params), **options):
            yield
    except BaseException:
        builder._end_block()
        raise


def relax_functions(mod: Module) -> list[tuple[Any, Any]]:
    return [(name, func) for name, func in mod.functions_items() if isinstance(func, relax.Function)]


def bindings(func: Any) -> list[Any]:
    """Those in branches too."""
    found: list[Any] = []

    def visit(node: Expr) -> None:
        if isinstance(node, relax.SeqExpr):
            found.extend(binding for block in node.blocks for binding in block.bindings)

    relax.analysis.post_order_visit(func, visit)
    return found


def op_name(expr: Expr | None) -> str | None:
    is_operator = isinstance(expr, ir.Call) and isinstance(expr.op, ir.Op)
    return str(expr.op.name).removeprefix("relax.") if is_operator and expr is not None else None


def dimensions(expr: Expr) -> list[Expr] | None:
    shape = expr.ty.shape if isinstance(expr.ty, relax.TensorType) else None
    return list(shape.values) if isinstance(shape, relax.ShapeExpr) else None


def axes_of(permute: Expr) -> list[int]:
    rank, axes = permute.ty.ndim, permute.attrs.axes
    return list(reversed(range(rank))) if axes is None else [int(axis) % rank for axis in axes]


def with_arguments(call: Expr, *arguments: Expr) -> Expr:
    return ir.Call(call.op, list(arguments), call.attrs)


def operands(value: Expr) -> list[Expr]:
    """The variables and constants that hold tensors, or tuples of them."""
    if isinstance(value, ir.Var | ir.GenericConst):
        return [value] if isinstance(value.ty, relax.TensorType | relax.TupleType) else []
    if isinstance(value, relax.TupleGetItem):
        return operands(value.tuple_value)
    parts: Sequence[Expr] = value.args if isinstance(value, ir.Call) else ()
    parts = value.fields if isinstance(value, relax.Tuple) else parts
    return [x for part in parts for x in operands(part)]


def renamed(value: Expr, new: Mapping[Expr, Expr]) -> Expr:
    """With other operands of the same types."""
    if isinstance(value, relax.TupleGetItem):
        return relax.TupleGetItem(renamed(value.tuple_value, new), value.index)
    if isinstance(value, relax.Tuple):
        return relax.Tuple([renamed(field, new) for field in value.fields])
    if isinstance(value, ir.Call) and operands(value):
        return ir.Call(value.op, [renamed(x, new) for x in value.args], value.attrs, value.ty_args)
    return new.get(value, value)


def constant(array: Any, dtype: Any) -> Expr:
    return relax.const(np.asarray(array, order="C"), str(dtype))


def elementwise(builder: Any, x: Expr, function: Callable[[Expr], Expr], name: str) -> Expr:
    """For a function that Relax has no operator of."""

    def compute(data: Any) -> Any:
        return te.compute(data.shape, lambda *place: function(data(*place)), name=name)

    return builder.emit_te(compute, x, primfunc_name_hint=name)


def extent_text(extent: Expr) -> str:
    """As a person would write it."""
    return re.sub(r"T\.int\d+\((-?\d+)\)", r"\1", str(extent)).replace("T.", "")


def assertion(condition: Expr, message: str) -> Expr:
    """Relax's own `assert_op` needs Python, which a saved model may run without."""
    holds = relax.prim_value(tirx.Select(condition, tirx.IntImm("int64", 1), tirx.IntImm("int64", 0)))
    # The second is where the machine would store the value, if it were asked to.
    operands = [holds, relax.const([0], "int64"), *map(relax.prim_value, (_EQUAL_TO_CONSTANT, 1))]
    match = relax.ExternFunc("vm.builtin.match_prim_value")
    return ir.Call(match, [*operands, ir.StringImm(message)], ty_args=[relax.TupleType([])])
