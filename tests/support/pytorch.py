"""PyTorch's functions in Tunery's kernels, with no job: each is built unscheduled, or from its first hint."""

import functools
from dataclasses import dataclass, field

import torch
from torch._dynamo.source import LocalSource
from torch._functorch.aot_autograd import aot_function
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from tunery.models.report import ModelReport
from tunery.pytorch.executor import Executor
from tunery.pytorch.kernels import Found
from tunery.pytorch.libraries import Loaded
from tunery_backends.cpu.compiler import library_of
from tunery_core.devices import local_cpu
from tunery_core.script.parse import parse
from tunery_core.script.read import read
from tunery_core.script.source import prepare
from tunery_models.pytorch.assembly import program_of
from tunery_models.pytorch.importer import Importer
from tunery_models.pytorch.listing import outputs_of
from tunery_models.pytorch.loops.sizes import value_at
from tunery_models.pytorch.loops.values import Unsupported
from tunery_rules.analysis.function import analyze
from tunery_rules.planning import plan, schedule

CPU = torch.device("cpu")
_cpu = functools.cache(lambda: local_cpu(1))


@functools.cache
def _library(script, shape, scheduled):
    workload, sizes = read(prepare(script), dict(shape))
    func = parse(workload.script)
    if scheduled:
        analysis = analyze(func, sizes)
        func = schedule(analysis, _cpu(), plan(analysis, _cpu()).candidates[0].hint)
        func = func.mod["main"] if hasattr(func, "mod") else func
    return library_of(func, _cpu().target, {}, "main")


def built(script, shape, scheduled=False):
    """It is read as a server would read it."""
    return Loaded(_library(script, tuple(shape.items()), scheduled)["main"], {})


def without_jobs(monkeypatch, scheduled=False):
    """For `torch.compile(..., backend="tunery")`. It gives a list of the kernels that are asked for."""
    asked = []

    def find(kernels, *_):
        asked.extend(kernels)
        return Found(ModelReport(()), {k.script: built(k.script, k.shape, scheduled) for k in kernels}, {})

    monkeypatch.setattr("tunery.pytorch.graphs.find", find)
    return asked


@dataclass
class Lowered:
    """A function that is traced at its first call, without Dynamo. Nothing is checked or left to PyTorch.

    `weights` are positions among the tensors that it is called with.
    """

    function: object
    dynamic: bool = False
    scheduled: bool = False
    weights: tuple = ()
    program: object = field(default=None, init=False)

    def __post_init__(self):
        self._traced = aot_function(
            self.function, self._compiled, keep_inference_input_mutations=True, dynamic=self.dynamic
        )

    def __call__(self, *arguments):
        with torch.no_grad():
            return self._traced(*arguments)

    def admits(self, *tensors):
        """Whether PyTorch's guards let the first call's graph serve for these too."""
        # One by one, since PyTorch joins them with no parentheses around an `or`.
        names = [LocalSource(f"t{n}") for n in range(len(tensors))]
        scope = {"L": {name.local_name: x for name, x in zip(names, tensors, strict=True)}}
        guards = self._sizes.produce_guards(self._fakes, names, ignore_static=False)
        return all(eval(guard, dict(SYMPY_INTERP), scope) for guard in guards)

    def _compiled(self, module, inputs):
        self._fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        self._sizes = getattr(torch._guards.detect_fake_mode(self._fakes), "shape_env", None)
        imported = Importer(module, CPU, self.weights)
        if imported.failures:
            raise Unsupported("; ".join(f"{name}: {why}" for name, why in imported.failures.items()))
        self.program = program_of(imported, outputs_of(module), in_place=True)
        nodes = [x for x in outputs_of(module) if isinstance(x, torch.fx.Node)]

        @functools.cache
        def executor():
            traced, kernels = {symbol: own[0] for symbol, own in self.program.ranges.items()}, {}
            for step in self.program.steps:
                shape = {name: value_at(size, traced) for name, size in step.sizes.items()}
                kernels[step.script] = built(step.script, shape, self.scheduled)
            return Executor(self.program, kernels, CPU)

        def run(arguments):
            results = executor().run(*arguments)
            if not self.dynamic:
                assert _strides(results) == _strides(x.meta["val"] for x in nodes)
            return results

        run._boxed_call = True
        return run


def copies_of(arguments):
    """With the same strides and offsets."""

    def copied(x):
        return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())

    return pytree.tree_map_only(torch.Tensor, copied, arguments)


def assert_as_eager(lowered, *arguments, strides=True, **tolerances):
    """In the results, what is written to the arguments, which tensors share memory, and their strides."""
    ours, theirs = copies_of(arguments), copies_of(arguments)
    with torch.no_grad():
        want = pytree.tree_leaves([lowered.function(*theirs), theirs])
    got = pytree.tree_leaves([lowered(*ours), ours])
    torch.testing.assert_close(got, want, equal_nan=True, **tolerances)
    assert _sharing(got) == _sharing(want)
    assert not strides or _strides(got) == _strides(want)


def _filled(results):
    return [x for x in results if isinstance(x, torch.Tensor) and x.numel()]


def _sharing(results):
    storages = [x.untyped_storage().data_ptr() for x in _filled(results)]
    return [storages.index(own) for own in storages]


def _strides(results):
    return [[step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in _filled(results)]
