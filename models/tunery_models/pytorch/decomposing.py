"""Runs a decomposition on fake tensors, and imports each operator that it calls.

This is not left to AOTAutograd, so that an operator that fails stays whole in PyTorch, and the check compares
with the operators that eager runs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from tunery_models.pytorch import fakes
from tunery_models.pytorch.listing import mapped, operator_of
from tunery_models.pytorch.loops.values import Unsupported

# The graph was traced for tensors that pass it.
METADATA_CHECK = torch.ops.aten._assert_tensor_metadata.default


class Decomposing(TorchDispatchMode):  # type: ignore[misc]
    """`applied` and `constant` are the importer's."""

    def __init__(self, applied: Callable[..., Any], constant: Callable[[Any], Any]) -> None:
        super().__init__()
        self._applied, self._constant = applied, constant
        # With each tensor, so that its `id` stays its own.
        self._values: dict[int, tuple[Any, Any]] = {}

    def results(self, decomposition: Callable[..., Any], values: Any, given: Any) -> Any:
        """`given` has the positional arguments and the named ones as fakes, and `values` as imported."""
        self._bind(given, values)
        with detect_fake_mode(given) or FakeTensorMode(), enable_python_dispatcher(), self:
            # The lists of a graph can't be changed, and a decomposition may try to.
            args, kwargs = mapped(given, lambda x: x)
            results = decomposition(*args, **kwargs)
        if results is NotImplemented:
            raise Unsupported("its decomposition doesn't take these arguments")
        return mapped(results, self._value)

    def _bind(self, fake: Any, value: Any) -> None:
        if isinstance(fake, torch.Tensor):
            self._values[id(fake)] = fake, value
        elif isinstance(fake, list | tuple | dict):
            for at in fake if isinstance(fake, dict) else range(len(fake)):
                self._bind(fake[at], value[at])

    def _value(self, fake: Any) -> Any:
        if not isinstance(fake, torch.Tensor):
            return fakes.number_of(fake)
        if id(fake) in self._values:
            return self._values[id(fake)][1] or Unsupported("it needs a result that only PyTorch gives")
        if isinstance(fake, FakeTensor):
            raise Unsupported("its decomposition makes a tensor out of sight")
        return self._constant(fake)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        result = func(*args, **given[1])
        is_question = func.namespace == "prim" or operator_of(func).startswith(("sym_", "is_", "numel"))
        if not is_question and func is not METADATA_CHECK:
            self._bind(result, self._applied(func, *mapped(given, self._value), result, given))
        return result
