"""An exported program, with PyTorch as its peer."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import is_fake
from torch.export.graph_signature import InputKind, OutputKind
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from tunery_core.arrays import as_array
from tunery_core.errors import BadInput
from tunery_core.tensors import Array
from tunery_models.graph import Module
from tunery_models.lowering import last_line
from tunery_models.pytorch import fakes
from tunery_models.pytorch.eager import Eager, as_tensor
from tunery_models.pytorch.guards import guards_of
from tunery_models.pytorch.listing import Listing, Ref, in_order, label, operator_of, outputs_of
from tunery_models.pytorch.loops.values import Unsupported
from tunery_models.pytorch.relax_module import derived_sizes, relax_module
from tunery_models.source import Noise, Source


@dataclass(frozen=True, eq=False)
class TorchSource(Source):
    peer = "PyTorch"
    front_end = "pytorch"

    # In ATen's operators, which write to nothing.
    graph: fx.GraphModule
    inputs: Sequence[fx.Node]
    # The values of all other placeholders.
    constants: dict[fx.Node, Any]
    nodes: Sequence[fx.Node]
    outputs: Sequence[Any]
    example_inputs: Sequence[Any]
    guards: Sequence[Any]

    @classmethod
    def of(cls, exported: Any) -> "TorchSource":
        guards = guards_of(exported)
        for name, weight in (exported.state_dict | exported.constants).items():
            if isinstance(weight, torch.Tensor) and (weight.is_meta or is_fake(weight)):
                raise BadInput(f"its weight {name} holds no data; export the model with its weights loaded")
        try:
            with warnings.catch_warnings(action="ignore"):
                program = _on_the_cpu(exported).run_decompositions(_composites())
        except Exception as error:
            raise BadInput(f"PyTorch can't decompose the program for the CPU: {last_line(error)}") from error
        outputs = outputs_of(program.graph_module)
        _refuse_writes(program, outputs)
        state = {**program.constants, **program.state_dict}
        inputs, constants = [], {}
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            if spec.kind != InputKind.USER_INPUT:
                constants[node] = state.get(spec.target)
            elif isinstance(node.meta.get("val"), torch.SymInt):
                raise BadInput(
                    f"its input {node.name} is a dynamic integer; pass a tensor, or take it from a shape"
                )
            elif isinstance(node.meta.get("val"), torch.Tensor):
                inputs.append(node)
            else:
                # A number or a flag is fixed when the program is exported.
                constants[node] = spec.arg.value
        nodes = [node for node in program.graph.nodes if node.op in ("call_function", "get_attr")]
        examples = [x for x in pytree.tree_leaves(exported.example_inputs) if isinstance(x, torch.Tensor)]
        examples = examples if len(examples) == len(inputs) else []
        return cls(program.graph_module, inputs, constants, nodes, outputs, examples, guards)

    @property
    def name(self) -> str | None:
        """The class of the outermost module that its operators are in."""
        kinds = (
            kind
            for node in self.nodes
            for path, kind in node.meta.get("nn_module_stack", {}).values()
            if not path
        )
        return next((str(kind).rpartition(".")[2] for kind in kinds), None)

    @functools.cached_property
    def module(self) -> Module:
        guards = {guard: self._broken(guard) for guard in self.guards}
        try:
            return relax_module(self.nodes, self.inputs, self.constants, self.outputs, guards)
        except Unsupported as why:
            raise BadInput(f"Tunery can't import the program: {why}") from None

    def _broken(self, guard: Any) -> str:
        names = {
            size.node.expr: sympy.Symbol(f"{node.name}.shape[{axis}]")
            for node in reversed(self.inputs)
            for axis, size in enumerate(node.meta["val"].shape)
            if isinstance(size, torch.SymInt)
        }
        return f"the program was exported only for sizes with {guard.xreplace(names)};"

    @property
    def operators(self) -> list[str]:
        return [label(node) for node in self.nodes]

    @property
    def sizes(self) -> dict[str, int]:
        """Those of the example inputs."""
        derived = derived_sizes(self.inputs)
        extents = (n for node in self.inputs for n in node.meta["val"].shape)
        named = ((derived.get(fakes.size_of(n), fakes.size_of(n)), n) for n in extents)
        return {own.name: fakes.guess(n) for own, n in named if isinstance(own, sympy.Symbol)}

    @property
    def examples(self) -> dict[int, Array]:
        return {at: as_array(x) for at, x in enumerate(self.example_inputs) if not (x.is_meta or is_fake(x))}

    def run(self, arguments: Sequence[Any], noise: Noise | None = None) -> list[Array]:
        numbers = {node: number for number, node in enumerate(in_order(self.graph))}
        given = self.constants | {
            x: _as_traced(x, own) for x, own in zip(self.inputs, arguments, strict=True)
        }
        outputs = [Ref(numbers[x]) if isinstance(x, fx.Node) else x for x in self.outputs]
        eager = Eager(Listing.of(self.graph), outputs, only=[numbers[node] for node in self.nodes])
        return eager.run([given[node] for node in numbers if node.op == "placeholder"], noise)

    def until(self, count: int) -> Source:
        kept = list(self.nodes[:count])
        kept += [n for n in self.nodes[count:] if operator_of(n.target) == "getitem" and n.args[0] in kept]
        inside = set(kept)
        needed = (node for node in kept if not inside.issuperset(node.users))
        outputs = [node for node in needed if isinstance(node.meta.get("val"), torch.Tensor)]
        return replace(self, nodes=kept, outputs=outputs)


def _as_traced(node: fx.Node, array: Array) -> Any:
    """With its axes in the order in which the example had them, which the graph's views may count on."""
    tensor, order = as_tensor(array), fakes.order_of(node.meta["val"])
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def _on_the_cpu(exported: Any) -> Any:
    """Before it is decomposed, since the device picks an attention's operator."""
    values = pytree.tree_leaves([node.meta.get("val") for node in exported.graph.nodes])
    if all(x.is_cpu for x in values if isinstance(x, torch.Tensor)):
        return exported
    # The pass changes its program, and all that this shares with the caller's.
    program = exported.run_decompositions({})
    program._state_dict, program._constants = dict(program.state_dict), dict(program.constants)
    program._example_inputs = None
    for node in program.graph.nodes:
        node.meta["val"] = pytree.tree_map_only(torch.Tensor, _fake_on_the_cpu, node.meta.get("val"))
    return move_to_device_pass(program, "cpu")


def _fake_on_the_cpu(fake: Any) -> Any:
    """`to` would start CUDA, which may not be here."""
    with fake.fake_mode:
        return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="cpu")


def _composites() -> dict[Any, Any]:
    """The operators that `torch.compile` never sees, since they are made of others."""
    return {op: own for op, own in torch.export.default_decompositions().items() if op._can_decompose()}


def _refuse_writes(program: Any, outputs: Sequence[Any]) -> None:
    """Such a write has become an output, and a Relax function only reads its inputs."""
    for value, spec in zip(outputs, program.graph_signature.output_specs, strict=True):
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            what, advice = "input", "return the new value instead"
        elif spec.kind.name.endswith("_MUTATION"):
            what = spec.kind.name.removesuffix("_MUTATION").lower()
            advice = "call `eval()` before exporting, or take the state as an input and return its new value"
        else:
            continue
        value = value.args[0] if operator_of(value.target) == "getitem" else value
        raise BadInput(
            f"the program writes to its {what} {spec.target} in place, by {label(value)}, and a tuned model "
            f'only reads those; {advice}, or use `torch.compile(model, backend="tunery")`'
        )
