"""What the record of a graph needs from Dynamo: the model's name, and the graph's inputs."""

from collections.abc import Collection

import torch
from torch import fx
from torch._dynamo import symbolic_convert

from tunery.models.record import Record, described_input


def record_for(graph: fx.GraphModule, weights: Collection[int], name: str | None) -> Record:
    inputs = [
        described_input(_plain(node.name), map(str, x.shape), str(x.dtype).split(".")[-1])
        for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if position not in weights
        and isinstance(x := node.meta.get("example_value"), torch.Tensor)
        and x.layout == torch.strided
        and not x.is_nested
    ]
    return Record(name or _traced_name(), "pytorch", inputs)


def _plain(placeholder: str) -> str:
    """Dynamo calls the argument `x` `l_x_`."""
    return placeholder.lower().removeprefix("l_").strip("_")


def _traced_name() -> str | None:
    """The class of the module whose method is being traced, or else the function's own name."""
    if (frame := getattr(symbolic_convert.tls, "current_tx", None)) is None:
        return None
    # One of PyTorch's own modules is traced through a wrapper, which has it as `fn`.
    owners = (frame.f_locals.get(name) for name in (*frame.f_code.co_varnames[:1], "self", "fn"))
    owner = next((own for own in owners if isinstance(own, torch.nn.Module)), None)
    if owner is not None:
        return type(owner).__name__
    return None if frame.f_code.co_name == "<lambda>" else str(frame.f_code.co_name)
