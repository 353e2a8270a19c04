"""Every route and every page, asked with all that an outsider might have picked up."""

import html
import itertools
import re
from types import SimpleNamespace

import pytest

from tests.support import orders
from tests.support.samples import workload
from tests.support.site import site_on
from tests.support.stocked import VERSIONS, matmul, model_of, stock
from tunery_api.dashboard.site import PAGES
from tunery_core.devices import cpu_device
from tunery_db import fleet
from tunery_db.tables import tasks

# Each is in one project's scripts, names or jobs alone.
PRIVATE = matmul(7717, name="hush_private")
SHARED = 'hush_rows = TypeVar("hush_rows")\n' + (
    matmul(24, name="hush_shared")
    .replace("A: T.Buffer((24,", "A: T.Buffer((hush_rows,")
    .replace("C: T.Buffer((24,", "C: T.Buffer((hush_rows,")
    .replace("T.grid(24,", "T.grid(hush_rows,")
    .replace("vk] * B", "vk] * hush_b")
    .replace("B: T", "hush_b: T")
)
OPEN = SHARED.replace("hush", "open")
NEW_DEVICE = cpu_device("New", "avx2", 2)


@pytest.fixture
def team(db):
    """`hush` has tuned, retuned, failed and batched, and is running. `open` has one of its functions too."""
    with site_on(db) as user:
        theirs = {"project": "hush", "sender": "hush_user"}
        owner = user("hush_user", "submit", "hush")
        private, shared = workload(PRIVATE), workload(SHARED, hush_rows=8)
        made = [
            stock(db, private, [3.0, None], **theirs),
            stock(db, private, [2.0], **theirs),
            stock(db, private, [None], error="hush failure", **theirs),
            stock(db, shared, [3.0], sizes=(8,), **theirs),
            stock(db, shared, [2.5], sizes=(6163,), **theirs),
            stock(db, shared, [1.0], sizes=(8,), given_inputs=True, project="hush", sender="same name"),
        ]
        own = stock(db, workload(OPEN, open_rows=8), [4.0], sizes=(8,), project="open", sender="open_user")
        made.append(stock(db, shared, [2.0], sizes=(8,), **theirs))
        for device in (orders.DEVICE, NEW_DEVICE):
            fleet.heartbeat(db, f"worker of {device.name}", device, VERSIONS, False)
        asked = {"target": orders.DEVICE.name, "retune": True}
        batch = owner(
            "POST", "/v1/batches", json={"scripts": [PRIVATE, SHARED], "shape": {"hush_rows": 8}, **asked}
        )
        flying = [job["id"] for job in batch.raise_for_status().json()["jobs"]]
        with db.write() as connection:
            held = {"worker": f"worker of {orders.DEVICE.name}", "lease_until": 1e12}
            connection.execute(tasks.update().where(tasks.c.job == flying[0]).values(held))
        model = owner(
            "POST", "/v1/models", json=model_of("hush_model", (made[1], 1), (made[3], 2)).model_dump()
        )
        ids = [model.json()["id"], *(job.id for job in made), *flying, batch.json()["id"], owner.token.id]
        results = [job.best.id for job in made[:2]] + [made[5].best.id]
        yield SimpleNamespace(
            user=user,
            private=private.key,
            shared=shared.key,
            own=own,
            ids=[*ids, *results],
            results=results,
            jobs=[job.id for job in made[:3]] + flying[:1],
        )


def requests(ask, team):
    """Those that change nothing come first."""
    targets = [{"target": device.name} for device in (orders.DEVICE, NEW_DEVICE)]
    values = [*team.ids, team.private, team.shared, team.own.id, team.own.best.id, "hush_user"]
    queries = [
        {},
        {"project": "*"},
        {"project": "hush"},
        {"name": "hush_private"},
        {"name": "hush_shared"},
        {"name": "hush_model"},
    ]
    queries += [{"workload": key} for key in (team.private, team.shared)] + [{"sender": "hush_user"}]
    queries += [{"device": orders.DEVICE.name}, *targets, *({**one, "shape": "n0=8"} for one in targets)]
    bodies = [
        *({"scripts": [OPEN], "shape": {"open_rows": 8}, **target} for target in targets),
        {"scripts": [matmul(7717)], **targets[0]},
        {"script": OPEN, "shape": {"open_rows": 8}, "retune": True, **targets[0]},
        {"workloads": [team.private], **targets[0]},
        {"ids": team.ids},
        {**targets[1], "project": ["*"]},
        {"name": "minted", "role": "admin", "projects": ["*"]},
        {"reason": "none"},
        {"older_than_days": 0},
        {"entries": []},
        {"default": True},
        model_of("open_model", (team.own, 1)).model_dump(),
        *(
            model_of("open_model", (team.own, 1), {"name": "k", kind: id}).model_dump()
            for kind, id in (("job", team.jobs[0]), ("result", team.results[1]))
        ),
        *targets,
    ]
    paths = ask("GET", "/openapi.json").json()["paths"]
    operations = [(method.upper(), path, one) for path in paths for method, one in paths[path].items()]
    for method, path, operation in sorted(operations, key=lambda o: (o[0] != "GET", o[0] == "DELETE")):
        takes = {parameter["name"] for parameter in operation.get("parameters", ())}
        options = [
            {"params": query | ({"wait": 0} if "wait" in takes else {})}
            for query in queries
            if query.keys() <= takes
        ]
        if "requestBody" in operation:
            # Whoever sends a script has it, and gets a job of their own.
            options = [{"json": body} for body in bodies if path != "/v1/batches" or "7717" not in str(body)]
        for value, option in itertools.product(values if "{" in path else [""], options):
            yield method, re.sub(r"\{\w+\}", value, path), option
        if method == "GET" and path == "/healthz":
            yield from pages(values, team)


def pages(values, team):
    queries = ["", "?q=hush", f"?q=%23{team.private}", f"?q={team.results[1]}", f"?workload={team.private}"]
    queries += [f"?workload={team.shared}", "?project=hush", "?project=*", "?sizes=6163", "?status=failed"]
    for page in (page for page in PAGES if page.method == "GET"):
        for value in values if "{" in page.path else [""]:
            path = re.sub(r"\{\w+\}", value, page.path.replace("{part}", "source"))
            for query in queries if value in ("", team.shared) else [""]:
                yield "GET", path + query, {}


def revealed(ask, team, secrets, methods=None):
    """The secrets that some reply holds, other than by quoting its request."""
    found = {}
    for method, path, options in requests(ask, team):
        if methods and method not in methods:
            continue
        reply, texts = ask(method, path, **options), []
        assert reply.status_code < 500 or "/library" in path, (method, path, options, reply.text)
        texts.append(reply.text)
        while path == "/v1/dump" and reply.is_success and (cursor := reply.json()["next"]):
            texts.append((reply := ask(method, path, params=options["params"] | {"cursor": cursor})).text)
        text, sent = html.unescape("".join(texts)), f"{path} {options}"
        quoted = {*re.findall(r"hush\w*", sent), *(secret for secret in secrets if secret in sent)}
        # A reply that succeeds for another's id or key tells that it exists.
        if reply.is_success and (named := [s for s in secrets if f"/{s}" in path]):
            found.setdefault(named[0], (method, path))
        for secret in secrets:
            words = re.findall(r"hush\w*", text) if secret == "hush" else re.findall(rf"\b{secret}\b", text)
            if set(words) - quoted:
                found.setdefault(secret, (method, path, options, words[:3]))
    return found


@pytest.mark.every(2)
def test_an_admin_of_one_project_learns_nothing_of_another_and_changes_nothing_of_it(team):
    secrets = ["hush", "7717", team.private, *team.ids]
    insider, outsider = team.user("insider", "admin", "hush"), team.user("same name", "admin", "open")

    def state():
        listed = insider("GET", "/v1/jobs", params={"limit": 99}).json()["items"]
        return [
            (job["id"], job["status"], job["trials_done"])
            for job in listed
            if job["workload"] == team.private
        ]

    # So the search would find each of them.
    assert revealed(insider, team, secrets, ["GET"]).keys() == set(secrets)
    before = state()
    assert revealed(outsider, team, secrets) == {}
    assert (
        state() == before and insider("GET", f"/v1/workloads/{team.shared}").json()["name"] == "hush_shared"
    )
    assert insider("GET", f"/v1/results/{team.results[1]}").is_success


def test_lists_pages_and_metrics_hold_only_a_projects_own_shapes(team):
    outsider = team.user("outsider", "read", "open")
    for path in (
        "/results",
        "/results.csv",
        f"/workloads/{team.shared}",
        f"/v1/stale?target={NEW_DEVICE.name}",
    ):
        text = outsider("GET", path).text
        assert "open_shared" in text and not re.search(r"\b6163\b", text), path
    assert [change["name"] for change in outsider("GET", "/v1/changes").json()["items"]] == ["open_shared"]
    metrics = outsider("GET", "/metrics").text
    assert "tunery_jobs{" not in metrics and re.findall(r"tunery_trials_total\S+ (\S+)", metrics) == ["1.0"]
    assert "tunery_jobs{" in team.user("root", "admin")("GET", "/metrics").text


@pytest.mark.every(2)
def test_a_deleted_workload_is_in_no_reply_and_no_dump(team):
    root = team.user("root", "admin")
    root("POST", f"/v1/results/{team.results[0]}/withdraw", json={"reason": "slow"}).raise_for_status()
    assert root("DELETE", f"/v1/workloads/{team.private}").json()["results"] == 2
    found = revealed(root, team, ["hush_private", "7717", team.private, *team.jobs, team.results[1]])
    assert found == {}
