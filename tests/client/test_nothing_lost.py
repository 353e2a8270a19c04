"""A save is all or nothing, and a slip of the hand loses no backup."""

import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import psycopg
import pytest
import tvm

import tunery
from tests.support import commands
from tests.support.indexed import SCALE
from tests.support.results import loaded, result_for
from tests.support.samples import ROOT, WORKLOADS
from tunery.exchange.files import replacing_all

TINY = WORKLOADS / "edge/gemv_tiny.py"
DUMP = ROOT / "tests/exchange/fixtures/format-1.jsonl.gz"
# As the release a01a853 saved a sum of rows, but for the scripts and sources.
RELEASED = Path(__file__).parent / "fixtures/saved"


@pytest.fixture(scope="module")
def versions():
    """One function doubles, and the other triples. They share one of their sizes."""
    scripts = {(4, 64): SCALE, (4, 512): SCALE.replace("T.float32(2)", "T.float32(3)")}
    return [tunery.ResultSet(result_for(text, n=n) for n in sizes) for sizes, text in scripts.items()]


def factors(folder):
    kernel, outputs = loaded(folder / "load_kernel.py"), [np.zeros(n, "float32") for n in (4, 64, 512)]
    for out in outputs:
        kernel(np.ones_like(out), out)
    return set(np.concatenate(outputs).tolist())


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.thorough
def test_a_save_that_is_killed_at_any_step_leaves_the_old_kernel_or_the_new(versions, tmp_path):
    old, new = versions
    old.save(tmp_path / "old"), new.save(tmp_path / "new")
    seen = []
    for step in itertools.count():
        folder = Path(shutil.copytree(tmp_path / "old", tmp_path / str(step)))
        if not (child := os.fork()):
            renames, replace = itertools.count(), Path.replace
            Path.replace = lambda *paths: os._exit(9) if next(renames) == step else replace(*paths)  # noqa: B023
            try:
                new.save(folder)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        # Another kernel's save clears only what nothing needs.
        old[0].save(folder, "other") if step == 4 else None
        seen.append(factors(folder))
        if step in (0, 1, 5, 10):
            new.save(folder)
            assert factors(folder) == {3} and names_in(folder) == names_in(tmp_path / "new")
        if not killed:
            break
    assert seen == [{2}] * 2 + [{3}] * 9


@pytest.mark.parametrize("becomes", [None, RuntimeError("the linker was interrupted")])
def test_ctrl_c_is_neither_swallowed_nor_taken_for_a_fault(versions, tmp_path, monkeypatch, becomes):
    export = tvm.runtime.Module.export_library

    def interrupted(*arguments, **options):
        export(*arguments, **options)
        try:
            signal.raise_signal(signal.SIGINT)
            time.sleep(5)
        except KeyboardInterrupt:
            if becomes:
                raise becomes from None

    before = names_in(versions[0].save(tmp_path).parent)
    monkeypatch.setattr(tvm.runtime.Module, "export_library", interrupted)
    with pytest.raises(KeyboardInterrupt):
        versions[1].save(tmp_path)
    assert factors(tmp_path) == {2} and names_in(tmp_path) == before


def test_ctrl_c_among_the_renames_waits_for_the_last(versions, tmp_path, monkeypatch):
    versions[0].save(tmp_path)
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: [signal.raise_signal(signal.SIGINT), replace(*paths)])
    with pytest.raises(KeyboardInterrupt):
        versions[1].save(tmp_path)
    assert factors(tmp_path) == {3} and not list(tmp_path.glob(".*")) and not list(tmp_path.glob("*.64.*"))


def test_what_the_release_saved_still_runs_and_is_saved_over(versions, tmp_path):
    shutil.copytree(RELEASED, folder := tmp_path / "saved")
    rows, sums = np.arange(48, dtype="float32").reshape(3, 16), np.zeros(3, "float32")
    loaded(folder / "load_kernel.py")(rows, sums)
    assert (sums == rows.sum(1)).all()
    versions[0].save(folder)
    assert factors(folder) == {2} and not (folder / "libkernel.8.so").exists()


def test_files_that_belong_together_are_never_mixed_and_leftovers_go(tmp_path, monkeypatch):
    paths, replace = [tmp_path / "workloads", tmp_path / "records"], Path.replace
    for path in (*paths, tmp_path / ".0123abcd.partial"):
        path.write_text("old")
    monkeypatch.setattr(
        Path, "replace", lambda a, b: replace(a, b if b == paths[0] else tmp_path / "no/such")
    )
    with pytest.raises(tunery.Error, match="can't write"), replacing_all(paths) as files:
        files[0].write(b"new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"workloads": "new"}


@pytest.mark.thorough
def test_a_command_that_only_reads_makes_no_database_and_replaces_no_backup(home, tmp_path):
    backup = Path(shutil.copy(DUMP, tmp_path))
    reading = [
        ("dump", backup),
        ("best", TINY),
        ("explain", TINY),
        ("jobs",),
        ("token", "list"),
        ("export", tmp_path / "x"),
    ]
    done = [commands.run(*command) for command in reading]
    assert [one.returncode for one in done] == [1, 1, 0, 0, 0, 1] and "TUNERY_HOME" in done[0].stderr
    assert tunery.best(TINY, "cpu") is None and not home.exists()
    assert commands.run("token", "create", "one", "--role", "read").returncode == 0
    refused = commands.run("dump", backup)
    assert refused.returncode == 2 and "the database is empty" in refused.stderr
    assert backup.read_bytes() == DUMP.read_bytes() and names_in(tmp_path) == [backup.name, "home"]


def test_a_command_that_only_reads_makes_no_tables(postgresql_url, tmp_path):
    done = [
        commands.run(*c, TUNERY_DATABASE_URL=postgresql_url) for c in (("dump", tmp_path / "d"), ("jobs",))
    ]
    with psycopg.connect(postgresql_url) as connection:
        tables = connection.execute("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'").fetchone()
    assert ([one.returncode for one in done], tables, names_in(tmp_path)) == ([1, 0], (0,), [])
