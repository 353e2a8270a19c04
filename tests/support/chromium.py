"""The dashboard in Chromium."""

import contextlib
import re
import shutil
from dataclasses import dataclass

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from tunery_core.upkeep import TokenRequest
from tunery_db import tokens
from tunery_db.database import Database

WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 360, "height": 700}
PATIENCE_MS = 200_000


@dataclass
class Site:
    url: str
    db: Database
    # Every kind of page, each with markup in all the texts that it shows.
    paths: list[str] = ()

    def token(self, name="ada", role="submit"):
        return tokens.create(self.db, TokenRequest(name=name, role=role)).secret


@contextlib.contextmanager
def launched():
    program = shutil.which("chromium")
    assert program, "Chromium is not installed; `make test` installs it"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextlib.contextmanager
def tab(chromium, url, **options):
    """It fails the test on any console error, dialog, or request to another host.

    A test that makes a request fail sets the page's `expects_failures`.
    """
    faults = []

    def logged(message):
        if message.type == "error" and not (
            page.expects_failures and re.search("Failed to load|htmx:|Response Status", message.text)
        ):
            faults.append(message.text)

    with chromium.new_context(base_url=url, viewport=WIDE, **options) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.expects_failures = False
        page.on("console", logged)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda r: r.url.startswith(f"{url}/") or faults.append(r.url))
        yield page
    assert faults == []


def sign_in(page, token, path="/"):
    page.goto(path)
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def assert_accessible(page):
    found = Axe().run(page).response["violations"]
    serious = [(v["id"], v["nodes"][0]["html"]) for v in found if v["impact"] in ("serious", "critical")]
    assert serious == [], page.url
    past = (
        "[...document.querySelectorAll('main *')].filter(e => e.getBoundingClientRect().right > innerWidth)"
    )
    widest = page.evaluate(f"{past}.slice(0, 3).map(e => e.outerHTML.slice(0, 200))")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), (page.url, widest)
