"""The dashboard's pages, asked for in this process, with no browser."""

import csv
import functools
import html
import io
import json
import re

import pytest
from starlette.testclient import TestClient

from tunery_api.app import create_app
from tunery_api.reader import Reader
from tunery_api.service import Service
from tunery_core.queue import LocalDelivery
from tunery_core.upkeep import TokenRequest
from tunery_db import tokens

one_database = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
the_stricter_database = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
# One child for all, which dies with this process.
_reader = functools.cache(Reader)


class Browser(TestClient):
    """Each has an application of its own, as another API process would."""

    def __init__(self, db):
        service = Service(db, LocalDelivery())
        service.reader = _reader()
        super().__init__(create_app(service), "http://localhost", client=("127.0.0.1", 1))

    def send_form(self, path, fields=(), **options):
        key = re.search(r'name="form_key" value="(\w+)"', self.get("/submit").text)[1]
        return self.post(path, data={"form_key": key, **dict(fields)}, **options)

    def sign_in(self, db, name, role, path="/sign-in", **more):
        token = tokens.create(db, TokenRequest(name=name, role=role, **more)).secret
        return self.send_form(path, {"token": f" {token}\n"}, follow_redirects=False)

    def page(self, path):
        assert self.app.state.summarizer.catch_up(200)
        return self.get(path).raise_for_status().text

    def rows(self, query=""):
        return list(csv.DictReader(io.StringIO(self.page(f"/results.csv?{query}"))))


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def charts(page):
    return [json.loads(html.unescape(data)) for data in re.findall(r'data-chart="([^"]*)"', page)]


def points(chart, look):
    return [
        (p["x"], p["y"]) for series in chart["series"] if series["look"] == look for p in series["points"]
    ]


def part(page, id):
    """The words of the element that has this id. It must hold no other of its own tag."""
    return words(re.search(rf'<(\w+) id="{id}"[^>]*>(.*?)</\1>', page, re.S)[2])


def boxes(page):
    """The text of each textarea, by its name."""
    found = re.findall(r'<textarea id="([^"]*)"[^>]*>\n(.*?)</textarea>', page, re.S)
    return {name: html.unescape(text) for name, text in found}


def chart_of(page, description):
    (found,) = (chart for chart in charts(page) if chart["description"].startswith(description))
    return found
