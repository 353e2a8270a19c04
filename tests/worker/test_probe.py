"""A worker runs one kernel in its confined child before it joins the fleet."""

import contextlib
import os
import shutil

import pytest

from tests.support import commands, standin
from tests.support.samples import CPU, WORKLOADS
from tunery_core.queue import LocalDelivery
from tunery_core.sandbox.confinement import PROTECTIONS
from tunery_db import fleet, jobs
from tunery_db.database import Database
from tunery_worker.worker import Unfit, Worker

TINY = WORKLOADS / "edge/gemv_tiny.py"


@pytest.fixture
def db(home):
    """The one that commands use."""
    with contextlib.closing(Database(f"sqlite:///{home / 'tunery.db'}")) as database:
        yield database


@pytest.fixture
def full_card(tmp_path):
    """It describes itself, and has no memory to give."""
    return standin.environment(tmp_path / "driver", [{"memory_bytes": 1}]) | {"CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture
def fenced_compiler(tmp_path, monkeypatch):
    """A g++ that works only where it may read a file that no confined child may."""
    (licence := tmp_path / "licence").touch()
    (wrapper := tmp_path / "tools/bin/g++").parent.mkdir(parents=True)
    wrapper.write_text(f'#!/bin/sh\ncat {licence} && exec {shutil.which("g++")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}")


def listed(db):
    return fleet.list_workers(db, 10, None).items


@pytest.mark.parametrize("command", [["worker"], ["serve", "--port", "0"]], ids=["worker", "serve"])
@pytest.mark.thorough
def test_a_card_that_runs_no_kernel_never_joins(db, full_card, command):
    done = commands.run(*command, **full_card)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    for words in ("a test kernel failed on stand-in", "CUDA_ERROR_OUT_OF_MEMORY", "TUNERY_UNCONFINED=1"):
        assert words in done.stderr
    assert fleet.known_devices(db) == []


@pytest.mark.thorough
def test_the_embedded_default_names_the_cause_and_leaves_no_job(db, full_card):
    done = commands.run("tune", TINY, **full_card, TUNERY_UNCONFINED="1")
    assert done.returncode == 2 and "CUDA_ERROR_OUT_OF_MEMORY" in done.stderr
    assert "TUNERY_UNCONFINED" not in done.stderr
    (job,) = jobs.list_jobs(db, 10, None).items
    assert (job.status, job.trials_done) == ("cancelled", 0)


@pytest.mark.thorough
def test_a_sound_card_joins_with_its_confinement_known(db, tmp_path):
    with commands.worker(**standin.environment(tmp_path), CUDA_VISIBLE_DEVICES="0"):
        (worker,) = listed(db)
    assert worker.device.startswith("stand-in") and worker.emulates
    assert tuple(worker.confinement) == PROTECTIONS


@pytest.mark.parametrize(
    ("child", "cause"),
    [
        ("tests.support.miscompiling", "computed the wrong values"),
        ("tests.support.absent", "No module named"),
    ],
)
def test_a_cpu_whose_child_fails_never_joins(db, child, cause):
    with (
        contextlib.closing(Worker(db, LocalDelivery(), CPU, child)) as worker,
        pytest.raises(Unfit, match=f"(?s)on {CPU.name}: .*{cause}"),
        worker.running(),
    ):
        pass
    assert fleet.known_devices(db) == []


@pytest.mark.parametrize("unconfined", ["", "1"])
def test_a_worker_claims_to_emulate_only_if_its_child_can(db, fenced_compiler, monkeypatch, unconfined):
    monkeypatch.setenv("TUNERY_UNCONFINED", unconfined)
    with contextlib.closing(Worker(db, LocalDelivery(), CPU)) as worker, worker.running():
        assert [one.emulates for one in listed(db)] == [bool(unconfined)]


@pytest.mark.thorough
def test_the_embedded_default_tries_the_emulator_only_for_an_emulated_job(fenced_compiler):
    refused = commands.run("tune", TINY, "--target", "t4", "--emulate")
    assert refused.returncode == 2 and "a test kernel failed in the emulator" in refused.stderr
    assert "Permission denied" in refused.stderr and "TUNERY_UNCONFINED=1" in refused.stderr
    tuned = commands.run("tune", TINY, "--trials", 1)
    assert tuned.returncode == 0 and "emulat" not in tuned.stderr
