"""Calls of PyTorch's operators as plain data, which can be kept on disk and run eagerly."""

import operator
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

_LABEL = "tunery.label"


@dataclass(frozen=True)
class Ref:
    """An input or, past those, a call's result."""

    number: int


@dataclass(frozen=True, eq=False)
class Call:
    # An operator goes by its name. Without one, the result is the first argument.
    target: str | Callable[..., Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    label: str = ""

    @classmethod
    def of(cls, target: Any, args: Sequence[Any], kwargs: Any, label: str = "") -> "Call":
        name = str(target) if isinstance(target, torch._ops.OpOverload) else target
        return cls(name, mapped(tuple(args), lambda x: x), mapped(kwargs, lambda x: x), label)

    @property
    def refs(self) -> list[int]:
        found: list[int] = []
        mapped((self.args, self.kwargs), lambda x: found.append(x.number) if isinstance(x, Ref) else None)
        return found


# Takes a call, its operands and its result, and gives the result to go on with.
Hook = Callable[[Call, Any, Any], Any]


@dataclass(frozen=True, eq=False)
class Listing:
    inputs: int
    calls: Sequence[Call]
    outputs: Sequence[Any] = ()

    @classmethod
    def of(cls, module: fx.GraphModule) -> "Listing":
        """A node's `Ref` is its position among the graph's placeholders, and then its other nodes."""
        refs = {node: Ref(number) for number, node in enumerate(in_order(module))}

        def call(node: fx.Node) -> Call:
            if node.op == "get_attr":
                return Call(None, (operator.attrgetter(str(node.target))(module),), {})
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), refs.get)
            return Call.of(node.target, args, kwargs, label(node))

        calls = [call(node) for node in refs if node.op != "placeholder"]
        return cls(len(refs) - len(calls), calls, [fx.node.map_arg(x, refs.get) for x in outputs_of(module)])

    def sources(self, refs: Collection[int]) -> set[int]:
        """Those, and all the inputs and results that they need."""
        found, waiting = set[int](), list(refs)
        while waiting:
            if (number := waiting.pop()) not in found:
                found.add(number)
                waiting += self.calls[number - self.inputs].refs if number >= self.inputs else ()
        return found

    def run(
        self,
        arguments: Any,
        outputs: Sequence[Any],
        only: Collection[int] | None = None,
        hook: Hook | None = None,
    ) -> list[Any]:
        """`arguments` are by position. `only` leaves out the calls with other numbers."""
        numbers = range(self.inputs, self.inputs + len(self.calls)) if only is None else sorted(only)
        calls = {number: self.calls[number - self.inputs] for number in numbers if number >= self.inputs}
        last_use = {ref: number for number, call in calls.items() for ref in call.refs}
        last_use |= {x.number: -1 for x in outputs if isinstance(x, Ref)}
        values: dict[int, Any] = {}

        def value(x: Any) -> Any:
            return (arguments if x.number < self.inputs else values)[x.number] if isinstance(x, Ref) else x

        # Whatever autocast does is in the calls already.
        with torch.no_grad(), torch._C._DisableAutocast():
            for number, call in calls.items():
                args, kwargs = mapped((call.args, call.kwargs), value)
                target = (
                    operator.attrgetter(call.target)(torch.ops)
                    if isinstance(call.target, str)
                    else call.target
                )
                try:
                    result = target(*args, **kwargs) if target else args[0]
                except Exception as error:
                    error.add_note(call.label)
                    raise
                values[number] = hook(call, (args, kwargs), result) if hook else result
                for ref in call.refs:
                    if last_use[ref] == number:
                        values.pop(ref, None)
        return [value(x) for x in outputs]


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(mapped(x, function) for x in tree)
    if isinstance(tree, dict):
        return {name: mapped(x, function) for name, x in tree.items()}
    return function(tree)


def in_order(module: fx.GraphModule) -> list[fx.Node]:
    nodes = [node for node in module.graph.nodes if node.op != "output"]
    return sorted(nodes, key=lambda node: node.op != "placeholder")


def outputs_of(module: fx.GraphModule) -> list[Any]:
    (outputs,) = module.graph.output_node().args
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def operator_of(target: Any) -> str:
    name = (
        target.split(".")[1]
        if isinstance(target, str) and "." in target
        else getattr(target, "__name__", target)
    )
    return str(name).partition(".")[0]


def label(node: fx.Node) -> str:
    """It stays the same when the graph is split."""
    if _LABEL not in node.meta:
        modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
        path = re.sub(r"^L\['\w+'\]\.?|\._modules", "", modules[-1]) if modules else ""
        node.meta[_LABEL] = f"{operator_of(node.target)} ({node.name}" + (f", in {path})" if path else ")")
    return str(node.meta[_LABEL])
