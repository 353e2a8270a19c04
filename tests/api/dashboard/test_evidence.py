"""What the pages say of a winner: why it won, what was checked, and whether it still stands."""

import html
import re

import pytest

from tests.support.orders import DEVICE
from tests.support.pages import chart_of, charts, one_database, part, points, words
from tests.support.samples import buffer, function, workload
from tests.support.stocked import matmul, model_of, stock
from tunery_core.gpus import catalogue_device
from tunery_db import models
from tunery_db.records import LOCAL

H100 = catalogue_device("h100", emulated=True)


pytestmark = one_database


def test_a_workloads_page_tells_how_the_winner_won(db, browser):
    job = stock(db, workload(matmul(96)), [8.0, None, 2.0, 4.0], text="segfault")
    page = browser.page(f"/workloads/{job.workload}")
    _, roofline, search, *fields = charts(page)
    assert points(roofline, "winner") == [pytest.approx((2 * 96**3 / (12 * 96**2), 2 * 96**3 / 2e6))]
    assert points(search, "steps")[:3] == [(1, 8.0), (3, 2.0), (4, 2.0)]
    assert [x for x, _ in points(search, "failed")] == [2]
    tile = fields[1]
    assert [name[:2] for name in tile["x"]["names"]] == ["8\N{MULTIPLICATION SIGN}", "32"]
    assert [(round(x), y) for x, y in points(tile, "trial")] == [(0, 8.0), (0, 4.0), (1, 2.0)]
    for expected in (
        "1 failed trial crashed segfault Trial #2",
        "took 8.00 ms and the winner 2.00 ms",
        "an assumed 3 GHz",
    ):
        assert expected in words(page)


def leaders(page):
    table = re.search(r'aria-label="The leaders".*?<tbody>(.*?)</tbody>', page, re.S)[1]
    return list(map(words, table.split("</tr>")[:-1]))


def test_a_winner_whose_trial_was_slow_leads_by_its_final_and_its_gain_is_from_there(db, browser):
    job = stock(db, workload(matmul(96)), [2.76, 2.1, 2.2, 2.3, 2.8], final={0: 1.5, 1: 1.6, 4: 1.44})
    page = browser.page(f"/workloads/{job.workload}")
    assert (part(page, "latency"), part(page, "gain")[:4]) == ("1.44 ms", "1.04")
    assert float(browser.rows()[0]["gain"]) == 1.5 / 1.44
    for shown in (page, browser.page(f"/jobs/{job.id}")):
        first, second, *_, last = leaders(shown)
        assert first == "#5 1.44 ms 2.80 ms winner" and second.startswith(
            "#1 1.50 ms 2.76 ms first candidate"
        )
        assert last.startswith("#4 \N{EN DASH} 2.30 ms")
        assert {y for _, y in points(chart_of(shown, "The rounds"), "round")} == {1.44}
    assert "side by side 1.44 ms 1.50 ms 1.04" in part(page, "compare")
    # These two never ran side by side, so no ratio is given.
    assert "\N{MULTIPLICATION SIGN} A" not in part(browser.page(f"/workloads/{job.workload}?b=3"), "compare")
    assert "Side by side, the first candidate took 1.50 ms" in words(page)
    assert "Trial #99 is not among" in browser.page(f"/workloads/{job.workload}?b=99")
    assert browser.get(f"/v1/jobs/{job.id}/races").json()["final"]["entrants"][0]["ms"] == 1.44


def test_the_compared_pair_is_the_one_that_the_gain_is_from(db, browser):
    one, other, third = ({"rule": "r", "tile": size} for size in (1, 2, 3))
    stock(db, workload(matmul(8)), [5.0, 1.0], hints=[one, other])
    job = stock(db, workload(matmul(8)), [3.0, 1.5], hints=[third, other], final={0: 1.6, 1: 0.8})
    page = browser.page(f"/workloads/{job.workload}")
    assert [row[:2] for row in leaders(page)[:2]] == re.findall(r"selected>(#\d)", page) == ["#4", "#3"]
    assert part(page, "gain")[:4] == "2.00" and "side by side 800 µs 1.60 ms 2.00" in part(page, "compare")


def test_a_field_that_some_hints_omit_is_plotted_and_marked_and_fragments_are_whole(db, browser):
    hints = [{"rule": "r", "prefetch": 16}, {"rule": "r"}]
    fragment = {
        "buffer": "tiles",
        "family": "wgmma",
        "shape": [64, 64, 16],
        "dtype": "float16",
        "layout": None,
    }
    facts = {"fragments": [fragment | {"role": role} for role in ("a", "b", "accumulator")]}
    job = stock(db, workload(matmul(8)), [2.0, 1.0], hints=hints, facts=facts)
    page = browser.page(f"/workloads/{job.workload}")
    assert chart_of(page, "latency by prefetch")["x"]["names"] == ["not set", "16"]
    assert '<span class="changed"><i>prefetch</i> not set' in page and "prefetch 16" in leaders(page)[1]
    assert "prefetch not set 16" in part(page, "compare")
    assert [f"float16, role {role} " in part(page, "compare") for role in ("a", "b", "accumulator")] == [
        True
    ] * 3
    assert "float16 \N{EN DASH} accumulator" in words(page) and "{" not in part(page, "compare")


def test_a_kernel_that_reads_one_row_is_charged_that_row(db, browser):
    body = "for j in range(1024):\n    B[j] = A[7, j] * T.float32(2)"
    job = stock(db, workload(function(f"{buffer('A', (65536, 1024))}, {buffer('B', (1024,))}", body)), [1e-3])
    assert float(browser.rows()[0]["gbs"]) == pytest.approx(2 * 4096 / 1e3)
    assert float(re.search(r"reaches (\S+)%", words(browser.page(f"/workloads/{job.workload}")))[1]) < 100
    stock(db, workload(matmul(4096)), [1e-3])
    assert "above the nominal ceiling" in browser.page(f"/workloads/{workload(matmul(4096)).key}")


def test_one_sentence_says_what_was_checked_and_a_plan_never_looks_checked(db, browser):
    timed, whole = (stock(db, workload(matmul(8)), [1.0], device) for device in (DEVICE, H100))
    plan = stock(db, workload(matmul(16)), [2.0, 1.0], H100, coverage=None)
    said = {
        f"ran on {DEVICE.name}, all of its output matched the reference, and it was timed there": timed,
        "emulator and never on a GPU, all of its output matched the reference, and nothing was timed": whole,
        "never ran, so none of its output was compared and nothing was timed": plan,
    }
    for sentence, job in said.items():
        for path in (f"/jobs/{job.id}", f"/workloads/{job.workload}?device={job.device}"):
            assert sentence in part(page := browser.page(path), "checked"), path
            assert ("only compiled" in page) == (job is plan)
            assert job is not plan or not re.search(r'badge good">ok|"passed"', html.unescape(page))
    for job, look in ((timed, "good"), (whole, "warn"), (plan, "unchecked")):
        model = models.save(db, model_of("net", (job, 1)), LOCAL)
        assert f'id="checked" class="notice {look}"' in (page := browser.page(f"/models/{model.id}"))
    assert part(page, "checked").startswith("No kernel has a checked result")
    for path in ("/", "/jobs", "/results?kind=emulated"):
        looks = re.findall(r'badge phrase (\w+)">([^,]*)', browser.page(path))
        assert looks == [("unchecked", "unchecked plan"), ("warn", "checked in the emulator")], path


def test_an_admin_withdraws_a_result_on_its_page_and_its_schedule_is_marked_from_then_on(db, browser):
    slower = stock(db, workload(matmul(8)), [3.0], text="slower")
    job = stock(db, workload(matmul(8)), [1.0], text="faster")
    path, withdrawal = f"/workloads/{job.workload}", f"/results/{job.best.id}/withdraw"
    model = models.save(db, model_of("net", (job, 1)), LOCAL)
    browser.sign_in(db, "ada", "submit")
    assert withdrawal not in browser.page(path)
    browser.sign_in(db, "root", "admin")
    assert (
        withdrawal in browser.page(path) and browser.send_form(withdrawal, {"reason": " "}).status_code == 422
    )
    for _ in range(2):
        page = browser.send_form(f"{withdrawal}?next={path}", {"reason": "wrong <b>"}).text
    assert f"{job.best.id} was withdrawn by root: wrong <b>" in part(page, "withdrawn")
    assert part(page, "latency") == "3.00 ms" and f"/results/{slower.best.id}/withdraw" in page
    search = chart_of(page, "latency of")
    assert points(search, "withdrawn") == [(2, 1.0)] and {y for _, y in points(search, "steps")} == {3.0}
    assert "withdrawn" in leaders(browser.page(f"/jobs/{job.id}"))[0]
    assert words(browser.page("/audit?action=withdraw")).count("wrong <b>") == 1
    assert "after a withdrawal" in browser.page("/changes")
    page = browser.page(f"/models/{model.id}")
    assert "matmul is no longer served" in part(page, "gone") and "notice good" not in page
