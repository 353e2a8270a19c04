"""A team's year on PostgreSQL and Redis, by curl and the command line."""

import contextlib
import json
import subprocess
import sys
import zipfile

import pytest

from tests.support import commands, servers
from tests.support.stocked import matmul
from tunery_core.versions import tvm_version

ADMIN = "0123456789abcdef" * 2
NEXT_TVM = "99.0"
NAMES = [f"layer{number}" for number in range(30)]
RUNS_A_LIBRARY = """
import numpy as np
from load_layer0 import kernel

a, out = np.arange(24 * 24, dtype="float32").reshape(24, 24) % 7, np.empty((24, 24), "float32")
kernel(a, a, out)
assert (out == a @ a).all()
"""


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def with_the_next_tvm(folder):
    """Settings under which the installed TVM tells another version."""
    (record := folder / f"apache_tvm-{NEXT_TVM}.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: apache-tvm\nVersion: {NEXT_TVM}\n")
    return {"PYTHONPATH": str(folder)}


class Team:
    def __init__(self, url, token):
        self.url, self.token = url, token

    def run(self, *arguments, status=0, **settings):
        done = commands.run(*arguments, **{"TUNERY_SERVER": self.url, "TUNERY_TOKEN": self.token} | settings)
        assert done.returncode == status, done.stderr
        return done

    def lines(self, *arguments, **settings):
        return list(map(json.loads, self.run(*arguments, "--json", **settings).stdout.splitlines()))

    def curl(self, path, *options):
        return commands.curl(self.url + path, "--header", f"Authorization: Bearer {self.token}", *options)

    def batch(self, files, **options):
        parts = [part for file in files for part in ("--form", f"scripts=@{file}")]
        _, sent = self.curl(
            "/v1/batches?brief=true", *parts, "--form-string", f"options={json.dumps(options)}"
        )
        _, ended = self.curl(f"/v1/batches/{sent['id']}?wait=300&brief=true")
        assert ended["status"] == "succeeded", ended
        return {job["name"]: job["best"] for job in ended["jobs"]}

    def wait_for_all(self):
        flying = "/v1/jobs?status=queued&status=running&brief=true"
        servers.wait_until(lambda: not self.curl(flying)[1]["items"], 300)


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_pinned_libraries_outlast_a_retune_a_new_device_an_upgrade_and_a_deletion(
    postgresql_url, redis_url, home, tmp_path
):
    files, lock = [tmp_path / f"{name}.py" for name in NAMES], tmp_path / "tunery.lock"
    for number, file in enumerate(files):
        file.write_text(matmul(24 + number, name=file.stem))
    shared = {"TUNERY_DATABASE_URL": postgresql_url, "TUNERY_REDIS_URL": redis_url}
    one_thread, upgraded = {"TVM_NUM_THREADS": "1"}, with_the_next_tvm(tmp_path / "next")

    with commands.server(**shared, TUNERY_ADMIN_TOKEN=ADMIN) as url, contextlib.ExitStack() as workers:
        admin = Team(url, ADMIN)
        ci = Team(
            url, admin.run("token", "create", "ci", "--role", "submit", "--project", "app").stdout.strip()
        )
        old_worker = workers.enter_context(commands.worker(**shared))

        first = ci.batch(files, hints=[{"rule": "cpu_general"}])
        assert list(first) == NAMES
        ci.run("pin", *files, "--output", lock)
        ci.run("build", lock, "--output", tmp_path / "released")
        released = contents(tmp_path / "released")
        assert {f"lib{name}.so" for name in NAMES} <= released.keys()
        download = [f"{url}/v1/results/{first['layer0']['id']}/library", "--output", tmp_path / "layer0.zip"]
        header = ["--header", f"Authorization: Bearer {ci.token}"]
        subprocess.run(["curl", "--fail", "--silent", "--noproxy", "*", *header, *download], check=True)
        zipfile.ZipFile(tmp_path / "layer0.zip").extractall(tmp_path / "downloaded")
        downloaded = contents(tmp_path / "downloaded")
        assert downloaded["liblayer0.so"] == released["liblayer0.so"]
        assert downloaded.keys() == {name for name in released if "layer0." in name}
        subprocess.run([sys.executable, "-c", RUNS_A_LIBRARY], cwd=tmp_path / "downloaded", check=True)

        second = ci.batch(files, trials=2, retune=True)
        changed = {change["name"]: change for change in ci.lines("changes")}
        assert changed and changed.keys() == {
            name for name in NAMES if second[name]["id"] != first[name]["id"]
        }
        for name, change in changed.items():
            assert (change["replaced"], change["result"]) == (first[name]["id"], second[name]["id"])
            assert change["speedup"] > 1
        assert "times as fast" in ci.run("changes", "--since", "2020-01-01").stdout
        won = second["layer0"]
        assert ci.batch(files[:1], hints=[won["hint"]])["layer0"]["id"] == won["id"]
        assert ci.lines("stale") == []

        workers.enter_context(commands.worker(**shared, **one_thread))
        (new,) = {worker["device"] for worker in admin.lines("workers")} - {old := won["device"]}
        assert "several devices fit" in ci.run("best", files[0], "--target", "cpu", status=2).stderr
        admin.run("device", "default", new)
        assert f"it has one for {old}" in ci.run("best", files[0], status=1).stderr
        assert [(one["why"], one["device"]) for one in ci.lines("stale")] == [("device", old)] * 30
        queued = ci.lines("stale", "--retune")
        assert len(queued) == 30 and all(job["priority"] < 0 for job in queued)
        admin.run("drain", old_worker)
        admin.run("device", "retire", old)
        ci.wait_for_all()
        tried = ci.curl(f"/v1/jobs/{queued[0]['id']}/trials")[1]["items"]
        assert tried[0]["hint"] == second[queued[0]["name"]]["hint"]
        assert ci.lines("stale") == [] and [worker["device"] for worker in admin.lines("workers")] == [new]
        last_month = {name: best["id"] for name, best in zip(NAMES, ci.lines("best", *files), strict=True)}

        workers.close()
        (tmp_path / "late.py").write_text(matmul(16, name="late"))
        (late,) = ci.lines("tune", tmp_path / "late.py", "--trials", "1", "--no-wait")

    with commands.server(**shared, **upgraded) as url, commands.worker(**shared, **upgraded, **one_thread):
        admin, ci = Team(url, ADMIN), Team(url, ci.token)
        assert ci.curl(f"/v1/jobs/{late['id']}?wait=120")[1]["best"]["tvm_version"] == NEXT_TVM
        missed = ci.run("best", files[0], status=1, **upgraded).stderr
        assert f"under TVM {tvm_version()}" in missed and "tunery stale" in missed
        assert [one["why"] for one in ci.lines("stale")] == ["tvm"] * 30
        ci.lines("stale", "--retune")
        ci.wait_for_all()
        assert {best["tvm_version"] for best in ci.lines("best", *files, **upgraded)} == {NEXT_TVM}
        assert [best["id"] for best in ci.lines("best", *files)] == list(last_month.values())

        admin.run("delete", key := won["workload"])
        admin.run("dump", tmp_path / "dump.jsonl")
        dumped = (tmp_path / "dump.jsonl").read_text()
        assert key not in dumped and "layer0" not in dumped and "layer1" in dumped
        assert ci.curl(f"/v1/results/{won['id']}")[0] == 404
        admin.run("withdraw", first["layer1"]["id"], "--reason", "it overflows")
        assert "it overflows" in ci.run("build", lock, "--output", tmp_path / "refused", status=1).stderr
        did = [entry["action"] for entry in admin.lines("audit")]
        assert did[:5] == ["withdraw", "delete", "device", "drain", "device"]

    assert commands.run("build", lock, "--output", tmp_path / "rebuilt").returncode == 0
    assert contents(tmp_path / "rebuilt") == released and not home.exists()
