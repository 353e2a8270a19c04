"""The dashboard in Chromium, on a real server with a real worker."""

import contextlib
import csv
import io
import re

import pytest
from playwright.sync_api import expect

from tests.support import commands
from tests.support.chromium import NARROW, WIDE, Site, assert_accessible, sign_in
from tests.support.samples import ROOT, workload
from tests.support.servers import wait_until
from tests.support.stocked import matmul, model_of, stock
from tunery_core.devices import cpu_device
from tunery_core.gpus import catalogue_device
from tunery_db import deletion, fleet, jobs, models, summaries, tokens
from tunery_db.database import Database
from tunery_db.ledger import order_of
from tunery_db.records import Caller

MARKUP = "=1+1\"'></textarea></title></script><img id=injected src=x onerror=alert(1)>"
CLIPPED = """[...document.querySelectorAll('.number')]
    .filter(cell => cell.getBoundingClientRect().right > innerWidth)
    .map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    home = tmp_path_factory.mktemp("dashboard")
    with contextlib.closing(Database(f"sqlite:///{home}/tunery.db")) as db:
        named = workload(matmul(24, "float16")).model_copy(update={"name": MARKUP})
        device = cpu_device("Other", "avx2", 4).model_copy(update={"name": MARKUP})
        won = stock(db, named, [4.0, None, 2.0, 3.0], device, MARKUP, sender=MARKUP)
        failed = stock(db, named, [None], device, MARKUP, error=MARKUP)
        emulated = stock(
            db, named, [0.2, 0.1], catalogue_device("h100", emulated=True), MARKUP, coverage=0.00041
        )
        with db.read() as connection:
            queued = jobs.submit(db, order_of(connection, won.id))
        fleet.heartbeat(db, MARKUP, device, {MARKUP: MARKUP}, False, [MARKUP])
        page = f"/workloads/{named.key}"
        paths = ["/", "/results", "/jobs", "/workers", page, f"/jobs/{queued.id}", f"/jobs/{won.id}"]
        paths += [f"{page}?device=h100-emulated&code=source", "/results?kind=emulated"]
        paths += [f"/jobs/{failed.id}", f"/jobs/{emulated.id}", f"{page}?code=hint&b=2"]
        left, failure = (
            [{"name": MARKUP, "why": MARKUP}],
            {"error": MARKUP, "inputs": [MARKUP], "shapes": [{MARKUP: 1}]},
        )
        request = model_of(
            MARKUP, (won, 6), {"name": MARKUP, "problem": MARKUP, "output": MARKUP}, left=left, **failure
        )
        model = models.save(db, request, Caller(MARKUP, "submit"))
        models.save(db, model_of(MARKUP, (emulated, 6)), Caller(MARKUP, "submit"))
        paths += [f"/models/{model.id}", "/models", "/stale?device=h100-emulated"]
        with commands.server(TUNERY_HOME=str(home), TUNERY_ADMIN_TOKEN="0123456789abcdef" * 2) as url:
            wait_until(lambda: summaries.next_stale(db) is None, 200)
            yield Site(url, db, paths)


def submit(page, script, trials):
    page.goto("/submit")
    page.get_by_label("Script", exact=True).fill(script)
    page.get_by_label("Device").select_option(
        page.locator("option", has_text=re.compile(r"-2t$")).inner_text()
    )
    page.get_by_label("Trials").fill(str(trials))
    page.get_by_role("button", name="Tune").dblclick()


def test_sign_in_submit_watch_open_the_winner_filter_and_cancel(page, site):
    sign_in(page, site.token())
    submit(page, matmul(32, name="small"), 4)
    page.wait_for_url("**/jobs/*")
    page.evaluate("window.loadedOnce = true")
    assert int(page.locator("#done").inner_text()) < 4
    expect(page.locator("#status")).to_have_text("succeeded")
    expect(page.locator("#done")).to_have_text("4")
    expect(page.locator(".chart canvas")).to_have_count(2)
    expect(page.get_by_role("button", name="Withdraw")).to_have_count(0)
    assert page.evaluate("window.loadedOnce")

    best = jobs.get(site.db, page.url.rpartition("/")[2]).best
    page.get_by_role("link", name="Open the winner").click()
    # On a busy machine a mark follows.
    number, unit, *_ = page.locator("#latency").inner_text().split()
    assert float(number) * {"ms": 1, "µs": 1e-3, "ns": 1e-6}[unit] == pytest.approx(best.latency_ms, rel=0.01)
    assert page.locator("#code pre").text_content().strip() == best.script.strip()
    page.get_by_role("link", name="Assembly").click()
    expect(page.locator("#code pre")).to_contain_text(best.source[:200])
    page.get_by_label("Trial B").select_option(page.get_by_label("Trial A").input_value())
    expect(page.locator("#compare mark")).to_have_count(0)
    program = page.locator("#use pre").text_content()
    assert "def small(A: " in program
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_TOKEN", site.token("reader", "read"))
        exec(program, names := {})
    assert names["result"].id == best.id

    page.get_by_role("link", name="Results").click()
    rows = page.locator("#found tbody tr")
    expect(rows).to_have_count(2)
    page.get_by_label("Search").fill("32x32")
    page.get_by_label("Dtype", exact=True).select_option("float32")
    expect(page).to_have_url(re.compile(r"q=32x32.*dtype=float32"))
    expect(rows).to_have_count(1)
    page.get_by_role("link", name="Latency").press("Enter")
    expect(page).to_have_url(re.compile(r"q=32x32.*sort=latency"))
    expect(page.locator("[aria-sort] a")).to_have_text("Latency")
    expect(page.get_by_role("link", name="Latency")).to_be_focused()
    page.get_by_label("Search").fill("small")
    expect(page).to_have_url(re.compile(r"(?=.*q=small)(?=.*sort=latency)"))
    expect(rows).to_contain_text(["small"])
    expect(page.get_by_label("Search")).to_have_value("small")

    submit(page, matmul(40), 900)
    expect(page.locator("#status")).to_have_text("running")
    page.get_by_role("button", name="Withdraw my request").click()
    expect(page.locator("#status")).to_have_text("cancelled")


def test_an_error_points_at_its_line_and_keeps_what_was_typed(page, site):
    sign_in(page, site.token())
    script = "\n" + matmul(8).replace("A[vi, vk]", f"Z[vi, vk]  # {MARKUP}")
    submit(page, script, 7)
    expect(page.get_by_role("alert")).to_contain_text("Line 9:")
    expect(page.locator("mark")).to_contain_text(f"Z[vi, vk]  # {MARKUP}")
    box = page.get_by_label("Script", exact=True)
    assert (box.input_value(), page.get_by_label("Trials").input_value()) == (script, "7")
    assert box.evaluate("b => b.value.slice(b.selectionStart, b.selectionEnd)") == script.split("\n")[8]
    assert page.locator("#injected").count() == 0
    assert_accessible(page)


@pytest.mark.thorough
def test_markup_stays_text_on_every_page_and_a_formula_in_the_csv(page, site):
    sign_in(page, site.token())
    for path in site.paths:
        page.goto(path)
        assert MARKUP in page.locator("main").inner_text(), path
        assert page.locator("#injected").count() == 0, path
    page.goto(site.paths[6])
    chart = page.locator(".u-over").last
    box = chart.bounding_box()
    for height in range(0, 60, 10):
        chart.hover(position={"x": box["width"] / 8, "y": height})
        if page.locator(".tip").last.is_visible():
            break
    assert MARKUP in page.locator(".tip").last.inner_text()
    page.goto("/results")
    page.get_by_label("Search").fill(MARKUP)
    expect(page).to_have_url(re.compile("injected"))
    page.reload()
    assert page.locator("#injected").count() == 0
    with page.expect_download() as download:
        page.get_by_role("link", name="Download as CSV").click()
    (row,) = csv.DictReader(io.StringIO(download.value.path().read_text()))
    assert [row[column] for column in ("name", "device", "rule")] == [f"'{MARKUP}"] * 3
    assert (row["latency_ms"], row["estimated_ms"], row["gain"]) == ("2.0", "", "2.0")


@pytest.mark.parametrize(
    ("scheme", "window", "pages"),
    [
        ("light", WIDE, slice(4, 13, 8)),
        ("dark", NARROW, slice(6)),
        pytest.param("light", NARROW, slice(None), marks=pytest.mark.thorough),
        pytest.param("dark", WIDE, slice(None), marks=pytest.mark.thorough),
    ],
)
def test_axe_finds_nothing_serious_and_no_page_is_wider_than_its_window(page, site, scheme, window, pages):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size(window)
    page.goto("/sign-in")
    assert_accessible(page)
    red = int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 128) == (scheme == "dark")
    sign_in(page, site.token("root", "admin"))
    for path in ["/submit", *site.paths[pages], *["/audit", "/changes", "/docs"] * (pages == slice(None))]:
        page.goto(path)
        assert_accessible(page)
        assert window is WIDE or page.evaluate(CLIPPED) == [], path


def test_a_name_such_as_a_models_kernels_have_is_not_broken_in_a_crowded_table(page, site):
    page.set_viewport_size(NARROW)
    sign_in(page, site.token(), "/results")
    lines = page.locator("td > .name").first.evaluate(
        """name => {
            name.textContent = "fused_conv2d_add_relu";
            const range = document.createRange();
            range.selectNodeContents(name);
            return range.getClientRects().length;
        }"""
    )
    assert lines == 1


def test_it_works_by_keyboard_and_a_live_page_keeps_the_focus(page, site):
    def tab_to(text):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent.trim()") == text:
                assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none"
                return
        pytest.fail(f"Tab never reached {text}")

    page.goto(site.paths[5])
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type(site.token("root", "admin"))
    with page.expect_navigation():
        page.keyboard.press("Enter")
    tab_to("Open the workload")
    with site.db.read() as connection:
        jobs.submit(site.db, order_of(connection, site.paths[5].rpartition("/")[2]))
    expect(page.get_by_text("2 requests wait")).to_be_visible()
    expect(page.get_by_role("link", name="Open the workload")).to_be_focused()
    with page.expect_navigation():
        page.keyboard.press("Enter")
    tab_to("Hint fields")
    page.keyboard.press("Enter")
    tab_to("Hint")
    page.keyboard.press("Enter")
    expect(page.locator("#code pre")).to_contain_text('"tile": [32, 4]')
    expect(page.locator("#code-hint")).to_be_focused()


@pytest.mark.thorough
def test_a_revoked_token_is_signed_out_of_a_page_that_is_open(page, site):
    sign_in(page, site.token("leaver"), site.paths[5])
    tokens.revoke(site.db, "leaver")
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_live_page_says_when_it_is_paused_or_unanswered_and_a_workload_follows_its_results(page, site):
    mine, device = workload(matmul(12, name="followed")), cpu_device("Followed", "avx2", 4)
    path = f"/workloads/{stock(site.db, mine, [3.0], device).workload}"
    page.expects_failures = True
    page.clock.install()
    sign_in(page, site.token(), path)

    def until(shown):
        wait_until(lambda: page.clock.run_for(5000) or shown())

    page.locator("h1").select_text()
    stock(site.db, mine, [2.0], device)
    until(page.locator("#paused").is_visible)
    assert page.locator("#latency").inner_text().startswith("3.00")
    page.evaluate("getSelection().removeAllRanges()")
    until(lambda: page.locator("#latency").inner_text().startswith("2.00"))
    expect(page.locator("#paused")).to_be_hidden()
    held = []
    page.route(f"**{path}", lambda route: held.append(route))
    until(page.locator("#offline").is_visible)
    held[0].continue_()
    expect(page.locator("#offline")).to_be_hidden()
    page.unroute(f"**{path}")
    deletion.delete(site.db, mine.key, None, "root")
    until(page.get_by_text("There is no workload").is_visible)


def test_each_control_of_a_workload_keeps_what_the_others_have_chosen(page, site):
    sign_in(page, site.token(), site.paths[4])
    page.get_by_label("Trial B").select_option("4")
    expect(page).to_have_url(re.compile("b=4"))
    page.locator("#code-hint").click()
    expect(page).to_have_url(re.compile("(?=.*b=4)(?=.*code=hint)"))
    page.get_by_label("Trial A").select_option("1")
    expect(page).to_have_url(re.compile("(?=.*a=1)(?=.*b=4)(?=.*code=hint)"))


@pytest.mark.thorough
def test_the_form_keeps_its_script_through_a_dead_server_an_upload_and_a_sign_out(page, site):
    page.expects_failures = True
    page.clock.install()
    sign_in(page, token := site.token(), "/submit")
    box, alert, tune = (
        page.get_by_label("Script", exact=True),
        page.get_by_role("alert"),
        page.locator("button.primary"),
    )
    box.fill("# typed")
    held = []
    page.route("**/submit", lambda route: held.append(route), times=1)
    tune.click()
    wait_until(lambda: page.clock.run_for(5000) or held)
    expect(alert).to_contain_text("has not answered yet")
    held[0].fulfill(status=504)
    expect(alert).to_contain_text("504")
    for answer, cause in (
        (lambda route: route.abort(), "doesn't answer"),
        (lambda route: route.fulfill(status=502), "502"),
    ):
        page.route("**/submit", answer, times=1)
        tune.click()
        expect(alert).to_contain_text(cause)
    page.get_by_role("button", name="Fill in an example").click()
    expect(page.locator("#aside-1")).to_have_value("# typed")
    page.get_by_label("Or upload").set_input_files({"name": "net.onnx", "mimeType": "", "buffer": b""})
    expect(alert).to_contain_text("tunery tune net.onnx")
    page.get_by_label("Or upload").set_input_files(dump := ROOT / "examples/workloads/model_dump.py")
    expect(box).to_have_value(dump.read_text())
    page.get_by_label("Seconds").fill("9")
    page.get_by_role("link", name="Workers").click()
    page.go_back()
    expect(page.locator("#aside-2")).to_have_value("# typed")
    expect(page.get_by_label("Seconds")).to_have_value("9")
    # A file that never reached the box gives way to what is typed after it.
    page.route("**/submit", lambda route: route.abort(), times=1)
    page.get_by_label("Or upload").set_input_files({"name": "old.py", "mimeType": "", "buffer": b"# old"})
    expect(alert).to_contain_text("doesn't answer")
    box.fill(dump.read_text())
    (other := page.context.new_page()).goto("/")
    other.get_by_role("button", name="Sign out").click()
    expect(other.get_by_label("Token")).to_be_visible()
    tune.click()
    page.get_by_label("Token, to sign in again").fill(token)
    page.keyboard.press("Enter")
    expect(tune).to_have_text("Tune")
    page.get_by_label("Trials").press("Enter")
    expect(alert).to_contain_text("such as batch=16")
    expect(box).to_have_value(dump.read_text())
    expect(page.locator("#aside-2")).to_have_value("# typed")
