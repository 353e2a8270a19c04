"""What Dynamo calls with each graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import RestartAnalysis

from tunery.pytorch import notices
from tunery.pytorch.graphs import Inputs, compiled
from tunery.pytorch.kernels import backend_for_pytorch
from tunery.pytorch.keys import Key
from tunery.pytorch.options import Options, Request
from tunery.pytorch.records import record_for
from tunery.pytorch.tracing import traced
from tunery.pytorch.weights import addresses_of, can_watch
from tunery_core.errors import Error
from tunery_models.lowering import last_line

Function = Callable[..., Any]


class Backend:
    __name__ = "tunery"

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """`torch.compiler.reset` calls it."""
        self._requests: dict[int, Request] = {}
        self._has_met_gradients = False

    def __call__(
        self,
        graph: fx.GraphModule,
        example_inputs: Sequence[Any],
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Function:
        """The modes are Inductor's, and mean nothing here."""
        request = self._requests.get(id(options))
        # A caller may change its dict, and pass it again.
        if not request or request.options != Options.checked(dict(options or {})):
            request = self._requests[id(options)] = Request(options)
        # A lock that can't be used is an error, and no reason to fall back.
        request.read_pins(backend_for_pytorch)
        try:
            if not _needs_gradients(graph) and (run := _compiled(graph, example_inputs, request)):
                return run
        except RestartAnalysis:
            raise
        except Exception as error:
            notices.warn(
                str(error) if isinstance(error, Error) else f"of {type(error).__name__}: {last_line(error)}"
            )
            return graph.forward
        if not self._has_met_gradients:
            self._has_met_gradients = True
            notices.warn("it needs gradients; for inference, call the model under `torch.no_grad()`")
        return graph.forward


backend = Backend()


def _needs_gradients(graph: fx.GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    return any(isinstance(x, torch.Tensor) and x.grad_fn is not None for x in values)


def _compiled(graph: fx.GraphModule, example_inputs: Sequence[Any], request: Request) -> Function | None:
    """None if it needs gradients after all."""
    inputs = _inputs(graph, example_inputs, request)
    key, record = Key(graph, example_inputs, inputs), record_for(graph, inputs.weights, request.options.name)
    whole = None if request.options.emulate else key.recall()
    with record.ended_by_errors():
        if whole and (checked := whole.loaded(request, inputs.device, record)):
            return _apart(_running(checked), graph, example_inputs, list(whole.program.writes))
        own = traced(graph, example_inputs)
        if own.module is None:
            return None
        known = inputs if own.has_same_inputs else Inputs(inputs.device)
        own.inner, whole = compiled(own.module, known, request, record)
    if whole and own.stands_alone:
        key.keep(whole)
        return _apart(_running(own.inner), graph, example_inputs, own.written)
    return _apart(own.wrapper, graph, example_inputs, own.written)


def _running(checked: Any) -> Function:
    return lambda *arguments: checked.run(*arguments)


def _inputs(graph: fx.GraphModule, example_inputs: Sequence[Any], request: Request) -> Inputs:
    values = (node.meta.get("example_value") for node in graph.graph.nodes)
    devices = (x.device for x in values if isinstance(x, torch.Tensor))
    device = next((own for own in devices if own.type == "cuda"), torch.device("cpu"))
    weights = {
        position: x
        for position, x in enumerate(example_inputs)
        if type(x) is torch.nn.Parameter
        or (type(x) is torch.Tensor and hasattr(x, "_dynamo_static_input_type"))
        if x.layout == torch.strided and x.device.type == "cpu"
    }
    watched = (at for at, x in weights.items() if not request.options.emulate and can_watch(x))
    return Inputs(device, frozenset(weights), frozenset(watched))


def _apart(
    run: Function, graph: fx.GraphModule, example_inputs: Sequence[Any], written: Sequence[int]
) -> Function:
    """It was traced for inputs that don't overlap those that it writes, and Dynamo has no guard for that."""
    if not written:
        return run
    tensors = [
        at for at, x in enumerate(example_inputs) if isinstance(x, torch.Tensor) and x.layout == torch.strided
    ]
    others, storage = [at for at in tensors if at not in written], torch._C._data_address

    def unless_they_overlap(*arguments: Any) -> Any:
        own = {storage(arguments[at]) for at in written}
        if len(own) < len(written) or not own.isdisjoint([storage(arguments[at]) for at in others]):
            spans = {at: addresses_of(arguments[at]) for at in tensors if storage(arguments[at]) in own}
            pairs = ((spans[a], spans[b]) for a in written for b in spans if a != b)
            if any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs):
                return graph.forward(*arguments)
        return run(*arguments)

    return unless_they_overlap
