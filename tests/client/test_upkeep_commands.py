"""The commands that keep a team's database, on the database itself and through a server. No job is run."""

import contextlib
import json
import time
from types import SimpleNamespace

import pytest

from tests.support import commands
from tests.support.samples import CPU, workload
from tests.support.servers import wait_until
from tests.support.site import site_on
from tests.support.stocked import VERSIONS, matmul, stock
from tunery import display
from tunery.backend import default_backend
from tunery.cli import app
from tunery_core.errors import BadInput, Error, NotFound
from tunery_core.settings import load_settings
from tunery_core.wire import JobRequest
from tunery_db import fleet
from tunery_db.database import Database

MATMUL = workload(matmul(8))


@pytest.fixture
def tunery(capsys, monkeypatch):
    """Returns what it printed, at 80 columns."""
    monkeypatch.setattr(display.out, "_width", 80)

    def run(*arguments):
        assert not app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    run.lines = lambda *arguments: list(map(json.loads, run(*arguments, "--json").splitlines()))
    return run


@pytest.fixture(params=["embedded", "server"])
def db(request, home, monkeypatch):
    home.mkdir()
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(contextlib.closing(Database(load_settings().database)))
        if request.param == "server":
            http = SimpleNamespace(request=stack.enter_context(site_on(database))("lead", "admin"))
            monkeypatch.setenv("TUNERY_SERVER", "http://127.0.0.1")
            monkeypatch.setattr("httpx.Client", lambda **_: http)
        yield database


def test_a_list_is_of_one_project_and_an_empty_one_says_of_which(db, tunery, monkeypatch):
    for ms in 2.0, 1.0:
        stock(db, MATMUL, [ms], project="ads")
    stale = "stale", "--target", "h100", "--emulate"
    for command, count in (["jobs"], 2), (["changes"], 1), (stale, 1):
        assert "in the project default" in tunery(*command) and tunery.lines(*command) == []
        assert [one["project"] for one in tunery.lines(*command, "--project", "*")] == ["ads"] * count
        with monkeypatch.context() as shell:
            shell.setenv("TUNERY_PROJECT", "ads")
            assert "ads: matmul" in tunery(*command) and tunery.lines(*command, "--project", "web") == []
    assert tunery.lines("changes", "--project", "ads", "--since", "9000-01-01") == []


def test_a_workload_is_deleted_by_the_key_that_stale_prints_and_only_from_the_project_named(
    db, tunery, monkeypatch
):
    for project in "ads", "web":
        stock(db, MATMUL, [1.0], project=project)
    assert {job.project for job in default_backend().jobs_for(MATMUL.key)} == {"ads", "web"}
    (key,) = (
        word
        for word in tunery("stale", "--target", "h100", "--emulate", "--project", "ads").split()
        if MATMUL.key.startswith(word) and len(word) > 1
    )
    with monkeypatch.context() as shell:
        shell.setenv("TUNERY_PROJECT", "ads")
        assert f"{MATMUL.key} is deleted in the project ads" in tunery("delete", key)
        with pytest.raises(NotFound, match="in the project ads"):
            tunery("delete", key)
    assert [job["project"] for job in tunery.lines("jobs", "--project", "*")] == ["web"]
    tunery("delete", MATMUL.key)
    assert tunery.lines("jobs", "--project", "*") == []
    assert [entry["action"] for entry in tunery.lines("audit")][:2] == ["delete"] * 2


def test_the_start_of_a_key_deletes_nothing_unless_it_is_of_just_one(db, tunery):
    for last in "12":
        stock(db, MATMUL.model_copy(update={"key": "a" * 63 + last}), [1.0])
    for start, cause in ("a" * 12, "several"), ("a" * 11, "no workload's key"), ("9" * 12, "no workload 9"):
        with pytest.raises(Error, match=cause):
            tunery("delete", start)
    assert len(tunery.lines("jobs")) == 2


def test_a_dump_of_a_mistyped_project_is_not_written(db, tunery, tmp_path):
    stock(db, MATMUL, [1.0], project="ads")
    stock(db, workload(matmul(16)), [1.0], project="web")
    with pytest.raises(BadInput, match="the project wbe has nothing"):
        tunery("dump", tmp_path / "dump", "--project", "ads", "--project", "wbe")
    assert not (tmp_path / "dump").exists()
    assert "1 workload, 1 job" in tunery("dump", tmp_path / "dump", "--project", "ads")


def test_tokens_are_listed_with_whole_ids_and_dates_and_with_how_they_end(db, tunery, monkeypatch):
    tunery("token", "create", "continuous-integration@example.com", "--role", "submit", "--days", 90)
    tunery("token", "create", "brief", "--role", "read", "--days", 1e-8, "--project", "a", "--project", "b")
    with monkeypatch.context() as shell:
        shell.setenv("TUNERY_PROJECT", "ads")
        tunery("token", "create", "gone", "--role", "read")
    tunery("token", "revoke", "gone")
    time.sleep(0.01)
    *_, ci, brief, gone = tunery.lines("token", "list")
    assert [one["projects"] for one in (ci, brief, gone)] == [["default"], ["a", "b"], ["ads"]]
    ends = {row.split()[0]: row.split()[-1] for row in tunery("token", "list").splitlines()}
    assert [ends[one["id"]] for one in (ci, brief, gone)] == [ci["expires_at"][:10], "expired", "revoked"]


def test_the_fleet_is_cared_for_and_the_log_has_it(db, tunery):
    name = "tunery-worker-6d4cf56db6-x7k2p-1-f6bd"
    fleet.heartbeat(db, name, CPU, VERSIONS, False)
    for verb, state in ("default", (True, False)), ("retire", (False, True)), ("restore", (False, False)):
        tunery("device", verb, CPU.name)
        assert [(one["default"], one["retired"]) for one in tunery.lines("device", "list")] == [state]
    tunery("drain", name)
    assert name in tunery("workers") and tunery.lines("workers")[0]["draining"]
    assert [entry["action"] for entry in tunery.lines("audit")][:4] == ["drain", *["device"] * 3]
    assert tunery.lines("audit", "--since", "9000-01-01T12:00+02:00") == []


@pytest.mark.thorough
def test_a_servers_own_worker_leaves_once_it_is_drained_and_the_server_goes_on(tunery, monkeypatch):
    with commands.server() as url:
        monkeypatch.setenv("TUNERY_SERVER", url)
        tunery("drain", tunery.lines("workers")[0]["id"])
        wait_until(lambda: tunery.lines("workers") == [])


@pytest.mark.parametrize("db", ["embedded"], indirect=True)
def test_a_retired_device_is_refused_a_job(db, tunery):
    fleet.heartbeat(db, "one", CPU, VERSIONS, False)
    tunery("device", "retire", CPU.name)
    with pytest.raises(BadInput, match="is retired"):
        default_backend().submit(JobRequest(script=matmul(8), target=CPU.name))


def test_an_unset_variable_names_nothing(db, tunery):
    for command in ["drain"], ["device", "retire"], ["token", "revoke"], ["cancel"], ["jobs"]:
        for name in "", "a/b":
            with pytest.raises(NotFound, match=r"there is no (worker|device|token|job)"):
                tunery(*command, name)


@pytest.mark.parametrize("name", ["a,b", "", "-x", "x" * 65])
def test_a_bad_name_of_a_project_is_refused_in_words(tunery, home, monkeypatch, name):
    each = ["jobs"], ["changes"], ["stale"], ["delete", "a" * 64], ["tune", "f.py"], ["import", "logs"]
    for command in *each, ["dump", "file"], ["token", "create", "ci", "--role", "read"]:
        with pytest.raises(BadInput, match=r"--project: .* is no project's name"):
            tunery(*command, "--project", name)
    monkeypatch.setenv("TUNERY_PROJECT", name or " ")
    for command in each:
        with pytest.raises(BadInput, match=r"TUNERY_PROJECT: .* is no project's name"):
            tunery(*command)
    assert not home.exists()


def test_with_no_database_the_lists_are_empty_and_none_is_made(tunery, home):
    for command in ["changes"], ["stale", "--target", "cpu", "--retune"], ["audit"], ["device", "list"]:
        assert tunery.lines(*command) == []
    for command in ["delete", "a" * 12], ["drain", "one"], ["device", "default", "one"]:
        with pytest.raises(NotFound):
            tunery(*command)
    with pytest.raises(BadInput, match="--since takes a date such as"):
        tunery("changes", "--since", "yesterday")
    assert not home.exists()
