"""Holds a workload's inputs and expected outputs, and judges kernels by them. It needs no TVM."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tunery_backends.interface import Runner
from tunery_core.errors import Error, WrongResult
from tunery_core.shapes import Sizes
from tunery_core.tensors import Argument, Array
from tunery_core.wire import Frozen
from tunery_worker.calls import Case, Cases, InputKind
from tunery_worker.verify.compare import Expected, compare, fingerprint, same_bits
from tunery_worker.verify.expected import CompiledReference, Signature, Slice
from tunery_worker.verify.inputs import Recipe, make_inputs, poisoned_view

_FOR_ALL: tuple[InputKind, ...] = ("random", "integers", "negative")
_IN_DOMAIN: tuple[InputKind, ...] = ("positive", "fractional")
_FOR_FINALISTS: tuple[InputKind, ...] = ("positive", "large", "tied")
_LARGE_BYTES = 64 << 20
_ADVICE = "give inputs of your own, with `inputs=` or --inputs"


class Checklist(Frozen):
    """How to make a workload's inputs, and how to call its reference."""

    # The job's own sizes come first.
    recipes: tuple[tuple[Sizes, Recipe], ...]
    signature: Signature
    # For each of those sizes, or for none if the reference works on the whole.
    slices: tuple[tuple[Sizes, tuple[Slice, ...]], ...] = ()


@dataclass(frozen=True)
class Answer:
    arguments: list[Argument]
    outputs: dict[int, Expected]
    seconds: float
    # On a CPU: the fingerprints of the inputs, which kernels read in place, and of outputs that have passed.
    inputs: dict[int, bytes] = field(default_factory=dict)
    passed: set[tuple[int, bytes]] = field(default_factory=set)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arguments if isinstance(array, np.ndarray))


class Judge:
    """The module `reference` runs on `reference_runner`. So do candidates, unless there is a `runner`.

    `given` are the caller's own inputs, by position.
    """

    def __init__(
        self,
        checklist: Checklist,
        reference: Any,
        reference_runner: Runner,
        runner: Runner | None = None,
        given: Mapping[int, Array] | None = None,
    ) -> None:
        self.checklist = checklist
        self._given = given or {}
        self.runner = runner or reference_runner
        self._reference = CompiledReference(reference, checklist.signature, reference_runner)
        self._cpu = reference_runner if reference_runner.in_place and not runner else None
        self._recipes = dict(checklist.recipes)
        self._sizes, *self._other_sizes = self._recipes
        self._answers: dict[Case, Answer] = {}
        self._is_listed = False
        self._for_all = [Case(kind=kind, sizes=self._sizes) for kind in _FOR_ALL]

    def cases(self) -> Cases:
        return self._cases

    @functools.cached_property
    def _cases(self) -> Cases:
        first = Case(kind="random", sizes=self._sizes, given=bool(self._given))
        self._for_all[:0] = [first] * first.given
        try:
            decided = self._decided(first)
        except (IndexError, ArithmeticError) as fault:
            if first.given:
                raise
            raise Error(f"on generated inputs, {fault}; {_ADVICE}") from None
        # A logarithm, say, of signed values is mostly NaN, and that would prove little.
        if decided < 0.99:
            others = (first.model_copy(update={"kind": kind}) for kind in _IN_DOMAIN)
            self._for_all[: first.given] = [max([*[first] * first.given, *others], key=self._decided)]
        self._for_all = list(filter(self._can_run, self._for_all))
        if not any(map(self._decided, self._for_all)):
            advice = "" if self._given else f"; {_ADVICE}"
            raise Error(
                f"an output is NaN or overflows on every test input, so no kernel can be checked{advice}"
            )
        hazards = self._recipes[self._sizes].hazards
        further = [Case(kind=kind, sizes=self._sizes) for kind in (*_FOR_FINALISTS, *hazards)]
        further += [Case(kind=case.kind, sizes=s) for s in self._other_sizes for case in self._for_all]
        further = [case for case in dict.fromkeys(further) if case not in self._for_all]
        further, self._is_listed = list(filter(self._can_run, further)), True
        return Cases(for_all=self._for_all, for_finalists=further)

    def _can_run(self, case: Case) -> bool:
        """Generated indices that make no sense to the function are left out."""
        if not case.given and self._recipes[case.sizes].may_fault:
            try:
                self._decided(case)
            except (IndexError, ArithmeticError):
                return False
        return True

    def _inputs_of(self, case: Case, earlier: Sequence[Argument] = ()) -> list[Any]:
        arguments = make_inputs(self._recipes[case.sizes], case.kind, earlier)
        for position, array in self._given.items() if case.given else ():
            arguments[position] = array if isinstance(arguments[position], np.ndarray) else array.item()
        return arguments

    def prepare(self, case: Case) -> float:
        """Returns how long that took when it was done."""
        return self.answer(case).seconds

    def timing_inputs(self) -> list[Argument]:
        return self.answer(self._for_all[0]).arguments

    def check(self, module: Any, case: Case) -> float:
        """Returns the share of the output that was compared."""
        answer = self.answer(case)
        try:
            with self._naming(case):
                self._check(module, answer)
        except Exception:
            # Or the next kernel would be blamed for what this one did to the inputs.
            arguments: list[Any] = answer.arguments
            if any(fingerprint(arguments[position]) != own for position, own in answer.inputs.items()):
                del self._answers[case]
            raise
        return 1.0

    def answer(self, case: Case) -> Answer:
        if case not in self._answers:
            # The finalists' cases come one after another, so only the latest is kept.
            keep = self._for_all
            is_large = any(answer.nbytes > _LARGE_BYTES for answer in self._answers.values())
            if is_large and case not in keep and self._is_listed:
                # The trials are over, and only the inputs for timing will be needed again.
                keep = keep[:1]
            self._answers = {kept: answer for kept, answer in self._answers.items() if kept in keep}
            self._answers[case] = self._compute(case)
        return self._answers[case]

    @contextlib.contextmanager
    def _naming(self, case: Case) -> Iterator[None]:
        try:
            yield
        except WrongResult as wrong:
            where = "" if case.sizes == self._sizes else f" of the sizes {', '.join(map(str, case.sizes))}"
            kind = {"integers": "small integer", "nan": "NaN"}.get(case.kind, case.kind)
            kind = "the given" if case.given else kind
            raise WrongResult(f"on {kind} inputs{where}, {wrong}") from None

    def _check(self, module: Any, answer: Answer) -> None:
        after = self.runner.run(module, answer.arguments)
        for position, (got, before) in enumerate(zip(after, answer.arguments, strict=True)):
            if not isinstance(got, np.ndarray) or not isinstance(before, np.ndarray):
                continue
            if position not in answer.outputs:
                if not (fingerprint(got) == answer.inputs[position] if self._cpu else same_bits(got, before)):
                    raise WrongResult(f"it changed its input p{position}")
            elif not self._cpu:
                compare(f"p{position}", got, answer.outputs[position], before)
            # Schedules that differ only in their tiles give the very same bits.
            elif (seen := (position, fingerprint(got))) not in answer.passed:
                compare(f"p{position}", got, answer.outputs[position], before)
                answer.passed.add(seen)

    def _decided(self, case: Case) -> float:
        return min(expected.decided for expected in self.answer(case).outputs.values())

    def _compute(self, case: Case) -> Answer:
        start = time.perf_counter()
        recipe = self._recipes[case.sizes]
        alike = (answer.arguments for kept, answer in self._answers.items() if kept.sizes == case.sizes)
        earlier: Sequence[Argument] = next(alike, ())
        if self._cpu:
            # Its runner only copies them.
            earlier = [0 if p.shape is None else poisoned_view(p.shape, p.dtype) for p in recipe.parameters]
        arguments = self._inputs_of(case, earlier)
        inputs = {}
        for position, param in enumerate(recipe.parameters):
            if self._cpu and param.shape is not None and not param.written:
                arguments[position] = self._reference.in_place(arguments[position], param.dtype)
                inputs[position] = fingerprint(arguments[position])
        if slices := dict(self.checklist.slices).get(case.sizes):
            outputs = self._reference.in_slices(recipe, arguments, slices)
        else:
            outputs = self._reference.whole(recipe, arguments)
        return Answer(arguments, outputs, time.perf_counter() - start, inputs)
