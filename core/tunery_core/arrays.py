"""The caller's own arrays, from Python or from an .npz file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunery_core.errors import BadInput
from tunery_core.given import arrays_in, as_file
from tunery_core.tensors import Array


def read_arrays(path: Path) -> dict[str, Array]:
    """By name, as `numpy.savez` wrote them."""
    try:
        with path.open("rb") as file:
            return arrays_in(file)
    except OSError as error:
        raise BadInput(f"can't read {path}: {error.strerror or error}") from None
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def inputs_file(inputs: Sequence[Any] | Mapping[str, Any]) -> bytes:
    """They are in parameter order or by name, with None for one that is to be generated."""
    if not isinstance(inputs, list | tuple | Mapping):
        raise BadInput(
            "inputs must be a list in parameter order, such as [a, offsets, None], or a dict by name"
        )
    named = inputs if isinstance(inputs, Mapping) else {f"arr_{n}": value for n, value in enumerate(inputs)}
    try:
        return as_file({str(name): as_array(value) for name, value in named.items() if value is not None})
    except (ValueError, TypeError) as error:
        raise BadInput(f"inputs must be arrays and numbers: {error}") from None


def as_array(value: Any) -> Array:
    """Of a NumPy array, a number, or a tensor of PyTorch or TVM on any device."""
    if hasattr(value, "detach"):
        import torch

        tensor = value.detach().cpu().contiguous()
        # NumPy has no bfloat16 or float8 of its own, so those go by their bytes.
        # By DLPack, since `numpy()` would make the tensor's storage one that can't be resized.
        # With one element or none, a contiguous tensor may have any stride.
        raw = np.from_dlpack(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))
        return raw.view(str(tensor.dtype).removeprefix("torch.")).reshape(tuple(tensor.shape))
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
