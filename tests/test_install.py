"""Tunery works where it is installed, with nothing of the checkout in reach."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.samples import ROOT

UV = str(Path(sys.executable).with_name("uv"))

COMPILE = """
import sys, torch
reports, model, x = [], torch.nn.Linear(16, 32), torch.randn(8, 16)
with torch.no_grad():
    compiled = torch.compile(model, backend="tunery", options={"trials": 1, "report": reports.append})
    torch.testing.assert_close(compiled(x), model(x))
assert reports[0].trials and not reports[0].in_pytorch
print(sys.modules["tunery.pytorch"].__file__)
"""


def shell(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    shell(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, cwd=ROOT)
    return next(folder.glob("tunery-*.whl"))


def git_url(folder):
    """Of the working tree, so that what is not committed yet is tested too."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    shell("git", "init", "--quiet", cwd=folder)
    shell("git", "add", ".", cwd=folder)
    shell(
        "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "All", cwd=folder
    )
    return f"tunery @ git+file://{folder}"


@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.every(2)
def test_tunery_works_once_installed(source, tmp_path):
    shell(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    lock = ROOT / "requirements.lock"
    shell(
        UV,
        "pip",
        "install",
        "--python",
        "env",
        "--constraint",
        lock,
        source(tmp_path / "source"),
        cwd=tmp_path,
    )
    shutil.copy(ROOT / "examples/workloads/softmax.py", tmp_path)
    job = json.loads(shell("env/bin/tunery", "tune", "softmax.py", "--trials", "2", "--json", cwd=tmp_path))
    assert job["status"] == "succeeded"
    assert shell(
        "env/bin/python", "-c", "import tunery_worker as w; print(w.__file__)", cwd=tmp_path
    ).startswith(str(tmp_path))

    # PyTorch is too large to install again. It is found last, so Tunery and its entry point are the wheel's.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "pytorch.pth").write_text(sysconfig.get_path("purelib"))
    assert shell("env/bin/python", "-c", COMPILE, cwd=tmp_path).startswith(str(tmp_path))
    shutil.rmtree(tmp_path / "env")
