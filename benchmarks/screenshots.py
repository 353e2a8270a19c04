"""Retakes the pictures in docs/images from the database that following the three tutorials leaves.

python -m benchmarks.screenshots HOME
"""

import argparse
import contextlib
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support import commands

IMAGES = Path(__file__).parents[1] / "docs/images"
WIDTH = 1280


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path, help="a TUNERY_HOME that has no tokens; it is left as it is")
    arguments = parser.parse_args()
    if not (arguments.home / "tunery.db").is_file():
        parser.error(f"{arguments.home} has no tunery.db")
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for part in arguments.home.glob("tunery.db*"):
            shutil.copy(part, home)
        url = stack.enter_context(commands.server(TUNERY_HOME=str(home)))
        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=shutil.which("chromium")
        )
        page = browser.new_page(viewport={"width": WIDTH, "height": 400})
        page.goto(f"{url}/results?sort=gflops")
        page.get_by_text("still being listed").wait_for(state="hidden", timeout=300_000)
        IMAGES.mkdir(exist_ok=True)
        _picture(page, "results", "main", 640)
        for picture, function in (("workload", "dense"), ("plugin", "smooth")):
            page.goto(f"{url}/results?q={function}")
            page.locator("#found a.name").first.click()
            page.locator("canvas").first.wait_for()
            _picture(page, picture, "#why", 1100)
        page.goto(f"{url}/models?q=Encoder")
        page.locator("#live a.name").first.click()
        _picture(page, "model", "#history", 960)


def _picture(page, name: str, last: str, tallest: int) -> None:
    """From the top of the page to just below the element `last`."""
    box = page.locator(last).first.bounding_box()
    clip = {"x": 0, "y": 0, "width": WIDTH, "height": min(tallest, box["y"] + box["height"] + 14)}
    path = IMAGES / f"dashboard-{name}.png"
    page.screenshot(path=path, clip=clip, full_page=True)
    print(f"{path}: {path.stat().st_size // 1024} KiB")


if __name__ == "__main__":
    main()
