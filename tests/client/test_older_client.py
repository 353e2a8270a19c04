"""The client of 0.1.0 against today's server. The fixture is `git archive a01a853 client core | xz`."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support import commands
from tests.support.samples import ROOT

SCRIPT = ROOT / "examples/workloads/softmax.py"
PROGRAM = f"""
import pathlib, numpy as np, tunery
assert not hasattr(tunery, "pin")
x, out = np.zeros((512, 1024), "float32"), np.empty((512, 1024), "float32")
result = tunery.tune(pathlib.Path({str(SCRIPT)!r}), trials=2)
result.build()(x, out)
assert (out == 1 / 1024).all()
print(result.id)
"""


@pytest.mark.thorough
def test_it_tunes_builds_and_administers(tmp_path):
    with tarfile.open(Path(__file__).parent / "fixtures/client-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    token = commands.run("token", "create", "admin", "--role", "admin").stdout.strip()
    with commands.server() as url:
        path = os.pathsep.join(str(tmp_path / package) for package in ("client", "core"))
        older = {"PYTHONPATH": path, "TUNERY_SERVER": url, "TUNERY_TOKEN": token}

        (job,) = commands.run_json("tune", SCRIPT, "--trials", 2, **older)
        assert job["status"] == "succeeded" and "project" not in job
        assert commands.run_json("best", SCRIPT, **older) == [job["best"]]
        assert commands.run_json("explain", SCRIPT, **older)[0]["hints"]
        assert job["id"] in [listed["id"] for listed in commands.run_json("jobs", **older)]
        assert commands.run_json("workers", **older)[0]["alive"]

        ran = subprocess.run(
            [sys.executable, "-c", PROGRAM], env=os.environ | older, capture_output=True, text=True
        )
        assert ran.stdout.strip() == job["best"]["id"], ran.stderr

        for command in (
            ["token", "create", "ci", "--role", "submit"],
            ["token", "revoke", "ci"],
            ["withdraw", job["best"]["id"], "--reason", "a test"],
            ["prune", "--days", 90],
        ):
            done = commands.run(*command, **older)
            assert done.returncode == 0, done.stderr

        # It would drop the fields that it doesn't know, such as a job's project.
        assert commands.run("dump", tmp_path / "all.jsonl", **older).returncode == 1
        assert not (tmp_path / "all.jsonl").exists()
