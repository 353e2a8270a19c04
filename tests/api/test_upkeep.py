"""Tokens, the audit log, the fleet, batches and exact queries, over HTTP."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support import orders
from tests.support.samples import workload
from tests.support.site import site_on
from tests.support.stocked import VERSIONS, matmul, stock
from tunery_core.devices import cpu_device
from tunery_core.versions import tvm_version
from tunery_db import fleet, jobs

SECOND = cpu_device("Second", "avx2", 2)
TARGET = {"target": orders.DEVICE.name}


@pytest.fixture
def user(db):
    fleet.heartbeat(db, "one", orders.DEVICE, VERSIONS, False)
    with site_on(db) as user:
        yield user


@pytest.fixture
def root(user):
    return user("root", "admin")


def refusal(reply):
    return reply.status_code, reply.json()["detail"]


def test_a_token_has_the_default_project_unless_it_is_an_admins_and_can_make_no_wider_one(user, root):
    def made(maker, role, **more):
        reply = maker("POST", "/v1/tokens", json={"name": "new", "role": role, **more})
        return reply.json().get("projects", reply.status_code)

    lead = user("lead", "admin", "a")
    assert [made(root, "read"), made(root, "admin"), made(root, "read", projects=["*"])] == [
        ["default"],
        ["*"],
        ["*"],
    ]
    assert [made(lead, "read"), made(lead, "admin", projects=["*"]), made(lead, "read", projects=["b"])] == [
        ["a"],
        ["a"],
        403,
    ]
    assert made(root, "read", projects=["a b"]) == 422


def test_a_job_goes_to_the_project_that_it_names_or_that_its_token_implies(user):
    def project(sender, **more):
        reply = sender("POST", "/v1/jobs", json={"script": matmul(8), **more})
        return reply.json().get("project", reply.status_code)

    one, two = user("one", "submit", "a"), user("two", "submit", "a", "b")
    assert [project(user("plain", "submit")), project(one), project(two, project="b")] == [
        "default",
        "a",
        "b",
    ]
    assert [project(one, project="b"), project(two)] == [403, 422]


def test_tokens_expire_and_show_their_use_and_the_last_admin_stays(db, user, root):
    brief, idle = user("brief", "admin", expires_in_days=1), user("idle", "read")
    assert brief("GET", "/v1/me").json()["role"] == "admin"
    used = {token["name"]: token["last_used_at"] for token in root("GET", "/v1/tokens").json()["items"]}
    assert used["brief"] and used["idle"] is None
    assert round((brief.token.expires_at - brief.token.created_at) / timedelta(hours=1)) == 24
    with db.write() as connection:
        connection.exec_driver_sql("UPDATE tokens SET expires_at = expires_at - 86401")
    assert refusal(brief("GET", "/v1/me")) == (401, "the token has expired")
    assert brief("GET", "/jobs").status_code == 303
    user("limited", "admin", "a")
    for own in ("root", root.token.id):
        assert "last admin" in refusal(root("POST", f"/v1/tokens/{own}/revoke"))[1]
    assert root("POST", f"/v1/tokens/{idle.token.id}/revoke").is_success
    user("heir", "admin")
    assert root("POST", "/v1/tokens/root/revoke").is_success


def test_the_audit_log_says_who_did_what(db, root):
    job = stock(db, workload(matmul(8)), [1.0])
    entries, cursor = [], None
    while not entries or cursor:
        page = root("GET", "/v1/dump", params={"cursor": cursor} if cursor else {}).json()
        entries, cursor = entries + page["items"], page["next"]
    token = root("POST", "/v1/tokens", json={"name": "ada", "role": "read"}).json()
    for method, path, body in (
        ("POST", "/v1/tokens/ada/revoke", None),
        ("POST", f"/v1/results/{job.best.id}/withdraw", {"reason": "it overflows"}),
        ("POST", "/v1/prune", {"older_than_days": 9}),
        ("DELETE", f"/v1/workloads/{job.workload}", None),
        (
            "POST",
            "/v1/load",
            {"entries": [entry for entry in entries if entry["kind"] in ("device", "workload")]},
        ),
        ("PATCH", f"/v1/devices/{orders.DEVICE.name}", {"default": True}),
        ("POST", "/v1/workers/one/drain", None),
    ):
        root(method, path, json=body).raise_for_status()
    log = root("GET", "/v1/audit?actor=root").json()["items"][::-1]
    actions = ["token_create", "token_revoke", "withdraw", "prune", "delete", "load", "device", "drain"]
    assert [entry["action"] for entry in log] == actions
    assert (
        token["id"] in log[0]["detail"]
        and token["secret"] not in str(log)
        and "overflows" in log[2]["detail"]
    )


def test_a_default_device_is_meant_whoever_is_alive_and_a_retired_one_only_by_name(db, root):
    def meant(target="cpu"):
        reply = root("POST", "/v1/device", json={"target": target}).json()
        return reply.get("name") or reply["detail"]

    def change(device, **state):
        return root("PATCH", f"/v1/devices/{device.name}", json=state)

    fleet.heartbeat(db, "two", SECOND, VERSIONS, False)
    assert "several devices fit" in meant() and "tunery device default" in meant()
    change(SECOND, default=True)
    change(orders.DEVICE, default=True)
    fleet.leave(db, "one")
    assert meant() == meant("auto") == orders.DEVICE.name
    job = root("POST", "/v1/jobs", json={"script": matmul(8)}).json()
    assert change(orders.DEVICE, retired=True).json()["default"] is False
    assert (meant(), meant(orders.DEVICE.name)) == (SECOND.name, orders.DEVICE.name)
    assert "retired" in jobs.get(db, job["id"]).error
    assert "retired" in refusal(root("POST", "/v1/jobs", json={"script": matmul(8), **TARGET}))[1]
    assert change(orders.DEVICE, default=True).status_code == 422
    change(orders.DEVICE, retired=False)
    assert root("POST", "/v1/jobs", json={"script": matmul(8), **TARGET}).status_code == 202


def test_a_drained_worker_takes_no_task_and_counts_for_none(db, root):
    job = jobs.submit(db, orders.ORDER)
    assert root("POST", "/v1/workers/one/drain").json()["draining"]
    assert fleet.heartbeat(db, "one", orders.DEVICE, VERSIONS, False)
    assert orders.ledger(db, "one").claim() is None and orders.ledger(db, "two").claim().job == job.id
    assert "no live worker" in jobs.get(db, job.id).stalled


def test_every_route_refuses_a_parameter_that_it_would_not_heed(root):
    paths = root("GET", "/openapi.json").json()["paths"]
    for path in paths.keys() - {"/healthz", "/readyz"}:
        for method, operation in paths[path].items():
            url = path.replace("{", "").replace("}", "")
            status, detail = refusal(root(method, url, params={"sendr": "ci"}, json={}))
            assert status == 422 and "sendr" in detail, path
            for one in operation.get("parameters", ()):
                if one["in"] == "query" and "array" not in str(one["schema"]):
                    status, detail = refusal(root(method, url, params={one["name"]: ["1", "1"]}, json={}))
                    assert status == 422 and "takes one value" in detail, (path, one)
    assert "both" in refusal(root("POST", "/v1/jobs?trials=1", json={"script": matmul(8), "trials": 2}))[1]


def test_jobs_are_filtered_by_several_values_by_sender_and_by_time_and_may_be_brief(db, root):
    done = stock(db, workload(matmul(8)), [1.0], sender="ci")
    running, queued = (jobs.submit(db, orders.order(sizes=(size,), sender="ada")) for size in (1, 2))
    orders.ledger(db).claim(running.id)

    def listed(**params):
        return [
            job["id"] for job in root("GET", "/v1/jobs", params=params).raise_for_status().json()["items"]
        ]

    assert listed(status=["queued", "running"]) == [queued.id, running.id] == listed(sender="ada")
    assert listed(sender="ci") == [done.id] and len(listed(since="2020-01-01")) == 3
    assert listed(since=(datetime.now(UTC) + timedelta(minutes=1)).isoformat()) == []
    whole, brief = (root("GET", f"/v1/jobs?brief={word}").json()["items"] for word in ("false", "true"))
    assert whole[2]["best"].keys() - brief[2]["best"].keys() == {
        "script",
        "definition",
        "source",
        "trace",
        "packing",
    }
    assert [job["finished_at"] is None for job in brief] == [True, True, False]


def test_a_batch_is_refused_whole_and_ends_only_with_its_last_job(db, root):
    scripts = [matmul(8, name="first"), matmul(9), matmul(8, name="again")]
    refused = root("POST", "/v1/batches", json={"scripts": [*scripts, "def ("]})
    assert refused.status_code == 422 and "scripts[3]" in refused.text
    assert "rows" in refusal(root("POST", "/v1/batches", json={"scripts": scripts, "shape": {"rows": 1}}))[1]
    files = [("scripts", (name, text)) for name, text in (("a.py", scripts[0]), ("bad.py", "x = (\n"))]
    assert "bad.py" in refusal(root("POST", "/v1/batches", files=files))[1]
    assert root("GET", "/v1/jobs").json()["items"] == []

    files[1] = ("scripts", ("two.py", "\ufeff" + "\n".join(scripts[1:]).replace("\n", "\r\n")))
    sent = root("POST", "/v1/batches?trials=2", files=files)
    first, second, again = sent.json()["jobs"]
    assert (sent.status_code, sent.json()["status"]) == (202, "queued")
    assert (first["id"], again["name"], second["trials_total"]) == (again["id"], "again", 2)

    def status():
        return root("GET", sent.headers["location"], params={"wait": 0.3}).json()["status"]

    jobs.cancel(db, second["id"])
    assert status() == "running"
    with db.write() as connection:
        jobs.end(connection, first["id"], "failed", error="no")
    assert status() == "failed"


def test_a_lookup_may_name_its_tvm_and_a_miss_says_where_there_is_a_result(db, root):
    function = workload(matmul(8))
    jobs.submit(db, orders.order(workload=function, sizes=()))
    orders.finish(db)
    asked = {"scripts": [matmul(8)], **TARGET}
    missed, found = (
        root("POST", "/v1/lookup", json=asked | more).json() for more in ({}, {"tvm_version": "1.0"})
    )
    assert missed["results"] == [None] and missed["elsewhere"] == [
        f"it has one under TVM 1.0, and not {tvm_version()}"
    ]
    assert found["results"][0]["tvm_version"] == "1.0"
    best = f"/v1/workloads/{function.key}/best"
    assert (
        "under TVM 1.0" in refusal(root("GET", best))[1] and root("GET", f"{best}?tvm_version=1.0").is_success
    )
    answered = root("POST", "/v1/jobs", json={"script": matmul(8), "tvm_version": "1.0"}).json()
    assert answered["best"]["id"] == found["results"][0]["id"]
    library = root("GET", f"/v1/results/{answered['best']['id']}/library")
    assert refusal(library) == (503, f"no live worker for {orders.DEVICE.name} has TVM 1.0, to build it")
