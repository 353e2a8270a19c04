"""A machine with no GPU looks up what a card has tuned, from its own database and from a server's."""

import json

import pytest
from tvm.relax import op

import tunery
from tests.support import commands, standin
from tests.support.commands import run, run_json
from tests.support.models import relax_module
from tests.support.samples import WORKLOADS
from tests.support.standin.processes import python

TUNED, UNTUNED = WORKLOADS / "edge/gemv_tiny.py", WORKLOADS / "check/sum_rows.py"
MODEL = relax_module(op.abs, x=[24])


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    """The dump of a machine with an H100, and its best for TUNED."""
    folder = tmp_path_factory.mktemp("card")
    machine = standin.environment(folder, [{"model": "H100"}]) | {"TUNERY_HOME": str(folder / "home")}
    code = f"""
        from pathlib import Path
        from tvm.relax import op
        import tunery
        from tests.support.models import relax_module

        tunery.tune_module(relax_module(op.abs, x=[24]), trials=1, report=lambda report: None)
        print(tunery.tune(Path({str(TUNED)!r}), trials=1).model_dump_json())
    """
    best = json.loads(python(code, machine))
    assert run("dump", folder / "h100.jsonl", **machine).returncode == 0
    return folder / "h100.jsonl", best


@pytest.fixture(scope="module", params=["embedded", "server"])
def loaded(request, card, tmp_path_factory):
    home = {"TUNERY_HOME": str(tmp_path_factory.mktemp("build"))}
    assert run("load", card[0], **home).returncode == 0
    if request.param == "embedded":
        yield home
    else:
        with commands.server(**home) as url:
            yield {"TUNERY_SERVER": url}


@pytest.fixture(autouse=True)
def build_machine(home, loaded, monkeypatch):
    for name, value in loaded.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("tunery_backends.cuda.local_cards", list)
    monkeypatch.setattr("tunery_backends.cuda.has_gpu", lambda: False)


@pytest.mark.thorough
def test_a_gpus_name_means_its_stored_results(card, tmp_path):
    best = card[1]
    assert (best["verified_on"], best["target"]["arch"]) == ("device", "sm_90a")
    assert run_json("best", TUNED, "--target", "h100", "--output", tmp_path / "out") == [best]
    assert (tmp_path / "out/libgemv_tiny.so").read_bytes().startswith(b"\x7fELF")
    for target in ("h100", "cuda", {"kind": "cuda", "arch": "sm_90"}):
        assert tunery.best(TUNED, target).id == best["id"]
    assert tunery.best(TUNED) is None


def test_a_job_is_answered_if_it_needs_no_card(card):
    assert tunery.tune(TUNED, "h100", trials=1).id == card[1]["id"]


def test_a_model_gets_its_stored_kernels(card):
    reports = []
    applied = tunery.apply_best("h100", report=reports.append)(MODEL)
    tuned = tunery.tune_module(MODEL, "h100", trials=1, report=reports.append)
    assert [kernel.result.device for report in reports for kernel in report.kernels] == [
        card[1]["device"]
    ] * 2
    assert applied.attrs["target"].attrs["arch"] == tuned.attrs["target"].attrs["arch"] == "sm_90a"


def test_export_finds_the_stored_device(card, tmp_path):
    done = run("export", tmp_path / "records", "--target", "h100", "--json")
    assert card[1]["workload"] in [json.loads(line)["workload"] for line in done.stdout.splitlines()]
    assert json.loads((tmp_path / "records/tunery_export.json").read_text())["device"] == card[1]["device"]


def test_a_gpu_with_no_results_is_a_miss_like_any_other(tmp_path):
    usual, unknown = run("best", UNTUNED, "--target", "h100"), run("best", UNTUNED, "--target", "a100")
    assert (unknown.returncode, unknown.stderr) == (1, usual.stderr) and usual.returncode == 1
    assert tunery.best(TUNED, "a100") is None
    reports = []
    tunery.apply_best("a100", report=reports.append)(MODEL)
    assert len(reports[0].misses) == 1
    exported = run("export", tmp_path / "records", "--target", "a100")
    assert exported.returncode == 1 and "there is no result" in exported.stderr
    with pytest.raises(tunery.BadInput, match="unknown target"):
        tunery.best(TUNED, "h1000")


def test_tuning_for_an_absent_gpu_is_refused(card, loaded):
    refused = run("tune", TUNED, "--target", "a100")
    assert refused.returncode == 2 and f"{TUNED}:" in refused.stderr and "--emulate" in refused.stderr
    if url := loaded.get("TUNERY_SERVER"):
        assert commands.curl(f"{url}/v1/workloads/{card[1]['workload']}/best?target=a100")[0] == 404
    else:
        with pytest.raises(tunery.BadInput, match=r'no GPU fits the target "h100".*TUNERY_SERVER.*--emulate'):
            tunery.tune(UNTUNED, "h100")
