"""PyTorch's own operators, as the peer that a graph is compared with."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tunery_core.arrays import as_array
from tunery_core.tensors import Array
from tunery_models.checking.rounding import rounding_of
from tunery_models.lowering import last_line
from tunery_models.pytorch.listing import Call, Listing, operator_of
from tunery_models.source import Noise


@dataclass(frozen=True, eq=False)
class Eager:
    """It writes only to copies of the inputs in `written`, and gives those after its outputs."""

    peer = "PyTorch"

    listing: Listing
    outputs: Sequence[Any]
    written: Collection[int] = ()
    only: Collection[int] | None = None

    def run(self, arguments: Sequence[Any], noise: Noise | None = None) -> list[Array]:
        own = with_copies(list(map(as_tensor, arguments)), self.written)

        def hook(call: Call, operands: Any, result: Any) -> Any:
            return _noisy(call, operands, result, noise) if noise and call.target else result

        try:
            results = self.listing.run(own, self.outputs, self.only, hook)
        except Exception as error:
            raise RuntimeError(
                f"{': '.join(getattr(error, '__notes__', ['PyTorch']))}: {last_line(error)}"
            ) from error
        return as_arrays([*results, *(own[position] for position in self.written)])


def as_arrays(results: Sequence[Any]) -> list[Array]:
    return [as_array(result) for result in results if result is not None]


def with_copies(arguments: Sequence[Any], positions: Collection[int]) -> list[Any]:
    return [restrided(x, x.stride()) if at in positions else x for at, x in enumerate(arguments)]


def restrided(tensor: Any, strides: Sequence[int]) -> Any:
    """A copy with these strides. Along a stride of 0 its elements must be alike."""
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None) if step else slice(1) for step in strides)
    copy[distinct].copy_(tensor.detach()[distinct])
    return copy


def as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    # NumPy has no bfloat16 of its own.
    raw = torch.from_numpy(value.reshape(-1).view(np.uint8).copy())
    dtype = getattr(torch, value.dtype.name)
    return raw.view(dtype).reshape(value.shape) if value.size else torch.empty(value.shape, dtype=dtype)


def _noisy(call: Call, operands: Any, result: Any, noise: Noise) -> Any:
    tensors = [x for x in pytree.tree_leaves(operands) if isinstance(x, torch.Tensor)]

    def moved(tensor: Any) -> Any:
        rounding = rounding_of(operator_of(call.target), [x.shape for x in tensors], tensor.shape)
        if (
            rounding is None
            or not tensor.is_floating_point()
            or any(map(tensor.is_set_to, tensors))
            or tensor._is_view()
        ):
            return tensor
        # With its strides, which a later view may count on.
        return torch.empty_like(tensor).copy_(as_tensor(noise(as_array(tensor), rounding)))

    return pytree.tree_map_only(torch.Tensor, moved, result)
