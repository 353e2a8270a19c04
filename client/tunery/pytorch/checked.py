"""Holds a program to eager PyTorch on its first real inputs."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from tunery.pytorch.executor import Executor
from tunery.pytorch.libraries import Loaded
from tunery.pytorch.notices import warn
from tunery_core.arrays import as_array
from tunery_models.checking.comparison import Expectation
from tunery_models.lowering import last_line
from tunery_models.pytorch.eager import Eager, as_arrays, with_copies
from tunery_models.pytorch.listing import Listing
from tunery_models.pytorch.program import Program, Step

_NAMED_OPERATORS = 8


class Checked:
    """`run` is the check at first. After that it is the kernels or, if they failed it, PyTorch."""

    def __init__(
        self,
        program: Program,
        listing: Listing,
        kernels: Mapping[str, Loaded],
        device: Any,
        on_checked: Callable[[str | None], None],
        untrusted: Collection[int] = (),
    ) -> None:
        self._on_checked = on_checked
        self._listing, self._written, self._steps = listing, list(program.writes), program.steps
        self._executor = functools.partial(Executor, program, kernels, device, untrusted)
        self.run: Callable[..., Any] = self._first

    def _in_pytorch(self, *arguments: Any) -> list[Any]:
        return self._listing.run(arguments, self._listing.outputs)

    def _first(self, *arguments: Any) -> Any:
        """Both sides write only to copies."""
        try:
            expected = Expectation(Eager(self._listing, self._listing.outputs, self._written), arguments)
        except RuntimeError as error:
            # If the inputs are at fault, the caller gets PyTorch's own error, and the next call is checked.
            results, self.run = self._in_pytorch(*arguments), self._in_pytorch
            self._refuse(f"it can't be checked: {last_line(error)}")
            return results
        executor, own = self._executor(), with_copies(arguments, self._written)
        try:
            results = executor.run(*own)
            fault = expected.difference(as_arrays([*results, *(own[at] for at in self._written)]))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            fault = f"it raises {type(error).__name__}: {last_line(error)}"
        if fault:
            self.run = self._in_pytorch
            self._refuse(f"it doesn't match eager PyTorch, {self._blamed(arguments, fault)}")
            return self.run(*arguments)
        self.run = executor.run
        self._on_checked(None)
        results = self.run(*arguments) if self._written else results
        # Many graphs run only once, and should not hold a second copy of their weights.
        executor.folded.forget()
        return results

    def _refuse(self, cause: str) -> None:
        self._on_checked(f"it runs in PyTorch, since {cause}")
        warn(cause)

    def _blamed(self, arguments: Sequence[Any], fault: str) -> str:
        """Names the operators of the first kernel whose result differs, or that fails."""
        done: list[tuple[Step, Any]] = []
        executor = self._executor(lambda step, tensor: done.append((step, as_array(tensor.clone()))))
        try:
            executor.run(*with_copies(arguments, self._written))
        except Exception:
            return _at(self._steps[len(done)], fault) if len(done) < len(self._steps) else fault
        known = [(step, got) for step, got in done if step.result]
        expected = Expectation(
            Eager(self._listing, [step.result for step, _ in known], self._written), arguments
        )
        for number, (step, got) in enumerate(known):
            want = expected.outputs[number]
            if got.size == want.size and (own := expected.of_output(number, got.reshape(want.shape))):
                return _at(step, own)
        return _at(done[-1][0], fault) if done else fault


def _at(step: Step, fault: str) -> str:
    more = len(step.operators) - _NAMED_OPERATORS
    return (
        f"first at {', '.join(step.operators[:_NAMED_OPERATORS])}{f' and {more} more' * (more > 0)}: {fault}"
    )
