import warnings

import pytest
import torch

from tests.support.pytorch import without_jobs
from tunery.pytorch import FallbackWarning


@pytest.fixture(scope="session")
def pytorch_home(tmp_path_factory):
    return tmp_path_factory.mktemp("pytorch")


@pytest.fixture(autouse=True)
def home(pytorch_home, monkeypatch):
    """One for all, so that the worker's child starts once. No two tests tune the same kernel."""
    monkeypatch.setenv("TUNERY_HOME", str(pytorch_home))
    return pytorch_home


@pytest.fixture(autouse=True)
def inference():
    """A graph that falls back on PyTorch would pass any comparison, so that is an error."""
    torch.compiler.reset()
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with torch.no_grad(), warnings.catch_warnings(action="error", category=FallbackWarning):
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def reports():
    return []


@pytest.fixture
def compiled(reports):
    def compile_(model, dynamic=None, **options):
        options = {"trials": 1, "report": reports.append} | options
        return torch.compile(model, backend="tunery", dynamic=dynamic, options=options)

    return compile_


@pytest.fixture
def no_jobs(monkeypatch):
    return without_jobs(monkeypatch)
