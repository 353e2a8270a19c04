"""Of a file, only its function is sent and kept; and what is kept is its owner's alone."""

import contextlib
import json
import os
import stat
from pathlib import Path

import pytest

from tests.db.fixtures.contents import FOLDER, as_it_is, load
from tests.support import commands
from tests.support.samples import workload
from tunery.backend import default_backend
from tunery.exchange import dumps
from tunery_core.dump.entries import LoadRequest, WorkloadEntry
from tunery_core.script.functions import functions_of
from tunery_core.wire import JobRequest, every_item
from tunery_db import dumping
from tunery_db.database import Database

SECRET = "made-up-7f3a"
FILE = f'''import os
PASSWORD, COLUMNS = "{SECRET}", 16  # {SECRET}
sums = "{SECRET}"
m = TypeVar("m")
@tracked(key=PASSWORD, other="{SECRET}")
@T.prim_func(s_tir=True)  # {SECRET}
def row_sums(A: T.Buffer((m, COLUMNS), "float32"), sums: T.Buffer((m,), "float32")):
    """Für {SECRET},
    and {SECRET}."""
    # {SECRET}
    for i, k in T.grid(m, COLUMNS):  # {SECRET}
        with T.sblock("sums"):
            vi, vk = T.axis.remap("SR", [i, k]); "{SECRET}"
            with T.init():
                sums[vi] = T.float32(0)
            sums[vi] = sums[vi] + A[vi, vk]
connect("{SECRET}")
'''
PLAIN = json.loads((FOLDER / "0003-sqlite.json").read_text())["script"]


def spellings_in(db):
    entries = every_item(lambda cursor: dumping.dump_page(db, cursor))
    return [script for entry in entries if isinstance(entry, WorkloadEntry) for script in entry.spellings]


def files_with_the_secret(folder):
    return [
        path for path in Path(folder).rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        FILE.replace("\n", "\r\n"),
        f"{SECRET}\n```python\n{FILE}```",
        FILE.replace("@T.prim_func(s_tir=True)", "@(\nT.prim_func(s_tir=True))"),
        FILE.replace("A[vi, vk]\n", "A[vi, vk] \\\n\n"),
    ],
)
def test_only_the_function_is_sent(text):
    (function,) = functions_of(text)
    assert SECRET not in function.script and functions_of(function.script)[0] == function
    assert workload(function.script, m=8).key == workload(PLAIN, m=8).key
    line = next(n for n, line in enumerate(text.splitlines()) if "T.init" in line)
    assert "T.init" in function.script.splitlines()[line]


def test_a_whole_file_that_is_posted_or_loaded_is_not_kept(home, tmp_path):
    backend = default_backend()
    job = backend.cancel(backend.submit(JobRequest(script=FILE, target="cpu", shape={"m": 8})).id)
    (entry,) = (e for e in every_item(backend.dump) if isinstance(e, WorkloadEntry))
    older = entry.model_copy(update={"spellings": [FILE.replace("row_sums", "older"), SECRET]})
    backend.load(LoadRequest(entries=[older]))
    dumps.dump(backend, tmp_path / "dump.jsonl")
    assert job.ended and len(spellings_in(backend.db)) == 2 and not files_with_the_secret(tmp_path)


def test_what_an_earlier_release_kept_leaves_the_databases_files(database_url, tmp_path):
    load(FOLDER / f"0003-{database_url.partition(':')[0]}.sql", database_url)
    with as_it_is(database_url) as connection:
        if on_sqlite := database_url.startswith("sqlite"):
            connection.exec_driver_sql("PRAGMA secure_delete = OFF")
        for number, script in enumerate([FILE, FILE + "\n", f"# {SECRET}\n" * 9000, f"# {SECRET}\n" * 9000]):
            row = f"min(workload), '{number}', '{script}' FROM spellings"
            connection.exec_driver_sql(f"INSERT INTO spellings SELECT {row}")
        connection.exec_driver_sql("DELETE FROM spellings WHERE digest = '3'")

    def files():
        if on_sqlite:
            return files_with_the_secret(tmp_path)
        with as_it_is(database_url) as connection:
            connection.exec_driver_sql("CHECKPOINT")
            own = "(SELECT oid FROM pg_database WHERE datname = current_database())"
            place = f"SELECT current_setting('data_directory') || '/base/' || {own}"
            return files_with_the_secret(connection.exec_driver_sql(place).scalar())

    assert files()
    with contextlib.closing(Database(database_url)) as db:
        assert sorted(spellings_in(db)) == sorted(functions_of(text)[0].script for text in (PLAIN, FILE))
        assert not files()


def open_to_others(folder):
    return [path.name for path in (folder, *folder.glob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o077]


def test_the_home_the_database_and_dumps_are_their_owners_alone(home, tmp_path):
    before = os.umask(0o022)
    try:
        (tmp_path / "f.py").write_text(FILE)
        assert commands.run("tune", tmp_path / "f.py", "--shape", "m=8", "--no-wait").returncode == 0
        assert (home / "readings").exists() and not open_to_others(home)
        for path in (home, *home.glob("*")):
            path.chmod(0o755)
        assert commands.run("dump", tmp_path / "dump.gz").returncode == 0
        assert not open_to_others(home) and not open_to_others(tmp_path / "dump.gz")
    finally:
        os.umask(before)


def test_a_folder_that_holds_other_things_is_left_open(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    Database(f"sqlite:///{tmp_path / 'tunery.db'}").close()
    assert sorted(open_to_others(tmp_path)) == sorted([tmp_path.name, "notes.txt"])
