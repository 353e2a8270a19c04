"""Splits off what Tunery can't take, by PyTorch's partitioner. Operators keep their order."""

import operator
from collections.abc import Collection

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from tunery_models.pytorch.importer import is_view
from tunery_models.pytorch.listing import label


def split(module: fx.GraphModule, left: Collection[str]) -> tuple[fx.GraphModule, list[str]]:
    """With the names of its submodules that have work for Tunery. `left` are labels."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    parts: dict[fx.Node, int] = {}
    busy: set[int] = set()
    # The parts with odd numbers are Tunery's.
    number = 0
    for node in nodes:
        # Several results can't pass from one part to another.
        if node.target is operator.getitem and node.args[0] in parts:
            parts[node] = parts[node.args[0]]
            continue
        if label(node) in left:
            number += number % 2
        elif _is_tensor(node):
            number += 1 - number % 2
            busy.update([number] * (not is_view(node.target)))
        parts[node] = number
    whole = split_module(module, None, parts.__getitem__, keep_original_order=True)
    return whole, [f"submod_{number}" for number in sorted(busy)]


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
