import contextlib
import os
import pwd
import re
import select
import socket
import sqlite3
import subprocess

import httpx
import pytest

import tunery
from tests.support import commands, servers
from tests.support.samples import sample
from tunery.remote import Remote
from tunery_api.peers import account_of
from tunery_core.upkeep import TokenRequest
from tunery_db import tokens as stored_tokens

ROLES = ["read", "submit", "admin"]
# The least role for each route; None where anyone may ask.
NEEDS = {
    ("GET", "/healthz"): None,
    ("GET", "/readyz"): None,
    ("GET", "/metrics"): "read",
    ("GET", "/v1/jobs"): "read",
    ("GET", "/v1/jobs/{id}"): "read",
    ("GET", "/v1/jobs/{id}/trials"): "read",
    ("GET", "/v1/workloads"): "read",
    ("GET", "/v1/workloads/{key}"): "read",
    ("GET", "/v1/workloads/{key}/best"): "read",
    ("GET", "/v1/workers"): "read",
    ("GET", "/v1/devices"): "read",
    ("GET", "/v1/rules"): "read",
    ("GET", "/v1/exportable"): "read",
    ("POST", "/v1/device"): "read",
    ("POST", "/v1/lookup/device"): "read",
    ("POST", "/v1/lookup/sizes"): "read",
    ("POST", "/v1/lookup"): "read",
    ("POST", "/v1/explain"): "read",
    ("GET", "/v1/batches/{id}"): "read",
    ("GET", "/v1/results/{id}"): "read",
    ("GET", "/v1/results/{id}/library"): "read",
    ("GET", "/v1/changes"): "read",
    ("GET", "/v1/stale"): "read",
    ("GET", "/v1/me"): "read",
    ("GET", "/v1/jobs/{id}/races"): "read",
    ("GET", "/v1/models"): "read",
    ("GET", "/v1/models/{id}"): "read",
    ("POST", "/v1/models"): "submit",
    ("PUT", "/v1/models/{id}"): "submit",
    ("DELETE", "/v1/models/{id}"): "admin",
    ("POST", "/v1/lookup/unserved"): "read",
    ("POST", "/v1/batches"): "submit",
    ("POST", "/v1/stale/retune"): "submit",
    ("POST", "/v1/jobs"): "submit",
    ("POST", "/v1/jobs/{id}/cancel"): "submit",
    ("GET", "/v1/tokens"): "admin",
    ("POST", "/v1/tokens"): "admin",
    ("POST", "/v1/tokens/{id}/revoke"): "admin",
    ("POST", "/v1/results/{id}/withdraw"): "admin",
    ("POST", "/v1/prune"): "admin",
    ("POST", "/v1/fit"): "admin",
    ("DELETE", "/v1/workloads/{key}"): "admin",
    ("PATCH", "/v1/devices/{name}"): "admin",
    ("POST", "/v1/workers/{id}/drain"): "admin",
    ("GET", "/v1/audit"): "admin",
    ("GET", "/v1/dump"): "admin",
    ("POST", "/v1/load"): "admin",
}
FIRST = "0123456789abcdef" * 2


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """The server's URL, its home, and a token for each role."""
    home = tmp_path_factory.mktemp("guarded")
    with commands.server(TUNERY_HOME=str(home), TUNERY_ADMIN_TOKEN=FIRST) as url:
        yield url, home, {role: new_token(url, f"{role} user", role)["secret"] for role in ROLES}


def ask(url, token, method, path, **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.request(
        method,
        url + path,
        headers=headers | options.pop("headers", {}),
        trust_env=False,
        timeout=60,
        **options,
    )


def new_token(url, name, role):
    return ask(url, FIRST, "POST", "/v1/tokens", json={"name": name, "role": role}).raise_for_status().json()


def test_every_route_with_every_role_a_revoked_token_and_none(guarded):
    url, _, tokens = guarded
    paths = ask(url, None, "GET", "/openapi.json").json()["paths"]
    assert {(method.upper(), path) for path in paths for method in paths[path]} == set(NEEDS)
    revoked = new_token(url, "gone", "admin")
    assert ask(url, revoked["secret"], "GET", "/v1/tokens").status_code == 200
    ask(url, FIRST, "POST", f"/v1/tokens/{revoked['id']}/revoke").raise_for_status()
    with httpx.Client(base_url=url, trust_env=False) as http:
        for (method, template), needed in NEEDS.items():
            for role, token in (*tokens.items(), (None, revoked["secret"]), (None, "made up"), (None, None)):
                headers = {"Authorization": f"Bearer {token}"} if token else {}
                reply = http.request(method, re.sub(r"\{\w+\}", "x", template), headers=headers)
                if needed is None or (role and ROLES.index(role) >= ROLES.index(needed)):
                    assert reply.status_code in (200, 404, 422), (method, template, role)
                else:
                    assert reply.status_code == (403 if role else 401), (method, template, role)
                    assert reply.headers["content-type"] == "application/problem+json"


def test_a_job_records_its_sender_and_only_they_or_an_admin_can_cancel_it(guarded):
    url, _, tokens = guarded
    other, body = new_token(url, "other", "submit")["secret"], {"script": sample("softmax"), "trials": 900}
    job = ask(url, tokens["submit"], "POST", "/v1/jobs", json=body).json()
    assert job["sender"] == "submit user"

    def cancel(token):
        reply = ask(url, token, "POST", f"/v1/jobs/{job['id']}/cancel")
        return reply.json()["callers"] if reply.is_success else reply.status_code

    assert cancel(other) == 403
    assert ask(url, other, "POST", "/v1/jobs", json=body).json()["id"] == job["id"]
    assert [cancel(other), cancel(other), cancel(tokens["admin"])] == [1, 403, 0]
    assert ask(url, other, "GET", f"/v1/jobs/{job['id']}").json()["status"] == "cancelled"


def test_the_commands_manage_tokens_and_no_secret_is_stored(guarded):
    url, home, tokens = guarded
    secret = commands.run("token", "create", "ci", "--role", "read", TUNERY_HOME=str(home)).stdout.strip()
    assert tunery.Client(url, secret).best(sample("sum_rows"), "cpu") is None
    with pytest.raises(tunery.Denied, match="role submit"):
        tunery.Client(url, secret).tune(sample("sum_rows"), "cpu")
    remote = {"TUNERY_SERVER": url, "TUNERY_TOKEN": tokens["admin"]}
    assert commands.run("token", "revoke", "ci", **remote).returncode == 0
    with pytest.raises(tunery.Denied, match="revoked"):
        tunery.Client(url, secret).best(sample("sum_rows"), "cpu")
    (listed,) = (token for token in commands.run_json("token", "list", **remote) if token["name"] == "ci")
    assert listed["revoked_at"] and listed["secret"] is None
    with contextlib.closing(sqlite3.connect(home / "tunery.db")) as stored:
        everything = "\n".join(stored.iterdump())
    assert not any(known in everything for known in (secret, FIRST, *tokens.values()))


def test_with_tokens_any_host_name_will_do(guarded):
    url, _, tokens = guarded
    assert ask(url, tokens["read"], "GET", "/v1/jobs", headers={"Host": "tunery.example"}).status_code == 200


def test_a_new_admin_token_ends_the_one_that_it_replaces(db):
    def valid():
        known = stored_tokens.callers(db)
        return [bool(known.get(stored_tokens.digest_of(secret))) for secret in (FIRST, FIRST[::-1], own)]

    own = stored_tokens.create(db, TokenRequest(name="admin", role="admin")).secret
    assert stored_tokens.adopt_admin(db, FIRST) and valid() == [True, False, True]
    assert stored_tokens.adopt_admin(db, FIRST[::-1]) and valid() == [False, True, True]
    # A replica that still has the old one restarts.
    assert not stored_tokens.adopt_admin(db, FIRST) and valid() == [False, True, True]


def test_without_tokens_only_the_servers_own_account_is_served():
    nobody = pwd.getpwnam("nobody").pw_uid
    with commands.server() as url:
        assert commands.curl(f"{url}/v1/tokens")[0] == 200
        for sign in ("X-Forwarded-For: 192.0.2.1", "Forwarded: for=192.0.2.1", "Via: 1.1 proxy"):
            status, problem = commands.curl(f"{url}/v1/tokens", "--header", sign)
            assert status == 403 and "through a proxy" in problem["detail"]
        assert commands.curl(f"{url}/v1/tokens", "--http1.0")[0] == 403
        # Only root can ask as someone else. `account_of` has a test of its own.
        for path in ("/v1/tokens", "/results.csv") if os.geteuid() == 0 else ():
            asked = ["curl", "--silent", "--noproxy", "*", url + path]
            assert b"only the account that started it" in subprocess.check_output(asked, user=nobody, cwd="/")


def test_a_connection_has_an_account_only_while_its_client_holds_it():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = listener.getsockname()
        with socket.create_connection(server) as client:
            address = client.getsockname()
            assert account_of(address, server) == os.geteuid()
        # The kernel says root of a socket that was closed, and falls back to a listener on the same port.
        assert account_of(address, server) is account_of(server, address[:1] + server[1:]) is None


def test_no_caller_learns_where_the_database_is(tmp_path):
    with servers.postgresql_process() as database, (tmp_path / "log").open("w") as log:
        settings = {"TUNERY_DATABASE_URL": f"{database.url}/postgres?password=hunter2", **commands.NO_GPU}
        with servers.api_process(settings, stderr=log) as api:
            database.__exit__()
            replies = [ask(api.url, None, "GET", path) for path in ("/v1/jobs", "/readyz", "/metrics", "/")]
            servers.wait_until(lambda: "can't use the database" in (tmp_path / "log").read_text())
    port = database.url.rpartition(":")[2]
    assert [(r.status_code, "hunter2" in r.text or port in r.text) for r in replies] == [(503, False)] * 4
    assert "hunter2" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    "setting",
    [
        {"TUNERY_DATABASE_URL": "postgresql://user:p@hunter2@127.0.0.1:1/db"},
        {"TUNERY_DATABASE_URL": "postgresql://user@127.0.0.1:1/db?password=p@hunter2"},
        {"TUNERY_DATABASE_URL": "mysql://127.0.0.1:1/db?password=hunter2"},
        {"TUNERY_REDIS_URL": "redis://:hunter2/x@127.0.0.1:1/0"},
    ],
)
def test_a_url_that_is_refused_is_not_quoted(setting):
    done = commands.run("serve", "--port", "0", **setting)
    assert done.returncode == 2 and next(iter(setting)) in done.stderr and "hunter2" not in done.stderr


def test_a_token_goes_to_no_proxy_and_in_clear_to_no_other_host(guarded, monkeypatch):
    url, _, tokens = guarded
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for address in (url, url.replace("http://127.0.0.1", "localhost")):
            assert Remote(address, tokens["read"]).jobs(1) is not None
        assert not select.select([proxy], [], [], 0)[0]
    asked = []
    monkeypatch.setattr(
        httpx.Client, "send", lambda _, request, **__: asked.append(request.url.scheme) or 1 / 0
    )
    for address in ("tunery.invalid:8000", "http://tunery.invalid:8000"):
        with pytest.raises(ZeroDivisionError):
            Remote(address, "token").jobs(1)
    assert asked == ["https", "http"]


def test_a_weak_first_token_is_refused():
    done = commands.run("serve", "--port", "0", TUNERY_ADMIN_TOKEN="secret")
    assert done.returncode == 2 and "TUNERY_ADMIN_TOKEN needs 32" in done.stderr
