"""The pages of what real workers made, and of a team's servers behind a proxy."""

import contextlib
import html
import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.support import commands, servers, standin
from tests.support.chromium import sign_in, tab
from tests.support.pages import chart_of, part, points, words
from tests.support.proxy import https_proxy
from tests.support.samples import CPU, buffer, function, sample
from tests.support.stocked import matmul
from tunery_core.upkeep import TokenRequest
from tunery_db import tokens
from tunery_db.database import Database

DIVIDING = function(
    ", ".join(
        [
            buffer("table", (3, 8), "int32"),
            buffer("rows", ("m",), "int32"),
            *(buffer(name, ("m", 8), "int32") for name in ("d", "out")),
        ]
    ),
    """
m = T.int32()
for i, j in T.grid(m, 8):
    with T.sblock("d"):
        vi, vj = T.axis.remap("SS", [i, j])
        out[vi, vj] = table[rows[vi] + 2, vj] // d[vi, vj]
""",
)


@pytest.fixture(scope="module")
def tune(tmp_path_factory):
    """On a server that has this CPU and a stand-in for a GPU. Gives the ended job and its workload's page."""
    home = tmp_path_factory.mktemp("integration")
    machine = standin.environment(home / "driver") | {"CUDA_VISIBLE_DEVICES": "0"}
    with (
        commands.server(TUNERY_HOME=str(home), **machine) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=280) as http,
    ):
        servers.wait_until(lambda: len(http.get("/v1/workers").json()["items"]) == 2)

        def tuned(script, **options):
            id = http.post("/v1/jobs", json={"script": script, **options}).raise_for_status().json()["id"]
            job = http.get(f"/v1/jobs/{id}?wait=250").json()
            assert job["status"] == "succeeded", job["error"]
            link = re.search(r'href="(/workloads/[^"]*)"', http.get(f"/jobs/{id}").text)[1]
            return job["best"], http.get(html.unescape(link)).raise_for_status().text

        yield tuned


def run_program(page):
    code = re.search(r'aria-label="the snippet".*?<code>(.*?)</code>', page, re.S)[1]
    exec(program := html.unescape(re.sub(r"<[^>]*>", "", code)), names := {})
    return program, names


@pytest.mark.thorough
def test_a_gpus_timed_result_stands_on_its_cards_roofline(tune):
    best, page = tune(matmul(32, "float16"), target="cuda", trials=2)
    assert (
        f"ran on {best['device']}, all of its output" in part(page, "checked")
        and "stand-in" in best["device"]
    )
    roofline = chart_of(page, "Roofline")
    assert points(roofline, "winner") == [
        pytest.approx((2 * 32**3 / (6 * 32**2), 2 * 32**3 / best["latency_ms"] / 1e6))
    ]
    # The stand-in's memory has 256 bits at 2 GHz, on both edges.
    assert "128 GB/s" in words(page) and points(chart_of(page, "The rounds"), "round")


@pytest.mark.thorough
def test_a_result_that_packs_says_so_and_its_program_runs(tune):
    script = sample("gemv_int4").replace(
        '{"tirx.noalias": True', '{"layout_free_buffers": [1], "tirx.noalias": True'
    )
    lanes = CPU.vector_bytes // 4
    hint = {"rule": "cpu_quantized", "block": [1, 8 * lanes], "step": [1, 2 * lanes], "vectorize": lanes}
    best, page = tune(script, target="cpu", hints=[hint | {"weight_transform": 1}], pack=True)
    assert best["packing"] and "It packs parameter 1" in page and ">packed<" in page
    program, names = run_program(page)
    assert "pack=True" in program and names["result"].id == best["id"] and names["arguments"][-1].all()


@pytest.mark.thorough
def test_the_program_has_the_users_names_and_gives_no_zero_divisor_or_stray_index(tune):
    best, page = tune(DIVIDING, target="cpu", shape={"m": 5}, trials=1)
    program, names = run_program(page)
    assert "shape={'m': 5}" in program and "n0" not in program and "# out, written" in program
    assert names["result"].id == best["id"] and (names["arguments"][-1] == 1).all()


@pytest.mark.thorough
def test_one_session_holds_on_two_replicas_behind_an_https_proxy(
    chromium, postgresql_url, redis_url, tmp_path
):
    team = {"TUNERY_DATABASE_URL": postgresql_url, "TUNERY_REDIS_URL": redis_url}
    with contextlib.ExitStack() as stack:
        db = stack.enter_context(contextlib.closing(Database(postgresql_url)))
        token = tokens.create(db, TokenRequest(name="ada", role="submit")).secret
        replicas = [stack.enter_context(servers.api_process(team)).url for _ in range(2)]
        stack.enter_context(commands.worker(**team))
        url, asked = stack.enter_context(https_proxy(tmp_path, replicas))
        page = stack.enter_context(tab(chromium, url, ignore_https_errors=True))
        sign_in(page, token, "/submit")
        ((secure, hidden),) = ((cookie["secure"], cookie["httpOnly"]) for cookie in page.context.cookies())
        assert secure and hidden
        page.get_by_label("Script", exact=True).fill(matmul(16))
        page.get_by_label("Trials").fill("1")
        asked.clear()
        page.get_by_role("button", name="Tune").click()
        expect(page.locator("#status")).to_have_text("succeeded")
        page.get_by_role("link", name="Open the winner").click()
        expect(page.locator("#use")).to_contain_text(f"Client('{url}'")
        assert set(asked) == set(replicas)
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        (cookie,) = page.context.cookies()
        for replica in replicas:
            reply = httpx.get(
                f"{replica}/jobs", headers={"Cookie": f"tunery_session={cookie['value']}"}, trust_env=False
            )
            assert reply.headers["location"].startswith("/sign-in")
