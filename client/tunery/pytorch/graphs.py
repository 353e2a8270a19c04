"""From a graph of ATen's operators to a function that runs it: in kernels, but for what stays in PyTorch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from tunery.models.record import Record, note
from tunery.pytorch.checked import Checked
from tunery.pytorch.kernels import Found, find
from tunery.pytorch.notices import GraphReport, announce
from tunery.pytorch.options import Request
from tunery_core import limits
from tunery_core.tuned_models import ModelCheck
from tunery_models.kernels import Kernel
from tunery_models.pytorch.assembly import program_of
from tunery_models.pytorch.importer import Importer
from tunery_models.pytorch.listing import Listing, label, outputs_of
from tunery_models.pytorch.loops.values import Unsupported
from tunery_models.pytorch.partition import split
from tunery_models.pytorch.program import Program
from tunery_models.pytorch.workloads import workloads_of


@dataclass(frozen=True)
class Inputs:
    """What is known of a graph's inputs beyond their shapes, by position."""

    device: Any
    weights: frozenset[int] = frozenset()
    # The weights of which any change is seen at once, so that they can be packed.
    watched: frozenset[int] = frozenset()


@dataclass(frozen=True, eq=False)
class Whole:
    """A graph of which nothing stays in PyTorch. It is plain data."""

    program: Program
    listing: Listing
    kernels: Sequence[Kernel]

    def loaded(self, request: Request, device: Any, record: Record) -> Checked | None:
        """None if a kernel has no result."""
        found = find(self.kernels, [self.program], request, device, record)
        if found.problems:
            return None
        _announce(found, {}, request, record)
        return Checked(self.program, self.listing, found.loaded, device, _noting(record, 1))


@dataclass(frozen=True, eq=False)
class _Part:
    module: fx.GraphModule
    program: Program
    untrusted: Collection[int]
    # Its memories that follow from watched weights.
    steady: Collection[int]


def compiled(
    module: fx.GraphModule, inputs: Inputs, request: Request, record: Record
) -> tuple[Any, Whole | None]:
    """Something that has a `run`, which takes the graph's inputs."""
    imported = Importer(module, inputs.device, inputs.weights)
    left = dict(imported.failures)
    while True:
        outer, names = split(module, left) if left else (module, [""])
        parts, failures = {}, dict[str, str]()
        for name in names:
            try:
                parts[name] = _part(outer, name, inputs, None if left else imported)
            except Unsupported as why:
                failures |= dict.fromkeys(_labels(outer.get_submodule(name)), str(why))
        programs = [part.program for part in parts.values()]
        kernels = workloads_of(programs, [part.steady for part in parts.values()])
        failures |= _of_kernels(programs, {k.script: k.problem for k in kernels if k.problem})
        if not failures:
            found = find(kernels, programs, request, inputs.device, record)
            failures = _of_kernels(programs, found.problems)
            if not failures or request.options.emulate:
                break
        # A kernel that only copies belongs to no operator.
        left |= (
            failures
            if failures.keys() - left.keys() - {""}
            else dict.fromkeys(_labels(module), next(iter(failures.values())))
        )
    _announce(found, left, request, record)
    if request.options.emulate:
        return _Calling(module.forward), None
    noting = _noting(record, len(parts))
    checked = {
        name: Checked(
            part.program, Listing.of(part.module), found.loaded, inputs.device, noting, part.untrusted
        )
        for name, part in parts.items()
    }
    if not left:
        return checked[""], Whole(programs[0], Listing.of(module), kernels)
    for name, own in checked.items():
        is_single = not isinstance(parts[name].module.graph.output_node().args[0], list | tuple)
        delattr(outer, name)
        setattr(outer, name, _calling(own, is_single))
    return _Calling(outer.forward), None


@dataclass(frozen=True)
class _Calling:
    run: Callable[..., Any]


def _calling(checked: Checked, is_single: bool) -> Callable[..., Any]:
    return lambda *arguments: checked.run(*arguments)[0] if is_single else checked.run(*arguments)


def _part(outer: fx.GraphModule, name: str, inputs: Inputs, imported: Importer | None) -> _Part:
    placeholders = {node: at for at, node in enumerate(outer.graph.find_nodes(op="placeholder"))}
    (given,) = (
        [node.args for node in outer.graph.find_nodes(op="call_module", target=name)]
        if name
        else [placeholders]
    )
    # Of each of the part's inputs, its position among the graph's.
    positions, module = [placeholders.get(node) for node in given], outer.get_submodule(name)
    weights = [at for at, position in enumerate(positions) if position in inputs.weights]
    imported = imported or Importer(module, inputs.device, weights)
    if imported.failures:
        raise Unsupported(next(iter(imported.failures.values())))
    program = program_of(imported, outputs_of(module), in_place=not name)
    recipes = program.recipes

    def is_steady(source: int) -> bool:
        return all(positions[at] in inputs.watched for at in recipes.sources([source]) if at < recipes.inputs)

    steady = [
        number for number, own in enumerate(program.memories) if own.source and is_steady(own.source.number)
    ]
    return _Part(module, program, [at for at, position in enumerate(positions) if position is None], steady)


def _labels(module: fx.GraphModule) -> list[str]:
    nodes = (node for node in module.graph.nodes if node.op == "call_function")
    return [label(node) for node in nodes if isinstance(node.target, torch._ops.OpOverload)]


def _of_kernels(programs: Sequence[Program], problems: Mapping[str, str]) -> dict[str, str]:
    """By label, the operators of the kernels that have these problems."""
    steps = (step for program in programs for step in program.steps if step.script in problems)
    return {
        own: f"its kernel is not used, since {problems[step.script]}"
        for step in steps
        for own in step.operators or [""]
    }


def _announce(found: Found, left: Mapping[str, str], request: Request, record: Record) -> None:
    record.finish(
        left=[
            {"name": note(own or "copy", limits.NAME_CHARACTERS), "why": note(why)}
            for own, why in left.items()
        ]
    )
    announce(GraphReport(found.report.kernels, id=record.id, in_pytorch=dict(left)), request.options)


def _noting(record: Record, parts: int) -> Callable[[str | None], None]:
    """For the outcome of each part's check. The record hears of the first fault, or once all have passed."""
    faults: list[str | None] = []

    def add(fault: str | None) -> None:
        if not any(faults):
            faults.append(fault)
            if fault or len(faults) == parts:
                record.note_check(
                    ModelCheck(peer="PyTorch", compared="tuned", inputs="given", fault=fault and note(fault))
                )
                record.finish("failed" if fault else "succeeded")

    return add
