"""A build's misses, answered with first-ranked hints and no job."""

import importlib.util

import tunery
from tests.support.results import result_for
from tests.support.samples import ROOT
from tunery.subjects import subjects_in
from tunery_backends.registry import backend_of
from tunery_core.wire import TunedSizes

_EXAMPLE = importlib.util.spec_from_file_location("llama", ROOT / "examples/llama.py")
LLAMA = importlib.util.module_from_spec(_EXAMPLE)
_EXAMPLE.loader.exec_module(LLAMA)


class Shelf:
    """Stands in for a database."""

    works_itself = True

    def __init__(self, device):
        self.device, self.results = device, []

    def add(self, script, hint=None, **shape):
        options = {"id": f"made{len(self.results)}"}
        options["pass_config"] = backend_of(self.device.target).compiler.PASS_CONFIG
        self.results.append(result_for(script, hint, self.device, **shape).model_copy(update=options))

    def add_file(self, path):
        for subject in subjects_in([path], None, None):
            for shape in subject.shapes:
                self.add(subject.script, **{name: size for name, (size,) in shape.items()})

    def lookup_sizes(self, request):
        found = [[result for result in self.results if result.workload == key] for key in request.workloads]
        return TunedSizes(kind=self.device.kind, results=found)

    def apply_best(self, **options):
        client = tunery.Client()
        client._backend = self
        return client.apply_best(self.device.name, lower=False, **options)


def replaced(mod, shelf, **options):
    """The module after the pass, and the pass's report."""
    reports = []
    return shelf.apply_best(report=reports.append, **options)(mod), reports[0]
