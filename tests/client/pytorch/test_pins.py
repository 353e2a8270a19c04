import runpy

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing import assert_close

import tunery
from tunery.pytorch.kernels import backend_for_pytorch
from tunery_core.upkeep import WithdrawRequest


@pytest.mark.thorough
def test_a_pinned_compile_is_answered_by_its_lock_alone(compiled, reports, tmp_path, monkeypatch):
    model, x = nn.Sequential(nn.Linear(12, 20), nn.Tanh()), torch.randn(6, 12)

    def results_with(**options):
        torch.compiler.reset()
        assert_close(compiled(model, **options)(x), model(x))
        return [kernel.result for kernel in reports[-1].kernels]

    (tuned,) = results_with()
    tunery.pin(reports, lock := tmp_path / "tunery.lock")
    # The graph and its library are on the disk now, and the database has its result.
    tunery.pin(tuned.model_copy(update={"id": "older"}), other := tmp_path / "other.lock")
    assert [result.id for result in results_with(pins=other)] == ["older"]
    tunery.pin(tuned.model_copy(update={"shape": {"n": 1}}), other)
    assert results_with(pins=str(other)) == [] and reports[-1].trials == 0
    assert set(reports[-1].in_pytorch.values()) == {f"its kernel is not used, since it has no pin in {other}"}

    backend_for_pytorch().withdraw(tuned.id, WithdrawRequest(reason="it is wrong"))
    for pins, cause in (lock, "it is wrong"), (tmp_path / "absent.lock", "can't read"):
        with pytest.raises(BackendCompilerFailed, match=cause):
            results_with(pins=pins)
    monkeypatch.setenv("TUNERY_HOME", str(tmp_path / "home"))
    assert [result.id for result in results_with(pins=lock)] == [tuned.id]
    assert not (tmp_path / "home/tunery.db").exists()


@pytest.mark.thorough
def test_an_exported_program_is_built_from_its_lock_alone(tmp_path, monkeypatch):
    model, x, reports = torch.nn.Linear(24, 40).eval(), torch.randn(8, 24), []
    program = torch.export.export(model, (x,))
    tunery.tune_module(program, "cpu", trials=1, report=reports.append)
    tunery.pin(reports, lock := tmp_path / "tunery.lock")

    monkeypatch.setenv("TUNERY_HOME", str(tmp_path / "elsewhere"))
    apply = tunery.apply_best("cpu", pins=lock, report=reports.append)
    loader = tunery.save_module(apply(program), tmp_path / "library")
    assert reports[1].kernels and not reports[1].misses
    torch.testing.assert_close(torch.from_numpy(runpy.run_path(str(loader))["run"](x.numpy())[0]), model(x))
    with pytest.raises(tunery.BadInput, match=r"torch\.export\.export"):
        apply(model)
