"""The dashboard's access rules and its figures, on both databases, without a browser."""

import contextlib
import html
import re

import pytest

from tests.support.orders import DEVICE, ROOT_USER
from tests.support.pages import (
    Browser,
    chart_of,
    charts,
    one_database,
    part,
    points,
    the_stricter_database,
    words,
)
from tests.support.samples import sample, workload
from tests.support.stocked import VERSIONS, matmul, stock
from tunery_api.dashboard.pages import results as results_page
from tunery_api.dashboard.site import PAGES
from tunery_core import limits
from tunery_core.gpus import catalogue_device
from tunery_core.upkeep import TokenRequest
from tunery_core.wire import every_item
from tunery_db import care, dumping, fleet, jobs, loading, names, tables, tokens
from tunery_db.database import Database
from tunery_db.views import bests as bests_view

H100 = catalogue_device("h100", emulated=True)
ROLES = ["read", "submit", "admin"]
pytestmark = pytest.mark.usefixtures("own_account")


@one_database
def test_every_page_with_every_role_a_revoked_token_and_none(db):
    needs = {
        (page.method, page.path): "read" for page in PAGES if not page.path.startswith(("/sign-", "/docs"))
    }
    needs |= {
        ("POST", path): "submit"
        for path in ("/submit", "/stale", "/jobs/{id}/withdraw", "/batches/{id}/withdraw")
    }
    needs |= {
        ("POST", "/jobs/{id}/stop"): "admin",
        ("POST", "/results/{result}/withdraw"): "admin",
        ("GET", "/audit"): "admin",
    }
    browser = Browser(db)
    assert not {path for _, path in needs} & set(browser.get("/openapi.json").json()["paths"])
    tokens.create(db, TokenRequest(name="first", role="admin"))
    for role in [None, *ROLES, "revoked"]:
        if role:
            browser.sign_in(db, role, role.replace("revoked", "admin"))
        if role == "revoked":
            tokens.revoke(db, role)
        for (method, template), needed in needs.items():
            ask = browser.get if method == "GET" else browser.send_form
            reply = ask(re.sub(r"\{\w+\}", "x", template), follow_redirects=False)
            if role not in ROLES and (method, template) == ("POST", "/submit"):
                assert reply.status_code == 401
            elif role not in ROLES:
                assert reply.headers["location"].startswith("/sign-in"), (template, role)
            else:
                allowed = ROLES.index(role) >= ROLES.index(needed)
                assert reply.status_code in ((200, 303, 404, 422) if allowed else (403,)), (template, role)
            assert "default-src 'none'" in reply.headers["content-security-policy"]
        assert browser.get("/v1/jobs").status_code == 401


@the_stricter_database
def test_a_session_holds_in_every_process_until_it_is_closed_or_expires(db, browser):
    signed = browser.sign_in(db, "ada", "read", "/sign-in?next=/jobs%3Fstatus%3Dfailed")
    assert signed.headers["location"] == "/jobs?status=failed"
    cookie = signed.headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and "=tunery_" not in cookie
    other = Browser(db)
    other.cookies = browser.cookies
    assert other.get("/jobs").url.path == "/jobs"
    browser.send_form("/sign-out")
    assert other.get("/jobs").url.path == "/sign-in"
    assert "not one of this server's" in words(browser.send_form("/sign-in", {"token": "guess"}).text)
    for elsewhere in ("//localhost:1", "/%5Clocalhost:1", "/%09/localhost:1", "http://localhost:1"):
        assert browser.sign_in(db, "ada", "read", f"/sign-in?next={elsewhere}").headers["location"] == "/"
    with db.write() as connection:
        connection.execute(tables.sessions.update().values(expires_at=0))
    assert browser.get("/jobs").url.path == "/sign-in"


@one_database
@pytest.mark.parametrize("with_tokens", [False, True])
def test_a_form_from_elsewhere_is_refused(db, browser, with_tokens):
    fleet.heartbeat(db, "w", DEVICE, VERSIONS, False)
    if with_tokens:
        browser.sign_in(db, "ada", "submit")
    form = {"script": matmul(8)}
    for forged in ({}, {"form_key": "0" * 64}, {"form_key": "é"}):
        assert browser.post("/submit", data=form | forged).status_code == 403
    for headers in ({"Origin": "http://localhost:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert browser.send_form("/submit", form, headers=headers).status_code == 403
    assert browser.get("/", headers={"Host": "tunery.test"}).status_code == (200 if with_tokens else 403)
    assert jobs.list_jobs(db, 9, None).items == []
    sent = browser.send_form("/submit", form, headers={"Origin": "http://localhost"})
    assert sent.url.path == f"/jobs/{jobs.list_jobs(db, 9, None).items[0].id}"


@one_database
def test_pages_and_the_api_share_a_users_rate(db, monkeypatch):
    monkeypatch.setattr(limits, "READ_RATE", (3, 0.001))
    browser = Browser(db)
    replies = [browser.get(path) for path in ("/v1/jobs", "/jobs", "/jobs", "/jobs", "/v1/jobs")]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 429, 429]
    assert int(replies[3].headers["retry-after"]) > 0


@the_stricter_database
def test_odd_urls_get_a_page_that_names_the_cause(db, browser):
    job = stock(db, workload(matmul(8)), [2.0, 1.0])
    page = f"/workloads/{job.workload}"
    expected = {
        404: [
            "/jobs/none",
            "/workloads/none",
            f"{page}?device=none",
            f"{page}?sizes=9",
            "/results/none/source",
            "/models/none",
            "/batches/none",
            "/jbos",
            "/jobs/none/more",
            "/sign-out",
        ],
        422: [
            "/results?sort=1",
            "/results?q=%00",
            f"/jobs?before={2**70}",
            "/changes?cursor=x",
            "/stale?cursor=x",
            "/stale?device=none",
            "/audit?action=x",
            f"/submit?workload={job.workload}&sizes=x",
        ]
        + [
            f"/results?after={place}"
            for place in (
                "x",
                '[NaN,"a","b"]',
                '["a","b","c"]',
                '["a"]&sort=name',
                r'["\u0000","b"]&sort=name',
            )
        ],
        200: [
            f"{page}?a={2**70}&b=-1&rule=none&skip=99",
            "/results?q=%25_%5C%FF&utm=1",
            f"/jobs?before={2**62}",
        ],
    }
    for status, paths in expected.items():
        for path in paths:
            reply = browser.get(path, headers={"Accept": "text/html"})
            assert (reply.status_code, reply.headers["content-type"][:9]) == (status, "text/html"), path
    assert browser.get("/v1/jbos", headers={"Accept": "text/html"}).json()["status"] == 404


@one_database
def test_an_empty_dashboard_shows_the_command_that_fills_it(browser):
    for path in ("/", "/results", "/jobs", "/models"):
        assert "TUNERY_SERVER=http://localhost tunery tune" in browser.page(path)
    assert "tunery worker" in browser.page("/workers")


def test_results_are_searched_filtered_sorted_and_paged(db, browser, monkeypatch):
    monkeypatch.setattr(results_page, "_ROWS", 2)
    stock(db, workload(matmul(100, name="Large")), [None, 8.0, 2.0])
    stock(db, workload(matmul(10, "float16", "half")), [1.0, 3.0])
    stock(db, workload(matmul(20, name="tie_a")), [1.0], DEVICE.model_copy(update={"name": "other"}))
    stock(db, workload(sample("transpose")), [3.0, 1.0])
    stock(db, workload(matmul(100)), [0.5], H100)
    (large,) = browser.rows("q=LARGE+100X100")
    figures = [float(large[column]) for column in ("latency_ms", "gflops", "gbs", "gain")]
    assert figures == pytest.approx([2.0, 2 * 100**3 / 2e6, 3 * 4 * 100**2 / 2e6, 4.0])
    assert (large["operator"], large["shapes"]) == ("gemm", "100x100, 100x100 to 100x100")
    filters = {"dtype=float16": ["half"], "device=other": ["tie_a"], "q=_": ["tie_a"], "q=%25": []}
    filters |= {"operator=layout+transform": ["main"], f"q=%23{large['workload'][:6]}": ["Large"]}
    filters[f"q={large['workload'].upper()}"] = ["Large"]
    assert {query: [row["name"] for row in browser.rows(query)] for query in filters} == filters
    assert [row["name"] for row in browser.rows("sort=gflops")] == ["Large", "tie_a", "half", "main"]
    monkeypatch.setattr(bests_view, "_FEW", 1)
    assert {query: [row["name"] for row in browser.rows(query)] for query in filters} == filters
    for query in ("sort=latency", "sort=gain&order=asc", "sort=device&order=desc", "sort=name", "sort=tuned"):
        link, seen = [None, f"/results?{query}"], []
        while link:
            page = browser.page(html.unescape(link[1]))
            seen += re.findall(r'href="/workloads/(\w+)', page)
            link = re.search(r'rel="next" href="([^"]*)"', page)
        assert seen == [row["workload"] for row in browser.rows(query)] and len(set(seen)) == 4


@one_database
def test_an_estimate_is_marked_and_shares_no_list_or_axis_with_a_timing(db, browser):
    timed = stock(db, workload(matmul(64, "float16")), [5.0, 3.0])
    emulated = stock(db, workload(matmul(64, "float16")), [0.777, 0.666], H100)
    assert [row["device"] for row in browser.rows()] == [DEVICE.name]
    (row,) = browser.rows("kind=emulated")
    assert [row[column] for column in ("latency_ms", "estimated_ms", "gflops", "gain")] == [
        "",
        "0.666",
        "",
        "",
    ]
    page = f"/workloads/{timed.workload}"
    paths = ["/", "/jobs", "/results", "/results?kind=emulated", f"/jobs/{emulated.id}", page]
    shown = " ".join(words(browser.page(path)) for path in [*paths, f"{page}?device={H100.name}"])
    assert set(re.findall(r"(?:666|777) µs (\S+)", shown)) <= {"estimate", "(estimate),", "(estimate)"}
    assert "666 µs estimate" in shown
    roofline, search, *_ = charts(browser.page(f"{page}?device={H100.name}"))
    assert (points(roofline, "winner"), search["y"]["label"]) == ([], "estimate, not timed")
    assert max(y for _, y in points(roofline, "roof")) == H100.gpu.tensor_tflops * 1000
    assert {y for _, y in points(chart_of(browser.page(page), "latency of"), "trial")} == {5.0, 3.0}


@one_database
def test_a_sampled_result_says_so_wherever_it_is_shown(db, browser):
    job = stock(db, workload(matmul(64, "float16")), [0.666], H100, coverage=0.0129)
    assert [row["coverage"] for row in browser.rows("kind=emulated")] == ["0.0129"]
    for path in ("/", "/jobs", "/results?kind=emulated"):
        assert "emulated on 1.2% of the output" in words(browser.page(path)), path
    for path in (f"/jobs/{job.id}", f"/workloads/{job.workload}"):
        assert "1.2% of its output matched" in part(browser.page(path), "checked"), path


@pytest.mark.every(2)
def test_the_list_follows_a_new_best_a_withdrawal_and_pruning(db, browser):
    def listed():
        return [(float(row["latency_ms"]), row["gain"]) for row in browser.rows()]

    first = stock(db, workload(matmul(8)), [12.0, 9.0, 8.0, 7.0, 6.0, 4.0])
    assert listed() == [(4.0, "3.0")]
    assert care.prune(db, 0) == 1
    second = stock(db, workload(matmul(8)), [3.0], pack=True)
    assert listed() == [(3.0, "1.0")]
    care.withdraw(db, second.best.id, ROOT_USER, "wrong", lambda order: order)
    assert [latency for latency, _ in listed()] == [4.0]
    assert browser.get(f"/results/{second.best.id}/schedule").status_code == 404
    care.withdraw(db, first.best.id, ROOT_USER, "wrong", lambda order: order)
    assert listed() == []
    assert "There is no result" in browser.page(f"/workloads/{first.workload}")


@the_stricter_database
def test_a_dump_that_is_loaded_while_the_list_is_open_shows_as_it_did(db, browser, tmp_path):
    with contextlib.closing(Database(f"sqlite:///{tmp_path / 'source.db'}")) as source:
        stock(source, workload(matmul(8)), [6.0, 2.0])
        expected = Browser(source).rows()
        entries = every_item(lambda cursor: dumping.dump_page(source, cursor))
    for entry in entries:
        loading.load(db, [entry])
        rows = browser.rows()
    assert rows == expected and rows[0]["gain"] == "3.0"


@one_database
def test_a_workload_that_tvm_no_longer_reads_is_still_shown(db, browser):
    job = stock(db, workload(matmul(8)).model_copy(update={"script": "<b>?"}), [1.0])
    assert [(row["latency_ms"], row["gflops"]) for row in browser.rows()] == [("1.0", "")]
    assert "<b>" not in browser.page(f"/workloads/{job.workload}")


@pytest.mark.every(2)
def test_a_search_finds_every_name_and_key_and_whole_numbers_and_sizes_are_in_order(db, browser):
    dynamic = workload(sample("matmul_f16_dynamic"), m=8).model_copy(update={"name": "first"})
    for size in (80, 256, 8, 16):
        job = stock(db, dynamic, [size], sizes=(size,))
    # Together they are more than an index can hold.
    for number in range(30):
        later = dynamic.model_copy(update={"name": f"later_{number}_{'z' * 90}", "symbols": ("rows",)})
        with db.write() as connection:
            names.add_name(db, connection, "default", later)
    stock(db, workload(matmul(18, name="apart")), [0.5], H100)

    def found(query):
        return [row["shape"] for row in browser.rows(f"sort=name&q={query}")]

    every = ["m=8", "m=16", "m=80", "m=256"]
    assert [found(query) for query in ("", "later_29", dynamic.key[:6], f"%23{dynamic.key[:2]}")] == [
        every
    ] * 4
    assert [found(query) for query in ("m=8", "rows=8", "8x128", "ows=8")] == [["m=8"]] * 3 + [[]]
    assert found(job.best.id[:8]) == ["m=16"]
    assert "among the emulated results" in part(browser.page("/results?q=apart"), "elsewhere")
    assert "among the timed results" in part(browser.page("/results?q=first&kind=emulated"), "elsewhere")
    assert 'id="elsewhere"' not in browser.page("/results?q=first")
