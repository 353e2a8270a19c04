"""Finds a graph on disk by Dynamo's form of it, so that a later process need not trace it again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import LocalSource

from tunery.pytorch import store
from tunery.pytorch.graphs import Inputs, Whole
from tunery_models.pytorch import fakes

# Any other function may have changed since, with no sign of that in the graph.
_UNCHANGING = ("torch", "_operator", "builtins", "math")


@dataclass(frozen=True, eq=False)
class _Entry:
    whole: Whole
    # What tracing took for granted of the dynamic sizes, as Python.
    guards: str | None


class Key:
    def __init__(self, graph: fx.GraphModule, example_inputs: Sequence[Any], inputs: Inputs) -> None:
        values = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        self._sizes = [x for x in values if isinstance(x, torch.SymInt)]
        self._path: Path | None = None
        if all(map(_is_plain, graph.graph.nodes)) and all(x.node.has_hint() for x in self._sizes):
            described = [*map(_described, values), *(type(x).__name__ for x in example_inputs)]
            known = inputs.device, sorted(inputs.weights), sorted(inputs.watched), _shared(example_inputs)
            self._path = store.path_for(graph.code, described, known, _modes(), suffix=".pickle")

    def recall(self) -> Whole | None:
        """If it holds at this call's sizes, its conditions become guards of Dynamo's."""
        entry = self._path and store.recalled(self._path)
        if entry and entry.guards:
            evaluate = self._sizes[0].node.shape_env.evaluate_guards_expression
            if not evaluate(entry.guards, list(map(fakes.guess, self._sizes))):
                return None
            bool(evaluate(entry.guards, self._sizes))
        return entry.whole if entry else None

    def keep(self, whole: Whole) -> None:
        if self._path:
            store.keep(self._path, _Entry(whole, self._guards() if self._sizes else None))

    def _guards(self) -> str | None:
        """PyTorch's own way joins them with no parentheses around an `or`."""
        known, names = self._sizes[0].node.shape_env, [LocalSource(f"t{n}") for n in range(len(self._sizes))]
        guards = known.produce_guards(self._sizes, names, guards=known.get_pruned_guards(self._sizes))
        return " and ".join(f"({guard})" for guard in guards) or None


def _is_plain(node: fx.Node) -> bool:
    if node.op != "call_function":
        return node.op not in ("get_attr", "call_module")
    if isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(node.target).startswith("aten.")
    return str(getattr(node.target, "__module__", "")).partition(".")[0] in _UNCHANGING


def _described(value: Any) -> str:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return repr(value)
    flags = value.requires_grad, value.is_conj(), value.is_neg()
    return repr((value.dtype, value.device, tuple(value.shape), value.stride(), flags))


def _shared(example_inputs: Sequence[Any]) -> list[int]:
    """For each input, the first that has the same memory."""
    first: dict[int, int] = {}
    tensors = (
        x
        for x in example_inputs
        if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    )
    return [first.setdefault(x.untyped_storage()._cdata, at) for at, x in enumerate(tensors)]


def _modes() -> list[Any]:
    """The settings by which PyTorch picks operators."""
    cuda, kinds = torch.backends.cuda, ("cpu", "cuda")
    return [
        *(torch.get_default_dtype(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        *(cuda.cudnn_sdp_enabled(), torch.are_deterministic_algorithms_enabled()),
    ]
