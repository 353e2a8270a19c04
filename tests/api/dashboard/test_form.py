"""The form keeps every text, and tunes only the one in its box."""

import html
import re

import pytest

from tests.support.orders import DEVICE
from tests.support.pages import boxes, one_database, words
from tests.support.samples import ROOT, buffer, function, sample
from tests.support.stocked import VERSIONS, matmul
from tunery_api.rates import Rate
from tunery_core import limits
from tunery_core.script.functions import FILE_BYTES
from tunery_core.upkeep import TokenRequest
from tunery_db import fleet, jobs, tables, tokens
from tunery_db.database import DatabaseUnavailable

pytestmark = one_database
TYPED, UPLOADED = matmul(8, name="typed"), matmul(9, name="uploaded")
TWO_SIZES = function(
    f"{buffer('A', ('m', 'n'))}, {buffer('B', ('m', 'n'))}",
    """
m, n = T.int32(), T.int32()
for i, j in T.grid(m, n):
    with T.sblock("B"):
        vi, vj = T.axis.remap("SS", [i, j])
        B[vi, vj] = A[vi, vj] + T.float32(1)
""",
)


@pytest.fixture
def worker(db):
    fleet.heartbeat(db, "w", DEVICE, VERSIONS, False)


def tuned(db):
    return sorted((job.name, *job.shape.values()) for job in jobs.list_jobs(db, 99, None).items)


def upload(browser, data, name="f.py", **fields):
    return browser.send_form("/submit", fields, files={"file": (name, data)})


def test_a_file_as_people_save_it_is_the_same_job_and_bad_ones_say_why(browser, worker):
    pasted = browser.send_form("/submit", {"script": matmul(8).replace("\n", "\r\n"), "trials": " 5 "})
    assert upload(browser, matmul(8).replace("\n", "\r\n").encode("utf-8-sig"), trials="5").url == pasted.url
    assert "Line 8:" in upload(browser, matmul(8).replace("B[vk, vj]", "B[vk, vj")).text
    assert "limit of 256 KiB" in upload(browser, b"#" * (limits.SCRIPT_BYTES + 1)).text
    assert upload(browser, b"#" * 3 * FILE_BYTES).status_code == 413
    dynamic = {"script": sample("matmul_f16_dynamic")}
    for field, value, cause in [
        ("trials", "0", "trials:"),
        ("seconds", "nan", "seconds:"),
        ("shape", "m", "m=16"),
    ]:
        assert cause in words(browser.send_form("/submit", dynamic | {field: value}).text)
    assert "main m=16" in words(browser.send_form("/submit", dynamic | {"shape": "m = 16"}).text)


def test_after_a_refused_upload_the_next_tune_is_never_of_the_old_text(db, browser, worker):
    refused = upload(browser, UPLOADED, script=TYPED, trials="0").text
    assert boxes(refused) == {"script": UPLOADED, "aside-1": TYPED}
    browser.send_form("/submit", boxes(refused))
    assert tuned(db) == [("uploaded",)]
    unread = {
        "f.py": (b"\xff\xfe\xfd", "f.py: the script is not UTF-8"),
        "big.py": (b"#" * (FILE_BYTES + 1), "4 MiB"),
    }
    unread["my net.ONNX"] = b"\x08\x09", "tunery tune 'my net.ONNX'"
    for name, (data, cause) in unread.items():
        refused = upload(browser, data, name, script=TYPED).text
        assert cause in words(refused) and boxes(refused) == {"script": "", "aside-1": TYPED}
    again = browser.send_form("/submit", boxes(refused)).text
    assert "the box is empty" in again and boxes(again) == boxes(refused) and len(tuned(db)) == 1


def test_the_example_sets_aside_what_was_typed_and_that_comes_back(browser):
    filled = browser.send_form(
        "/submit", {"script": TYPED, "aside-1": "older", "trials": "7", "instead": "example"}
    ).text
    example = boxes(filled)["script"]
    assert list(boxes(filled).values()) == [example, TYPED, "older"] and 'value="7"' in filled
    back = browser.send_form("/submit", boxes(filled) | {"instead": "aside-1"}).text
    assert list(boxes(back).values()) == [TYPED, example, "older"]


@pytest.mark.parametrize(
    "mishap", ["signed out", "revoked", "signed in anew", "outage", "a reader", "too often", "a bug"]
)
def test_whatever_goes_wrong_the_filled_form_comes_back(db, browser, worker, monkeypatch, mishap):
    browser.sign_in(db, "ada", "read" if mishap == "a reader" else "submit")
    key = re.search(r'name="form_key" value="(\w+)"', browser.get("/submit").text)[1]

    def fail(error):
        def failing(*_):
            raise error

        return failing

    with monkeypatch.context() as patch:
        {
            "signed out": lambda: browser.send_form("/sign-out"),
            "revoked": lambda: tokens.revoke(db, "ada"),
            "signed in anew": lambda: browser.sign_in(db, "ada", "submit"),
            "outage": lambda: patch.setattr(db, "read", fail(DatabaseUnavailable("gone"))),
            "too often": lambda: patch.setattr(browser.app.state.gate, "_writes", Rate(0, 0.001)),
            "a bug": lambda: patch.setattr(jobs, "submit", fail(KeyError())),
        }.get(mishap, lambda: None)()
        form = {"form_key": key, "script": TYPED, "trials": "7", "device": DEVICE.name}
        refused = browser.post("/submit", data=form, files={"file": ("f.py", UPLOADED)})
    assert (
        refused.is_error and boxes(refused.text) == {"script": UPLOADED, "aside-1": TYPED} and not tuned(db)
    )
    assert 'value="7"' in refused.text and f"selected>{DEVICE.name}" in refused.text
    form |= boxes(refused.text)
    if refused.status_code == 401:
        assert "With a live worker" not in refused.text
        wrong = browser.send_form("/sign-in/submit", form | {"token": "guess"})
        token = tokens.create(db, TokenRequest(name="ada", role="submit")).secret
        signed = browser.send_form("/sign-in/submit", form | {"token": token})
        assert boxes(wrong.text) == boxes(signed.text) == boxes(refused.text) and token not in signed.text
    del form["form_key"]
    browser.send_form("/submit", form)
    assert tuned(db) == [("uploaded",)] * (mishap != "a reader")


def test_each_function_is_tuned_at_each_size_and_if_one_is_refused_none_is(db, browser, worker):
    dump = (ROOT / "examples/workloads/model_dump.py").read_bytes()
    assert "score: the function has symbolic dimensions" in upload(browser, dump).text and not tuned(db)
    batch = upload(browser, dump, shape="batch=1, 16")
    assert tuned(db) == [("scale",), ("score", 1), ("score", 16)] and "3 jobs, sent together" in batch.text
    assert words(browser.send_form(f"{batch.url}/withdraw").text).count("cancelled") == 3


def test_the_shape_and_the_script_that_pages_show_are_taken_in_the_users_names(db, browser, worker):
    job = browser.send_form("/submit", {"script": TWO_SIZES, "shape": "n=8 m=16"})
    assert "main m=16 n=8" in words(job.text)
    page = browser.page(html.unescape(re.search(r'href="(/workloads/[^"]*)"', job.text)[1]))
    further = browser.page(html.unescape(re.search(r'href="(/submit\?[^"]*)"', page)[1]))
    assert boxes(further) == {"script": TWO_SIZES} and 'name="shape" value="m=16 n=8"' in further
    # As for one that was sent by a program of an earlier release, and has no spelling.
    with db.write() as connection:
        connection.execute(tables.spellings.delete())
    further = browser.page(html.unescape(re.search(r'href="(/submit\?[^"]*)"', page)[1]))
    assert browser.send_form("/submit", boxes(further) | {"shape": "m=16 n=8"}).url == job.url


def test_a_device_is_chosen_for_the_user_only_if_it_has_a_worker(db, browser):
    empty = browser.page("/submit")
    assert re.findall(r"selected>([^<]*)", empty) == ["Choose a device"] and "No worker is running" in empty
    fleet.heartbeat(db, "w", DEVICE, VERSIONS, True)
    assert re.findall(r"selected>([^<]*)", browser.page("/submit")) == [DEVICE.name]
