"""What a release stored shows on every page, without the timings that it never kept."""

import contextlib
import html
import re

import pytest
import sqlalchemy as sa

from tests.db.fixtures.contents import FOLDER, load
from tests.support.pages import (
    Browser,
)
from tests.support.samples import ROOT
from tunery.backend import default_backend
from tunery.exchange import dumps
from tunery_db import tables
from tunery_db.database import Database

pytestmark = pytest.mark.usefixtures("own_account")


def assert_it_shows_whole(db):
    browser = Browser(db)
    browser.sign_in(db, "new", "admin")
    rows = browser.rows() + browser.rows("kind=emulated")
    with db.read() as connection:
        bests = set(connection.execute(sa.select(tables.bests.c.result)).scalars())
        stored = connection.execute(sa.select(tables.jobs.c.id)).scalars().all()
    assert {row["result"] for row in rows} == bests != set()
    assert all(row["operator"] and not row["gain"] for row in rows)
    told = 0
    for job in stored:
        link = re.search(r'href="(/workloads/[^"]*)"', browser.page(f"/jobs/{job}"))[1]
        page = browser.page(html.unescape(link))
        assert "Analysis" in page and ">Final<" not in page
        if "The winner ran on" in page or "here, it ran on" in page:
            told += 1
            assert "timings are not here" in page and "not raced" in page
    assert told and all(
        map(browser.page, ("/", "/jobs", "/models", "/changes", "/stale", "/audit", "/workers"))
    )


@pytest.mark.parametrize("revision", [pytest.param("0001", marks=pytest.mark.thorough), "0003"])
@pytest.mark.every(2)
def test_a_database(database_url, revision):
    load(FOLDER / f"{revision}-{database_url.partition(':')[0]}.sql", database_url)
    with contextlib.closing(Database(database_url)) as db:
        assert_it_shows_whole(db)


def test_a_dump():
    dumps.load(backend := default_backend(), ROOT / "tests/exchange/fixtures/format-1.jsonl.gz")
    assert_it_shows_whole(backend.db)
