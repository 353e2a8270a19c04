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
    builder, likes = relax.BlockBuilder(), [fakes.like_of(node.meta["val"]) for node in inputs]
    own = (n for like in likes for n in like.shape if isinstance(n, sympy.Symbol))
    symbols = {n.name: tirx.Var(n.name, "int64") for n in own}
    calls = Calls(builder, symbols)
    params = {
        node: relax.Var(node.name, calls.type(like.shape, like.dtype))
        for node, like in zip(inputs, likes, strict=True)
    }
    # The others are of sizes that data decides.
    checked = {g: text for g, text in guards.items() if all(s.name in symbols for s in g.free_symbols)}
    with building(builder, list(params.values()), pure=not checked):
        for guard, message in checked.items():
            builder.emit(assertion(calls.size(guard), message))
        results = _Writer(builder, calls, {**constants, **params}).graph(nodes, outputs)
        builder.emit_func_output(results)
    return builder.get().with_attr(FUSED, True)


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
            x = self._tensor(node.args[0])
            return self._builder.emit(
                long_sort(self._builder, node, x) if is_long_sort(node) else self._if(node, x)
            )
        except Unsupported as why:
            raise BadInput(f"Tunery can't import its operator {label(node)}: {why}") from None

    def _tensor(self, node: Any) -> Expr:
        if not isinstance(node, fx.Node) or not isinstance(node.meta.get("val"), torch.Tensor):
            raise Unsupported("its condition is no tensor")
        return self._known[node] if isinstance(self._known[node], ir.Expr) else self._program([], [node])[0]

    def _if(self, node: fx.Node, condition: Expr) -> Expr:
        if not all(isinstance(x, torch.Tensor) for x in node.meta["val"]) or condition.ty.dtype != "bool":
            raise Unsupported("its condition is no bool, or one of its results no tensor")
        likes = map(fakes.like_of, node.meta["val"])
        kind = relax.TupleType([self._calls.type(like.shape, like.dtype) for like in likes])
        operands = fx.node.map_arg(node.args[3], self._known.__getitem__)
        branches = (self._branch(self._known[own], operands) for own in node.args[1:3])
        return self._builder.match_cast(relax.If(self._calls.viewed(condition, ()), *branches), kind)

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
