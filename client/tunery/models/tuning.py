"""The two ways to schedule a model: by tuning, and by lookup alone. Both compare it with its source."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi

from tunery.backend import Backend
from tunery.models.contents import with_contents
from tunery.models.record import Record, described_input, note
from tunery.models.report import ModelReport
from tunery.models.search import look_up, search
from tunery.models.tally import Tally
from tunery.pins.pinned import Pinned
from tunery.scripts import ONNX_ADVICE, is_onnx
from tunery_backends.registry import backend_of
from tunery_core.errors import BadInput, NotFound, TuningFailed
from tunery_core.requests import job_requests
from tunery_core.tuned_models import ModelCheck
from tunery_core.wire import JobRequest, Json, Question
from tunery_models.checking.check import Check, lower_source
from tunery_models.checking.inputs import given_inputs
from tunery_models.graph import Module, dimensions, extent_text, relax_functions
from tunery_models.kernels import Shape, kernels_of
from tunery_models.lowering import fused, fusions
from tunery_models.relax_source import RelaxSource, entries
from tunery_models.scheduled import with_schedules
from tunery_models.source import Source

Reporter = Callable[[ModelReport], object]
# For each symbolic dimension, the size or the sizes to tune for.
Shapes = Mapping[str, int | Sequence[int]]


class CheckedModel:
    """A model that is lowered, and agrees with its source. `inputs` are for its first function.

    It is tuned at each combination of the sizes in `shape`.
    With `look_up` its tally starts with the stored results, and a fusion with none gives way to its parts.
    With `pack` its kernels may have their weights packed.
    """

    def __init__(
        self,
        model: Any,
        shape: Shapes | None,
        inputs: Any,
        look_up: Callable[[Tally], None] | None = None,
        pack: bool = False,
    ) -> None:
        self._pack, asked = pack, points_of(shape)
        first, *others = _sources(model)
        given, sizes = given_inputs(first, inputs)
        points = [{**first.sizes, **sizes, **point} for point in asked]
        groups, self._lowered = lower_source(first)
        self.tally = Tally(kernels_of(self._lowered, points, pack))
        if look_up:
            look_up(self.tally)
            self._fall_back_on_parts(groups, points, look_up)
        self.source, self.points, self._has_inputs = first, points, bool(given)
        self.checks = [Check(first, self._lowered, given, points[0] | sizes, points)]
        self.checks += [Check(other, self._lowered, {}, points[0], points) for other in others]

    def _fall_back_on_parts(
        self, groups: Module, points: Sequence[Shape], look_up: Callable[[Tally], None]
    ) -> None:
        def looked_up(apart: Collection[str]) -> tuple[Module, Tally]:
            look_up(tally := Tally(kernels_of(lowered := fused(groups, apart), points, self._pack)))
            return lowered, tally

        missing = {name: parts for name, parts in fusions(groups).items() if name not in self.tally.found}
        found = looked_up(missing)[1].found if missing else set()
        if apart := [name for name, parts in missing.items() if parts and found.issuperset(parts)]:
            self._lowered, self.tally = looked_up(apart)

    def scheduled(self, target: Json | None) -> Module:
        """With the tally's results. `target` is the device's, where one is known."""

        def schedule(mod: Module) -> Module:
            return with_schedules(mod, self.tally.results, target)

        tuned = schedule(self._lowered)
        # Whoever asks to emulate has not offered a card.
        if any(result.verified_on != "emulator" for result in self.tally.results.values()):
            for check in self.checks:
                check.tuned(tuned, schedule)
        return with_contents(tuned, self.tally.report(), self.source, self.points[0])

    def check(self) -> ModelCheck:
        """How far it has been compared so far."""
        fault = next((check.fault for check in self.checks if check.fault), None)
        return ModelCheck(
            peer=self.source.peer,
            compared="tuned" if fault or all(check.has_run_tuned for check in self.checks) else "graph",
            inputs="given" if self._has_inputs else "seeded",
            fault=fault and note(fault),
        )

    def report(self) -> ModelReport:
        return replace(self.tally.report(), check_seconds=sum(check.seconds for check in self.checks))


def points_of(shape: Shapes | None) -> list[dict[str, int]]:
    """Every combination of its sizes, the least first."""
    if not isinstance(shape, Mapping | None):
        raise BadInput('shape must be a dict, such as {"tokens": [1, 16, 128]}')
    points = [request.shape or {} for request in job_requests("", shape)]
    return sorted(points, key=lambda point: tuple(point.values()))


def tune_module(
    backend: Backend,
    mod: Any,
    asked: JobRequest,
    shape: Shapes | None,
    report: Reporter,
    inputs: Any = None,
    name: str | None = None,
) -> Module:
    device = backend.device(Question(target=asked.target, emulate=asked.emulate))
    model = CheckedModel(mod, shape, inputs, pack=_packs(device.target))
    record = Record(name or model.source.name, model.source.front_end, _inputs_of(model.source))
    record.note_check(model.check())
    record.follow(backend, model.tally, model.points, asked.project)
    with record.ended_by_errors():
        search(backend, model.tally, asked, tick=record.tick)
        try:
            tuned = model.scheduled(device.target)
        finally:
            record.note_check(model.check())
    record.finish()
    report(replace(model.report(), id=record.id))
    return tuned


def _inputs_of(source: Source) -> list[str]:
    params = zip(source.names, source.module[source.entry].params, strict=False)
    return [
        described_input(name, map(extent_text, extents), str(param.ty.dtype))
        for name, param in params
        if (extents := dimensions(param)) is not None
    ]


def look_up_module(
    backend: Backend | Pinned, mod: Any, question: Question, shape: Shapes | None, inputs: Any = None
) -> tuple[Module, ModelReport]:
    try:
        target = backend.lookup_device(question).target
    except NotFound:
        target = None
    model = CheckedModel(mod, shape, inputs, lambda tally: look_up(backend, tally, question), _packs(target))
    return model.scheduled(target), model.report()


def lookup_pass(
    backend: Backend | Pinned, question: Question, shape: Shapes | None, report: Reporter, inputs: Any = None
) -> Any:
    def apply(model: Any) -> Module:
        scheduled, found = look_up_module(backend, model, question, shape, inputs)
        report(found)
        has_target = len(found.misses) < len(found.kernels) or "target" in getattr(model, "attrs", ())
        return scheduled if has_target else scheduled.without_attr("target")

    @tvm.transform.module_pass(opt_level=0, name="tunery.ApplyBest")
    class OnModules:
        def transform_module(self, mod: Module, _: Any) -> Module:
            return apply(mod)

    class ApplyBest(OnModules):
        def __call__(self, model: Any) -> Module:
            """TVM's own call takes only a module, and not an exported program."""
            return (
                tvm.transform.Pass.__call__(self, model) if isinstance(model, tvm.IRModule) else apply(model)
            )

    # A bad shape is refused as the pass is made.
    points_of(shape)
    # Or they would come out of the pass as RuntimeError.
    for kind in (BadInput, TuningFailed):
        tvm_ffi.register_error(kind.__name__, kind)
    return ApplyBest()


def _sources(model: Any) -> list[Source]:
    """One for each function that a caller can reach."""
    if isinstance(model, Source):
        return [model]
    if is_onnx(model):
        raise BadInput(ONNX_ADVICE)
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.export.ExportedProgram):
        from tunery_models.pytorch.source import TorchSource

        return [TorchSource.of(model)]
    if torch and isinstance(model, torch.nn.Module):
        raise BadInput("this is a PyTorch module; pass `torch.export.export(module, example_inputs)`")
    if not isinstance(model, tvm.IRModule) or not relax_functions(model):
        is_module = isinstance(model, tvm.IRModule)
        what = "this one has no Relax function" if is_module else f"not {type(model).__name__}"
        raise BadInput(
            f"expected PyTorch's ExportedProgram or an IRModule with a Relax function, {what}; "
            "`tune` takes a lone PrimFunc"
        )
    return [RelaxSource(model, entry) for entry in entries(model)]


def _packs(target: Json | None) -> bool:
    """The packers run here, as the model is built."""
    return target is not None and backend_of(target).on_host
