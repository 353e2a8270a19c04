"""From a file's functions and the sizes that were asked for to a request for each job."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tunery_core import limits
from tunery_core.devices import EMULATED
from tunery_core.errors import BadInput
from tunery_core.script.functions import Function
from tunery_core.wire import JobRequest, Json

Size = TypeVar("Size")


def shapes_for(functions: Sequence[Function], shape: Mapping[str, Size] | None) -> list[dict[str, Size]]:
    """Each of several functions takes the dimensions that it has."""
    if not isinstance(shape, Mapping | None):
        raise BadInput('shape must be a dict, such as {"m": 16}')
    shape = shape or {}
    if len(functions) == 1:
        return [dict(shape)]
    known = sorted({name for function in functions for name in function.dimensions})
    if unknown := [str(name) for name in shape if name not in known]:
        have = f"their symbolic dimensions are {', '.join(known)}" if known else "their shapes are all fixed"
        raise BadInput(f"shape names {', '.join(unknown)}, which none of the functions has; {have}")
    return [{name: size for name, size in shape.items() if name in f.dimensions} for f in functions]


def job_requests(script: str, shape: Mapping[str, Any] | None, **options: Any) -> list[JobRequest]:
    """One for each combination of the sizes in `shape`."""
    choices = {name: _sizes(name, sizes) for name, sizes in (shape or {}).items()}
    shapes = list(itertools.islice(itertools.product(*choices.values()), limits.SHAPES + 1))
    if len(shapes) > limits.SHAPES:
        raise BadInput(f"shape: more than {limits.SHAPES} combinations of sizes")
    fields = [
        {"script": script, "shape": dict(zip(choices, sizes, strict=True)), **options} for sizes in shapes
    ]
    return [JobRequest.checked(given) for given in fields]


def _sizes(name: str, given: Any) -> list[Any]:
    sizes = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not sizes:
        raise BadInput(f"shape: {name} has no size")
    return [size for position, size in enumerate(sizes) if size not in sizes[:position]]


def asking_for(device: str) -> Json:
    """The fields of a request that mean the device of this name."""
    return {"target": device.removesuffix(EMULATED), "emulate": device.endswith(EMULATED)}
