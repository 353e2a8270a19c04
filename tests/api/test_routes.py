import json

import httpx
import pytest

from tests.support import commands
from tests.support.samples import buffer, function, paths, sample

SUM_ROWS, DYNAMIC = sample("sum_rows"), sample("matmul_f16_dynamic")
REFUSED = {
    "calls_native_code": ("T.call_extern is not allowed", 11),
    "calls_python": ("is not allowed", 11),
    "missing_bracket": ("not valid Python", 5),
    "no_function": ("no top-level function", None),
    "reads_past_the_end": ("A is read out of bounds", 12),
    "too_large": ("A is too large", 2),
    "undefined_buffer": ("B is not defined", 12),
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("server"))
    with (
        commands.server(TUNERY_HOME=home) as url,
        httpx.Client(base_url=url, timeout=200, trust_env=False) as http,
    ):
        yield http


def problem(response, status):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status and "Traceback" not in response.text
    return response.json()


def tuned(api, script, **options):
    posted = api.post("/v1/jobs", json={"script": script, "trials": 2, **options})
    return api.get(posted.headers["location"], params={"wait": 150}).json()


def test_curl_and_a_poll_give_the_best_schedule(api):
    url = str(api.base_url).rstrip("/")
    (path,) = [path for path in paths("check") if path.stem == "sum_columns"]
    status, posted = commands.curl(f"{url}/v1/jobs?trials=3", "--data-binary", f"@{path}")
    assert (status, posted["cached"], posted["best"]) == (202, False, None)
    _, job = commands.curl(f"{url}/v1/jobs/{posted['id']}?wait=150")
    assert (job["status"], job["trials_done"], job["best"]["verified_on"]) == ("succeeded", 3, "device")
    assert job["best"]["latency_ms"] > 0 and "T.vectorized" in job["best"]["script"] and job["best"]["source"]
    assert commands.curl(f"{url}/v1/workloads/{job['workload']}/best?target=&shape=") == (200, job["best"])

    first = api.get(f"/v1/jobs/{job['id']}/trials", params={"limit": 2}).json()
    rest = api.get(f"/v1/jobs/{job['id']}/trials", params={"cursor": first["next"]}).json()
    (worker,) = api.get("/v1/workers").json()["items"]
    assert [trial["worker"] for trial in first["items"] + rest["items"]] == [worker["id"]] * 3
    devices = api.get("/v1/devices").json()["items"]
    assert [device["name"] for device in devices if device["kind"] == "cpu"] == [job["device"]]
    assert job["workload"] in [found["key"] for found in api.get("/v1/workloads?name=main").json()["items"]]


def test_an_emulated_job_answers_only_a_lookup_that_asks_for_emulation(api):
    posted = api.post("/v1/jobs?target=a100&emulate=true", content=sample("softmax"))
    job = api.get(posted.headers["location"], params={"wait": 150}).json()
    best, trials = job["best"], api.get(f"/v1/jobs/{job['id']}/trials").json()["items"]
    assert (best["device"], best["latency_ms"], best["verified_on"]) == ("a100-emulated", None, "emulator")
    assert "__global__" in best["source"] and best["target"]["arch"] == "sm_80" and 1 < len(trials) <= 4
    for trial in trials:
        assert (trial["status"], trial["latency_ms"], trial["timings_ms"]) == ("ok", None, [])
        assert trial["resources"]["registers"] > 0 and trial["versions"]["nvrtc"].startswith("13.")
    path = f"/v1/workloads/{job['workload']}/best"
    assert api.get(path, params={"target": "a100", "emulate": True}).json() == best
    statuses = [api.get(path, params={"target": t}).status_code for t in ("auto", "a100", "a100-emulated")]
    assert statuses == [404, 404, 422]
    problem(api.get(path, params={"target": "t4", "emulate": True}), 404)
    assert api.post("/v1/jobs?target=a100&emulate=true", content=sample("softmax")).json()["cached"]
    # What needs no packing also serves whoever allows it, but is no search among the hints that pack.
    assert api.get(path, params={"target": "a100", "emulate": True, "pack": True}).json() == best
    packing = api.post("/v1/jobs?target=a100&emulate=true&pack=true", content=sample("softmax")).json()
    api.post(f"/v1/jobs/{packing['id']}/cancel")
    assert (packing["pack"], packing["cached"], job["pack"], best["packing"]) == (True, False, False, None)


def test_other_names_are_answered_from_the_database_and_other_meanings_are_not(api):
    job = tuned(api, SUM_ROWS)
    renamed = "# mine\n" + SUM_ROWS.replace("A_red", "total").replace("def main", "def rows")
    again = api.post("/v1/jobs?trials=2", content=renamed)
    assert (again.status_code, again.json()["cached"], again.json()["trials_done"]) == (200, True, 0)
    assert again.json()["best"] == job["best"]
    others = [
        SUM_ROWS.replace(*change) for change in (("1024", "1025"), ("float32", "float64"), ("(0.0)", "(1.0)"))
    ]
    found = api.post("/v1/lookup", json={"scripts": [*others, renamed]}).json()["results"]
    assert found == [None, None, None, job["best"]]


def test_a_shape_is_given_in_the_callers_names(api):
    posted = api.post("/v1/jobs?shape=m=16&trials=1", content=DYNAMIC).json()
    job = api.get(f"/v1/jobs/{posted['id']}?wait=150").json()
    scripts = [
        DYNAMIC.replace("(m", "(rows").replace('m = TypeVar("m")', 'rows = TypeVar("rows")'),
        sample("sum_all"),
    ]
    renamed, other = api.post("/v1/lookup", json={"scripts": scripts, "shape": {"rows": 16}}).json()[
        "results"
    ]
    assert (job["best"]["shape"], renamed["shape"], renamed["id"], other) == (
        {"m": 16},
        {"rows": 16},
        job["best"]["id"],
        None,
    )
    assert api.get(f"/v1/workloads/{job['workload']}/best?shape=rows=16").json() == renamed
    problem(api.get(f"/v1/workloads/{job['workload']}/best?shape=m=17"), 404)
    assert "m=16" in problem(api.post("/v1/jobs", content=DYNAMIC), 422)["detail"]


def test_a_request_in_flight_is_joined_and_one_cancel_does_not_end_it(api):
    first, second = (api.post("/v1/jobs?trials=500", content=sample("matmul_f32")).json() for _ in range(2))
    assert first["id"] == second["id"]
    assert api.get(f"/v1/jobs/{first['id']}?wait=0.2").json()["status"] in ("queued", "running")
    assert [api.post(f"/v1/jobs/{first['id']}/cancel").json()["status"] == "cancelled" for _ in range(2)] == [
        False,
        True,
    ]


def test_refused_scripts_get_a_cause_and_a_line_and_store_nothing(api):
    before = api.get("/v1/jobs?limit=1").json(), api.get("/v1/workloads").json()
    scripts = {path.read_bytes(): REFUSED[path.stem] for path in paths("refused")}
    scripts[b""] = ("empty", 1)
    scripts[function(buffer("A", (1,)), "A[0] = " + "(" * 9000 + "1" + ")" * 9000).encode()] = (
        "nested too deeply",
        3,
    )
    for script, (cause, line) in scripts.items():
        for body in ({"content": script}, {"json": {"script": script.decode()}}):
            refusal = problem(api.post("/v1/jobs", **body), 422)
            assert cause in refusal["detail"] and refusal.get("line") == line
    assert (api.get("/v1/jobs?limit=1").json(), api.get("/v1/workloads").json()) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"trials": 0}, "trials"),
        ({"trails": 3}, "trails"),
        ({"seconds": -1}, "seconds"),
        ({"shape": {"m": -1}}, "shape.m"),
        ({"hints": []}, "hints"),
        ({"hints": [{"rule": "cpu_general", "tile": 3}]}, "tile"),
        ({"target": "h100"}, "add --emulate"),
        ({"emulate": True}, "use one of t4, a100"),
        ({"target": "h100-emulated"}, "add --emulate"),
        ({"target": "sparc"}, "unknown target"),
        ({"script": 7}, "script"),
    ],
)
def test_a_bad_option_is_named(api, options, cause):
    assert cause in problem(api.post("/v1/jobs", json={"script": SUM_ROWS, **options}), 422)["detail"]


def test_every_other_error_is_a_problem_document_too(api):
    as_json = {"Content-Type": "application/json"}
    for body in (
        b"{",
        b"[]",
        b"[" * 100_000,
        b"\xff",
        b'{"script": "\\ud800"}',
        b'{"script": "x", "\\ud800": 1}',
    ):
        problem(api.post("/v1/jobs", content=body, headers=as_json), 422)
    problem(api.post("/v1/jobs", content=SUM_ROWS + "#" * 300_000), 413)
    assert "--data-binary" in problem(api.post("/v1/jobs", files={"script": SUM_ROWS}), 422)["detail"]
    for path in ("/v1/jobs/none", "/v1/jobs/none/trials", "/v1/workloads/none/best", "/v2"):
        problem(api.get(path), 404)
    for path in (
        "/v1/jobs?limit=0",
        "/v1/jobs?cursor=x",
        "/v1/jobs?status=x",
        "/v1/jobs/%00",
        "/v1/jobs/x?wait=nan",
    ):
        problem(api.get(path), 422)


def test_slips_with_curl_or_an_address_are_named(api):
    for body, cause in [
        (SUM_ROWS.replace("\n", ""), "lost its line ends"),
        ("kernels/f.py", "a file's name"),
    ]:
        assert cause in problem(api.post("/v1/jobs", content=body), 422)["detail"]
    assert (
        "Content-Type"
        in problem(api.post("/v1/jobs", content=json.dumps({"script": SUM_ROWS})), 422)["detail"]
    )
    assert "no route POST /v1/v1/lookup" in problem(api.post("/v1/v1/lookup"), 404)["detail"]
    wrong = api.get("/v1/lookup")
    assert "no route GET /v1/lookup" in problem(wrong, 405)["detail"] and wrong.headers["allow"] == "POST"


def test_a_web_page_cannot_use_the_server(api):
    problem(api.post("/v1/jobs", content=SUM_ROWS, headers={"Origin": "http://pages.example"}), 403)
    problem(api.get("/v1/jobs", headers={"Host": "rebound.example"}), 403)


def test_health_and_the_openapi_document(api):
    assert [api.get(path).status_code for path in ("/healthz", "/readyz", "/docs")] == [200] * 3
    page = api.get("/docs").text
    assert "https://" not in page and all(path in page for path in api.get("/openapi.json").json()["paths"])
    assert "script" in str(api.get("/openapi.json").json()["paths"]["/v1/jobs"]["post"]["requestBody"])
