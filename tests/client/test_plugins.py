"""The example plugin, installed where a worker finds it and the server does not."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from tvm import topi

import tunery
from tests.support import commands
from tests.support.samples import ROOT, sample, script_of
from tunery.backend import default_backend, follow
from tunery_core.wire import JobRequest

NAME = "cpu_interleaved_scan"
SCAN = (ROOT / "examples/workloads/decaying_sum.py").read_text()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*install, ROOT / "examples/rule_plugin"], check=True)
    return folder


@pytest.fixture
def team(postgresql_url, redis_url, monkeypatch):
    """A worker's settings. One thread, since a busy machine would make a threaded kernel lose."""
    settings = {"TUNERY_DATABASE_URL": postgresql_url, "TUNERY_REDIS_URL": redis_url, "TVM_NUM_THREADS": "1"}
    with commands.server(**settings) as url:
        monkeypatch.setenv("TUNERY_SERVER", url)
        yield settings


def job(script, **options):
    backend = default_backend()
    return follow(backend, backend.submit(JobRequest(script=script, **({"trials": 2} | options))))


@pytest.mark.thorough
def test_a_plugin_wins_a_job_and_reopens_only_the_searches_that_it_applies_to(team, installed):
    with commands.worker(**team):
        before, other = job(SCAN), job(sample("add_relu"))
        assert before.best.rule == "cpu_general" and job(SCAN).cached
        with pytest.raises(tunery.BadInput, match="a `rule` that a worker has"):
            job(SCAN, hints=[{"rule": NAME}])

    with commands.worker(**team, PYTHONPATH=str(installed)):
        listed = {rule["name"]: rule for rule in commands.run_json("rules")}
        assert listed[NAME] == {
            "name": NAME,
            "backend": "cpu",
            "package": "tunery-interleaved-scan",
            "version": 1,
            "fields": ["rows", "parallel"],
        }
        assert listed["cuda_mma"]["package"] == "tunery"

        after = job(SCAN)
        trials = default_backend().trials(after.id)
        assert after.best.rule == NAME and [trial.rule for trial in trials] == [NAME] * 2
        assert all(trial.counts[0]["kind"] == "LoopNest" for trial in trials)
        untouched = job(sample("add_relu"))
        assert (untouched.cached, untouched.trials_done, untouched.best.id) == (True, 0, other.best.id)

        with pytest.raises(tunery.BadInput, match="row is unknown; the fields are rows, parallel"):
            job(SCAN, hints=[{"rule": NAME, "row": 2}])
        assert (
            "invalid, such as: hint for cpu_interleaved_scan: rows"
            in job(SCAN, hints=[{"rule": NAME, "rows": 3}]).error
        )
        for script in (SCAN, sample("add_relu")):
            assert default_backend().submit(JobRequest(script=script, trials=2)).cached

    # The result needs no plugin.
    x, y = np.ones((30, 1100), "float32"), np.zeros((30, 1100), "float32")
    tunery.best(SCAN).build()(x, y)
    np.testing.assert_allclose(y, np.tile(2 - 0.5 ** np.arange(1100), (30, 1)), rtol=1e-6)


@pytest.mark.thorough
def test_the_embedded_default_has_the_plugins_that_are_installed(installed):
    script = ROOT / "examples/workloads/decaying_sum.py"
    (found,) = commands.run_json(
        "tune", script, "--hint", json.dumps({"rule": NAME}), PYTHONPATH=str(installed)
    )
    assert found["best"]["hint"] == {"rule": NAME, "rows": 4, "parallel": False}


def package(folder, place, source=""):
    (info := folder / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[tunery.rules]\nbroken = {place}\n")
    (folder / "faulty.py").write_text("from tunery_rules.hints import Hint, NotApplicable, Rule\n" + source)
    return str(folder)


@pytest.mark.parametrize("rule", ["print", "Rule('cpu_x', 'cpu', Hint, print, print, print, version=-1)"])
def test_a_plugin_that_does_not_load_is_named(tmp_path, rule):
    done = commands.run("rules", PYTHONPATH=package(tmp_path, "faulty:RULE", f"RULE = {rule}"))
    assert done.returncode
    assert "faulty:RULE of the package broken can't be used" in " ".join(done.stderr.split())


FAULTY = """
def by_group(analysis, device):
    if len(analysis.blocks) > 1:
        raise NotApplicable("one block only")
    return [Hint()]

def estimate(analysis, device, hint):
    return 1e-9 if analysis.name == "b0" else 1 / 0

def schedule(analysis, device, hint):
    return analysis.normal_form()

GROUPS = Rule("cpu_groups", "cpu", Hint, by_group, estimate, schedule)
NONE = Rule("cpu_none", "cpu", Hint, by_group, lambda *_: None, schedule)
NEGATIVE = Rule("cpu_negative", "cpu", Hint, by_group, lambda *_: -1.0, schedule)
STRANGE = Rule("cpu_strange", "cpu", Hint, lambda *_: [3], estimate, schedule)

def threaded_sum(analysis, device, hint):
    sch = analysis.normal_form()
    sch.parallel(sch.get_loops(sch.get_sblock(analysis.name))[-1])

REFUSED = Rule("cpu_refused", "cpu", Hint, by_group, lambda *_: 1e-9, threaded_sum)
"""


def test_a_plugins_fault_spoils_no_other_rule(tmp_path):
    chain = script_of(lambda x, u, v: topi.matmul(topi.matmul(x, u), v), (40, 200), (200, 96), (96, 24))
    (script := tmp_path / "chain.py").write_text(chain)
    places = "faulty:GROUPS\nb = faulty:NONE\nc = faulty:NEGATIVE\nd = faulty:STRANGE\ne = faulty:REFUSED"
    done = commands.run(
        "explain", str(script), "--target", "cpu", "--json", PYTHONPATH=package(tmp_path, places, FAULTY)
    )
    found = json.loads(done.stdout)
    assert {"cpu_groups", "cpu_panels"} <= {candidate["hint"]["rule"] for candidate in found["hints"]}
    for name in ("cpu_none", "cpu_negative", "cpu_strange"):
        assert f"{name} failed" in found["not_applicable"][name]
    # TVM's own message comes after a print of the whole module.
    assert re.search(
        r"at line \d+ of faulty.py: .*not a data parallel block iter", found["not_applicable"]["cpu_refused"]
    )


WRONG = """
from tvm.s_tir import Schedule
from tunery_rules.writing.code import Code, function_of

def one_element(analysis, device, hint):
    (code := Code({})).store(analysis.func.params[1], [0, 0], analysis.func.params[0][0, 0])
    return Schedule(function_of(analysis.func, [code.kernel()], {}), enable_check=False)

RULE = Rule("cpu_wrong", "cpu", Hint, lambda *_: [Hint()], lambda *_: 1e-9, one_element)
"""


@pytest.mark.thorough
def test_a_rule_whose_every_kernel_is_wrong_is_named(tmp_path):
    script, path = ROOT / "examples/workloads/decaying_sum.py", package(tmp_path, "faulty:RULE", WRONG)
    done = commands.run("tune", script, "--trials", 2, PYTHONPATH=path)
    assert done.returncode == 0 and "cpu_general" in done.stdout
    assert "every trial of cpu_wrong failed, the first as wrong_result: on random inputs, p1[" in done.stderr
