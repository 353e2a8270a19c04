"""`apply_best(lower=False)`: a pass for a pipeline that does its own lowering. No lookup can fail a build."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tunery import display
from tunery.backend import Backend
from tunery.deadline import within
from tunery.misses import Miss, write_misses
from tunery.models.report import KernelReport, ModelReport
from tunery.pins.pinned import Pinned
from tunery.result import Result
from tunery_backends.dispatch import dispatching
from tunery_backends.registry import BACKENDS
from tunery_core import limits, wire
from tunery_core.coverage import why_a_plan
from tunery_core.errors import BadInput, Error, NotFound, TooLarge, Unavailable
from tunery_core.nodes import PrimFunc
from tunery_core.wire import Question, SizesRequest, TunedSizes
from tunery_models.callees import RESULTS, Callee, callees_of, dimension_names, is_for
from tunery_models.gpu_kernels import has_gpu_threads
from tunery_models.graph import Module, relax_functions
from tunery_models.lowering import last_line
from tunery_models.scheduled import FINISHED


@dataclass(frozen=True)
class Replacer:
    # Opening the embedded default can fail too.
    backend: Callable[[], Backend | Pinned]
    question: Question
    sizes: Mapping[str, Sequence[int]]
    misses: Path | None
    timeout: float
    report: Callable[[ModelReport], object] | None
    # What is said of a function that the lookup has nothing for.
    absent: str

    def as_pass(self) -> Any:
        # Or it would come out of the pass as RuntimeError.
        tvm_ffi.register_error(BadInput.__name__, BadInput)
        return tvm.transform.module_pass(lambda mod, _: self.apply(mod), 0, "tunery.ApplyBest")

    def apply(self, mod: Module) -> Module:
        if any(RESULTS in func.attrs for func in mod.functions.values()):
            # Another process may have saved the module.
            for backend in BACKENDS.values():
                backend.models.wrap_build()
        callees = callees_of(mod)
        keys = list(dict.fromkeys(callee.workload.key for callee in callees if callee.workload))
        try:
            kind, stored, failure = *self._look_up(keys), None
        except Exception as error:
            kind, stored, failure = None, {}, last_line(error)
        changed, rows, missing = mod.clone(), list[KernelReport](), []
        for callee in (callee for callee in callees if kind is None or is_for(mod[callee.name], kind)):
            results = stored.get(callee.workload.key, []) if callee.workload else []
            used, problem = list[wire.Result](), callee.problem or failure or self.absent
            if results:
                try:
                    func, used = _replaced(mod, callee, results)
                    changed.update_func(mod.get_global_var(callee.name), func)
                except Exception as error:
                    problem = f"its result can't be used: {last_line(error)}"
            rows.append(_row(callee, used, problem))
            if callee.workload and self.misses:
                tuned = {tuple(result.shape.values()) for result in results}
                missing.append((callee, tuned))
        written = self._write_misses(mod, callees, missing) if self.misses else 0
        report = ModelReport(tuple(rows))
        if callees and not rows:
            failure = f"the results are for {kind}, and the module's functions are for another kind of target"
        if failure:
            display.err.print(f"tunery: no kernel is replaced, since {failure}")
        if self.report:
            self.report(report)
        elif rows and not failure:
            advice = f"; {written} to tune are in {self.misses}" * bool(written)
            display.err.print(
                f"tunery: replaced {len(rows) - len(report.misses)} of {len(rows)} kernels{advice}"
            )
        return changed

    def _look_up(self, keys: Sequence[str]) -> tuple[str | None, dict[str, list[wire.Result]]]:
        if not keys:
            return None, {}
        backend = self.backend()

        def ask() -> list[TunedSizes]:
            starts = range(0, len(keys), limits.LOOKUP_SCRIPTS)
            parts = (keys[start : start + limits.LOOKUP_SCRIPTS] for start in starts)
            return [reply for part in parts for reply in _replies(backend, part, self.question)]

        replies = ask() if backend.works_itself else within(self.timeout, ask)
        found = [results for reply in replies for results in reply.results]
        return replies[0].kind, dict(zip(keys, found, strict=True))

    def _write_misses(
        self, mod: Module, callees: Sequence[Callee], known: Sequence[tuple[Callee, set[tuple[int, ...]]]]
    ) -> int:
        assert self.misses is not None
        names = dimension_names(mod, callees)
        if unknown := [name for name in self.sizes if name not in names]:
            have = f"its symbolic dimensions are {', '.join(names)}" if names else "its shapes are all fixed"
            display.err.print(f"tunery: shape names {', '.join(unknown)}, which the module lacks; {have}")
        misses: dict[str, Miss] = {}
        for callee, tuned in known:
            assert callee.workload is not None
            name, symbols = callee.workload.name, callee.workload.symbols
            if shapes := callee.missing(self.sizes, tuned):
                miss = misses.setdefault(callee.workload.key, Miss(name, callee.script, symbols, []))
                own = (dict(zip(miss.symbols, s.values(), strict=True)) for s in shapes)
                miss.shapes.extend(shape for shape in own if shape not in miss.shapes)
        write_misses(self.misses, list(misses.values()), self.question)
        return len(misses)


def _replaced(
    mod: Module, callee: Callee, results: Sequence[wire.Result]
) -> tuple[PrimFunc, list[wire.Result]]:
    assert callee.workload is not None
    checked = [result for result in results if result.verified_on]
    if not checked:
        raise Error(f"it is only a plan: that compiles, but {why_a_plan(results[0])}")
    named = [
        result.model_copy(
            update={"shape": dict(zip(callee.workload.symbols, result.shape.values(), strict=True))}
        )
        for result in checked
        if result.workload == callee.workload.key
    ]
    # It has the key of its serial loops, and only a reading at some size shows that it means those.
    if has_gpu_threads(mod[callee.name]) and (cause := callee.refusal(named[0].shape)):
        raise Error(cause)
    func, used = dispatching(mod[callee.name], named, in_model=bool(relax_functions(mod)))
    return func.with_attrs(FINISHED | {RESULTS: " ".join(result.id for result in used)}), used


def _row(callee: Callee, used: Sequence[wire.Result], problem: str) -> KernelReport:
    results = tuple(map(Result.of, used))
    return KernelReport(
        functions=(callee.name,),
        output=callee.output,
        calls=callee.calls,
        share=None,
        result=results[-1] if results else None,
        problem=None if results else problem,
        job=None,
        trials=0,
        results=results,
    )


def _replies(backend: Backend | Pinned, keys: Sequence[str], question: Question) -> Iterator[TunedSizes]:
    """In parts, where the results are too large for one."""
    try:
        request = SizesRequest(workloads=list(keys), target=question.target, emulate=question.emulate)
        yield backend.lookup_sizes(request)
    except NotFound:
        raise Unavailable("the server is too old to list the sizes that it has tuned") from None
    except TooLarge:
        if not (middle := len(keys) // 2):
            raise
        for half in keys[:middle], keys[middle:]:
            yield from _replies(backend, half, question)
