"""Splits off what Tunery can't take, by PyTorch's partitioner. Operators keep their order."""

import itertools
from collections.abc import Collection

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from tunery_models.pytorch.importer import is_view
from tunery_models.pytorch.listing import label, operator_of


def split(module: fx.GraphModule, left: Collection[str]) -> tuple[fx.GraphModule, list[str]]:
    """With the names of its submodules that have work for Tunery. `left` are labels."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    stays: dict[fx.Node, bool] = {}
    for before, node in itertools.pairwise([None, *nodes]):
        # Several results can't pass from one part to another.
        if operator_of(node.target) == "getitem":
            stays[node] = stays.get(node.args[0], True)
        else:
            stays[node] = (
                label(node) in left if _is_tensor(node) or label(node) in left else stays.get(before, True)
            )
    parts, busy = {}, set()
    for number, (is_left, run) in enumerate(itertools.groupby(nodes, stays.__getitem__)):
        for node in run:
            is_pick = operator_of(node.target) == "getitem" and node.args[0] in parts
            parts[node] = parts[node.args[0]] if is_pick else number
            if not is_left and not is_pick and _is_tensor(node) and not is_view(node.target):
                busy.add(number)
    whole = split_module(module, None, parts.__getitem__, keep_original_order=True)
    return whole, [f"submod_{number}" for number in sorted(busy)]


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
