"""Results whose target is not the one that their device has now."""

import json

import pytest
from tvm import relax
from tvm.relax import op

import tunery
from tests.support.models import relax_module
from tests.support.samples import CPU, WORKLOADS
from tunery.backend import default_backend
from tunery.exchange import dumps, exporting
from tunery_core.dump.entries import DeviceEntry, LoadRequest
from tunery_db import fleet
from tunery_models.kernels import kernels_of
from tunery_models.lowering import lower
from tunery_models.scheduled import with_schedules

TINY = WORKLOADS / "edge/gemv_tiny.py"
OTHER = CPU.model_copy(update={"target": CPU.target | {"mcpu": "another"}, "l2_bytes": 1})


@pytest.mark.thorough
def test_the_embedded_worker_describes_this_machine_and_its_results_outlast_that(tmp_path, monkeypatch):
    backend, model = default_backend(), relax_module(op.abs, x=[24])
    backend.load(LoadRequest(entries=[DeviceEntry(kind="device", device=OTHER)]))
    result = tunery.tune(TINY, CPU.name, hints=[{"rule": "cpu_general", "parallel": False, "step": 1}])
    assert result.target == CPU.target and fleet.known_devices(backend.db) == [CPU]
    tunery.tune_module(model, CPU.name, trials=1, report=lambda report: None)

    fleet.heartbeat(backend.db, "later", OTHER, {"rules": "1000"}, emulates=False)
    tuned = tunery.tune_module(model, CPU.name, trials=1, report=lambda report: None)
    assert tuned.attrs["target"].attrs["mcpu"] == CPU.target["mcpu"]
    list(exporting.export(backend, tmp_path / "records", OTHER, lambda name, job: job))
    records = (tmp_path / "records/database_tuning_record.json").read_text().splitlines()
    assert {json.loads(line)[1][2]["mcpu"] for line in records} == {CPU.target["mcpu"]}

    dumps.dump(backend, tmp_path / "dump.jsonl")
    monkeypatch.setenv("TUNERY_HOME", str(tmp_path / "elsewhere"))
    dumps.load(default_backend(), tmp_path / "dump.jsonl")
    assert fleet.known_devices(default_backend().db) == [OTHER] and tunery.best(TINY, CPU.name) == result


def test_a_model_is_built_for_the_target_that_serves_all_of_its_results():
    lowered = lower(relax_module(lambda x, y: relax.Tuple([op.abs(x), op.exp(y)]), x=[24], y=[8]))
    kernels = kernels_of(lowered, {})
    for archs in (["sm_90", "sm_90a"], ["sm_90a", "sm_90"]):
        results = {
            kernel: tunery.Result.model_construct(
                id="made",
                shape={},
                pass_config={},
                script=lowered[kernel.functions[0]].script(),
                target={"kind": "cuda", "arch": arch},
            )
            for kernel, arch in zip(kernels, archs, strict=True)
        }
        assert with_schedules(lowered, results).attrs["target"].attrs["arch"] == "sm_90a"
