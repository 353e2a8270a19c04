"""An exported graph as a Relax module, whose kernels are fused already.

It is one program, unless it has branches or long sorts. Those are Relax's own, with programs between them.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.functions import FloorDiv, Mod
from tvm import ir, relax, tirx

from tunery_core.errors import BadInput
from tunery_core.nodes import Expr
from tunery_models.graph import Module, assertion, building
from tunery_models.lowering import FUSED
from tunery_models.pytorch import fakes
from tunery_models.pytorch.assembly import program_of
from tunery_models.pytorch.importer import Importer
from tunery_models.pytorch.listing import label, operator_of, outputs_of
from tunery_models.pytorch.loops.values import Unsupported
from tunery_models.pytorch.relax_calls import Calls
from tunery_models.pytorch.relax_sort import is_long_sort, long_sort


def relax_module(
    nodes: Sequence[fx.Node],
    inputs: Sequence[fx.Node],
    constants: Mapping[fx.Node, Any],
    outputs: Sequence[Any],
    guards: Mapping[Any, str],
) -> Module:
    """`main` takes the `inputs`, and returns a tuple. `guards` has a message for each."""
    builder, derived = relax.BlockBuilder(), derived_sizes(inputs)
    shapes = {node: fakes.like_of(node.meta["val"]).shape for node in inputs}
    own = (derived.get(n, n) for shape in shapes.values() for n in shape)
    symbols = {n.name: tirx.Var(n.name, "int64") for n in own if isinstance(n, sympy.Symbol)}
    calls, known, guards = Calls(builder, symbols), dict(constants), dict(guards)
    for size, dimension in derived.items():
        (symbol,) = size.free_symbols
        offset, factor = size.subs(symbol, 0), size.coeff(symbol)
        symbols[symbol.name] = calls.size(FloorDiv(dimension - offset, factor))
        if factor != 1:
            message = f"the program was exported only for sizes with {dimension} = {size};"
            guards[sympy.Eq(Mod(dimension - offset, factor), 0)] = message
        known[_placeholder_for(symbol, inputs)] = relax.prim_value(symbols[symbol.name])
    params = {
        x: relax.Var(
            x.name, calls.type(tuple(derived.get(n, n) for n in shape), fakes.dtype_of(x.meta["val"]))
        )
        for x, shape in shapes.items()
    }
    # The others are of sizes that data decides.
    checked = {g: text for g, text in guards.items() if all(s.name in symbols for s in g.free_symbols)}
    with building(builder, list(params.values()), pure=not checked):
        for guard, message in checked.items():
            builder.emit(assertion(calls.size(guard), message))
        results = _Writer(builder, calls, known | params).graph(nodes, outputs)
        builder.emit_func_output(results)
    return builder.get().with_attr(FUSED, True)


def derived_sizes(inputs: Sequence[fx.Node]) -> dict[Any, sympy.Symbol]:
    """A symbol for each size such as `2 * n`, where no input has the size `n`. Relax can't solve for it."""
    sizes = {
        fakes.size_of(n): sympy.Symbol(f"{node.name}_{axis}", integer=True, nonnegative=True)
        for node in inputs
        for axis, n in enumerate(node.meta["val"].shape)
    }
    found: dict[Any, Any] = {}
    for size in (n for n in sizes if not isinstance(n, int) and len(n.free_symbols) == 1):
        (symbol,) = size.free_symbols
        if symbol not in sizes and size.is_polynomial() and sympy.degree(size, symbol) == 1:
            found.setdefault(symbol, size)
    return {size: sizes[size] for size in found.values()}


def _placeholder_for(symbol: sympy.Symbol, inputs: Sequence[fx.Node]) -> fx.Node:
    """A program takes each of its symbols from an input."""
    node, known = fx.Graph().placeholder(symbol.name), inputs[0].meta["val"].fake_mode.shape_env
    node.meta["val"] = known.create_symintnode(symbol, hint=int(known.optimization_hint(symbol)))
    return node


class _Writer:
    def __init__(self, builder: Any, calls: Calls, known: Mapping[fx.Node, Any]) -> None:
        """`known` has each placeholder's variable, or its fixed value."""
        self._builder, self._calls, self._known = builder, calls, dict(known)

    def graph(self, nodes: Sequence[fx.Node], outputs: Sequence[Any]) -> Expr:
        for node in nodes:
            if node.op == "get_attr":
                self._known[node] = operator.attrgetter(str(node.target))(node.graph.owning_module)
        calls = [node for node in nodes if node.op == "call_function"]
        runs = [(is_own, list(run)) for is_own, run in itertools.groupby(calls, _is_relaxs)]
        last = runs.pop()[1] if runs and not runs[-1][0] else []
        for is_own, run in runs:
            if is_own:
                for node in run:
                    self._known[node] = self._operator(node)
            else:
                needed = [node for node in run if not set(run).issuperset(node.users)]
                for test in (node for node in needed if isinstance(node.meta.get("val"), torch.SymBool)):
                    self._known[test] = relax.prim_value(self._calls.size(test.meta["val"].node.expr))
                needed = [node for node in needed if node not in self._known]
                self._known.update(zip(needed, self._program(run, needed), strict=True))
        ready = [isinstance(x, fx.Node) and x in calls and x in self._known for x in outputs]
        others = iter(self._program(last, [x for x, done in zip(outputs, ready, strict=True) if not done]))
        return relax.Tuple(
            [self._known[x] if done else next(others) for x, done in zip(outputs, ready, strict=True)]
        )

    def _program(self, nodes: Sequence[fx.Node], outputs: Sequence[Any]) -> list[Expr]:
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        read = {
            *(x for node in nodes for x in node.all_input_nodes),
            *(x for x in outputs if isinstance(x, fx.Node)),
        }
        fixed, given = {}, {}
        # All the inputs, since they have the symbols.
        for position, node in enumerate(x for x in self._known if x in read or x.op == "placeholder"):
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
            if isinstance(self._known[node], ir.Expr):
                given[position] = self._known[node]
            else:
                fixed[copies[node]] = self._known[node]
        for node in nodes:
            label(node)
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(results := fx.node.map_arg(list(outputs), copies.__getitem__))
        imported = Importer(fx.GraphModule({}, graph), torch.device("cpu"), fixed=fixed)
        for own, why in imported.failures.items():
            raise BadInput(f"Tunery can't import its operator {own}: {why}")
        return self._calls.emit(program_of(imported, results, fresh=True), given)

    def _operator(self, node: fx.Node) -> Expr:
        if node.target is operator.getitem:
            return self._builder.emit(self._known[node.args[0]][node.args[1]])
        try:
            x = self._operand(node.args[0])
            return self._builder.emit(
                long_sort(self._builder, node, x) if is_long_sort(node) else self._if(node, x)
            )
        except Unsupported as why:
            raise BadInput(f"Tunery can't import its operator {label(node)}: {why}") from None

    def _operand(self, node: Any) -> Expr:
        if not isinstance(node, fx.Node):
            raise Unsupported("its condition is a constant")
        return self._known[node] if isinstance(self._known[node], ir.Expr) else self._program([], [node])[0]

    def _if(self, node: fx.Node, condition: Expr) -> Expr:
        if not all(isinstance(x, torch.Tensor) for x in node.meta["val"]) or condition.ty.dtype != "bool":
            raise Unsupported("its condition is no bool, or one of its results no tensor")
        likes = map(fakes.like_of, node.meta["val"])
        kind = relax.TupleType([self._calls.type(like.shape, like.dtype) for like in likes])
        operands = fx.node.map_arg(node.args[3], self._known.__getitem__)
        branches = (self._branch(self._known[own], operands) for own in node.args[1:3])
        test = self._calls.viewed(condition, ()) if isinstance(condition.ty, relax.TensorType) else condition
        return self._builder.match_cast(relax.If(test, *branches), kind)

    def _branch(self, module: fx.GraphModule, operands: Sequence[Any]) -> Expr:
        known = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        self._builder._begin_binding_block()
        try:
            results = _Writer(self._builder, self._calls, known).graph(module.graph.nodes, outputs_of(module))
        finally:
            block = self._builder._end_block()
        return relax.SeqExpr([block], results)


def _is_relaxs(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_relaxs(node.args[0])
    return operator_of(node.target) == "cond" or is_long_sort(node)
