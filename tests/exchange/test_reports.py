import runpy
import sys
from types import SimpleNamespace

import pytest

from tests.support.samples import CPU, ROOT
from tunery.exchange import calls, commands, reports
from tunery.exchange.choice import Choice, Exported
from tunery.exchange.importing import Imported, Verdict
from tunery_core.errors import BadInput


@pytest.mark.parametrize(
    ("latency_ms", "said"),
    [(2, "2 ms, the best\n"), (3, "1.50 times the 2 ms"), (1, "1 ms; the best stays: its 2 ms")],
)
def test_an_export_calls_only_the_best_the_best(capsys, latency_ms, said):
    reports.show_exported(
        Exported(name="f", workload="k", shape={}, result="r", latency_ms=latency_ms, best_ms=2, notes=[])
    )
    assert said in capsys.readouterr().out


def test_a_stand_in_that_beats_the_best_is_exported_as_the_best(monkeypatch):
    winner = SimpleNamespace(id="r", latency_ms=1.0)
    workload = SimpleNamespace(name="f", key="k", script="")
    item = SimpleNamespace(
        workload=workload,
        traced=None,
        best_ms=2.0,
        shape={},
        spellings=[],
        passed=[],
        compared=[],
        other_shapes=0,
    )
    backend = SimpleNamespace(
        lookup=lambda request: [winner], jobs_for=lambda key: [SimpleNamespace(project="a")]
    )
    child = SimpleNamespace(ask=lambda *_: SimpleNamespace(hints=[{"rule": "cpu_general"}], each=[]))
    for question in ("Search", "Spelling"):
        monkeypatch.setattr(calls, question, dict)
    monkeypatch.setattr(Choice, "_winner", lambda *_: winner)
    exported, _ = Choice(backend, child, item, CPU, None).export()
    assert (exported.latency_ms, exported.best_ms) == (1, 1)


def test_an_import_shows_a_job_once_for_all_its_spellings(capsys):
    records = [Verdict(line=1, status="ok", latency_ms=1)]
    first = Imported(
        line=1, name="f", workload="k", job="j", result="r", latency_ms=1, best_ms=2, records=records
    )
    reports.show_imported(first)
    reports.show_imported(first.model_copy(update={"line": 2}), [first])
    outcome, _, twin = capsys.readouterr().out.splitlines()
    assert "its 2 ms was timed at another moment" in outcome and twin.endswith("as at line 1")


@pytest.mark.parametrize("example", ["apply_export.py", "onnx_model.py"])
def test_an_example_without_its_argument_says_how_to_run_it(example, monkeypatch):
    monkeypatch.setattr(sys, "argv", [example])
    with pytest.raises(SystemExit, match=f"python examples/{example}"):
        runpy.run_path(str(ROOT / "examples" / example))


def test_import_and_load_point_at_each_other(tmp_path):
    (dump := tmp_path / "results.jsonl").touch()
    with pytest.raises(BadInput, match="tunery load"):
        commands.import_(dump)
    with pytest.raises(BadInput, match="tunery import"):
        commands.load(tmp_path)
